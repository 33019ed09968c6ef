// The back end of all GPUs. It sends each call to a kernel, to the operator's ref, or to the CPU.
#include "core/backend.h"

#include "backends/gpu/codegen/kernels/table.h"
#include "backends/gpu/fallback.h"
#include "backends/gpu/faults.h"
#include "backends/gpu/links.h"
#include "backends/gpu/lowering/gpu_lowering.h"
#include "backends/gpu/replay.h"
#include "core/dispatch/placement.h"

namespace taper::detail::gpu {
namespace {

// No GPU kernel computes with complex numbers, and some devices lack float64.
bool supports_types(std::span<const Value> arguments, Device device) {
  const bool has_float64 = device.is_fake() || gpu_of(device).driver().properties().has_float64;
  bool is_supported = true;
  const auto note = [&](DType dtype) {
    if (is_complex(dtype) || (dtype == DType::float64 && !has_float64)) is_supported = false;
  };
  for (const Value& argument : arguments) {
    if (argument.is<DType>()) note(argument.get<DType>());
    if (argument.is<Scalar>() && argument.get<Scalar>().is_complex()) is_supported = false;
    // A wrapped number holds a double, but is passed in the type of the computation.
    for_tensors(argument, [&](const Tensor& t) {
      if (!is_wrapped(t) || is_complex(t.dtype())) note(t.dtype());
    });
  }
  return is_supported;
}

bool copies_onto_itself(const Tensor& to, const Tensor& from) { return view_key(to) == view_key(from); }

class GpuBackend final : public Backend {
 public:
  GpuBackend() : Backend({}) {
    for (const auto add : {add_attention, add_copies, add_filters, add_indexing, add_matmuls, add_matrices,
                           add_norms, add_pointwise, add_quantizers, add_random, add_reductions, add_sorting})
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
                FunctionRef<void(bool)> run_rules, bool use_ref) override {
    const CallPlacement placement = place(op, arguments);
    const Device device = placement.device;
    if (device.is_meta()) return run_rules(use_ref);
    const DispatchGuard guard(dispatch_state().on_device(device));
    // A copy from a GPU needs this back end even though its result is on the CPU.
    const bool is_transfer = placement.reads_gpu && (&op == &op__to_copy::op || &op == &op_copy_::op);
    if ((!device.is_gpu() && !is_transfer) || is_device_neutral(op)) return run_rules(use_ref);
    const size_t first = results.size();
    with_faults_raised([&] {
      if (use_ref || !has_kernel_for(op, arguments))
        run_rules(/*use_ref=*/true);
      else
        run_eagerly(op, arguments, results);
    });
    if (device.is_gpu()) move_results(op, std::span(results).subspan(first), device);
  }

  bool prefers_ref(const Op& op, std::span<const Value> arguments, Device device) override {
    return op.rules->has_ref && !is_device_neutral(op) && !has_kernel(op, arguments, device);
  }

  void run_kernel(const Context& /*context*/, const Op& op, std::span<const Value> arguments,
                  const TensorList& results) override {
    const Device device = results[0].device();
    const DispatchGuard guard(dispatch_state().on_device(device));
    if (has_kernel(op, arguments, device)) return with_faults_raised([&] { launch(op, arguments, results); });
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

  const GraphLowering* lowering() const override { return &gpu_lowering(); }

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
    const KernelEntry* found = table_.find(op);
    if (!found && !op.rules->map) return false;
    // A kernel that only moves elements works for any type.
    if (!(found && found->takes_any_dtype) && !supports_types(arguments, device)) return false;
    if (found && !found->accepts) return true;
    bool accepts = false;
    op.unbox(arguments.data(),
             [&](const AnyArgs& a) { accepts = found ? found->accepts(a) : supports_map(op.rules->map(a)); });
    return accepts;
  }

  void launch(const Op& op, std::span<const Value> arguments, const TensorList& results) const {
    const DispatchGuard guard(dispatch_state().for_kernel());
    op.unbox(arguments.data(), [&](const AnyArgs& a) {
      if (op.rules->map)
        fill_map(op.rules->map(a), results[0]);
      else
        table_.find(op)->fill(a, results);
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

  // Allocates the results and launches the kernel, for a call that the CPU has a kernel for. If the GPU has
  // none, the call runs on the CPU.
  void run_eagerly(const Op& op, std::span<const Value> arguments, Values& results) const {
    // The results of the first two depend on data, so the shape function cannot describe them.
    if (&op == &op__local_scalar_dense::op) {
      results.emplace_back(first_element(arguments[0].get<Tensor>()));
      return;
    }
    if (&op == &op_nonzero::op) {
      results.emplace_back(nonzero_indices(arguments[0].get<Tensor>()));
      return;
    }
    if (&op == &op_copy_::op && copies_onto_itself(arguments[0].get<Tensor>(), arguments[1].get<Tensor>())) {
      results.push_back(arguments[0]);
      return;
    }
    const Device device = dispatch_state().device;
    if (device.is_gpu() && !has_kernel(op, arguments, device)) {
      for (Tensor& t : call_on_cpu(op, arguments)) results.emplace_back(std::move(t));
      return;
    }
    Values described;
    call_meta(op, arguments, described);
    if (op.rules->is_direct) {
      // The kernel writes to its arguments. If the operator returns one, call_meta() has counted that write.
      const std::vector<Write> writes =
          op.returns == Returns::nothing ? begin_writes(op, arguments) : std::vector<Write>();
      if (op.returns != Returns::nothing) results.push_back(arguments[0]);
      return launch(op, arguments, {});
    }
    TensorList out;
    for (const Tensor& t : as_tensors(described))
      out.push_back(detail::allocate({t.shape(), t.dtype(), t.strides()}, device));
    if (std::ranges::any_of(out, [](const Tensor& t) { return t.numel() > 0; })) launch(op, arguments, out);
    results.insert(results.end(), out.begin(), out.end());
  }

  static Scalar first_element(const Tensor& t) {
    Geometry first(t);
    if (t.numel() > 0) {
      first.shape = {};
      first.strides = {};
    }
    return _local_scalar_dense(moved(make_view(first), Device()));
  }

  static Tensor nonzero_indices(const Tensor& t) {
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
