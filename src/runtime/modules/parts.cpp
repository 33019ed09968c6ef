#include "runtime/modules/parts.h"

#include "autograd/tape.h"
#include "base/scoped.h"
#include "core/dispatch/autocast.h"
#include "runtime/editing.h"
#include "runtime/inputs.h"
#include "runtime/modes.h"
#include "runtime/modules/flatten.h"
#include "runtime/modules/paths.h"
#include "runtime/modules/retrace.h"
#include "runtime/modules/tracing.h"

namespace taper::detail {
namespace {

// Each route may hold packed weights. These are enough for both modes, each with and without hooks.
constexpr size_t kMaxRoutesOfScope = 4;

// The call that this thread's innermost route has handed to a front end. If the front end then runs the same
// module as a part, that is this call of it.
struct PendingCall {
  const Parts* parts;
  const LiveCall& call;
};
const PendingCall*& pending_call() {
  static constinit thread_local const PendingCall* pending = nullptr;
  return pending;
}

class CallCount {
 public:
  explicit CallCount(std::atomic<int>& count) : count_(count) { ++count_; }
  CallCount(const CallCount&) = delete;
  CallCount& operator=(const CallCount&) = delete;
  ~CallCount() { --count_; }

 private:
  std::atomic<int>& count_;
};

// A trace must go on recording, and any other deferring mode must end before a graph runs.
class RunScope {
 public:
  explicit RunScope(std::atomic<int>& calls) : count_(calls) {
    if (!is_tracing()) eagerly_ = std::make_unique<EagerScope>();
  }

 private:
  CallCount count_;
  std::unique_ptr<EagerScope> eagerly_;
};

std::string route_key(const Changes& changes) {
  std::string key = changes.modes.training ? "training" : "eval";
  for (const std::string& path : changes.modes.in_other_mode) key.append(" ").append(path);
  for (const auto& [path, live] : changes.live) key.append(live.module ? "\n" : "\n-").append(path);
  return key;
}

// An export that has lost a part of training mode still has that of a plain layer, such as dropout.
void check_modes(const ModuleTree& tree, const std::string& scope, const Modes& modes) {
  const auto trains_more_than_a_layer = [&](const std::string& path) {
    return modes.of(path) && !tree.modules[*tree.find(path)].is_leaf_layer();
  };
  check_mode(tree.model, trains_more_than_a_layer(scope) ||
                             std::ranges::any_of(modes.in_other_mode, trains_more_than_a_layer));
}

}  // namespace

Parts& Parts::of(ProgramSession& session) {
  if (!session.parts()) session.set_parts(std::make_unique<Parts>(session));
  return static_cast<Parts&>(*session.parts());
}

Parts::Parts(ProgramSession& session) : session_(session) {}

const ModuleTree& Parts::tree() {
  const std::lock_guard lock(mutex_);
  if (!tree_) {
    const DispatchGuard guard(dispatch_state().for_internal_work());
    tree_ =
        with_error_context(session_.path(), [&] { return std::make_unique<ModuleTree>(session_.model()); });
  }
  return *tree_;
}

void Parts::set_saved_modes(std::set<std::string> in_other_mode) {
  const ModuleTree& modules = tree();
  std::erase_if(in_other_mode, [&](const std::string& path) { return modules.find(path).value_or(0) == 0; });
  const std::lock_guard lock(mutex_);
  in_other_mode_ = std::move(in_other_mode);
}

bool Parts::starts_training(size_t module) {
  const std::string& path = tree().modules[module].path;
  const std::lock_guard lock(mutex_);
  return session_.is_training() != in_other_mode_.contains(path);
}

void Parts::set_front(std::shared_ptr<Front> front) {
  const std::lock_guard lock(mutex_);
  front_.swap(front);
  in_other_mode_.clear();
}

std::shared_ptr<Front> Parts::front() const {
  const std::lock_guard lock(mutex_);
  return front_;
}

std::optional<FrontTree> Parts::describe() const {
  const std::shared_ptr<Front> present = front();
  return present ? present->describe() : std::nullopt;
}

Changes Parts::changes_in(size_t scope, const FrontModule& module) {
  const ModuleTree& modules = tree();
  return with_error_context(session_.path(), [&] {
    Changes changes = find_changes(modules, scope, module, session_.own_weights().without_values());
    for (const auto& [path, replacement] : changes.untraced) {
      check(last_name(front()->type_of(*replacement)) == "Identity",
            "'{}' left no trace in the exported graph, so nothing tells where its replacement would run. It "
            "returned its argument, or was never called. Replace a module next to it by an nn.Sequential of "
            "both",
            path);
    }
    return changes;
  });
}

Changes Parts::changes_in(const std::optional<FrontTree>& whole) {
  if (whole) return changes_in(0, whole->root);
  const std::lock_guard lock(mutex_);
  return {.modes = {session_.is_training(), in_other_mode_}};
}

std::shared_ptr<const Route> Parts::route_for(const Scope& scope, const Changes& changes) {
  const ModuleTree& modules = tree();
  const std::string key = route_key(changes);
  const std::lock_guard lock(mutex_);
  std::list<CachedRoute>& routes = routes_[scope];
  if (const auto found = std::ranges::find(routes, key, &CachedRoute::key); found != routes.end()) {
    routes.splice(routes.begin(), routes, found);
    return routes.front().route;
  }
  const DispatchGuard guard(dispatch_state().for_internal_work());
  check_modes(modules, scope.path, changes.modes);
  const std::unique_ptr<CallGraph> source = graph_in_modes(modules.model, changes.modes);
  const std::vector<size_t>& calls = source->calls_of(scope.path);
  if (!scope.path.empty() && calls.empty()) return nullptr;
  const int32_t call =
      calls.empty() ? -1 : static_cast<int32_t>(calls[std::min(scope.occurrence, calls.size() - 1)]);
  auto route = std::make_shared<const Route>(modules, *source, call, changes);
  if (routes.size() == kMaxRoutesOfScope) routes.pop_back();
  return routes.emplace_front(key, std::move(route)).route;
}

void Parts::check_weights(const Route& route, const Changes& changes, const Values& user_inputs) {
  const Exported& model = session_.model();
  for (const size_t i : changes.absent) {
    check(!route.reads_weight(i), "the exported graph reads '{}', which the program no longer has",
          model.weights[i].name);
  }
  if (!dispatch_state().grad_enabled) return;
  const auto is_trained_in_place_of = [&](const std::string& weight) {
    return std::ranges::any_of(changes.live, [&](const auto& entry) {
      const auto& [path, live] = entry;
      const auto is_trained = [](const Weight& own) { return is_tracked(own.tensor); };
      return live.module && is_within(weight, path) &&
             std::ranges::any_of(named_weights_of(*live.module), is_trained);
    });
  };
  const TensorList& weights = session_.own_weights().without_values();
  check_gradients(model, changes.modes.training, [&](size_t i) {
    if (i >= weights.size())
      return !user_inputs.empty() && is_tracked(std::span(&user_inputs[i - weights.size()], 1));
    if (!route.reads_weight(i)) return is_trained_in_place_of(model.weights[i].name);
    return is_tracked(has_substitute(changes.substitutes, i) ? changes.substitutes[i] : weights[i]);
  });
}

Values Parts::run_route(const Route& route, const Changes& changes, Values inputs) {
  const DefaultFloats floats;
  const Device device = session_.shared().device;
  const std::optional<DType> autocast = AutocastBlocks::current().on(device);
  const std::optional<DType> precision = autocast || is_tracing() ? autocast : session_.model().precision;
  const RunContext context{session_, changes.substitutes, {changes.modes.training, precision, device}};
  const auto has_data = [](const Value& value) {
    return !value.is<Tensor>() || !is_meta(value.get<Tensor>());
  };
  std::optional<StagedInputs> staged;
  if (std::ranges::all_of(inputs, has_data)) staged.emplace(inputs, device);
  const std::shared_ptr<Front> caller = front();
  Values outputs = route.run(context, inputs, [&](const LiveCall& call) {
    const PendingCall pending{this, call};
    const Scoped is_pending(pending_call(), &pending);
    const DispatchGuard restores_autocast(dispatch_state());
    if (precision && !autocast) AutocastBlocks{precision, precision}.enter();
    return caller->call(*changes.live.at(call.path).module, call.arguments);
  });
  if (staged) staged->send_back();
  return outputs;
}

Values Parts::run_chain(const FrontModule& sequential, TensorList values) const {
  const std::shared_ptr<Front> caller = front();
  for (const FrontModule& child : sequential.children) values = caller->call(child, values);
  return {values.begin(), values.end()};
}

// A new first layer may take an input of other fixed sizes, such as an image with one channel.
void Parts::check_inputs(const Route& route, const Changes& changes, const Values& leaves) {
  const Signature& signature = signature_in_mode(session_.model(), changes.modes.training);
  std::map<size_t, Shape> shapes;
  size_t position = 0;
  for (size_t i = 0; i < std::min(leaves.size(), signature.inputs.size()); ++i) {
    const Signature::Input& input = signature.inputs[i];
    if (input.is_constant) continue;
    const size_t graph_input = position++;
    if (!input.example.is<Tensor>() || !leaves[i].is<Tensor>()) continue;
    const auto& example = input.example.get<Tensor>();
    const auto& given = leaves[i].get<Tensor>();
    if (given.dim() != example.dim() || conforms_to(given, example) ||
        !route.may_resize(graph_input, changes))
      continue;
    Shape& shape = shapes[i] = given.shape();
    for (int64_t d = 0; d < example.dim(); ++d) {
      if (input.sizes[d]) shape[d] = example.size(d);
    }
  }
  if (shapes.empty())
    signature.check_inputs(leaves);
  else
    with_input_shapes(signature, shapes).check_inputs(leaves);
  const std::lock_guard lock(mutex_);
  input_shapes_ = std::move(shapes);
}

Values Parts::run_changed(Changes changes, Values leaves, const TensorList& substitutes) {
  if (!changes.any() && !is_tracing())
    return session_.run_model(std::move(leaves), substitutes, changes.modes.training);
  const Span span(profiler::Kind::program, session_.path());
  const std::shared_ptr<const Route> route = with_error_context(session_.path(), [&] {
    std::shared_ptr<const Route> found = route_for({}, changes);
    for (size_t i = 0; i < substitutes.size(); ++i) {
      if (!substitutes[i].defined()) continue;
      check(
          found->reads_weight(i) || changes.live.empty(),
          "'{}' belongs to a module that was replaced or hooked. Give functional_call get_submodule(\"\") in "
          "place of the program",
          session_.model().weights[i].name);
      changes.substitutes.resize(substitutes.size());
      changes.substitutes[i] = substitutes[i];
    }
    leaves = completed_leaves(session_, std::move(leaves));
    check_inputs(*found, changes, leaves);
    remove_constant_inputs(session_.model().signature, leaves);
    check_weights(*found, changes, leaves);
    return found;
  });
  return run_route(*route, changes, std::move(leaves));
}

Values Parts::run_root(const FrontModule& root, Values leaves, const TensorList& substitutes) {
  const RunScope scope(calls_in_progress_);
  Changes changes = changes_in(0, root);
  if (!changes.is_chained) return run_changed(std::move(changes), std::move(leaves), substitutes);
  check(substitutes.empty(), "{}: give functional_call get_submodule(\"\") in place of the program",
        session_.path());
  remove_constant_inputs(session_.model().signature, leaves);
  Values results = run_chain(root, as_tensors(leaves));
  return results.size() == session_.signature().output_names.size() ? results : Values{as_tensors(results)};
}

Values Parts::run(Values leaves, const TensorList& substitutes, bool training) {
  const RunScope scope(calls_in_progress_);
  std::optional<FrontTree> whole = describe();
  if (!whole) {
    Changes changes = changes_in(whole);
    if (training != changes.modes.training) changes.modes = {training};
    return run_changed(std::move(changes), std::move(leaves), substitutes);
  }
  if (whole->root.training == training) return run_root(whole->root, std::move(leaves), substitutes);
  const std::shared_ptr<Front> caller = front();
  const ModeScope in_mode(*caller, whole->root, training);
  return run_root(caller->describe()->root, std::move(leaves), substitutes);
}

// Returns the call of the module that takes such arguments, or else its first.
Parts::Scope Parts::scope_for(size_t module, const TensorList& arguments) {
  const auto [source, first] = tree().first_call_of(module);
  Scope scope{tree().modules[module].path};
  if (!source || source->calls_of(scope.path).size() == 1) return scope;
  const auto fits = [](const Value& declared, const Tensor& given) {
    return conforms_to(given, declared.get<Tensor>());
  };
  for (const size_t call : source->calls_of(scope.path)) {
    if (std::ranges::equal(source->boundary_of(call).arguments, arguments, fits))
      return {scope.path, source->calls[call].occurrence};
  }
  return scope;
}

Values Parts::run_part(const FrontModule& part, TensorList arguments) {
  const RunScope run_scope(calls_in_progress_);
  const ModuleTree& modules = tree();
  check(part.part.has_value(), "{}: the module is no longer a part of the program", session_.path());
  const PendingCall* pending = pending_call();
  if (pending &&
      (pending->parts != this || modules.modules[*modules.find(pending->call.path)].canonical != part.part))
    pending = nullptr;
  const Scope scope =
      pending ? Scope{pending->call.path, pending->call.occurrence} : scope_for(*part.part, arguments);
  const size_t index = *modules.find(scope.path);
  const TreeModule& module = modules.modules[index];
  const Changes changes = changes_in(index, part);
  if (changes.is_chained) return run_chain(part, std::move(arguments));

  Values inputs;
  const std::shared_ptr<const Route> route = with_error_context(session_.path(), [&] {
    std::shared_ptr<const Route> found = route_for(scope, changes);
    if (found) {
      inputs = found->inputs_for(scope.path, arguments, pending ? pending->call.numbers : Values());
      check_weights(*found, changes, {});
      return found;
    }
    // Such a module returned its argument: one with nodes in the other mode, or one in a called Sequential.
    const TreeModule& parent = modules.modules[module.parent];
    const bool was_called =
        module.is_called || module.layer == "Identity" || (parent.layer == "Sequential" && parent.is_called);
    check(was_called && !module.is_in_block && !module.has_weights,
          "'{}' cannot be called by itself, as the exported graph has no call of it{}", module.path,
          module.is_in_block ? " outside torch.cond and loops" : "");
    return found;
  });
  return route ? run_route(*route, changes, std::move(inputs)) : Values(arguments.begin(), arguments.end());
}

bool Parts::is_changed() {
  const std::optional<FrontTree> whole = describe();
  return (whole && (whole->root.has_hooks || whole->root.is_altered)) || changes_in(whole).any();
}

std::optional<std::vector<Weight>> Parts::changed_weights() {
  const std::optional<FrontTree> whole = describe();
  if (!whole) return std::nullopt;
  std::vector<Weight> present = named_weights_of(whole->root);
  std::map<std::string_view, const Tensor*> exported;
  for (size_t i = 0; i < session_.model().weights.size(); ++i) {
    const Weight& weight = session_.model().weights[i];
    if (weight.kind != Weight::Kind::constant)
      exported[weight.name] = &session_.own_weights().without_values()[i];
  }
  const auto is_exported = [&](const Weight& weight) {
    return exported.contains(weight.name) && is_handle_to(weight.tensor, *exported.at(weight.name));
  };
  if (present.size() == exported.size() && std::ranges::all_of(present, is_exported)) return std::nullopt;
  return present;
}

std::optional<Exported> Parts::changed_model() {
  const std::optional<FrontTree> whole = describe();
  if (!whole) return std::nullopt;
  const Changes changes = changes_in(0, whole->root);
  check_can_flatten(whole->root, changes);
  if (!changes.changes_model() && !changed_weights()) return std::nullopt;
  const CallCount count(calls_in_progress_);
  std::unique_lock lock(mutex_);
  const std::map<size_t, Shape> input_shapes = input_shapes_;
  lock.unlock();
  return flatten(session_, tree(), *front(), whole->root, changes, input_shapes);
}

std::set<std::string> Parts::modules_in_other_mode() { return changes_in(describe()).modes.in_other_mode; }

// The clone shares the memory of every weight that is not state.
void Parts::apply_to_clone(ProgramSession& clone) {
  std::optional<Exported> model = changed_model();
  std::set<std::string> modes = model ? model->in_other_mode : modules_in_other_mode();
  if (model) {
    const Storages state = StateLayout(*model).in_any_mode;
    std::map<std::string, Tensor> handles;
    std::map<const Storage*, std::shared_ptr<Storage>> copies;
    for (Weight& weight : model->weights) {
      Tensor& handle = handles[view_key(weight.tensor)];
      if (!handle.defined() || weight.tensor.numel() == 0) {
        handle = bare(weight.tensor);
        if (state.contains(storage_of(handle))) {
          std::shared_ptr<Storage>& copy = copies[storage_of(handle)];
          if (!copy) copy = storage_of(handle)->copy();
          handle.impl_().storage = copy;
        } else if (variable_of(weight.tensor).anchored) {
          handle.impl_().tracking = weight.tensor.impl_().tracking;
        }
      }
      weight.tensor = handle;
    }
    replace_model(clone, std::move(*model));
  }
  if (!modes.empty()) of(clone).set_saved_modes(std::move(modes));
}

void Parts::absorb_changes() {
  const std::optional<FrontTree> whole = describe();
  if (!whole) return;
  const auto is_replaced = [](const auto& entry) { return !entry.second.is_only_hooked; };
  if (!changed_weights() && std::ranges::none_of(changes_in(whole).live, is_replaced)) return;
  std::optional<Exported> model = changed_model();
  const Scoped absorbing(is_absorbing_, true);
  {
    const std::lock_guard lock(mutex_);
    input_shapes_.clear();
    in_other_mode_ = model->in_other_mode;
  }
  replace_model(session_, std::move(*model));
  set_saved_modes({});
}

void Parts::train(bool mode) {
  set_saved_modes({});
  if (const std::shared_ptr<Front> present = front()) present->train(mode);
}

void Parts::forget_model() {
  check(calls_in_progress_ == 0,
        "a program cannot be converted, moved or given adapters during a call of it");
  const std::lock_guard lock(mutex_);
  routes_.clear();
  tree_.reset();
}

void Parts::follow_model() {
  if (const std::shared_ptr<Front> present = front()) present->refresh(is_absorbing_);
}

}  // namespace taper::detail
