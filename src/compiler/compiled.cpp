#include "compiler/compiled.h"

#include <taper/autograd.h>
#include <taper/ops.h>

#include <algorithm>
#include <mutex>
#include <tuple>
#include <unordered_set>

#include "autograd/saved.h"
#include "autograd/shared_results.h"
#include "base/optional_parts.h"
#include "compiler/autodiff/differentiate.h"
#include "compiler/autodiff/frozen_weights.h"
#include "compiler/passes/passes.h"
#include "core/dispatch/replay.h"
#include "graph/aliases.h"
#include "graph/pass.h"

namespace taper::detail {

int64_t& latest_saved_bytes() {
  static constinit thread_local int64_t bytes = -1;
  return bytes;
}

namespace {

Graph optimized_copy(Graph graph, Device device, bool round = false) {
  optimize(graph, round, device);
  return graph;
}

// A function transform has rules for the model's own operators, so it needs the graph as it was exported. A
// plan would also read the memory of its wrappers, which have none.
bool is_under_transform(std::span<const Value> inputs) {
  return transform_hooks() && (dispatch_state().transform || has_wrapper(inputs));
}

// The sum of the version counters, which changes whenever any of the storages is written.
uint64_t count_writes(const std::unordered_set<const Storage*>& storages) {
  uint64_t total = 0;
  for (const Storage* storage : storages) {
    const Storage& real = storage->mirrored ? *storage->mirrored : *storage;
    total += real.writes;
  }
  return total;
}

}  // namespace

// A graph compiled for training, for one choice of the inputs that require grad.
struct Training {
  Training(Graph graph, Joint whole, Halves halves, Device target, bool has_budget)
      : device(target),
        is_frugal(has_budget),
        source(std::move(graph)),
        joint(std::move(whole)),
        forward(optimized_copy(std::move(halves.forward), device), true, device),
        backward(std::move(halves.backward)),
        saved_bytes(halves.saved_bytes),
        allowance(saved_bytes + gradient_bytes(),
                  std::ssize(backward.inputs) + std::ssize(backward.outputs)) {
    const Aliases aliases(joint.graph);
    for (size_t i = 0; i < joint.inputs; ++i) is_written.push_back(aliases.is_written(joint.graph.inputs[i]));
    is_random = std::ranges::any_of(joint.graph.nodes,
                                    [](const Node& node) { return !node.op || node.op->has(Tag::random); });
  }

  // The graphs of a deep model take tens of megabytes, and few users need the joint one again.
  void drop_joint_graph(const std::vector<bool>& tracked) {
    tracked_inputs = tracked;
    joint.graph = {};
    joint_constants = constant_storages(source);
  }

  Graph joint_graph() const {
    if (tracked_inputs.empty()) return joint.graph;
    std::optional<Joint> again = differentiate(source, tracked_inputs);
    check(again.has_value(), "the graph could not be differentiated again, probably for lack of memory");
    return std::move(again->graph);
  }

  // A call may be much larger than the example. `results` are all that its forward half returned.
  void allow_for(const Values& results) {
    int64_t bytes = -saved_bytes;
    for (const Value& result : results) for_tensors(result, [&](const Tensor& t) { bytes += nbytes(t); });
    if (is_frugal || bytes <= extra_bytes.load(std::memory_order_relaxed)) return;
    const std::lock_guard lock(mutex);
    extra_allowance = std::make_unique<CacheAllowance>(bytes, 0);
    extra_bytes = bytes;
  }

  int64_t gradient_bytes() const {
    int64_t total = 0;
    for (const Value& grad : backward.outputs)
      for_tensors(grad, [&](const Tensor& t) { total += nbytes(t); });
    return total;
  }

  // The graph that computes the `wanted` gradients from the `given` tangents. It takes the saved values, or
  // with `from_inputs` the original inputs.
  Compiled& gradients(const std::vector<bool>& given, const std::vector<bool>& wanted, bool from_inputs) {
    const std::lock_guard lock(mutex);
    std::unique_ptr<Compiled>& found = gradient_graphs[{given, wanted, from_inputs}];
    if (!found) {
      Graph graph = from_inputs ? joint_graph() : backward;
      run_pass(graph, "prune_gradients", [&](Graph& g) { prune_gradients(g, given, wanted); });
      if (!from_inputs && backend_of(device).capabilities.packs_weights)
        run_pass(graph, "name_frozen_weights", [&](Graph& g) { name_frozen_weights(g, given.size()); });
      auto made = std::make_unique<Compiled>(std::move(graph), true, device);
      // A backward half is never differentiated, so only its optimized form need be kept.
      std::optional<Graph> optimized = is_frugal && !from_inputs ? made->optimized_graph() : std::nullopt;
      if (optimized)
        made = std::make_unique<Compiled>(Graph(), true, device,
                                          Compiled::Inference{std::nullopt, std::move(optimized)});
      found = std::move(made);
    }
    return *found;
  }

  Device device;
  bool is_frugal;  // Whether the user asked for less memory, and so accepts page faults. See FrugalScope.
  Graph source;
  Joint joint;
  std::vector<bool> tracked_inputs;  // Empty unless the joint graph was dropped.
  Runner forward;
  Graph backward;
  int64_t saved_bytes;
  // It lets the allocator cache as much as a step needs, so that each step finds the last one's memory still
  // mapped.
  CacheAllowance allowance;
  std::unique_ptr<CacheAllowance> extra_allowance;  // For the largest call so far. `mutex` guards it.
  std::atomic<int64_t> extra_bytes{0};
  // Frozen weights are constants of these graphs. A write to one between the passes would make the gradients
  // wrong.
  std::unordered_set<const Storage*> backward_constants = constant_storages(backward);
  std::unordered_set<const Storage*> joint_constants = constant_storages(joint.graph);
  std::vector<bool> is_written;  // For each input, whether the graph writes it in place.
  bool is_random;                // Whether the graph may draw random numbers.
  std::atomic<bool> has_higher_derivatives{false};
  Mutex mutex;  // It guards `gradient_graphs`, whose keys are the arguments of gradients().
  std::map<std::tuple<std::vector<bool>, std::vector<bool>, bool>, std::unique_ptr<Compiled>> gradient_graphs;
};

namespace {

// Values that are kept for the backward pass. Tensors go through SavedTensor, which detects writes and
// applies the hooks.
class SavedValues {
 public:
  void reserve(size_t count) { values_.reserve(count); }

  void add(const Value& value) {
    if (value.is<Tensor>())
      values_.emplace_back(Value(), SavedTensor(value.get<Tensor>()));
    else
      values_.emplace_back(value, SavedTensor());
  }

  Values unpack(const std::shared_ptr<BackwardNode>& step) const {
    Values values;
    values.reserve(values_.size() + step->outputs.size());  // The tangents are appended later.
    for (const auto& [number, tensor] : values_)
      values.push_back(number.is_none() ? Value(tensor.unpack(step)) : number);
    return values;
  }

 private:
  std::vector<std::pair<Value, SavedTensor>> values_;
};

// The one node that a whole compiled graph adds to autograd.
class CompiledBackward : public BackwardNode {
 public:
  CompiledBackward(std::shared_ptr<Training> training, std::span<const Value> given, std::vector<Edge> edges)
      : training_(std::move(training)),
        backward_writes_(count_writes(training_->backward_constants)),
        joint_writes_(count_writes(training_->joint_constants)) {
    inputs = std::move(edges);
    original_inputs_.reserve(given.size());
    saved_.reserve(training_->backward.inputs.size());
    // An input that the graph writes is copied, so that the graph can be run again from its old value.
    for (size_t i = 0; i < given.size(); ++i)
      original_inputs_.add(training_->is_written[i] ? Value(given[i].get<Tensor>().clone()) : given[i]);
    if (training_->is_random) random_state_ = std::make_unique<RandomEngine>(default_engine());
  }

  void save(const Value& value) { saved_.add(value); }

  TensorList apply(TensorList grads, const std::vector<bool>& needs,
                   const std::shared_ptr<BackwardNode>& self) override {
    return apply_early(std::move(grads), needs, self, nullptr);
  }

  // The backward half usually computes the gradients, from the saved values. The joint graph does so instead,
  // from the original inputs, in two cases: for a higher derivative, which needs the gradients as a function
  // of the inputs, and for outputs that an earlier backward pass did not reach before it released the saved
  // values.
  TensorList apply_early(TensorList grads, const std::vector<bool>& needs,
                         const std::shared_ptr<BackwardNode>& self,
                         const OutputReadyCallback* on_ready) override {
    if (is_expanded_) return grads;
    check_not_released(!training_, *this);
    const bool from_inputs = dispatch_state().grad_enabled || has_released_saved_;
    check_not_written(training_->backward_constants, backward_writes_);
    if (dispatch_state().grad_enabled) training_->has_higher_derivatives = true;
    const ThreadScope thread_scope(threads_);
    Values arguments = from_inputs ? unpack_original_inputs(self) : saved_.unpack(self);
    has_unreached_outputs_ = !std::ranges::all_of(grads, &Tensor::defined);
    std::vector<bool> given;
    for (size_t i = 0; i < grads.size(); ++i) {
      given.push_back(grads[i].defined());
      // A missing tangent becomes zeros that take no memory. prune_gradients() removes most uses of it.
      if (!given[i])
        grads[i] = zeros({}, outputs[i].dtype(), std::nullopt, training_->device).expand(outputs[i].shape());
      arguments.emplace_back(std::move(grads[i]));
    }
    // Running the forward pass again must draw the same random numbers.
    std::optional<Replay> replay;
    if (from_inputs && random_state_) replay.emplace(*random_state_);
    Compiled& graph = training_->gradients(given, needs, from_inputs);
    const FrugalScope frugal(training_->is_frugal);
    // The run is then the only owner of the saved values and the tangents, and frees each after its last use.
    if (std::exchange(is_last_pass_, false)) {
      saved_ = {};
      has_released_saved_ = true;
    }
    const Values results = from_inputs || is_under_transform(arguments)
                               ? graph.run(arguments, replay ? nullptr : on_ready)
                               : graph.inference().run(arguments, on_ready, arguments);
    TensorList input_grads;
    input_grads.reserve(needs.size());
    for (const Value& grad : results) input_grads.push_back(grad.as<Tensor>());
    return input_grads;
  }

  void expect_release() override { is_last_pass_ = true; }

  void release() override {
    saved_ = {};
    has_released_saved_ = true;
    if (!has_unreached_outputs_) {
      training_.reset();
      original_inputs_ = {};
    }
  }

  // The user wants the gradient of an output from which another output is computed. Part of that gradient
  // arises inside the graph. So the graph runs again, unoptimized and recorded operator by operator, and from
  // then on this node only passes its gradients on to that recording.
  Edge inner_edge(size_t index, const std::shared_ptr<BackwardNode>& self) override {
    if (!is_expanded_ && training_ && training_->joint.is_inner[index]) {
      const EagerScope eagerly;
      const DispatchGuard guard(dispatch_state().with_grad(true).with_packer(nullptr));
      const Values arguments = unpack_original_inputs(self);
      std::optional<Replay> replay;
      if (random_state_) replay.emplace(*random_state_);
      const Values results = Runner(training_->source, false, training_->device).run(arguments);
      inputs.clear();
      for (const size_t i : training_->joint.tangents) inputs.push_back(edge_of(results[i].get<Tensor>()));
      is_expanded_ = true;
      has_unreached_outputs_ = false;
      release();
    }
    return is_expanded_ ? inputs[index] : Edge();
  }

  std::string name() const override { return "a compiled graph"; }

 private:
  static void check_not_written(const std::unordered_set<const Storage*>& constants,
                                uint64_t writes_at_call) {
    check(count_writes(constants) == writes_at_call,
          "a frozen weight that the gradient needs was modified by an in-place operation after the call. "
          "Call backward first");
  }

  Values unpack_original_inputs(const std::shared_ptr<BackwardNode>& self) const {
    check_not_written(training_->joint_constants, joint_writes_);
    Values arguments = original_inputs_.unpack(self);
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (training_->is_written[i]) arguments[i] = arguments[i].get<Tensor>().clone();
    }
    return arguments;
  }

  std::shared_ptr<Training> training_;
  // count_writes() of the two sets of constants, at the time of the forward call.
  uint64_t backward_writes_;
  uint64_t joint_writes_;
  SavedValues original_inputs_;
  SavedValues saved_;
  std::unique_ptr<RandomEngine>
      random_state_;                      // From before the forward call, if the graph draws any numbers.
  int threads_ = ThreadScope::threads();  // The backward pass uses as many threads as the forward call did.
  bool is_expanded_ = false;              // See inner_edge().
  bool is_last_pass_ = false;
  bool has_released_saved_ = false;
  bool has_unreached_outputs_ = true;  // Whether the latest backward pass lacked a gradient for some output.
};

}  // namespace

const Runner& Compiled::runner(std::unique_ptr<Runner>& cached, bool optimized) {
  const std::lock_guard lock(mutex_);
  if (!cached) {
    const Span span(profiler::Kind::compilation, "taper::optimize");
    std::optional<Graph> graph;
    if (optimized) graph = for_inference_.optimized ? for_inference_.optimized : optimized_graph();
    const bool is_optimized = graph.has_value();
    cached = std::make_unique<Runner>(is_optimized ? std::move(*graph) : source_, is_optimized, device_);
    if (optimized) {
      for_inference_ = {};
      release_cached_memory();  // The optimizer's temporary tensors are not the sizes that runs will need.
    }
  }
  return *cached;
}

std::optional<Graph> Compiled::optimized_graph() const {
  const DispatchGuard on_the_cpu(dispatch_state().on_device(Device()));
  try {
    if (for_inference_.in_float32) return optimized_copy(*for_inference_.in_float32, device_, /*round=*/true);
    return optimized_copy(source_, device_);
  } catch (const Undecided&) {  // A pass needed a constant, such as a `dim`, that depends on the inputs.
    return std::nullopt;
  }
}

const Runner& Compiled::inference() {
  if (const Runner* ready = ready_inference_.load(std::memory_order_acquire)) return *ready;
  const Runner& made = runner(inference_, optimized_);
  ready_inference_.store(&made, std::memory_order_release);
  return made;
}

std::shared_ptr<Training> Compiled::training(const std::vector<bool>& tracked) {
  const std::lock_guard lock(mutex_);
  const double memory_budget = dispatch_state().memory_budget;
  const std::pair key(tracked, memory_budget);
  if (const auto found = trainings_.find(key); found != trainings_.end()) return found->second;
  const Span span(profiler::Kind::compilation, "taper::differentiate");
  const DispatchGuard on_the_cpu(dispatch_state().on_device(Device()));
  std::shared_ptr<Training> compiled;
  try {
    if (std::optional<Joint> joint = differentiate(source_, tracked)) {
      Halves halves = partition(*joint, memory_budget);
      compiled = std::make_shared<Training>(source_, std::move(*joint), std::move(halves), device_,
                                            memory_budget < 1);
      if (compiled->is_frugal) compiled->drop_joint_graph(tracked);
    }
  } catch (const Undecided&) {  // NOLINT(bugprone-empty-catch): autograd then records the graph as it runs.
  }
  trainings_[key] = compiled;
  return compiled;
}

bool Compiled::has_higher_derivatives() {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(
      trainings_, [](const auto& entry) { return entry.second && entry.second->has_higher_derivatives; });
}

Values Compiled::run(std::span<const Value> inputs, const OutputReadyCallback* on_ready) {
  if (is_under_transform(inputs)) return runner(unoptimized_, false).run(inputs);
  if (!dispatch_state().grad_enabled || !is_tracked(inputs)) return inference().run(inputs, on_ready);
  if constexpr (!kHasTraining) fail_not_built("training");
  std::vector<bool> tracked;
  std::vector<Edge> edges;
  edges.reserve(inputs.size());
  for (const Value& input : inputs) {
    tracked.push_back(input.is<Tensor>() && is_tracked(input.get<Tensor>()));
    if (tracked.back()) edges.push_back(edge_of(input.get<Tensor>()));
  }
  // A mode must see each operator call, and anomaly detection must be able to name the one at fault.
  const bool can_compile = optimized_ && !dispatch_state().mode && !autograd::is_anomaly_enabled();
  const std::shared_ptr<Training> training = can_compile ? this->training(tracked) : nullptr;
  latest_saved_bytes() = training ? training->saved_bytes : -1;
  if (!training) return runner(unoptimized_, false).run(inputs);

  const Joint& joint = training->joint;
  const auto step = joint.tangents.empty()
                        ? nullptr
                        : make_backward_node<CompiledBackward>(training, inputs, std::move(edges));
  Values outputs;
  {
    const NoGrad no_grad;
    const FrugalScope frugal(training->is_frugal);
    outputs = training->forward.run(inputs);
  }
  training->allow_for(outputs);
  for (size_t i = joint.outputs; i < outputs.size(); ++i) step->save(outputs[i]);
  outputs.resize(joint.outputs);
  for (Value& output : outputs) for_tensors(output, [](Tensor& t) { t = bare(t); });
  TensorList with_gradients;
  for (const size_t i : joint.tangents) {
    const Tensor& result = with_gradients.emplace_back(outputs[i].get<Tensor>());
    set_history(result, {step, step->outputs.size()});
    step->outputs.push_back(outline(result));
  }
  link_shared_results(inputs, with_gradients);
  return outputs;
}

}  // namespace taper::detail
