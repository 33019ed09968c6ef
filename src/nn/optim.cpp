#include "nn/optim.h"

#include <taper/autograd.h>
#include <taper/nn.h>
#include <taper/ops.h>

#include <cmath>
#include <set>

#include "base/cancel.h"
#include "core/dispatch/op.h"
#include "nn/optimizers/lbfgs.h"
#include "nn/optimizers/options.h"
#include "nn/optimizers/steps.h"

namespace taper::detail {
namespace {

// The arguments of one call of a fused optimizer kernel. Each list has an entry for each parameter, or is
// empty where the options do not need it.
struct StepOperands {
  void add(const Tensor& param, const Tensor& grad) {
    params.push_back(param);
    grads.push_back(grad);
  }

  TensorList params;
  TensorList grads;
  TensorList momentum_buffers;
  TensorList exp_avgs;
  TensorList exp_avg_sqs;
  TensorList max_exp_avg_sqs;
  Floats steps;
};

// Returns the update of a group of parameters by SGD.
std::function<void()> prepare_sgd(const TensorList& params, const optim::Options& options,
                                  const GroupState& state) {
  // A parameter's first momentum is its gradient itself, so its first step has no dampening.
  StepOperands continuing;
  StepOperands starting;
  for (size_t i = 0; i < params.size(); ++i) {
    const Tensor grad = params[i].grad();
    if (!grad.defined()) continue;
    const bool has_momentum = options.momentum != 0;
    StepOperands& operands =
        has_momentum && !state.get(i, "momentum_buffer").defined() ? starting : continuing;
    operands.add(params[i], grad);
    if (has_momentum)
      operands.momentum_buffers.push_back(state_or_filled(state, i, "momentum_buffer", params[i]));
  }
  return [options, continuing = std::move(continuing), starting = std::move(starting)] {
    const auto update = [&](const StepOperands& operands, double dampening) {
      if (operands.params.empty()) return;
      sgd_step_(operands.params, operands.grads, operands.momentum_buffers, options.lr, options.momentum,
                dampening, options.weight_decay.value_or(0), options.nesterov, options.maximize);
    };
    update(continuing, options.dampening);
    update(starting, 0);
  };
}

// Returns the update of a group of parameters by Adam, or with `decouples_decay` by AdamW.
std::function<void()> prepare_adam(const TensorList& params, const optim::Options& options,
                                   const GroupState& state, bool decouples_decay) {
  StepOperands operands;
  for (TensorList* list : {&operands.params, &operands.grads, &operands.exp_avgs, &operands.exp_avg_sqs})
    list->reserve(params.size());
  operands.steps.reserve(params.size());
  for (size_t i = 0; i < params.size(); ++i) {
    const Tensor grad = params[i].grad();
    if (!grad.defined()) continue;
    operands.add(params[i], grad);
    const auto state_of = [&](const char* key) { return state_or_filled(state, i, key, params[i]); };
    operands.steps.push_back(count_step(state, i, params[i]));
    operands.exp_avgs.push_back(state_of("exp_avg"));
    operands.exp_avg_sqs.push_back(state_of("exp_avg_sq"));
    if (options.amsgrad) operands.max_exp_avg_sqs.push_back(state_of("max_exp_avg_sq"));
  }
  return [options, decouples_decay, operands = std::move(operands)] {
    if (operands.params.empty()) return;
    adam_step_(operands.params, operands.grads, operands.exp_avgs, operands.exp_avg_sqs,
               operands.max_exp_avg_sqs, operands.steps, options.lr, options.betas[0], options.betas[1],
               options.eps, options.weight_decay.value_or(0), decouples_decay, options.maximize);
  };
}

std::function<void()> prepare_by(Method method, const TensorList& params, const optim::Options& options,
                                 const GroupState& state) {
  switch (method) {
    case Method::sgd:
      return prepare_sgd(params, options, state);
    case Method::adam:
    case Method::adamw:
      return prepare_adam(params, options, state, method == Method::adamw);
    case Method::adafactor:
      return prepare_adafactor(params, options, state);
    case Method::muon:
      return prepare_muon(params, options, state);
    case Method::lbfgs:
      fail("LBFGS evaluates the loss several times in a step, so its step() needs a closure");
    default:
      return prepare_elementwise(method, params, options, state);
  }
}

// Copies the entries "state.0.KEY" of a state dict, which hold all the state of LBFGS.
TensorDict load_lbfgs_state(const TensorDict& state) {
  constexpr std::string_view kPrefix = "state.0.";
  TensorDict own;
  for (const auto& [name, t] : state) {
    if (name.starts_with(kPrefix)) own[name.substr(kPrefix.size())] = t.clone();
  }
  check(own.empty() || to_tensors(lbfgs_state_from(own)).size() == own.size(),
        "the state is not that of LBFGS");
  return own;
}

TensorList gradients_of(const TensorList& parameters) {
  const EagerScope eagerly;
  TensorList grads;
  for (const Tensor& t : parameters) grads.push_back(t.grad());
  std::erase_if(grads, [](const Tensor& t) { return !t.defined(); });
  return grads;
}

}  // namespace

std::function<void()> prepare_step(Method method, const TensorList& params, const optim::Options& options,
                                   const GroupState& state) {
  const EagerScope eagerly;
  const NoGrad no_grad;
  const Uninterrupted whole;
  return [update = prepare_by(method, params, options, state)] {
    const EagerScope now;
    const NoGrad unrecorded;
    const Uninterrupted to_the_end;
    update();
  };
}

}  // namespace taper::detail

namespace taper::optim {

using namespace detail;

Optimizer::Optimizer(Method_ method, TensorList params, const Options& options) : method_(method) {
  check(!params.empty(), "the optimizer was given no parameters");
  add_param_group({std::move(params), options});
}

void Optimizer::add_param_group(ParamGroup group) {
  check(method_ != Method::lbfgs || param_groups.empty(), "LBFGS takes only one group of parameters");
  check_options(group.options, method_);
  if (!group.options.weight_decay) group.options.weight_decay = default_options(method_).weight_decay;
  std::set<const TensorImpl*> seen;
  for (const ParamGroup& other : param_groups) {
    for (const Tensor& t : other.params) seen.insert(&t.impl_());
  }
  for (const Tensor& param : group.params) {
    const bool is_new = seen.insert(&param.impl_()).second;
    check(param.is_leaf() && is_new, "each parameter must be a leaf, and be given once");
    check_parameter(method_, param);
  }
  param_groups.push_back(std::move(group));
}

void Optimizer::step() {
  const DefaultFloats floats;
  size_t first = 0;  // Parameters are numbered through all groups, as in a state dict.
  for (const auto& [params, options] : param_groups) {
    state_by_place_.resize(std::max(state_by_place_.size(), first + params.size()));
    const auto get = [&](size_t i, const char* key) { return state_by_place_[first + i][key]; };
    const auto set = [&](size_t i, const char* key, const Tensor& t) { state_by_place_[first + i][key] = t; };
    const std::function<void()> update = prepare_step(method_, params, options, {get, set});
    update();
    first += params.size();
  }
}

Tensor Optimizer::step(const std::function<Tensor()>& closure) {
  const GradModeGuard recording(true);
  if (method_ != Method::lbfgs) {
    Tensor loss = closure();
    step();
    return loss;
  }
  check(param_groups.size() == 1, "LBFGS takes only one group of parameters");
  check_options(param_groups[0].options, method_);
  state_by_place_.resize(1);
  LbfgsState state = lbfgs_state_from(state_by_place_[0]);
  Tensor first_loss;
  step_lbfgs(param_groups[0].params, param_groups[0].options, state, [&] {
    const Tensor loss = closure();
    check(loss.defined(), "the closure of LBFGS must return the loss");
    if (!first_loss.defined()) first_loss = loss;
    return loss.item<double>();
  });
  state_by_place_[0] = to_tensors(std::move(state));
  return first_loss;
}

void Optimizer::zero_grad() const {
  for (const ParamGroup& group : param_groups) {
    for (const Tensor& t : group.params) t.set_grad({});
  }
}

TensorDict Optimizer::state_dict() const {
  TensorDict state;
  for (size_t i = 0; i < state_by_place_.size(); ++i) {
    for (const auto& [key, t] : state_by_place_[i]) state[format("state.{}.{}", i, key)] = t;
  }
  for (size_t i = 0; i < param_groups.size(); ++i) {
    Options options = param_groups[i].options;
    exchange_options(options, method_, [&](const std::string& name, std::optional<double> value) {
      if (value) state[format("param_groups.{}.{}", i, name)] = scalar_tensor(*value, DType::float64);
      return value;
    });
  }
  return state;
}

void Optimizer::load_state_dict(const TensorDict& state) {
  const NoGrad no_grad;
  std::vector<ParamGroup> groups = param_groups;
  std::vector<TensorDict> loaded;
  size_t used = 0;
  for (size_t i = 0; i < groups.size(); ++i) {
    exchange_options(groups[i].options, method_, [&](const std::string& name, std::optional<double> value) {
      if (const std::string key = format("param_groups.{}.{}", i, name); state.contains(key)) {
        value = state.at(key).item<double>();
        ++used;
      }
      return value;
    });
    check_options(groups[i].options, method_);
    for (const Tensor& param : groups[i].params) {
      TensorDict& own = loaded.emplace_back();
      for (const std::string_view name : state_keys(method_)) {
        const std::string key = format("state.{}.{}", loaded.size() - 1, name);
        if (!state.contains(key)) continue;
        own[name] = empty_state(name, param);
        check(state.at(key).shape() == own[name].shape(), "'{}' must have shape {}, not {}", key,
              own[name].shape(), state.at(key).shape());
        own[name].copy_(state.at(key));
        ++used;
      }
    }
  }
  if (method_ == Method::lbfgs) {
    loaded = {load_lbfgs_state(state)};
    used += loaded[0].size();
  }
  check(used == state.size(),
        "{} of the state dict's entries belong to no parameter or option of this optimizer",
        state.size() - used);
  param_groups = std::move(groups);
  state_by_place_ = std::move(loaded);
}

}  // namespace taper::optim

namespace taper::nn::utils {

Tensor clip_grad_norm_(const TensorList& parameters, double max_norm, double norm_type,
                       bool error_if_nonfinite) {
  const detail::EagerScope eagerly;
  Tensor total = get_total_norm(detail::gradients_of(parameters), norm_type, error_if_nonfinite);
  clip_grads_with_norm_(parameters, max_norm, total);
  return total;
}

void clip_grad_value_(const TensorList& parameters, double clip_value) {
  const detail::NoGrad no_grad;
  for (const Tensor& grad : detail::gradients_of(parameters)) grad.clamp_(-clip_value, clip_value);
}

}  // namespace taper::nn::utils
