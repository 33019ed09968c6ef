// Convolutions and attention by cuDNN.
#include "backends/gpu/drivers/cudnn_api.h"
#include "backends/gpu/drivers/vendors.h"

namespace taper::detail::gpu {
namespace {

using Dnn = CudnnApi;
using Descriptor = std::shared_ptr<void>;

// Earlier ones get some attention wrong.
constexpr size_t kFirstCudnnForAttention = 91002;

// It points to its values, so it lasts for one statement.
struct Attribute {
  Attribute(int name, int type, const void* values, int64_t count)
      : name(name), type(type), values(values), count(count) {}
  Attribute(int name, int type, const int& choice) : Attribute(name, type, &choice, 1) {}
  Attribute(int name, const Shape& list) : Attribute(name, Dnn::kAsInt64, list.data(), list.size()) {}
  Attribute(int name, const bool& flag) : Attribute(name, Dnn::kAsBool, &flag, 1) {}
  Attribute(int name, const float& number) : Attribute(name, Dnn::kAsFloat, &number, 1) {}
  Attribute(int name, const double& number) : Attribute(name, Dnn::kAsDouble, &number, 1) {}
  Attribute(int name, const Handle& descriptor) : Attribute(name, Dnn::kAsDescriptor, &descriptor, 1) {}

  int name, type;
  const void* values;
  int64_t count;
};

// cuDNN tells what it does not support when a descriptor is finalized.
struct Unsupported {};

Descriptor blank(const Dnn& api, int kind) {
  Handle made = nullptr;
  call_library(api.make, kind, &made);
  return {made, api.destroy};
}

// Attributes with no values are left out. It is null if cuDNN refuses it.
Descriptor finalized(const Dnn& api, int kind, std::initializer_list<Attribute> attributes) {
  Descriptor made = blank(api, kind);
  for (const Attribute& a : attributes) {
    if (a.count > 0 && api.set(made.get(), a.name, a.type, a.count, a.values) != Dnn::kSuccess)
      return nullptr;
  }
  return api.finalize(made.get()) == Dnn::kSuccess ? made : nullptr;
}

int cudnn_type(DType dtype) {
  return dtype == DType::float32   ? Dnn::kFloat32
         : dtype == DType::float64 ? Dnn::kFloat64
         : dtype == DType::float16 ? Dnn::kFloat16
                                   : Dnn::kBFloat16;
}

// A problem as operations. Its tensors have the ids 1, 2 and so on, and then come the scale and minus
// infinity.
class OperationGraph {
 public:
  OperationGraph(const Dnn& api, Handle handle, const Problem& problem) : api_(api) {
    std::vector<Handle> tensors;
    for (const Spec& t : problem.tensors) {
      Shape shape = t.shape;
      Shape strides = t.strides;
      if (problem.kind == Problem::Kind::attention &&
          tensors.size() == 2)  // The keys are a product's right side.
      {
        std::swap(shape[2], shape[3]);
        std::swap(strides[2], strides[3]);
      }
      tensors.push_back(tensor(shape, strides, cudnn_type(t.dtype), Role::given));
    }
    problem.kind == Problem::Kind::attention ? attend(problem, tensors) : slide(problem, tensors);
    whole = keep(Dnn::kGraph,
                 {{Dnn::kGraphOperations, Dnn::kAsDescriptor, operations_.data(), std::ssize(operations_)},
                  {Dnn::kGraphHandle, Dnn::kAsHandle, &handle, 1}});
  }

  Handle whole = nullptr;
  Shape ids;  // Of what a run must give.

 private:
  enum class Role : uint8_t { given, number, between };

  Handle keep(int kind, std::initializer_list<Attribute> attributes) {
    if (!kept_.emplace_back(finalized(api_, kind, attributes))) throw Unsupported();
    return kept_.back().get();
  }

  Handle tensor(const Shape& shape, const Shape& strides, int type, Role role) {
    if (role != Role::between) ids.push_back(next_id_);
    return keep(Dnn::kTensor, {{Dnn::kTensorType, Dnn::kAsDataType, type},
                               {Dnn::kTensorShape, shape},
                               {Dnn::kTensorStrides, strides},
                               {Dnn::kTensorId, Shape{next_id_++}},
                               {Dnn::kTensorAlignment, Shape{Problem::kAlignment}},
                               {Dnn::kTensorIsVirtual, role == Role::between},
                               {Dnn::kTensorIsNumber, role == Role::number}});
  }
  Handle between(const Shape& shape, int type = Dnn::kFloat32) {
    return tensor(shape, dense_strides(shape), type, Role::between);
  }
  Handle number() { return tensor({1, 1, 1, 1}, {1, 1, 1, 1}, Dnn::kFloat32, Role::number); }

  void slide(const Problem& problem, const std::vector<Handle>& t) {
    const Window& w = problem.window;
    const bool is_double = problem.tensors[0].dtype == DType::float64;
    Handle window =
        keep(Dnn::kWindow, {{Dnn::kWindowType, Dnn::kAsDataType, is_double ? Dnn::kFloat64 : Dnn::kFloat32},
                            {Dnn::kWindowMode, Dnn::kAsWindowMode, Dnn::kUnflipped},
                            {Dnn::kWindowRank, Shape{w.stride.size()}},
                            {Dnn::kWindowBefore, w.padding},
                            {Dnn::kWindowAfter, w.padding},
                            {Dnn::kWindowDilation, w.dilation},
                            {Dnn::kWindowStride, w.stride}});
    // The groups follow from the channels of the image and of the weight.
    const auto add = [&](auto one, auto zero) {
      operations_.push_back(problem.kind == Problem::Kind::convolution
                                ? keep(Dnn::kConvolve, {{Dnn::kConvolveSmall, t[0]},
                                                        {Dnn::kConvolveLarge, t[1]},
                                                        {Dnn::kConvolveWeight, t[2]},
                                                        {Dnn::kConvolveWindow, window},
                                                        {Dnn::kConvolveAlpha, one},
                                                        {Dnn::kConvolveBeta, zero}})
                                : keep(Dnn::kCorrelate, {{Dnn::kCorrelateWeight, t[0]},
                                                         {Dnn::kCorrelateSmall, t[1]},
                                                         {Dnn::kCorrelateLarge, t[2]},
                                                         {Dnn::kCorrelateWindow, window},
                                                         {Dnn::kCorrelateAlpha, one},
                                                         {Dnn::kCorrelateBeta, zero}}));
    };
    is_double ? add(1.0, 0.0) : add(1.0F, 0.0F);
  }

  // Each of these three returns `result`.
  Handle multiply(Handle result, Handle left, Handle right) {
    Handle product = keep(Dnn::kProduct, {{Dnn::kProductType, Dnn::kAsDataType, Dnn::kFloat32}});
    operations_.push_back(keep(Dnn::kMultiply, {{Dnn::kMultiplyLeft, left},
                                                {Dnn::kMultiplyRight, right},
                                                {Dnn::kMultiplyResult, result},
                                                {Dnn::kMultiplyProduct, product}}));
    return result;
  }

  Handle reduce(Handle result, int mode, Handle input) {
    Handle reduction = keep(Dnn::kReduction, {{Dnn::kReductionType, Dnn::kAsDataType, Dnn::kFloat32},
                                              {Dnn::kReductionMode, Dnn::kAsReductionMode, mode}});
    operations_.push_back(
        keep(Dnn::kReduce,
             {{Dnn::kReduceReduction, reduction}, {Dnn::kReduceInput, input}, {Dnn::kReduceResult, result}}));
    return result;
  }

  Handle map(Handle result, int mode, std::array<Handle, 3> inputs, const Shape& axis = {}) {
    Handle mapping =
        keep(Dnn::kMapping,
             {{Dnn::kMappingMode, Dnn::kAsMappingMode, mode},
              {Dnn::kMappingType, Dnn::kAsDataType, mode == Dnn::kAtLeast ? Dnn::kBool : Dnn::kFloat32},
              {Dnn::kMappingAxis, axis}});
    const auto input = [&](int name, size_t i) {
      return Attribute(name, Dnn::kAsDescriptor, &inputs[i], inputs[i] ? 1 : 0);
    };
    operations_.push_back(keep(Dnn::kMap, {{Dnn::kMapMapping, mapping},
                                           input(Dnn::kMapFirst, 0),
                                           {Dnn::kMapResult, result},
                                           {Dnn::kMapFirstFactor, 1.0F},
                                           {Dnn::kMapSecondFactor, 1.0F},
                                           input(Dnn::kMapSecond, 1),
                                           input(Dnn::kMapThird, 2)}));
    return result;
  }

  // cuDNN knows flash attention by just this pattern, with the logarithm of the sums that nothing here reads.
  void attend(const Problem& problem, const std::vector<Handle>& t) {
    const Shape rows = problem.tensors[1].shape.slice(0, 3) + Shape{1};
    const Shape all = rows.slice(0, 3) + Shape{problem.tensors[2].shape[2]};
    Handle scale = number();
    Handle never = problem.is_causal ? number() : nullptr;
    Handle scores = multiply(between(all), t[1], t[2]);
    scores = map(between(all), Dnn::kMul, {scores, scale});
    if (problem.is_causal) {
      Handle row = map(between(all, Dnn::kInt32), Dnn::kIndex, {scores}, {2});
      Handle column = map(between(all, Dnn::kInt32), Dnn::kIndex, {scores}, {3});
      Handle is_seen = map(between(all, Dnn::kBool), Dnn::kAtLeast, {row, column});
      scores = map(between(all), Dnn::kSelect, {scores, never, is_seen});
    }
    Handle highest = reduce(between(rows), Dnn::kMaximum, scores);
    Handle shifted = map(between(all), Dnn::kSub, {scores, highest});
    Handle powers = map(between(all), Dnn::kExp, {shifted});
    Handle total = reduce(between(rows), Dnn::kSum, powers);
    Handle logarithm = map(between(rows), Dnn::kLog, {total});
    map(between(rows), Dnn::kAdd, {highest, logarithm});
    multiply(t[0], map(between(all, cudnn_type(problem.tensors[0].dtype)), Dnn::kDiv, {powers, total}), t[3]);
  }

  const Dnn& api_;
  std::vector<Descriptor> kept_;
  std::vector<Handle> operations_;
  int64_t next_id_ = 1;
};

class Cudnn final : public Networks {
 public:
  explicit Cudnn(Runtime& runtime) : api_{runtime.open({"libcudnn.so.9", "libcudnn.so.9"}, {})} {
    api_.library.require("Install cuDNN 9 for faster convolutions");
    call_library(api_.create, &handle_);
    attends_ = runtime.capability() >= 80 && api_.version() >= kFirstCudnnForAttention;
  }

  bool may_solve(const Problem& problem) const override {
    if (problem.kind != Problem::Kind::attention) return true;
    const auto fits = [](const Spec& t) {
      return is_half(t.dtype) && t.shape[3] % 8 == 0 && t.shape[3] <= 256;
    };
    return attends_ && std::ranges::all_of(problem.tensors, fits) && problem.tensors[2].shape[2] > 1;
  }

  void offer(Handle stream, const Problem& problem, FunctionRef<bool(Way)> wants_more) override {
    call_library(api_.set_stream, handle_, stream);
    std::shared_ptr<const OperationGraph> graph;
    try {
      graph = std::make_shared<OperationGraph>(api_, handle_, problem);
    } catch (const Unsupported&) {
      return;
    }
    for (const int mode : {Dnn::kLikelyBest, Dnn::kSureToWork}) {
      const Descriptor advice =
          finalized(api_, Dnn::kAdvice,
                    {{Dnn::kAdviceGraph, graph->whole}, {Dnn::kAdviceMode, Dnn::kAsAdviceMode, mode}});
      if (!advice) continue;
      for (const Descriptor& configuration : configurations_of(advice)) {
        if (!is_precise(configuration, problem)) continue;
        const Descriptor plan = finalized(api_, Dnn::kPlan,
                                          {{Dnn::kPlanConfiguration, configuration.get()},
                                           {Dnn::kPlanHandle, Dnn::kAsHandle, &handle_, 1}});
        if (!plan) continue;
        int64_t size = 0;
        get(plan, Dnn::kPlanWorkspace, Dnn::kAsInt64, 1, &size);
        const auto run = [this, graph, advice, configuration, plan](Handle later,
                                                                    std::span<std::byte* const> tensors,
                                                                    float scale, const Bytes& workspace) {
          return execute(later, plan.get(), graph->ids, tensors, scale, workspace.data);
        };
        if (!wants_more({size, run})) return;
      }
    }
  }

 private:
  // How many there are. Descriptors are written into ones that exist.
  int64_t get(const Descriptor& from, int name, int type, int64_t room, void* values) const {
    int64_t count = 0;
    call_library(api_.get, from.get(), name, type, room, &count, values);
    return count;
  }

  std::vector<Descriptor> configurations_of(const Descriptor& advice) const {
    int64_t count = 0;
    if (api_.get(advice.get(), Dnn::kAdviceResults, Dnn::kAsDescriptor, 0, &count, nullptr) !=
            Dnn::kSuccess ||
        count == 0)
      return {};
    std::vector<Descriptor> all(count);
    std::vector<Handle> handles;
    for (Descriptor& each : all) handles.push_back((each = blank(api_, Dnn::kConfiguration)).get());
    all.resize(std::min(count, get(advice, Dnn::kAdviceResults, Dnn::kAsDescriptor, count, handles.data())));
    return all;
  }

  bool is_precise(const Descriptor& configuration, const Problem& problem) const {
    const Descriptor engine = blank(api_, Dnn::kEngine);
    Handle handle = engine.get();
    get(configuration, Dnn::kConfigurationEngine, Dnn::kAsDescriptor, 1, &handle);
    std::array<int, 64> notes{};
    const int64_t count = get(engine, Dnn::kEngineNotes, Dnn::kAsNote, notes.size(), notes.data());
    return std::ranges::none_of(std::span(notes).first(count), [&](int note) {
      if (note == Dnn::kUsesTensorCores)  // With float32, they mean TF32.
        return problem.tensors[0].dtype == DType::float32 && !problem.allow_tf32;
      if (note == Dnn::kUsesFft || note == Dnn::kUsesWinograd) return !problem.allow_fast_methods;
      return note == Dnn::kNarrowsInputs;
    });
  }

  int execute(Handle stream, Handle plan, const Shape& ids, std::span<std::byte* const> tensors, float scale,
              void* workspace) const {
    alignas(Problem::kAlignment) float factor = scale;
    alignas(Problem::kAlignment) float never = -std::numeric_limits<float>::infinity();
    std::vector<void*> addresses(tensors.begin(), tensors.end());
    addresses.push_back(&factor);
    addresses.push_back(&never);
    const Descriptor pack = finalized(api_, Dnn::kPack,
                                      {{Dnn::kPackAddresses, Dnn::kAsAddress, addresses.data(), ids.size()},
                                       {Dnn::kPackIds, ids},
                                       {Dnn::kPackWorkspace, Dnn::kAsAddress, &workspace, 1}});
    check(pack != nullptr, "cuDNN refuses the tensors' addresses");
    call_library(api_.set_stream, handle_, stream);
    return api_.execute(handle_, plan, pack.get());
  }

  Dnn api_;
  Handle handle_ = nullptr;
  bool attends_ = false;
};

}  // namespace

std::unique_ptr<Networks> open_cudnn(Runtime& runtime) { return std::make_unique<Cudnn>(runtime); }

}  // namespace taper::detail::gpu
