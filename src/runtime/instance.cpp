#include "runtime/instance.h"

#include <unordered_set>

#include "compiler/executor.h"
#include "compiler/passes.h"
#include "formats/pickle.h"
#include "formats/pt2.h"
#include "graph/aliases.h"

namespace taper::detail {
namespace {

using Storages = std::unordered_set<const Storage*>;

// State is any storage that the graph writes, whatever the signature calls it.
Storages find_state(const Exported& model) {
  const Aliases aliases(model.graph);
  Storages state;
  for (size_t i = 0; i < model.weights.size(); ++i) {
    if (aliases.is_written(model.graph.inputs[i])) state.insert(storage_of(model.weights[i].tensor));
  }
  return state;
}

// The graph with all weights as constants, but for state and for those that someone else may write.
class Executable {
 public:
  Executable(const Exported& model, const Storages& state, bool optimized)
      : interpreter_(prepare(model, state, optimized)),
        executor_(optimized ? std::make_unique<Executor>(interpreter_) : nullptr) {
    const Graph& graph = interpreter_.graph();
    const auto hold = [&](const Values& values) {
      for (const Value& value : values)
        for_tensors(value, [&](const Tensor& t) { constants_.insert(storage_of(t)); });
    };
    for (const Node& node : graph.nodes) hold(node.inputs);
    hold(graph.outputs);
  }

  // False once a weight that was folded or packed may have changed.
  bool is_current() const {
    return std::ranges::all_of(stamps_,
                               [](const auto& entry) { return entry.first->stamp() == entry.second; });
  }
  const Interpreter& interpreter() const { return interpreter_; }

  Values run(const TensorList& weights, Values inputs) const {
    inputs.insert(inputs.begin(), variable_weights_.size(), Value());
    for (size_t i = 0; i < variable_weights_.size(); ++i) inputs[i] = weights[variable_weights_[i]];
    Values outputs = executor_ ? executor_->run(inputs) : interpreter_.run(inputs);
    // A result must stay as it is after later calls, and a write to it must not change the program.
    for (Value& output : outputs) {
      for_tensors(output, [&](Tensor& t) {
        const auto shares = [&](size_t i) { return storage_of(weights[i]) == storage_of(t); };
        if (constants_.contains(storage_of(t)) || std::ranges::any_of(variable_weights_, shares))
          t = t.clone();
      });
    }
    return outputs;
  }

 private:
  Graph prepare(const Exported& model, const Storages& state, bool optimized) {
    Graph graph = model.graph;
    Values constants(graph.symbol_count());
    Values inputs;
    for (size_t i = 0; i < graph.inputs.size(); ++i) {
      const Storage* storage = i < model.weights.size() ? storage_of(model.weights[i].tensor) : nullptr;
      const bool is_fixed = storage && !state.contains(storage);
      if (is_fixed && optimized) stamps_.emplace_back(storage, storage->stamp());
      if (is_fixed && !(optimized && storage->is_lent())) {
        constants[symbol_of(graph.inputs[i])] = model.weights[i].tensor;
        continue;
      }
      if (storage) variable_weights_.push_back(i);
      inputs.push_back(graph.inputs[i]);
    }
    graph.inputs = std::move(inputs);
    for (Node& node : graph.nodes) substitute_all(node.inputs, constants);
    substitute_all(graph.outputs, constants);
    if (optimized) optimize(graph);
    return graph;
  }

  std::vector<std::pair<const Storage*, uint64_t>> stamps_;
  std::vector<size_t> variable_weights_;
  Storages constants_;
  Interpreter interpreter_;
  std::unique_ptr<Executor> executor_;
};

}  // namespace

struct Instance::Shared {
  std::shared_ptr<const Executable> current() {
    const std::lock_guard lock(mutex);
    if (!executable || !executable->is_current()) {
      executable.reset();  // Frees the old packed weights first.
      executable = std::make_shared<const Executable>(model, state, optimize);
      release_cached_memory();
    }
    return executable;
  }

  Exported model;
  std::string path;
  bool optimize = true;
  Storages state;
  std::mutex mutex;
  std::shared_ptr<const Executable> executable;
};

Exported read_exported(const std::string& path, const LoadOptions& options) {
  return about(path, [&] {
    check(!options.device.is_meta(), "a program cannot be loaded onto the meta device");
    return read_pt2(read_file(path, options.mmap), options.model);
  });
}

Instance::Instance(Exported model, std::string path, bool optimize) : shared_(std::make_shared<Shared>()) {
  shared_->model = std::move(model);
  shared_->path = std::move(path);
  shared_->optimize = optimize;
  about(shared_->path, [&] {
    const std::set<std::string>& missing = shared_->model.missing_operators;
    check(missing.empty(), "the model needs {} that Taper does not have: {}",
          missing.size() == 1 ? "an operator" : format("{} operators", missing.size()), join(missing));
    shared_->state = find_state(shared_->model);
    for (const Weight& weight : shared_->model.weights) weights_.push_back(weight.tensor);
    copy_state(TensorList(weights_));
    shared_->current();
  });
}

Instance::Instance(const Instance& other) : shared_(other.shared_), weights_(other.weights_) {
  const std::lock_guard lock(other.turn_);
  copy_state(other.weights_);
}

Instance::~Instance() = default;

// Whole storages are copied, so that views of one stay views of one.
void Instance::copy_state(const TensorList& from) {
  std::map<const Storage*, std::shared_ptr<Storage>> copies;
  for (size_t i = 0; i < from.size(); ++i) {
    if (!shared_->state.contains(storage_of(model().weights[i].tensor))) continue;
    const Storage& source = *storage_of(from[i]);
    std::shared_ptr<Storage>& copy = copies[&source];
    if (!copy) std::copy_n(source.data, source.size, (copy = std::make_shared<Storage>(source.size))->data);
    weights_[i] = make_view(Geometry(from[i]));
    weights_[i].impl_().storage = copy;
  }
}

void Instance::reset() {
  const std::lock_guard lock(turn_);
  Storages done;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const Storage* loaded = storage_of(model().weights[i].tensor);
    if (shared_->state.contains(loaded) && done.insert(loaded).second)
      std::copy_n(loaded->data, loaded->size, storage_of(weights_[i])->data);
  }
}

Values Instance::run(Values leaves) {
  return about(path(), [&] {
    const Signature& signature = model().signature;
    signature.check_inputs(leaves);
    for (size_t i = leaves.size(); i-- > 0;) {
      if (signature.inputs[i].is_constant) leaves.erase(leaves.begin() + static_cast<ptrdiff_t>(i));
    }
    std::unique_lock turn(turn_, std::defer_lock);
    if (!shared_->state.empty()) turn.lock();
    return shared_->current()->run(weights_, std::move(leaves));
  });
}

Values Instance::leaves_for(const TensorList& inputs) const {
  const Signature& signature = model().signature;
  if (std::ssize(inputs) != std::ranges::count(signature.inputs, false, &Signature::Input::is_constant)) {
    const std::vector<std::string> names = signature.input_names();
    fail_type("{}: the model takes {} inputs ({}), but was given {}", path(), names.size(), join(names),
              inputs.size());
  }
  Values leaves;
  leaves.reserve(signature.inputs.size());
  for (auto next = inputs.begin(); const Signature::Input& input : signature.inputs) {
    if (input.is_constant) {
      leaves.push_back(input.example);
      continue;
    }
    const Tensor& given = *next++;
    leaves.push_back(input.example.is<Scalar>() && given.defined() && given.numel() == 1 ? Value(given.item())
                                                                                         : Value(given));
  }
  return leaves;
}

Values Instance::leaves_for(const TensorDict& inputs) const {
  const std::vector<std::string> names = model().signature.input_names();
  for (const auto& [name, tensor] : inputs) {
    if (std::ranges::count(names, name) == 0)
      fail_type("{}: the model has no input '{}'. Its inputs are: {}", path(), name, join(names));
  }
  TensorList ordered;
  for (const std::string& name : names) {
    if (!inputs.contains(name))
      fail_type("{}: input '{}' is missing. The inputs are: {}", path(), name, join(names));
    ordered.push_back(inputs.at(name));
  }
  return leaves_for(ordered);
}

Values Instance::sample_leaves() const {
  return about(path(), [&] {
    const std::vector<Signature::Input>& inputs = model().signature.inputs;
    check(inputs.empty() || model().sample_inputs.size > 0,
          "the archive holds no sample inputs, so inputs must be given");
    Values leaves;
    if (inputs.empty()) return leaves;
    for (const auto& [name, value] :
         about("the sample inputs", [&] { return read_torch_file(model().sample_inputs); })) {
      leaves.push_back(value.is<Tensor>() ? Value(value.get<Tensor>().clone()) : value);
    }
    check(leaves.size() == inputs.size(),
          "the archive's sample inputs do not match its signature, so inputs must be given");
    for (size_t i = 0; i < inputs.size(); ++i)
      leaves[i] = inputs[i].is_constant ? inputs[i].example : leaves[i];
    return leaves;
  });
}

const std::string& Instance::path() const { return shared_->path; }
const Exported& Instance::model() const { return shared_->model; }
PlanSummary Instance::plan() const {
  return about(path(), [&] { return summarize_plans(shared_->current()->interpreter()); });
}

}  // namespace taper::detail
