// The CPU's back end. Its kernels are the `cpu` and `map` rules in the operators' blocks, and each has
// finished when it returns.
#include "core/backend.h"

#include <algorithm>
#include <array>

#include "base/thread_pool.h"
#include "core/dispatch/op.h"

namespace taper::detail {
namespace {

// Runs the `cpu` rule of an operator with `kCount` results.
template <size_t kCount>
void run_cpu_rule(const Context& context, const Op& op, const AnyArgs& args, const TensorList& results) {
  using Result = std::conditional_t<kCount == 1, Tensor, std::array<Tensor, kCount>>;
  const auto& rules = static_cast<const Rules<Result>&>(*op.rules);
  if (!rules.cpu) return;  // An operator such as `empty` only allocates.
  if constexpr (kCount == 1) {
    rules.cpu(context, args, results[0]);
  } else {
    Result out;
    std::ranges::copy(results, out.begin());
    rules.cpu(context, args, out);
  }
}

class CpuBackend final : public Backend {
 public:
  constexpr CpuBackend()
      : Backend({.host_memory = true,
                 .complex_kernels = true,
                 .packs_weights = true,
                 .rounds_inside_matmuls = true,
                 .autocast_group = AutocastGroup::cpu}) {}

  int open(Device::Type /*type*/, int /*index*/) override { return 0; }

  Allocation allocate(Device /*device*/, int64_t bytes) override {
    Allocation block{.buffer = Buffer(bytes)};
    block.data = block.buffer.data();
    return block;
  }

  void copy(std::byte* to, Device /*to_device*/, const std::byte* from, Device /*from_device*/,
            int64_t bytes) override {
    std::copy_n(from, bytes, to);
  }

  void synchronize(Device /*device*/) override {}

  void dispatch(const Op& /*op*/, std::span<const Value> /*arguments*/, Values& /*results*/,
                FunctionRef<void(bool)> run_rules, bool use_ref) override {
    run_rules(use_ref);
  }

  bool prefers_ref(const Op& /*op*/, std::span<const Value> /*arguments*/, Device /*device*/) override {
    return false;
  }

  void run_kernel(const Context& context, const Op& op, std::span<const Value> arguments,
                  const TensorList& results) override {
    static constexpr std::array kByResultCount = {run_cpu_rule<1>, run_cpu_rule<2>, run_cpu_rule<3>,
                                                  run_cpu_rule<4>, run_cpu_rule<5>};
    op.unbox(arguments.data(), [&](const AnyArgs& args) {
      if (op.rules->map)
        op.rules->fill_map(context, op.rules->map(args), results[0]);
      else
        kByResultCount[results.size() - 1](context, op, args, results);
    });
  }

  // The loops stay with their operators, so that a selective build drops both together.
  bool run_filter(Filter /*filter*/, const Tensor& /*in*/, const std::vector<cpu::Taps>& /*taps*/,
                  const Tensor& /*out*/) override {
    return false;
  }

  TensorList run_on_host(const Op& /*op*/, std::span<const Value> arguments, Device /*device*/,
                         FunctionRef<TensorList(const Values&)> kernel) override {
    return kernel(Values(arguments.begin(), arguments.end()));
  }

  const GraphLowering* lowering() const override { return nullptr; }

  void run_plan(const PlanRun& run) override {
    const int64_t needed = std::max<int64_t>(run.arena_bytes, 1);
    if (run.host_arena.capacity() < needed) {
      run.host_arena = Buffer();  // Free the old arena first, to keep the peak low.
      run.host_arena = Buffer(needed);
    }
    run.bind(run.host_arena.data());
    Team team;
    run.run_calls();
  }

  DeviceLinks* links() override { return nullptr; }
};

constinit CpuBackend the_cpu_backend;

}  // namespace

Backend& cpu_backend() { return the_cpu_backend; }

}  // namespace taper::detail
