#include "runtime/session.h"

#include "autograd/tape.h"
#include "compiler/passes/passes.h"
#include "core/dispatch/autocast.h"
#include "graph/pass.h"
#include "runtime/inputs.h"
#include "runtime/modes.h"

namespace taper::detail {
namespace {

bool is_meta_tensor(const Value& value) { return value.is<Tensor>() && is_meta(value.get<Tensor>()); }

}  // namespace

ProgramSession::ProgramSession(std::shared_ptr<SharedProgram> shared)
    : shared_(std::move(shared)),
      weights_(*shared_),
      is_training_(shared_->model.starts_training.value_or(shared_->model.is_training)) {}

ProgramSession::ProgramSession(const ProgramSession& other, ExecutableCache::InUse executables)
    : threads(other.threads.load()),
      shared_(other.shared_),
      weights_(other.weights_),
      executables_(std::move(executables)),
      is_training_(other.is_training()) {
  for (const auto& [name, tensor] : other.extra_state()) extra_state_[name] = bare(tensor).clone();
}

ProgramSession::~ProgramSession() = default;

std::shared_ptr<ProgramSession> ProgramSession::clone() const {
  ExecutableCache::InUse executables = shared_->executables.copy_of(executables_);
  const auto lock = lock_state();
  return std::shared_ptr<ProgramSession>(new ProgramSession(*this, std::move(executables)));
}

std::shared_ptr<Executable> ProgramSession::executable(const ExecutableKey& key,
                                                       const TensorList& substitutes,
                                                       Executable::Options options) const {
  return shared_->executables.find_or_make(
      executables_, recent_executables_, key, weights_.without_values(), substitutes, [&] {
        const Scoped unseen(dispatch_state().transform, nullptr);
        return std::make_shared<Executable>(model(), key, shared_->state, weights_.without_values(),
                                            substitutes, std::move(options));
      });
}

void ProgramSession::prepare(std::optional<Graph> optimized) {
  const ExecutableKey key{is_training_, model().precision, shared_->device};
  executable(key, {}, {shared_->optimize, std::move(optimized), /*releases_weights=*/true})
      ->compiled()
      .inference();
}

std::shared_ptr<Executable> ProgramSession::executable_for_eval() const {
  check_mode(model(), false);
  return executable({false, model().precision, shared_->device}, {}, {shared_->optimize});
}

Values ProgramSession::run_model(Values leaves, const TensorList& substitutes, bool training) {
  const EagerScope eagerly;
  const Span span(profiler::Kind::program, path());
  return with_error_context(path(), [&] {
    const DefaultFloats floats;
    // The caller's autocast block overrides the precision that the program was loaded with.
    const std::optional<DType> autocast = AutocastBlocks::current().on(shared_->device);
    const ExecutableKey key{training, autocast ? autocast : model().precision, shared_->device};
    const DispatchGuard guard(dispatch_state().for_program());

    check_mode(model(), training);
    leaves = completed_leaves(*this, std::move(leaves));
    const Signature& signature = signature_in_mode(model(), training);
    signature.check_inputs(leaves);
    remove_constant_inputs(signature, leaves);
    if (weights_.is_meta() || std::ranges::any_of(leaves, is_meta_tensor))
      return run_on_shapes(leaves, substitutes, key);
    if (dispatch_state().grad_enabled) prepare_for_gradients(leaves, substitutes, training);

    // Calls that write no state run side by side.
    std::unique_lock lock(state_mutex_, std::defer_lock);
    const std::shared_ptr<Executable> chosen = executable(key, substitutes, {shared_->optimize});
    if (chosen->writes_weights()) lock.lock();
    const ThreadScope thread_scope(threads);
    const StagedInputs staged(leaves, key.device);
    Values outputs = chosen->run(weights_.without_values(), substitutes, std::move(leaves));
    staged.send_back();
    return outputs;
  });
}

void ProgramSession::prepare_for_gradients(const Values& inputs, const TensorList& substitutes,
                                           bool training) const {
  const TensorList& weights = weights_.without_values();
  check_gradients(model(), training, [&](size_t i) {
    if (i >= weights.size()) return is_tracked(std::span<const Value>(&inputs[i - weights.size()], 1));
    return is_tracked(has_substitute(substitutes, i) ? substitutes[i] : weights[i]);
  });
}

Values ProgramSession::run_on_shapes(const Values& inputs, const TensorList& substitutes,
                                     const ExecutableKey& key) const {
  const TensorList& weights = weights_.shown();
  Values arguments;
  for (size_t i = 0; i < weights.size(); ++i)
    arguments.emplace_back(has_substitute(substitutes, i) ? substitutes[i] : weights[i]);
  arguments.insert(arguments.end(), inputs.begin(), inputs.end());
  return interpret_on_shapes(graph_in_mode(model(), key.training), std::move(arguments), key.precision);
}

Values interpret_on_shapes(Graph graph, Values arguments, std::optional<DType> precision) {
  for (Value& argument : arguments) {
    for_tensors(argument, [](Tensor& t) {
      if (!is_meta(t)) t = outline(t).requires_grad_(is_tracked(t));
    });
  }
  const DispatchGuard without_data(dispatch_state().with_shapes_only(true));
  if (precision) run_pass(graph, "apply_autocast", [&](Graph& g) { apply_autocast(g, *precision); });
  set_device_arguments(graph, Device("meta"));
  return Interpreter(std::move(graph)).run(arguments);
}

PlanSummary ProgramSession::plan() const {
  return with_error_context(path(), [&] {
    const auto chosen =
        executable({is_training_, model().precision, shared_->device}, {}, {shared_->optimize});
    const Runner& runner = chosen->compiled().inference();
    const DispatchGuard on_device(dispatch_state().on_device(shared_->device));
    return summarize_plans(runner.interpreter());
  });
}

void ProgramSession::set_training(bool training) {
  with_error_context(path(), [&] {
    check_mode(model(), training);
    // Making the graph of eval mode throws if the model would stay random.
    if (!training && is_training_ && model().is_training) graph_in_mode(model(), training);
    is_training_ = training;
  });
}

const Signature& ProgramSession::signature() const { return signature_in_mode(model(), is_training_); }

TensorDict ProgramSession::extra_state() const {
  const std::lock_guard lock(extra_state_mutex_);
  return extra_state_;
}

void ProgramSession::set_extra_state(TensorDict tensors) {
  const std::lock_guard lock(extra_state_mutex_);
  extra_state_ = std::move(tensors);
}

// In eval mode, the running statistics that training or load_state_dict() left are weights like any other,
// and so they stay.
void ProgramSession::reset() {
  const auto lock = lock_state();
  weights_.reset(is_training_ ? shared_->state.in_any_mode : shared_->state.in_exported_mode);
  set_extra_state({});
}

Device ProgramSession::device() const {
  return weights_.is_meta() ? weights_.shown()[0].device() : shared_->device;
}

void ProgramSession::rebind(Device device, const TensorList& weights) {
  drop_executables();
  shared_->device = device;
  weights_.rebind(weights);
}

void ProgramSession::adopt(std::shared_ptr<SharedProgram> shared, const TensorList& handles) {
  drop_executables();
  weights_.adopt(*shared, handles);
  shared_ = std::move(shared);
}

void ProgramSession::drop_executables() {
  executables_.clear();
  recent_executables_.clear();
}

}  // namespace taper::detail
