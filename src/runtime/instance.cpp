#include "runtime/instance.h"

#include <unordered_set>

#include "autograd/tape.h"
#include "compiler/compiled.h"
#include "compiler/executor.h"
#include "formats/pickle.h"
#include "formats/pt2.h"
#include "formats/zip.h"
#include "graph/aliases.h"
#include "runtime/modes.h"

namespace taper::detail {
namespace {

using Storages = std::unordered_set<const Storage*>;

// State is any storage that the graph writes, whatever the signature calls it.
Storages find_state(const Exported& model, const Graph& graph) {
  const Aliases aliases(graph);
  Storages state;
  for (size_t i = 0; i < model.weights.size(); ++i) {
    if (aliases.is_written(graph.inputs[i])) state.insert(storage_of(model.weights[i].tensor));
  }
  return state;
}

// The graph with its weights as constants, but for those that may change: state, what is being trained or has
// a substitute, and what someone else may write. Which they are never depends on earlier calls, so that a
// resumed run rounds as the original did.
class Executable {
 public:
  Executable(const Exported& model, Graph graph, const Storages& state, const TensorList& weights,
             const TensorList& substitutes, bool optimized) {
    const Storages written = find_state(model, graph);
    writes_weights_ = !written.empty();
    Values constants(graph.symbol_count());
    Values inputs;
    for (size_t i = 0; i < weights.size(); ++i) {
      const Storage* storage = storage_of(model.weights[i].tensor);
      const bool is_state = state.contains(storage) || written.contains(storage);
      const Role role = is_state ? Role::state : role_of(weights, substitutes, i);
      roles_.push_back(role);
      if (role == Role::fixed && optimized) stamps_.emplace_back(storage, storage->stamp());
      if (role == Role::fixed && !(optimized && storage->is_lent())) {
        constants[symbol_of(graph.inputs[i])] = model.weights[i].tensor;
      } else {
        variable_weights_.push_back(i);
        inputs.push_back(graph.inputs[i]);
      }
    }
    graph.inputs.erase(graph.inputs.begin(), graph.inputs.begin() + std::ssize(weights));
    graph.inputs.insert(graph.inputs.begin(), inputs.begin(), inputs.end());
    for (Node& node : graph.nodes) substitute_all(node.inputs, constants);
    substitute_all(graph.outputs, constants);
    compiled_.emplace(std::move(graph), optimized);
  }

  // False once a weight that was folded or packed may have changed.
  bool is_current() const {
    return std::ranges::all_of(stamps_,
                               [](const auto& entry) { return entry.first->stamp() == entry.second; });
  }

  bool suits(const TensorList& weights, const TensorList& substitutes) const {
    for (size_t i = 0; i < roles_.size(); ++i) {
      if (roles_[i] != Role::state && roles_[i] != role_of(weights, substitutes, i)) return false;
    }
    return true;
  }

  bool writes_weights() const { return writes_weights_; }
  Compiled& compiled() { return *compiled_; }

  Values run(const TensorList& weights, const TensorList& substitutes, Values inputs) {
    inputs.insert(inputs.begin(), variable_weights_.size(), Value());
    const std::span given(inputs.data(), variable_weights_.size());
    for (size_t next = 0; const size_t i : variable_weights_) {
      const Tensor& t = is_given(substitutes, i) ? substitutes[i] : weights[i];
      // A history that a write gives to state ends with the call.
      given[next++] = roles_[i] == Role::state && !is_tracked(t) ? bare(t) : t;
    }
    Values outputs = compiled_->run(inputs);
    // A result must stay as it is after later calls, and a write to it must not change the program.
    for (Value& output : outputs) {
      for_tensors(output, [&](Tensor& t) {
        const auto shares = [&](const Value& weight) {
          return storage_of(weight.get<Tensor>()) == storage_of(t);
        };
        if (std::ranges::any_of(given, shares)) t = t.clone();
      });
    }
    return outputs;
  }

 private:
  enum class Role : uint8_t { fixed, variable, state };

  static bool is_given(const TensorList& substitutes, size_t i) {
    return !substitutes.empty() && substitutes[i].defined();
  }

  static Role role_of(const TensorList& weights, const TensorList& substitutes, size_t i) {
    return is_tracked(weights[i]) || is_given(substitutes, i) ? Role::variable : Role::fixed;
  }

  std::vector<Role> roles_;
  std::vector<std::pair<const Storage*, uint64_t>> stamps_;
  std::vector<size_t> variable_weights_;
  bool writes_weights_;
  std::optional<Compiled> compiled_;
};

// Enough for both modes, each with and without substitutes.
constexpr size_t kMostExecutables = 4;

}  // namespace

struct Instance::Shared {
  std::shared_ptr<Executable> current(bool training, const TensorList& weights,
                                      const TensorList& substitutes) {
    const std::lock_guard lock(mutex);
    for (const auto& [mode, executable] : executables) {
      if (mode == training && executable->suits(weights, substitutes) && executable->is_current())
        return executable;
    }
    // The old packed weights go first. Those of weights that are now trained will never serve again.
    std::erase_if(executables, [&](const auto& entry) {
      return !entry.second->is_current() || (substitutes.empty() && entry.first == training);
    });
    if (executables.size() == kMostExecutables) executables.erase(executables.begin());
    const auto made = std::make_shared<Executable>(
        model, training == model.is_training ? model.graph : in_other_mode(model), state, weights,
        substitutes, optimize);
    return executables.emplace_back(training, made).second;
  }

  Exported model;
  std::string path;
  bool optimize = true;
  Storages state;
  std::atomic<bool> has_warned = false;
  Mutex mutex;
  std::vector<std::pair<bool, std::shared_ptr<Executable>>> executables;
};

Exported read_exported(const std::string& path, const LoadOptions& options) {
  return about(path, [&] { return read_pt2(read_file(path, options.mmap), options.model, options.verify); });
}

Program load_bytes(const Bytes& bytes, const std::string& name, const LoadOptions& options) {
  return about(name, [&] {
    const Turn turn(checked_threads(options.threads, 0));
    Exported model = read_pt2(bytes, options.model, options.verify);
    check_has_checksums(!options.verify || !model.lacks_checksums);
    return Program(std::make_shared<Instance>(std::move(model), name, options));
  });
}

Instance::Instance(Exported model, const std::string& path, const LoadOptions& options)
    : threads(options.threads), shared_(std::make_shared<Shared>()), is_training_(model.is_training) {
  shared_->model = std::move(model);
  shared_->path = path;
  shared_->optimize = options.optimize;
  const std::set<std::string>& missing = shared_->model.missing_operators;
  const bool is_for_gpu =
      std::ranges::any_of(std::array{"cudnn", "miopen", "flash_attention", "efficient_attention"},
                          [&](const char* word) { return join(missing).find(word) != std::string::npos; });
  check(missing.empty(), "the model needs {} that Taper does not have: {}{}",
        missing.size() == 1 ? "an operator" : format("{} operators", missing.size()), join(missing),
        is_for_gpu ? ". Export it on the CPU, or without run_decompositions()" : "");
  shared_->state = find_state(shared_->model, shared_->model.graph);
  for (const Weight& weight : shared_->model.weights) weights_.push_back(bare(weight.tensor));
  copy_state(TensorList(weights_));
  track(false);
  if (options.device.is_meta()) {
    for (const Tensor& t : weights_)
      (stand_ins_.emplace_back(outline(t))).impl_().tracking = t.impl_().tracking;
  } else {
    shared_->current(is_training_, weights_, {})->compiled().inference();
  }
}

Instance::Instance(const Instance& other)
    : threads(other.threads.load()),
      shared_(other.shared_),
      weights_(other.weights_),
      stand_ins_(other.stand_ins_),
      is_training_(other.is_training()) {
  const std::lock_guard lock(other.state_mutex_);
  copy_state(other.weights_);
  track(true);
}

Instance::~Instance() = default;

// Whole storages are copied, so that views of one stay views of one.
void Instance::copy_state(const TensorList& from) {
  std::map<const Storage*, std::shared_ptr<Storage>> copies;
  for (size_t i = 0; i < from.size(); ++i) {
    if (!shared_->state.contains(storage_of(model().weights[i].tensor))) continue;
    const Storage& source = *storage_of(from[i]);
    std::shared_ptr<Storage>& copy = copies[&source];
    if (!copy) copy = source.copy();
    weights_[i] = make_view(Geometry(from[i]));
    weights_[i].impl_().storage = copy;
  }
}

// Tied weights are one leaf.
void Instance::track(bool state_only) {
  std::map<std::string, std::shared_ptr<Tracking>> leaves;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const Tensor& t = weights_[i];
    if (state_only && t.impl_().tracking) continue;
    variable_of(t).anchored = true;
    if (t.numel() > 0) t.impl_().tracking = leaves.try_emplace(view_key(t), t.impl_().tracking).first->second;
  }
  handles_.resize(weights_.size());
}

// Changing a handle's shape in place cannot change the program's.
Tensor Instance::handle(size_t index) const {
  const std::lock_guard lock(shared_->mutex);
  const Tensor& weight = (stand_ins_.empty() ? weights_ : stand_ins_)[index];
  Tensor& handle = handles_[index];
  if (!handle.defined() || (stand_ins_.empty() && view_key(handle) != view_key(weight))) {
    (handle = bare(weight)).impl_().tracking = weight.impl_().tracking;
    handle.impl_().is_parameter = model().weights[index].kind == Weight::Kind::parameter;
  }
  return handle;
}

std::string Instance::set_training(bool training) {
  return about(path(), [&] {
    if (training != is_training_ && training != model().is_training)
      in_other_mode(model());  // It may refuse.
    is_training_ = training;
    const std::string caveat = training ? training_caveat(model()) : "";
    return caveat.empty() || shared_->has_warned.exchange(true) ? "" : path() + ": " + caveat;
  });
}

TensorList Instance::substitutes_for(const TensorDict& tensors, bool tie_weights) const {
  TensorList substitutes(weights_.size());
  for (const auto& [name, tensor] : tensors) {
    const auto index = std::ranges::find(model().weights, name, &Weight::name) - model().weights.begin();
    check(index < std::ssize(weights_), "{}: there is no parameter or buffer '{}'", path(), name);
    const Tensor& weight = weights_[index];
    check(tensor.shape() == weight.shape() && tensor.dtype() == weight.dtype() &&
              (!is_meta(tensor) || !stand_ins_.empty()),
          "{}: '{}' must hold {} of shape {}, not {} of shape {}", path(), name, weight.dtype(),
          weight.shape(), tensor.dtype(), tensor.shape());
    for (size_t i = 0; i < weights_.size(); ++i) {
      if (weights_[i].impl_().tracking != weight.impl_().tracking) continue;
      check(tie_weights || std::cmp_equal(i, index),
            "{}: '{}' and '{}' were exported as one weight, and cannot be untied", path(), name,
            model().weights[i].name);
      check(!substitutes[i].defined() || is_same(substitutes[i], tensor),
            "{}: '{}' is tied to a weight that was given another value", path(), name);
      substitutes[i] = tensor;
    }
  }
  return substitutes;
}

void Instance::save(const std::string& path) const {
  about(path, [&] {
    check(path.ends_with(".pt2"), "the name must end in .pt2");
    const std::lock_guard lock(state_mutex_);
    AtomicFile file(path);
    write_pt2(model(), weights_, file);
    file.commit();
  });
}

void Instance::reset() {
  const std::lock_guard lock(state_mutex_);
  Storages done;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const Storage* loaded = storage_of(model().weights[i].tensor);
    if (!shared_->state.contains(loaded) || !done.insert(loaded).second) continue;
    note_write(weights_[i].impl_().storage);
    std::copy_n(loaded->data, loaded->size, storage_of(weights_[i])->data);
  }
}

Values Instance::run(Values leaves, const TensorList& substitutes) {
  const Eagerly eagerly;
  return about(path(), [&] {
    const DefaultFloats floats;
    const Signature& signature = model().signature;
    signature.check_inputs(leaves);
    for (size_t i = leaves.size(); i-- > 0;) {
      if (signature.inputs[i].is_constant) leaves.erase(leaves.begin() + static_cast<ptrdiff_t>(i));
    }
    const auto has_no_data = [](const Value& v) { return v.is<Tensor>() && is_meta(v.get<Tensor>()); };
    if (!stand_ins_.empty() || std::ranges::any_of(leaves, has_no_data))
      return run_on_shapes(std::move(leaves), substitutes);
    std::unique_lock lock(state_mutex_, std::defer_lock);
    const std::shared_ptr<Executable> executable = shared_->current(is_training_, weights_, substitutes);
    if (executable->writes_weights()) lock.lock();
    const Turn turn(threads);
    return executable->run(weights_, substitutes, std::move(leaves));
  });
}

// Weights that have data keep it, and their gradients too: only their outlines take part.
Values Instance::run_on_shapes(Values inputs, const TensorList& substitutes) const {
  Values all;
  for (size_t i = 0; i < weights_.size(); ++i)
    all.emplace_back(!substitutes.empty() && substitutes[i].defined() ? substitutes[i]
                     : stand_ins_.empty()                             ? weights_[i]
                                                                      : stand_ins_[i]);
  all.insert(all.end(), inputs.begin(), inputs.end());
  for (Value& value : all)
    for_tensors(value, [](Tensor& t) { t = is_meta(t) ? t : outline(t).requires_grad_(is_tracked(t)); });
  const Scoped without_data(shapes_only, true);
  return Interpreter(is_training_ == model().is_training ? model().graph : in_other_mode(model())).run(all);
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
         about("the sample inputs", [&] { return read_torch_file(model().sample_inputs).leaves; })) {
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
  return about(path(), [&] {
    return summarize_plans(
        shared_->current(is_training_, weights_, {})->compiled().inference().interpreter());
  });
}

}  // namespace taper::detail
