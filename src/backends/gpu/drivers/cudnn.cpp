// Convolutions, their weights' gradients and attention with cuDNN. A problem is described as a graph of
// operations, cuDNN's heuristics list engine configurations for the graph, and each configuration that suits
// the precision settings becomes an execution plan.
#include "backends/gpu/drivers/cudnn_api.h"
#include "backends/gpu/drivers/vendors.h"

namespace taper::detail::gpu {
namespace {

using Dnn = CudnnApi;
using Descriptor = std::shared_ptr<void>;

// Versions before 9.10.2 give wrong results for some attention problems.
constexpr size_t kFirstCudnnForAttention = 91002;

// An attribute to set on a descriptor. It points to its values, so it is valid only in the statement that
// creates it.
struct Attribute {
  Attribute(int name, int type, const void* values, int64_t count)
      : name(name), type(type), values(values), count(count) {}
  Attribute(int name, int type, const int& enumerator) : Attribute(name, type, &enumerator, 1) {}
  Attribute(int name, const Shape& list) : Attribute(name, Dnn::kAsInt64, list.data(), list.size()) {}
  Attribute(int name, const bool& flag) : Attribute(name, Dnn::kAsBool, &flag, 1) {}
  Attribute(int name, const float& number) : Attribute(name, Dnn::kAsFloat, &number, 1) {}
  Attribute(int name, const double& number) : Attribute(name, Dnn::kAsDouble, &number, 1) {}
  Attribute(int name, const Handle& descriptor) : Attribute(name, Dnn::kAsDescriptor, &descriptor, 1) {}

  int name;
  int type;
  const void* values;
  int64_t count;
};

// Thrown when cuDNN refuses to finalize a descriptor, which is how it reports what it does not support.
struct Unsupported {};

Descriptor create_descriptor(const Dnn& api, int kind) {
  Handle descriptor = nullptr;
  call_library(api.create_descriptor, kind, &descriptor);
  return {descriptor, api.destroy_descriptor};
}

// Creates and finalizes a descriptor, or returns null if cuDNN refuses it. Attributes with no values are
// skipped.
Descriptor finalized(const Dnn& api, int kind, std::initializer_list<Attribute> attributes) {
  Descriptor descriptor = create_descriptor(api, kind);
  for (const Attribute& a : attributes) {
    if (a.count > 0 &&
        api.set_attribute(descriptor.get(), a.name, a.type, a.count, a.values) != Dnn::kSuccess)
      return nullptr;
  }
  return api.finalize(descriptor.get()) == Dnn::kSuccess ? descriptor : nullptr;
}

int cudnn_type(DType dtype) {
  if (dtype == DType::float32) return Dnn::kFloat32;
  if (dtype == DType::float64) return Dnn::kFloat64;
  return dtype == DType::float16 ? Dnn::kFloat16 : Dnn::kBFloat16;
}

// A problem as a cuDNN operation graph. The problem's tensors have the unique ids 1, 2 and so on. For
// attention, the next id is the scale's, and with a causal mask the one after that is minus infinity's.
class OperationGraph {
 public:
  OperationGraph(const Dnn& api, Handle handle, const DnnProblem& problem) : api_(api) {
    std::vector<Handle> tensors;
    for (const Spec& t : problem.tensors) {
      Shape shape = t.shape;
      Shape strides = t.strides;
      // The keys are transposed, since they are the right operand of query @ key.mT.
      const bool is_key = problem.kind == DnnProblem::Kind::attention && tensors.size() == 2;
      if (is_key) {
        std::swap(shape[2], shape[3]);
        std::swap(strides[2], strides[3]);
      }
      tensors.push_back(tensor(shape, strides, cudnn_type(t.dtype), Role::external));
    }
    if (problem.kind == DnnProblem::Kind::attention) {
      add_attention(problem, tensors);
    } else {
      add_convolution(problem, tensors);
    }
    descriptor = add_descriptor(Dnn::kGraph, {{Dnn::kGraphOperations, Dnn::kAsDescriptor, operations_.data(),
                                               std::ssize(operations_)},
                                              {Dnn::kGraphHandle, Dnn::kAsHandle, &handle, 1}});
  }

  Handle descriptor = nullptr;
  Shape ids;  // The unique ids of the tensors and scalars whose addresses an execution needs.

 private:
  // An external tensor is in device memory, a scalar is passed by value from the host, and an intermediate
  // (which cuDNN calls virtual) exists only inside the fused kernel.
  enum class Role : uint8_t { external, scalar, intermediate };

  // Creates a finalized descriptor that lives as long as the graph.
  Handle add_descriptor(int kind, std::initializer_list<Attribute> attributes) {
    descriptors_.push_back(finalized(api_, kind, attributes));
    if (!descriptors_.back()) throw Unsupported();
    return descriptors_.back().get();
  }

  Handle tensor(const Shape& shape, const Shape& strides, int type, Role role) {
    if (role != Role::intermediate) ids.push_back(next_id_);
    return add_descriptor(Dnn::kTensor, {{Dnn::kTensorType, Dnn::kAsDataType, type},
                                         {Dnn::kTensorShape, shape},
                                         {Dnn::kTensorStrides, strides},
                                         {Dnn::kTensorId, Shape{next_id_++}},
                                         {Dnn::kTensorAlignment, Shape{DnnProblem::kAlignment}},
                                         {Dnn::kTensorIsVirtual, role == Role::intermediate},
                                         {Dnn::kTensorIsByValue, role == Role::scalar}});
  }
  Handle intermediate(const Shape& shape, int type = Dnn::kFloat32) {
    return tensor(shape, dense_strides(shape), type, Role::intermediate);
  }
  Handle scalar() { return tensor({1, 1, 1, 1}, {1, 1, 1, 1}, Dnn::kFloat32, Role::scalar); }

  void add_convolution(const DnnProblem& problem, const std::vector<Handle>& t) {
    const Window& w = problem.window;
    const bool is_double = problem.tensors[0].dtype == DType::float64;
    Handle window =
        add_descriptor(Dnn::kConvolution,
                       {{Dnn::kConvComputeType, Dnn::kAsDataType, is_double ? Dnn::kFloat64 : Dnn::kFloat32},
                        {Dnn::kConvMode, Dnn::kAsConvMode, Dnn::kCrossCorrelation},
                        {Dnn::kConvSpatialDims, Shape{w.stride.size()}},
                        {Dnn::kConvPrePadding, w.padding},
                        {Dnn::kConvPostPadding, w.padding},
                        {Dnn::kConvDilation, w.dilation},
                        {Dnn::kConvStride, w.stride}});
    // cuDNN infers the number of groups from the channels of the input and of the weight. Alpha and beta must
    // have the compute type.
    const auto add_operation = [&](auto alpha, auto beta) {
      if (problem.kind == DnnProblem::Kind::convolution) {
        operations_.push_back(add_descriptor(Dnn::kForwardOp, {{Dnn::kForwardY, t[0]},
                                                               {Dnn::kForwardX, t[1]},
                                                               {Dnn::kForwardW, t[2]},
                                                               {Dnn::kForwardConv, window},
                                                               {Dnn::kForwardAlpha, alpha},
                                                               {Dnn::kForwardBeta, beta}}));
      } else {
        operations_.push_back(add_descriptor(Dnn::kBackwardFilterOp, {{Dnn::kBwdFilterDw, t[0]},
                                                                      {Dnn::kBwdFilterDy, t[1]},
                                                                      {Dnn::kBwdFilterX, t[2]},
                                                                      {Dnn::kBwdFilterConv, window},
                                                                      {Dnn::kBwdFilterAlpha, alpha},
                                                                      {Dnn::kBwdFilterBeta, beta}}));
      }
    };
    if (is_double) {
      add_operation(1.0, 0.0);
    } else {
      add_operation(1.0F, 0.0F);
    }
  }

  // The next three functions each add an operation that writes `result`, and return `result`.
  Handle matmul(Handle result, Handle left, Handle right) {
    Handle matmul_op = add_descriptor(Dnn::kMatmul, {{Dnn::kMatmulType, Dnn::kAsDataType, Dnn::kFloat32}});
    operations_.push_back(add_descriptor(Dnn::kMatmulOp, {{Dnn::kMatmulA, left},
                                                          {Dnn::kMatmulB, right},
                                                          {Dnn::kMatmulC, result},
                                                          {Dnn::kMatmulDesc, matmul_op}}));
    return result;
  }

  Handle reduce(Handle result, int mode, Handle input) {
    Handle reduction =
        add_descriptor(Dnn::kReduction, {{Dnn::kReductionType, Dnn::kAsDataType, Dnn::kFloat32},
                                         {Dnn::kReductionMode, Dnn::kAsReductionMode, mode}});
    operations_.push_back(add_descriptor(
        Dnn::kReductionOp,
        {{Dnn::kReductionDesc, reduction}, {Dnn::kReductionX, input}, {Dnn::kReductionY, result}}));
    return result;
  }

  Handle pointwise(Handle result, int mode, std::array<Handle, 3> inputs, const Shape& axis = {}) {
    Handle pointwise_op = add_descriptor(
        Dnn::kPointwise,
        {{Dnn::kPointwiseMode, Dnn::kAsPointwiseMode, mode},
         {Dnn::kPointwiseType, Dnn::kAsDataType, mode == Dnn::kGreaterEqual ? Dnn::kBool : Dnn::kFloat32},
         {Dnn::kPointwiseAxis, axis}});
    const auto input = [&](int name, size_t i) {
      return Attribute(name, Dnn::kAsDescriptor, &inputs[i], inputs[i] ? 1 : 0);
    };
    operations_.push_back(add_descriptor(Dnn::kPointwiseOp, {{Dnn::kPointwiseDesc, pointwise_op},
                                                             input(Dnn::kPointwiseX, 0),
                                                             {Dnn::kPointwiseY, result},
                                                             {Dnn::kPointwiseAlpha1, 1.0F},
                                                             {Dnn::kPointwiseAlpha2, 1.0F},
                                                             input(Dnn::kPointwiseB, 1),
                                                             input(Dnn::kPointwiseT, 2)}));
    return result;
  }

  // Adds softmax(query @ key.mT * scale) @ value. cuDNN recognizes flash attention only by this exact
  // pattern, which includes the log-sum-exp of each row, although nothing here reads that.
  void add_attention(const DnnProblem& problem, const std::vector<Handle>& t) {
    const Shape row_shape = problem.tensors[1].shape.slice(0, 3) + Shape{1};
    const Shape score_shape = row_shape.slice(0, 3) + Shape{problem.tensors[2].shape[2]};
    Handle scale = scalar();
    Handle minus_infinity = problem.is_causal ? scalar() : nullptr;
    Handle scores = matmul(intermediate(score_shape), t[1], t[2]);
    scores = pointwise(intermediate(score_shape), Dnn::kMul, {scores, scale});
    if (problem.is_causal) {
      Handle row = pointwise(intermediate(score_shape, Dnn::kInt32), Dnn::kIndex, {scores}, {2});
      Handle column = pointwise(intermediate(score_shape, Dnn::kInt32), Dnn::kIndex, {scores}, {3});
      Handle is_visible = pointwise(intermediate(score_shape, Dnn::kBool), Dnn::kGreaterEqual, {row, column});
      scores = pointwise(intermediate(score_shape), Dnn::kSelect, {scores, minus_infinity, is_visible});
    }
    Handle row_max = reduce(intermediate(row_shape), Dnn::kMaximum, scores);
    Handle shifted = pointwise(intermediate(score_shape), Dnn::kSub, {scores, row_max});
    Handle exponentials = pointwise(intermediate(score_shape), Dnn::kExp, {shifted});
    Handle row_sum = reduce(intermediate(row_shape), Dnn::kSum, exponentials);
    Handle log_sum = pointwise(intermediate(row_shape), Dnn::kLog, {row_sum});
    pointwise(intermediate(row_shape), Dnn::kAdd, {row_max, log_sum});
    matmul(t[0],
           pointwise(intermediate(score_shape, cudnn_type(problem.tensors[0].dtype)), Dnn::kDiv,
                     {exponentials, row_sum}),
           t[3]);
  }

  const Dnn& api_;
  std::vector<Descriptor> descriptors_;
  std::vector<Handle> operations_;
  int64_t next_id_ = 1;
};

class Cudnn final : public DnnLibrary {
 public:
  explicit Cudnn(Runtime& runtime) : api_{runtime.open_library({"libcudnn.so.9", "libcudnn.so.9"}, {})} {
    api_.library.require("Install cuDNN 9 for faster convolutions");
    call_library(api_.create, &handle_);
    supports_attention_ = runtime.capability() >= 80 && api_.version() >= kFirstCudnnForAttention;
  }

  bool may_support(const DnnProblem& problem) const override {
    if (problem.kind != DnnProblem::Kind::attention) return true;
    const auto fits = [](const Spec& t) {
      return is_half(t.dtype) && t.shape[3] % 8 == 0 && t.shape[3] <= 256;
    };
    return supports_attention_ && std::ranges::all_of(problem.tensors, fits) &&
           problem.tensors[2].shape[2] > 1;
  }

  void for_each_algorithm(Handle stream, const DnnProblem& problem,
                          FunctionRef<bool(DnnAlgorithm)> visit) override {
    call_library(api_.set_stream, handle_, stream);
    std::shared_ptr<const OperationGraph> graph;
    try {
      graph = std::make_shared<OperationGraph>(api_, handle_, problem);
    } catch (const Unsupported&) {
      return;
    }
    for (const int mode : {Dnn::kModeA, Dnn::kModeFallback}) {
      const Descriptor heuristics = finalized(
          api_, Dnn::kHeuristics,
          {{Dnn::kHeuristicsGraph, graph->descriptor}, {Dnn::kHeuristicsMode, Dnn::kAsHeuristicsMode, mode}});
      if (!heuristics) continue;
      for (const Descriptor& config : engine_configs(heuristics)) {
        if (!has_allowed_precision(config, problem)) continue;
        const Descriptor plan =
            finalized(api_, Dnn::kPlan,
                      {{Dnn::kPlanConfig, config.get()}, {Dnn::kPlanHandle, Dnn::kAsHandle, &handle_, 1}});
        if (!plan) continue;
        int64_t size = 0;
        get_attribute(plan, Dnn::kPlanWorkspace, Dnn::kAsInt64, 1, &size);
        const auto run = [this, graph, heuristics, config, plan](Handle run_stream,
                                                                 std::span<std::byte* const> tensors,
                                                                 float scale, const Bytes& workspace) {
          return execute(run_stream, plan.get(), graph->ids, tensors, scale, workspace.data);
        };
        if (!visit({size, run})) return;
      }
    }
  }

 private:
  // Reads an attribute's values, and returns their number. Descriptors are read into ones that already exist.
  int64_t get_attribute(const Descriptor& from, int name, int type, int64_t capacity, void* values) const {
    int64_t count = 0;
    call_library(api_.get_attribute, from.get(), name, type, capacity, &count, values);
    return count;
  }

  std::vector<Descriptor> engine_configs(const Descriptor& heuristics) const {
    int64_t count = 0;
    const int status =
        api_.get_attribute(heuristics.get(), Dnn::kHeuristicsResults, Dnn::kAsDescriptor, 0, &count, nullptr);
    if (status != Dnn::kSuccess || count == 0) return {};
    std::vector<Descriptor> configs(count);
    std::vector<Handle> handles;
    for (Descriptor& config : configs) {
      config = create_descriptor(api_, Dnn::kEngineConfig);
      handles.push_back(config.get());
    }
    const int64_t returned =
        get_attribute(heuristics, Dnn::kHeuristicsResults, Dnn::kAsDescriptor, count, handles.data());
    configs.resize(std::min(count, returned));
    return configs;
  }

  // Whether an engine's numerical notes are compatible with the problem's precision settings.
  bool has_allowed_precision(const Descriptor& config, const DnnProblem& problem) const {
    const Descriptor engine = create_descriptor(api_, Dnn::kEngine);
    Handle handle = engine.get();
    get_attribute(config, Dnn::kConfigEngine, Dnn::kAsDescriptor, 1, &handle);
    std::array<int, 64> notes{};
    const int64_t count = get_attribute(engine, Dnn::kEngineNotes, Dnn::kAsNote, notes.size(), notes.data());
    return std::ranges::none_of(std::span(notes).first(count), [&](int note) {
      // Tensor cores compute float32 as TF32.
      if (note == Dnn::kUsesTensorCores)
        return problem.tensors[0].dtype == DType::float32 && !problem.allow_tf32;
      if (note == Dnn::kUsesFft || note == Dnn::kUsesWinograd) return !problem.allow_winograd_and_fft;
      return note == Dnn::kDowncastsInputs;
    });
  }

  int execute(Handle stream, Handle plan, const Shape& ids, std::span<std::byte* const> tensors, float scale,
              void* workspace) const {
    // The two scalars follow the tensors. cuDNN reads only as many addresses as the graph has ids.
    alignas(DnnProblem::kAlignment) float scale_value = scale;
    alignas(DnnProblem::kAlignment) float minus_infinity = -std::numeric_limits<float>::infinity();
    std::vector<void*> addresses(tensors.begin(), tensors.end());
    addresses.push_back(&scale_value);
    addresses.push_back(&minus_infinity);
    const Descriptor pack = finalized(api_, Dnn::kVariantPack,
                                      {{Dnn::kPackAddresses, Dnn::kAsAddress, addresses.data(), ids.size()},
                                       {Dnn::kPackIds, ids},
                                       {Dnn::kPackWorkspace, Dnn::kAsAddress, &workspace, 1}});
    check(pack != nullptr, "cuDNN refuses the tensors' addresses");
    call_library(api_.set_stream, handle_, stream);
    return api_.execute(handle_, plan, pack.get());
  }

  Dnn api_;
  Handle handle_ = nullptr;
  bool supports_attention_ = false;
};

}  // namespace

std::unique_ptr<DnnLibrary> open_cudnn(Runtime& runtime) { return std::make_unique<Cudnn>(runtime); }

}  // namespace taper::detail::gpu
