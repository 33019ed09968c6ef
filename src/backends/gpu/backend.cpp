// The back end of all GPUs. It sends each call to a kernel, to the operator's ref, or to the CPU.
#include "core/backend.h"

#include "backends/gpu/codegen/kernels/table.h"
#include "backends/gpu/fallback.h"
#include "backends/gpu/faults.h"
#include "backends/gpu/links.h"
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

class GpuBackend final : public Backend {
 public:
  GpuBackend() : Backend({}) {
    for (const auto add :
         {add_attention, add_copies, add_filters, add_indexing, add_matrices, add_norms, add_ordering,
          add_pointwise, add_products, add_quantizers, add_random, add_reductions})
      add(table_);
  }

  int open(Device::Type type, int index) override { return open_device(type, index); }

  Allocation allocate(Device device, int64_t bytes) override {
    Bytes block = gpu_of(device).allocate(bytes);
    return {.data = block.data, .owner = std::move(block.owner)};
  }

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
    const DispatchGuard where(dispatch_state().on_device(device));
    const bool is_transfer = reads_gpu && (&op == &op__to_copy::op || &op == &op_copy_::op);
    if ((!device.is_gpu() && !is_transfer) || is_device_neutral(op)) return plain(use_ref);
    const size_t first = results.size();
    with_faults_raised(
        [&] { use_ref || !has_kernel_for(op, arguments) ? plain(true) : run(op, arguments, results); });
    if (!device.is_gpu() || op.parameters[0].aliased) return;
    for (Value& result : std::span(results).subspan(first))  // A ref may have made one from numbers alone.
      for_tensors(result, [&](Tensor& t) {
        t = t.device() == Device() && !is_meta(t) ? t.to(dispatch_state().device) : t;
      });
  }

  bool prefers_ref(const Op& op, std::span<const Value> arguments, Device device) override {
    return op.rules->has_ref && !is_device_neutral(op) && !has_kernel(op, arguments, device);
  }

  void run_kernel(const Context& /*context*/, const Op& op, std::span<const Value> arguments,
                  const TensorList& results) override {
    const DispatchGuard where(dispatch_state().on_device(results[0].device()));
    if (has_kernel(op, arguments, dispatch_state().device))
      return with_faults_raised([&] { launch(op, arguments, results); });
    const TensorList made = call_on_cpu(op, arguments);
    for (size_t i = 0; i < results.size(); ++i) copy_elements(results[i], made[i]);
  }

  bool run_filter(Filter filter, const Tensor& in, const std::vector<cpu::Taps>& taps,
                  const Tensor& out) override {
    filter_image(filter, in, taps, out);
    return true;
  }

  TensorList run_on_host(const Op& op, std::span<const Value> arguments, Device device,
                         FunctionRef<TensorList(const Values&)> kernel) override {
    return run_on_cpu(op, arguments, device, kernel);
  }

  const GraphLowering* lowering() const override { return nullptr; }

  // The allocator keeps the arena between runs, and knows which stream may use it next.
  void run_plan(const PlanRun& run) override {
    Gpu& gpu = gpu_of(run.device);
    const Bytes arena = gpu.allocate(run.arena_bytes);
    run.bind(arena.data);
    with_faults_raised([&] { run_or_replay(gpu, run.backend_data, run.addresses(), run.run_calls); });
  }

  DeviceLinks* links() override { return &device_links(); }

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
    const DispatchGuard guard(dispatch_state().for_kernel());
    op.unbox(arguments.data(), [&](const AnyArgs& a) {
      op.rules->map ? fill_map(op.rules->map(a), results[0]) : table_.find(op)->fill(a, results);
    });
  }

  static TensorList call_on_cpu(const Op& op, std::span<const Value> arguments) {
    return run_on_cpu(op, arguments, dispatch_state().device, [&](const Values& copies) {
      const DispatchGuard guard(dispatch_state().for_kernel());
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
    if (dispatch_state().device.is_gpu() && !has_kernel(op, arguments, dispatch_state().device)) {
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
      out.push_back(detail::allocate({t.shape(), t.dtype(), t.strides()}, dispatch_state().device));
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

}  // namespace
}  // namespace taper::detail::gpu

taper::detail::Backend* taper_gpu_backend(const void* core) {
  if (core != taper::detail::core_library_id()) return nullptr;
  static auto* const kBackend = new taper::detail::gpu::GpuBackend;  // Other threads may use it during exit.
  return kBackend;
}
