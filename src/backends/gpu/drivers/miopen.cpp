// Convolutions and their weights' gradients with MIOpen.
#include "backends/gpu/drivers/miopen_api.h"
#include "backends/gpu/drivers/vendors.h"

namespace taper::detail::gpu {
namespace {

std::vector<int> as_ints(const Shape& list) { return {list.begin(), list.end()}; }

int miopen_type(DType dtype) {
  if (dtype == DType::float32) return MiopenApi::kFloat32;
  return dtype == DType::float16 ? MiopenApi::kFloat16 : MiopenApi::kBFloat16;
}

class Miopen final : public DnnLibrary {
 public:
  explicit Miopen(Runtime& runtime)
      : supports_tf32_(runtime.version() >= 7),
        api_{runtime.open_library({}, {"libMIOpen.so.1", "libMIOpen.so.1"})} {
    api_.library.require("Install it for faster convolutions");
    // MIOpen's file has the same name in every release, so the one that was found may be of another.
    check(runtime.shares_runtime(api_.library), "it belongs to another release of ROCm");
    call_library(api_.create, &handle_);
  }

  bool may_support(const DnnProblem& problem) const override {
    return problem.kind != DnnProblem::Kind::attention && problem.tensors[0].dtype != DType::float64;
  }

  void for_each_algorithm(Handle stream, const DnnProblem& problem,
                          FunctionRef<bool(DnnAlgorithm)> visit) override {
    const bool is_forward = problem.kind == DnnProblem::Kind::convolution;
    // The indices in problem.tensors of MIOpen's first operand, which is the weight or the output's gradient,
    // and of the convolution's input.
    const size_t first = is_forward ? 2 : 1;
    const size_t input = is_forward ? 1 : 2;
    const std::array descriptors{describe(problem.tensors[first]), describe(problem.tensors[input]),
                                 describe(problem), describe(problem.tensors[0])};
    // Calls the function for this direction with the descriptors, and returns whether it succeeded.
    const auto query = [&](const auto& forward, const auto& backward_weights, auto... rest) {
      const auto& function = is_forward ? forward : backward_weights;
      const int status = function(handle_, descriptors[0].get(), descriptors[1].get(), descriptors[2].get(),
                                  descriptors[3].get(), rest...);
      return status == MiopenApi::kSuccess;
    };
    call_library(api_.set_stream, handle_, stream);
    size_t count = 0;
    if (!query(api_.forward_solution_count, api_.backward_weights_solution_count, &count) || count == 0)
      return;
    std::vector<MiopenApi::Solution> solutions(count);
    if (!query(api_.forward_solutions, api_.backward_weights_solutions, solutions.size(), &count,
               solutions.data()))
      return;
    for (const MiopenApi::Solution& solution : std::span(solutions).first(count)) {
      const bool is_winograd_or_fft =
          solution.algorithm == MiopenApi::kFft || solution.algorithm == MiopenApi::kWinograd;
      if (is_winograd_or_fft && !problem.allow_winograd_and_fft) continue;
      size_t size = 0;
      if (!query(api_.forward_workspace_size, api_.backward_weights_workspace_size, solution.solution_id,
                 &size))
        continue;
      const auto run = [=, this, id = solution.solution_id](Handle run_stream,
                                                            std::span<std::byte* const> tensors,
                                                            float /*scale*/, const Bytes& workspace) {
        call_library(api_.set_stream, handle_, run_stream);
        return (is_forward ? api_.forward : api_.backward_weights)(
            handle_, descriptors[0].get(), tensors[first], descriptors[1].get(), tensors[input],
            descriptors[2].get(), descriptors[3].get(), tensors[0], workspace.data, size, id);
      };
      if (!visit({static_cast<int64_t>(size), run})) return;
    }
  }

 private:
  static std::shared_ptr<void> create_descriptor(const Function<int(Handle*)>& create,
                                                 const Function<int(Handle)>& destroy) {
    Handle descriptor = nullptr;
    call_library(create, &descriptor);
    return {descriptor, destroy};
  }

  std::shared_ptr<void> describe(const Spec& t) const {
    std::shared_ptr<void> descriptor = create_descriptor(api_.create_tensor, api_.destroy_tensor);
    call_library(api_.set_tensor, descriptor.get(), miopen_type(t.dtype), t.shape.size(),
                 as_ints(t.shape).data(), as_ints(t.strides).data());
    return descriptor;
  }

  std::shared_ptr<void> describe(const DnnProblem& problem) const {
    std::shared_ptr<void> descriptor = create_descriptor(api_.create_convolution, api_.destroy_convolution);
    const Window& w = problem.window;
    call_library(api_.init_convolution, descriptor.get(), w.stride.size(), as_ints(w.padding).data(),
                 as_ints(w.stride).data(), as_ints(w.dilation).data(), MiopenApi::kPlainConvolution);
    call_library(api_.set_groups, descriptor.get(), w.groups);
    // The status is ignored. Early releases reject this attribute, and then compute in full precision.
    if (problem.allow_tf32 && supports_tf32_)
      api_.set_attribute(descriptor.get(), MiopenApi::kMathType, MiopenApi::kTf32Math);
    return descriptor;
  }

  bool supports_tf32_;
  MiopenApi api_;
  Handle handle_ = nullptr;
};

}  // namespace

std::unique_ptr<DnnLibrary> open_miopen(Runtime& runtime) { return std::make_unique<Miopen>(runtime); }

}  // namespace taper::detail::gpu
