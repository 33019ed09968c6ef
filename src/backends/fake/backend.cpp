// The back end of fake devices. It takes each call the way that the real device's back end would, through the
// same refs and with the same results allocated, and runs no kernel.
#include "core/backend.h"

#include "backends/fake/memory.h"
#include "core/dispatch/placement.h"
#include "core/fake_devices.h"

namespace taper::detail {
namespace {

// The real back end knows which operators it has kernels for. Opening its library opens no driver.
Backend& real_backend(Device::Type type) {
  Backend* backend = find_backend(type);
  return backend ? *backend : cpu_backend();
}

// Gives memory on `device` to each tensor that has none.
void allocate_described(std::span<Value> results, Device device) {
  for (Value& result : results) {
    for_tensors(result, [&](Tensor& t) {
      if (is_meta(t)) t = allocate({t.shape(), t.dtype(), t.strides()}, device);
    });
  }
}

// A call with fake operands has no values to give to a real tensor. Nor can a real GPU join in.
void check_real_arguments(const Op& op, std::span<const Value> arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    for_tensors(arguments[i], [&](const Tensor& t) {
      if (t.device().is_fake()) return;
      check(!op.parameters[i].written,
            "a real tensor cannot be given the values of a fake one, which has none");
      check(!t.device().is_gpu() || op.name == "aten::_to_copy" || op.name.starts_with("aten::to."),
            "a real tensor on {} cannot be used with fake ones. Convert it with from_tensor()", t.device());
    });
  }
}

class FakeBackend final : public Backend {
 public:
  constexpr FakeBackend(Device::Type stands_for, Capabilities capabilities)
      : Backend(capabilities), stands_for_(stands_for) {}

  int open(Device::Type /*type*/, int index) override {
    check(index < Device::kMax_, "there are {} fake devices of each kind, so none has the index {}",
          Device::kMax_, index);
    return std::max(index, 0);
  }

  Allocation allocate(Device device, int64_t bytes) override { return allocate_fake(device, bytes); }

  void copy(std::byte* /*to*/, Device to_device, const std::byte* /*from*/, Device /*from_device*/,
            int64_t /*bytes*/) override {
    if (!to_device.is_fake()) fail_fake_values();
  }

  void synchronize(Device /*device*/) override {}

  void dispatch(const Op& op, std::span<const Value> arguments, Values& results,
                FunctionRef<void(bool)> run_rules, bool use_ref) override {
    // A wrapped number is on no device, and has its value.
    const bool reads_number = op.returns == Returns::scalar && !CommonDevice::of_tensors(arguments).device;
    const Device device = reads_number ? Device() : place(op, arguments).device;
    if (device.is_meta()) return run_rules(use_ref);
    const DispatchGuard guard(dispatch_state().on_device(device));
    // A kernel of the real CPU refuses any fake tensor that it is given.
    if (!device.is_fake()) return run_rules(use_ref);
    check_real_arguments(op, arguments);
    if (op.has(Tag::data_dependent) && !op.custom) fail_fake_values();
    // An assertion returns nothing and writes nothing, and holds for want of values.
    const bool only_checks =
        op.returns == Returns::nothing && !op.is_derived() && !op.custom && op.rules->is_direct;
    if (is_device_neutral(op) && !only_checks) return run_rules(use_ref);
    const size_t first = results.size();
    if (use_ref || !has_kernel_for(op, arguments)) {
      run_rules(/*use_ref=*/true);
      return move_results(op, std::span(results).subspan(first), device);
    }
    call_meta(op, arguments, results);
    // If an operator returns the argument that it writes, call_meta() has counted that write.
    if (op.returns == Returns::nothing) const std::vector<Write> writes = begin_writes(op, arguments);
    allocate_described(std::span(results).subspan(first), device);
  }

  bool prefers_ref(const Op& op, std::span<const Value> arguments, Device device) override {
    return real_backend(stands_for_).prefers_ref(op, arguments, device);
  }

  void run_kernel(const Context& /*context*/, const Op& /*op*/, std::span<const Value> /*arguments*/,
                  const TensorList& /*results*/) override {}

  bool run_filter(Filter /*filter*/, const Tensor& /*in*/, const std::vector<cpu::Taps>& /*taps*/,
                  const Tensor& /*out*/) override {
    return true;
  }

  // A user's operator runs its shape function in place of its kernel.
  TensorList run_on_host(const Op& op, std::span<const Value> arguments, Device device,
                         FunctionRef<TensorList(const Values&)> /*kernel*/) override {
    Values described(arguments.begin(), arguments.end());
    for (Value& argument : described)
      for_tensors(argument,
                  [](Tensor& t) { t = detail::allocate({t.shape(), t.dtype(), t.strides()}, true); });
    const DispatchGuard guard(dispatch_state().for_kernel());
    Values results;
    op.custom(op, described, results);
    allocate_described(results, device);
    TensorList tensors;
    for (const Value& result : results) for_tensors(result, [&](const Tensor& t) { tensors.push_back(t); });
    return tensors;
  }

  const GraphLowering* lowering() const override { return real_backend(stands_for_).lowering(); }

  void run_plan(const PlanRun& run) override {
    const Allocation arena = allocate_fake(run.device, run.arena_bytes);
    run.bind(arena.data);
    run.run_calls();
  }

  DeviceLinks* links() override { return nullptr; }

 private:
  Device::Type stands_for_;
};

constinit FakeBackend fake_cpu(Device::Type::cpu,
                               {.complex_kernels = true, .autocast_group = AutocastGroup::cpu});
constinit FakeBackend fake_gpu(Device::Type::cuda, {});

}  // namespace
}  // namespace taper::detail

namespace taper {

using namespace detail;

FakeTensorMode::FakeTensorMode() : memory_(std::make_shared<FakeMemory>()) {
  install_fake_backends(fake_cpu, fake_gpu);
}

std::map<std::string, MemoryUsage> FakeTensorMode::memory_usage() const { return memory_->usage(); }

void FakeTensorMode::reset_peak_memory(const std::string& device) const { memory_->reset_peak(device); }

FakeTensorGuard::FakeTensorGuard(const FakeTensorMode& mode)
    : memory_before_(std::exchange(current_fake_memory(), mode.memory_)),
      device_before_(std::exchange(dispatch_state().device, Device::named_(Device::Type::cpu, 0, true))),
      was_fake_(std::exchange(dispatch_state().fake_devices, true)) {}

FakeTensorGuard::~FakeTensorGuard() {
  current_fake_memory() = std::move(memory_before_);
  dispatch_state().device = device_before_;
  dispatch_state().fake_devices = was_fake_;
}

}  // namespace taper
