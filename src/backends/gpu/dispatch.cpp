// The Accelerator: it sends each call to a kernel, to the operator's ref, or to the CPU.
#include "backends/gpu/dispatch.h"

#include "backends/gpu/codegen/kernels/table.h"
#include "backends/gpu/fallback.h"
#include "backends/gpu/faults.h"
#include "backends/gpu/placement.h"
#include "backends/gpu/replay.h"

namespace taper::detail::gpu {
namespace {

// It reads no element itself: it takes a view, reads a size, or calls other operators.
bool is_device_neutral(const Op& op) {
  if (op.is_derived() || op.custom || op.rules->view) return true;
  if (!op.rules->is_direct || &op == &op__local_scalar_dense::op) return false;
  return op.returns == Returns::scalar || op.has(Tag::changes_shape | Tag::reads_strides) ||
         (!op.parameters[0].written && (op.parameters[0].aliased || op.returns == Returns::nothing));
}

bool can_compute(std::span<const Value> arguments, Device device) {
  const bool has_float64 = gpu_of(device).driver().properties().has_float64;
  bool can = true;
  const auto note = [&](DType dtype) {
    can = can && !is_complex(dtype) && (has_float64 || dtype != DType::float64);
  };
  for (const Value& argument : arguments) {
    if (argument.is<DType>()) note(argument.get<DType>());
    if (argument.is<Scalar>()) can = can && !argument.get<Scalar>().is_complex();
    for_tensors(argument, [&](const Tensor& t) {
      note(is_wrapped(t) && !is_complex(t.dtype()) ? DType::float32 : t.dtype());
    });
  }
  return can;
}

bool copies_onto_itself(const Tensor& to, const Tensor& from) { return view_key(to) == view_key(from); }

class Dispatcher final : public Accelerator {
 public:
  Dispatcher() {
    for (const auto add :
         {add_attention, add_copies, add_filters, add_indexing, add_matrices, add_norms, add_ordering,
          add_pointwise, add_products, add_quantizers, add_random, add_reductions})
      add(table_);
  }

  int open(Device::Type type, int index) override {
    const int opened = open_device(type, index);
    activate();
    return opened;
  }

  void activate() {
    active_accelerator = this;
    reasons_to_box |= kGpuIsInUse;
  }

  Bytes allocate(Device device, int64_t bytes) override { return gpu_of(device).allocate(bytes); }

  void copy(std::byte* to, Device to_device, const std::byte* from, Device from_device,
            int64_t bytes) override {
    transfer(to, to_device, from, from_device, bytes);
  }

  void synchronize(Device device) override {
    Gpu& gpu = gpu_of(device);
    gpu.driver().synchronize(gpu.current_queue()->stream);
  }

  void dispatch(const Op& op, std::span<const Value> arguments, Values& results,
                FunctionRef<void(bool)> plain, bool use_ref) override {
    const auto [device, reads_gpu] = place(op, arguments);
    if (device.is_meta()) return plain(use_ref);
    const Scoped where(inner_device, device);
    const bool is_transfer = reads_gpu && (&op == &op__to_copy::op || &op == &op_copy_::op);
    if ((!device.is_gpu() && !is_transfer) || is_device_neutral(op)) return plain(use_ref);
    const size_t first = results.size();
    with_faults_raised(
        [&] { use_ref || !has_kernel_for(op, arguments) ? plain(true) : run(op, arguments, results); });
    if (!device.is_gpu() || op.parameters[0].aliased) return;
    for (Value& result : std::span(results).subspan(first))  // A ref may have made one from numbers alone.
      for_tensors(result,
                  [&](Tensor& t) { t = t.device() == Device() && !is_meta(t) ? t.to(inner_device) : t; });
  }

  bool prefers_ref(const Op& op, std::span<const Value> arguments, Device device) override {
    return op.rules->has_ref && !is_device_neutral(op) && !has_kernel(op, arguments, device);
  }

  void fill(const Op& op, std::span<const Value> arguments, const TensorList& results) override {
    const Scoped where(inner_device, results[0].device());
    if (has_kernel(op, arguments, inner_device))
      return with_faults_raised([&] { launch(op, arguments, results); });
    const TensorList made = call_on_cpu(op, arguments);
    for (size_t i = 0; i < results.size(); ++i) copy_elements(results[i], made[i]);
  }

  void filter(Filter filter, const Tensor& in, const std::vector<cpu::Taps>& taps,
              const Tensor& out) override {
    filter_image(filter, in, taps, out);
  }

  TensorList fall_back(const Op& op, std::span<const Value> arguments, Device device,
                       FunctionRef<TensorList(const Values&)> kernel) override {
    return run_on_cpu(op, arguments, device, kernel);
  }

  void run_plan(Device device, std::shared_ptr<void>& recordings, std::vector<std::byte*> addresses,
                FunctionRef<void()> calls) override {
    with_faults_raised([&] { run_or_replay(gpu_of(device), recordings, std::move(addresses), calls); });
  }

 private:
  bool has_kernel(const Op& op, std::span<const Value> arguments, Device device) const {
    const Implementation* found = table_.find(op);
    if (!found && !op.rules->map) return false;
    bool accepts = (found && found->only_moves) || can_compute(arguments, device);
    if (accepts && (!found || found->accepts))
      op.unbox(arguments.data(),
               [&](const AnyArgs& a) { accepts = found ? found->accepts(a) : takes_map(op.rules->map(a)); });
    return accepts;
  }

  // A kernel may call operators, which nobody is to see.
  void launch(const Op& op, std::span<const Value> arguments, const TensorList& results) const {
    const NoGrad no_grad;
    const Scoped no_mode(Mode::current, nullptr);
    const Scoped no_casts(autocast_type, std::nullopt);
    op.unbox(arguments.data(), [&](const AnyArgs& a) {
      op.rules->map ? fill_map(op.rules->map(a), results[0]) : table_.find(op)->fill(a, results);
    });
  }

  static TensorList call_on_cpu(const Op& op, std::span<const Value> arguments) {
    return run_on_cpu(op, arguments, inner_device, [&](const Values& copies) {
      const NoGrad no_grad;
      const Scoped no_mode(Mode::current, nullptr);
      Values made;
      call(op, copies, made);
      return as_tensors(made);
    });
  }

  // Of an operator whose own kernel takes these arguments.
  void run(const Op& op, std::span<const Value> arguments, Values& results) const {
    if (&op == &op__local_scalar_dense::op)
      return void(results.emplace_back(first_element(arguments[0].get<Tensor>())));
    if (&op == &op_nonzero::op) return void(results.emplace_back(places_of(arguments[0].get<Tensor>())));
    if (&op == &op_copy_::op && copies_onto_itself(arguments[0].get<Tensor>(), arguments[1].get<Tensor>()))
      return results.push_back(arguments[0]);
    if (inner_device.is_gpu() && !has_kernel(op, arguments, inner_device)) {
      for (Tensor& t : call_on_cpu(op, arguments)) results.emplace_back(std::move(t));
      return;
    }
    Values made;
    call_meta(op, arguments, made);
    TensorList out;
    if (op.rules->is_direct) {
      const std::vector<Write> writes =
          op.returns == Returns::nothing ? begin_writes(op, arguments) : std::vector<Write>();
      if (op.returns != Returns::nothing) results.push_back(arguments[0]);
      return launch(op, arguments, out);
    }
    for (const Tensor& t : as_tensors(made))
      out.push_back(detail::allocate({t.shape(), t.dtype(), t.strides()}, inner_device));
    if (std::ranges::any_of(out, [](const Tensor& t) { return t.numel() > 0; })) launch(op, arguments, out);
    results.insert(results.end(), out.begin(), out.end());
  }

  static Scalar first_element(const Tensor& t) {
    Geometry first(t);
    if (t.numel() > 0) first.shape = first.strides = {};
    return _local_scalar_dense(moved(make_view(first), {}));
  }

  static Tensor places_of(const Tensor& t) {
    const Tensor mask = t.to(DType::bool_);
    return nonzero_static(mask, sum(mask).item<int64_t>());
  }

  KernelTable table_;
};

Dispatcher& dispatcher() {
  static auto& only = *new Dispatcher;
  return only;
}

}  // namespace

void start_dispatching() { dispatcher().activate(); }

}  // namespace taper::detail::gpu

taper::detail::Accelerator* taper_gpu_accelerator(const void* core) {
  return core == &taper::detail::active_accelerator ? &taper::detail::gpu::dispatcher() : nullptr;
}
