// Convolutions by MIOpen.
#include "backends/gpu/drivers/miopen_api.h"
#include "backends/gpu/drivers/vendors.h"

namespace taper::detail::gpu {
namespace {

std::vector<int> as_ints(const Shape& list) { return {list.begin(), list.end()}; }

class Miopen final : public Networks {
 public:
  explicit Miopen(Runtime& runtime)
      : knows_tf32_(runtime.version() >= 7), api_{runtime.open({}, {"libMIOpen.so.1", "libMIOpen.so.1"})} {
    api_.library.require("Install it for faster convolutions");
    // The name of its file is the same in every release.
    check(runtime.shares_runtime(api_.library), "it belongs to another release of ROCm");
    call_library(api_.create, &handle_);
  }

  bool may_solve(const Problem& problem) const override {
    return problem.kind != Problem::Kind::attention && problem.tensors[0].dtype != DType::float64;
  }

  void offer(Handle stream, const Problem& problem, FunctionRef<bool(Way)> wants_more) override {
    const bool is_forward = problem.kind == Problem::Kind::convolution;
    const size_t other = is_forward ? 2 : 1;  // The weight or the small image.
    const size_t image = is_forward ? 1 : 2;
    const std::array parts{describe(problem.tensors[other]), describe(problem.tensors[image]),
                           describe(problem), describe(problem.tensors[0])};
    const auto ask = [&](const auto& of_convolution, const auto& of_correlation, auto... rest) {
      return (is_forward ? of_convolution : of_correlation)(handle_, parts[0].get(), parts[1].get(),
                                                            parts[2].get(), parts[3].get(),
                                                            rest...) == MiopenApi::kSuccess;
    };
    call_library(api_.set_stream, handle_, stream);
    size_t count = 0;
    if (!ask(api_.count_convolutions, api_.count_correlations, &count) || count == 0) return;
    std::vector<MiopenApi::Solution> solutions(count);
    if (!ask(api_.list_convolutions, api_.list_correlations, solutions.size(), &count, solutions.data()))
      return;
    for (const MiopenApi::Solution& solution : std::span(solutions).first(count)) {
      const bool is_fast =
          solution.algorithm == MiopenApi::kFft || solution.algorithm == MiopenApi::kWinograd;
      if (is_fast && !problem.allow_fast_methods) continue;
      size_t size = 0;
      if (!ask(api_.size_convolution, api_.size_correlation, solution.solution_id, &size)) continue;
      const auto run = [=, this, id = solution.solution_id](Handle later, std::span<std::byte* const> tensors,
                                                            float /*scale*/, const Bytes& workspace) {
        call_library(api_.set_stream, handle_, later);
        return (is_forward ? api_.convolve : api_.correlate)(
            handle_, parts[0].get(), tensors[other], parts[1].get(), tensors[image], parts[2].get(),
            parts[3].get(), tensors[0], workspace.data, size, id);
      };
      if (!wants_more({static_cast<int64_t>(size), run})) return;
    }
  }

 private:
  static std::shared_ptr<void> make(const Function<int(Handle*)>& create,
                                    const Function<int(Handle)>& destroy) {
    Handle made = nullptr;
    call_library(create, &made);
    return {made, destroy};
  }

  std::shared_ptr<void> describe(const Spec& t) const {
    std::shared_ptr<void> made = make(api_.create_tensor, api_.destroy_tensor);
    const int type = t.dtype == DType::float32   ? MiopenApi::kFloat32
                     : t.dtype == DType::float16 ? MiopenApi::kFloat16
                                                 : MiopenApi::kBFloat16;
    call_library(api_.set_tensor, made.get(), type, t.shape.size(), as_ints(t.shape).data(),
                 as_ints(t.strides).data());
    return made;
  }

  std::shared_ptr<void> describe(const Problem& problem) const {
    std::shared_ptr<void> made = make(api_.create_window, api_.destroy_window);
    const Window& w = problem.window;
    call_library(api_.set_window, made.get(), w.stride.size(), as_ints(w.padding).data(),
                 as_ints(w.stride).data(), as_ints(w.dilation).data(), MiopenApi::kPlainConvolution);
    call_library(api_.set_groups, made.get(), w.groups);
    // Full precision is the default, so it does no harm that early releases refuse this.
    if (problem.allow_tf32 && knows_tf32_)
      api_.set_attribute(made.get(), MiopenApi::kMathType, MiopenApi::kTf32Math);
    return made;
  }

  bool knows_tf32_;
  MiopenApi api_;
  Handle handle_ = nullptr;
};

}  // namespace

std::unique_ptr<Networks> open_miopen(Runtime& runtime) { return std::make_unique<Miopen>(runtime); }

}  // namespace taper::detail::gpu
