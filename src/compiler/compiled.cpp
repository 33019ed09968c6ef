#include "compiler/compiled.h"

#include <taper/autograd.h>
#include <taper/ops.h>
#include "base/optional_parts.h"

#include "autograd/saved.h"
#include "autograd/shared_results.h"
#include "compiler/autodiff/differentiate.h"
#include "compiler/lowering.h"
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

std::unordered_set<const Storage*> constants_of(const Graph& graph) {
  std::unordered_set<const Storage*> found;
  const auto add = [&](const Values& values) {
    for (const Value& value : values)
      for_tensors(value, [&](const Tensor& t) { found.insert(storage_of(t)); });
  };
  for (const Node& node : graph.nodes) add(node.inputs);
  add(graph.outputs);
  found.erase(nullptr);
  return found;
}

Graph optimized_copy(Graph graph, Device device, bool round = false) {
  optimize(graph, round, device);
  return graph;
}

uint64_t count_writes(const std::unordered_set<const Storage*>& storages) {
  uint64_t total = 0;
  for (const Storage* storage : storages) total += (storage->mirrored ? *storage->mirrored : *storage).writes;
  return total;
}

}  // namespace

// One graph, for one set of tracked inputs.
struct Training {
  Training(Graph graph, Joint whole, Halves halves, Device where)
      : device(where),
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

  int64_t gradient_bytes() const {
    int64_t total = 0;
    for (const Value& grad : backward.outputs)
      for_tensors(grad, [&](const Tensor& t) { total += nbytes(t); });
    return total;
  }

  // From what was saved, or to record the gradients from the inputs themselves.
  Compiled& gradients(const std::vector<bool>& given, const std::vector<bool>& wanted, bool from_inputs) {
    const std::lock_guard lock(mutex);
    std::unique_ptr<Compiled>& found = variants[{given, wanted, from_inputs}];
    if (!found) {
      Graph graph = from_inputs ? joint.graph : backward;
      run_pass(graph, "prune_gradients", [&](Graph& g) { prune_gradients(g, given, wanted); });
      found = std::make_unique<Compiled>(std::move(graph), true, device);
    }
    return *found;
  }

  Device device;
  Graph source;
  Joint joint;
  Runner forward;
  Graph backward;
  int64_t saved_bytes;
  CacheAllowance allowance;  // So that each step finds the last one's memory still mapped.
  // Frozen weights are constants, of the backward half and of the joint graph.
  std::array<std::unordered_set<const Storage*>, 2> constants{constants_of(backward),
                                                              constants_of(joint.graph)};
  std::vector<bool> is_written;  // By input.
  bool is_random;
  Mutex mutex;
  std::map<std::tuple<std::vector<bool>, std::vector<bool>, bool>, std::unique_ptr<Compiled>> variants;
};

namespace {

// Numbers and tensors, as a step keeps them.
class SavedValues {
 public:
  void add(const Value& value) {
    values_.emplace_back(value.is<Tensor>() ? Value() : value,
                         value.is<Tensor>() ? Saved(value.get<Tensor>()) : Saved());
  }

  Values unpack(const std::shared_ptr<Backward>& step) const {
    Values values;
    values.reserve(values_.size() + step->outputs.size());
    for (const auto& [number, tensor] : values_)
      values.push_back(number.is_none() ? Value(tensor.unpack(step)) : number);
    return values;
  }

 private:
  std::vector<std::pair<Value, Saved>> values_;
};

class CompiledBackward : public Backward {
 public:
  CompiledBackward(std::shared_ptr<Training> training, std::span<const Value> given, std::vector<Edge> edges)
      : training_(std::move(training)),
        writes_{count_writes(training_->constants[0]), count_writes(training_->constants[1])} {
    inputs = std::move(edges);
    for (size_t i = 0; i < given.size(); ++i)
      given_.add(training_->is_written[i] ? Value(given[i].get<Tensor>().clone()) : given[i]);
    if (training_->is_random) draws_ = std::make_unique<RandomEngine>(default_engine());
  }

  void save(const Value& value) { saved_.add(value); }

  TensorList apply(TensorList grads, const std::vector<bool>& needs,
                   const std::shared_ptr<Backward>& self) override {
    return apply_early(std::move(grads), needs, self, nullptr);
  }

  // A higher derivative needs the gradients as a function of the inputs. That is the joint graph, which is
  // then compiled in its turn. It also serves outputs that an earlier backward pass did not reach.
  TensorList apply_early(TensorList grads, const std::vector<bool>& needs,
                         const std::shared_ptr<Backward>& self, const OutputReadyCallback* early) override {
    if (is_opened_) return grads;
    check_not_released(!training_, *this);
    const bool from_inputs = dispatch_state().grad_enabled || is_spent_;
    check_constants(false);
    const ThreadScope turn(threads_);
    Values arguments = from_inputs ? given_again(self) : saved_.unpack(self);
    has_more_ = !std::ranges::all_of(grads, &Tensor::defined);
    std::vector<bool> given;
    for (size_t i = 0; i < grads.size(); ++i) {
      given.push_back(grads[i].defined());
      arguments.emplace_back(
          given[i]
              ? std::move(grads[i])
              : zeros({}, outputs[i].dtype(), std::nullopt, training_->device).expand(outputs[i].shape()));
    }
    std::optional<Replay> replay;
    if (from_inputs && draws_) replay.emplace(*draws_);
    TensorList found;
    for (const Value& grad :
         training_->gradients(given, needs, from_inputs).run(arguments, replay ? nullptr : early))
      found.push_back(grad.as<Tensor>());
    return found;
  }

  void release() override {
    saved_ = {};
    is_spent_ = true;
    if (!has_more_) {
      training_.reset();
      given_ = {};
    }
  }

  // The graph runs again on the tape, and this step from then on only hands gradients to that.
  Edge inner_edge(size_t index, const std::shared_ptr<Backward>& self) override {
    if (!is_opened_ && training_ && training_->joint.is_inner[index]) {
      const Eagerly eagerly;
      const DispatchGuard guard(dispatch_state().with_grad(true).with_packer(nullptr));
      const Values arguments = given_again(self);
      std::optional<Replay> replay;
      if (draws_) replay.emplace(*draws_);
      const Values results = Runner(training_->source, false, training_->device).run(arguments);
      inputs.clear();
      for (const size_t i : training_->joint.tangents) inputs.push_back(edge_of(results[i].get<Tensor>()));
      is_opened_ = true;
      has_more_ = false;
      release();
    }
    return is_opened_ ? inputs[index] : Edge();
  }

  std::string name() const override { return "a compiled graph"; }

 private:
  void check_constants(bool of_joint) const {
    check(count_writes(training_->constants[of_joint]) == writes_[of_joint],
          "a frozen weight that the gradient needs was modified by an in-place operation after the call. "
          "Call backward first");
  }

  Values given_again(const std::shared_ptr<Backward>& self) const {
    check_constants(true);
    Values arguments = given_.unpack(self);
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (training_->is_written[i]) arguments[i] = arguments[i].get<Tensor>().clone();
    }
    return arguments;
  }

  std::shared_ptr<Training> training_;
  std::array<uint64_t, 2> writes_;
  SavedValues given_, saved_;
  std::unique_ptr<RandomEngine> draws_;
  int threads_ = ThreadScope::threads();
  bool is_opened_ = false, is_spent_ = false, has_more_ = true;
};

Graph made_ready(Graph graph, bool optimized, Device device) {
  const DispatchGuard guard(dispatch_state().for_internal_work());
  lowering_for(device).prepare_constants(graph, optimized, device);
  return graph;
}

}  // namespace

Runner::Runner(Graph graph, bool optimized, Device device)
    : device_(device),
      interpreter_(made_ready(std::move(graph), optimized, device)),
      executor_(optimized ? std::make_unique<Executor>(interpreter_) : nullptr),
      constants_(constants_of(interpreter_.graph())) {}

Values Runner::run(std::span<const Value> inputs, const OutputReadyCallback* early) const {
  const DispatchGuard where(dispatch_state().on_device(device_));
  Values outputs = executor_ ? executor_->run(inputs, early) : interpreter_.run(inputs);
  std::map<const Storage*, std::shared_ptr<Storage>> copies;
  const auto is_shared = [&](const Storage* storage) {
    const auto lies_there = [&](const Value& v) {
      return v.is<Tensor>() && storage_of(v.get<Tensor>()) == storage;
    };
    return copies.contains(storage) || std::ranges::count_if(outputs, lies_there) > 1;
  };
  for (Value& output : outputs) {
    for_tensors(output, [&](Tensor& t) {
      // A node may have made a result on the CPU, from numbers alone.
      if (!has_host_memory(device_) && !is_meta(t) && has_host_memory(t.device())) t = t.to(device_);
      const Storage* storage = storage_of(t);
      if (storage && !constants_.contains(storage)) return;
      if (!storage || !is_shared(storage)) return void(t = t.clone());
      std::shared_ptr<Storage>& copy = copies[storage];  // Views of one another stay so.
      if (!copy) copy = storage->copy();
      (t = bare(t)).impl_().storage = copy;
    });
  }
  return outputs;
}

const Runner& Compiled::runner(std::unique_ptr<Runner>& kept, bool optimized) {
  const std::lock_guard lock(mutex_);
  if (!kept) {
    const Span span(profiler::Kind::compilation, "taper::optimize");
    std::optional<Graph> graph = !optimized        ? std::nullopt
                                 : stand_in_.ready ? stand_in_.ready
                                                   : optimized_graph();
    const bool is_optimized = graph.has_value();
    kept = std::make_unique<Runner>(is_optimized ? std::move(*graph) : source_, is_optimized, device_);
    if (optimized) stand_in_ = {};
    if (optimized) release_cached_memory();
  }
  return *kept;
}

std::optional<Graph> Compiled::optimized_graph() const {
  const DispatchGuard on_the_cpu(dispatch_state().on_device(Device()));
  try {
    return optimized_copy(stand_in_.rounding ? *stand_in_.rounding : source_, device_,
                          stand_in_.rounding.has_value());
  } catch (const Undecided&) {  // Something that passes read, such as a dimension, depends on the inputs.
    return std::nullopt;
  }
}

const Runner& Compiled::inference() { return runner(inference_, optimized_); }

std::shared_ptr<Training> Compiled::training(const std::vector<bool>& tracked) {
  const std::lock_guard lock(mutex_);
  const double memory_budget = dispatch_state().memory_budget;
  const std::pair key(tracked, memory_budget);
  if (const auto found = trainings_.find(key); found != trainings_.end()) return found->second;
  const Span span(profiler::Kind::compilation, "taper::differentiate");
  const DispatchGuard on_the_cpu(dispatch_state().on_device(Device()));
  try {
    std::optional<Joint> joint = differentiate(source_, tracked);
    if (!joint) return trainings_[key] = nullptr;
    Halves halves = partition(*joint, memory_budget);
    return trainings_[key] =
               std::make_shared<Training>(source_, std::move(*joint), std::move(halves), device_);
  } catch (const Undecided&) {
    return trainings_[key] = nullptr;
  }
}

Values Compiled::run(std::span<const Value> inputs, const OutputReadyCallback* early) {
  if (!dispatch_state().grad_enabled || !is_tracked(inputs)) return inference().run(inputs, early);
  if constexpr (!kHasTraining) fail_not_built("training");
  std::vector<bool> tracked;
  std::vector<Edge> edges;
  for (const Value& input : inputs) {
    tracked.push_back(input.is<Tensor>() && is_tracked(input.get<Tensor>()));
    if (tracked.back()) edges.push_back(edge_of(input.get<Tensor>()));
  }
  // Another mode must see each call, and anomaly detection is to name one.
  const std::shared_ptr<Training> training =
      optimized_ && !dispatch_state().mode && !autograd::is_anomaly_enabled() ? this->training(tracked)
                                                                              : nullptr;
  latest_saved_bytes() = training ? training->saved_bytes : -1;
  if (!training) return runner(plain_, false).run(inputs);

  const Joint& joint = training->joint;
  const auto step =
      joint.tangents.empty() ? nullptr : make_step<CompiledBackward>(training, inputs, std::move(edges));
  Values outputs;
  {
    const NoGrad no_grad;
    outputs = training->forward.run(inputs);
  }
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
