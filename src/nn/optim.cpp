#include "nn/optim.h"

#include <taper/nn.h>
#include <taper/ops.h>

#include <cmath>
#include <set>

#include "base/cancel.h"
#include "core/dispatch/op.h"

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

// Returns a parameter's state of that key, which starts as zeros.
Tensor state_or_zeros(const GroupState& state, size_t index, const char* key, const Tensor& param) {
  Tensor tensor = state.get(index, key);
  if (tensor.defined()) return tensor;
  tensor = std::string_view(key) == "step" ? zeros({}) : zeros_like(param);
  state.set(index, key, tensor);
  return tensor;
}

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
      operands.momentum_buffers.push_back(state_or_zeros(state, i, "momentum_buffer", params[i]));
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
    const auto state_of = [&](const char* key) { return state_or_zeros(state, i, key, params[i]); };
    const Tensor count = state_of("step");
    check(count.numel() == 1 && count.dtype() == DType::float32 && !is_meta(count) &&
              has_host_memory(count.device()),
          "a step count must be one float32, on the CPU");
    const Write write = begin_write(count);
    float& steps = *pointer<float>(count);
    steps += 1;
    operands.steps.push_back(steps);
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

// Calls body(name, option) for each option that the method reads. The name is the one in a state dict.
template <class Options, class Body>
void for_options(Options& options, Method method, Body body) {
  body("lr", options.lr);
  body("weight_decay", *options.weight_decay);
  body("maximize", options.maximize);
  if (method == Method::sgd) {
    body("momentum", options.momentum);
    body("dampening", options.dampening);
    body("nesterov", options.nesterov);
  } else {
    body("betas.0", options.betas[0]);
    body("betas.1", options.betas[1]);
    body("eps", options.eps);
    body("amsgrad", options.amsgrad);
  }
}

TensorList gradients_of(const TensorList& parameters) {
  const EagerScope eagerly;
  TensorList grads;
  for (const Tensor& t : parameters) grads.push_back(t.grad());
  std::erase_if(grads, [](const Tensor& t) { return !t.defined(); });
  return grads;
}

}  // namespace

void check_options(const optim::Options& options) {
  for (const auto& [name, value] : {std::pair("lr", options.lr),
                                    {"momentum", options.momentum},
                                    {"eps", options.eps},
                                    {"weight_decay", options.weight_decay.value_or(0)}})
    check(value >= 0, "{} must not be negative, but is {}", name, value);
  for (const double beta : options.betas)
    check(beta >= 0 && beta < 1, "a beta must be at least 0 and less than 1, not {}", beta);
  check(!options.nesterov || (options.momentum > 0 && options.dampening == 0),
        "Nesterov momentum needs a momentum and no dampening");
}

optim::Options with_option(optim::Options options, Method method, std::string_view name, double value) {
  std::vector<std::string_view> names;
  for_options(options, method, [&]<class T>(std::string_view own, T& option) {
    names.push_back(own);
    if (own == name) option = static_cast<T>(value);
  });
  check(std::ranges::count(names, name) > 0, "the optimizer has no option '{}', only: {}", name, join(names));
  check_options(options);
  return options;
}

std::function<void()> prepare_step(Method method, const TensorList& params, const optim::Options& options,
                                   const GroupState& state) {
  const EagerScope eagerly;
  const NoGrad no_grad;
  const Uninterrupted whole;
  std::function<void()> update = method == Method::sgd
                                     ? prepare_sgd(params, options, state)
                                     : prepare_adam(params, options, state, method == Method::adamw);
  return [update = std::move(update)] {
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
  check_options(group.options);
  group.options.weight_decay = group.options.weight_decay.value_or(method_ == Method::adamw ? 0.01 : 0);
  std::set<const TensorImpl*> seen;
  for (const ParamGroup& other : param_groups) {
    for (const Tensor& t : other.params) seen.insert(&t.impl_());
  }
  for (const Tensor& param : group.params) {
    const bool is_new = seen.insert(&param.impl_()).second;
    check(param.is_leaf() && is_new, "each parameter must be a leaf, and be given once");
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
    options.weight_decay = options.weight_decay.value_or(0);
    for_options(options, method_, [&](const char* name, double value) {
      state[format("param_groups.{}.{}", i, name)] = scalar_tensor(value, DType::float64);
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
    groups[i].options.weight_decay = groups[i].options.weight_decay.value_or(0);
    for_options(groups[i].options, method_, [&]<class T>(const char* name, T& value) {
      if (const std::string key = format("param_groups.{}.{}", i, name); state.contains(key)) {
        value = state.at(key).item<T>();
        ++used;
      }
    });
    check_options(groups[i].options);
    for (const Tensor& param : groups[i].params) {
      TensorDict& own = loaded.emplace_back();
      for (const std::string_view name :
           {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}) {
        const std::string key = format("state.{}.{}", loaded.size() - 1, name);
        const bool suits_method = (name == "momentum_buffer") == (method_ == Method::sgd);
        if (!state.contains(key) || !suits_method) continue;
        own[name] = name == "step" ? empty({}) : empty_like(param);
        check(state.at(key).shape() == own[name].shape(), "'{}' must have shape {}, not {}", key,
              own[name].shape(), state.at(key).shape());
        own[name].copy_(state.at(key));
        ++used;
      }
    }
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
  const detail::NoGrad no_grad;
  const TensorList grads = detail::gradients_of(parameters);
  if (grads.empty()) return zeros({});
  TensorList norms;
  for (const Tensor& grad : grads) norms.push_back(linalg_vector_norm(grad, norm_type));
  Tensor total = linalg_vector_norm(stack(norms), norm_type);
  const auto norm = total.item<double>();
  detail::check(!error_if_nonfinite || std::isfinite(norm),
                "the norm of the gradients is {}, so they cannot be clipped", norm);
  // As in PyTorch, a norm of NaN makes every gradient NaN.
  const double factor = max_norm / (norm + 1e-6);
  if (factor < 1 || std::isnan(factor)) {
    for (const Tensor& grad : grads) grad.mul_(factor);
  }
  return total;
}

void clip_grad_value_(const TensorList& parameters, double clip_value) {
  const detail::NoGrad no_grad;
  for (const Tensor& grad : detail::gradients_of(parameters)) grad.clamp_(-clip_value, clip_value);
}

}  // namespace taper::nn::utils
