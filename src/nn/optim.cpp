#include "nn/optim.h"

#include <taper/nn.h>
#include <taper/ops.h>

#include <cmath>
#include <set>

#include "base/cancel.h"
#include "core/dispatch/op.h"

namespace taper::detail {
namespace {

// Those of a group's parameters that have a gradient, with what is kept for each.
struct Batch {
  TensorList params, grads;
  std::array<TensorList, 3> kept;
  Floats steps;
};

// Every option as a number, under its name in a state dict.
template <class Options, class Body>
void for_options(Options& o, Method method, Body body) {
  body("lr", o.lr);
  body("weight_decay", *o.weight_decay);
  body("maximize", o.maximize);
  if (method == Method::sgd) {
    body("momentum", o.momentum);
    body("dampening", o.dampening);
    body("nesterov", o.nesterov);
  } else {
    body("betas.0", o.betas[0]);
    body("betas.1", o.betas[1]);
    body("eps", o.eps);
    body("amsgrad", o.amsgrad);
  }
}

TensorList gradients_of(const TensorList& parameters) {
  const Eagerly eagerly;
  TensorList grads;
  for (const Tensor& t : parameters) grads.push_back(t.grad());
  std::erase_if(grads, [](const Tensor& t) { return !t.defined(); });
  return grads;
}

}  // namespace

void check_options(const optim::Options& o) {
  for (const auto& [name, value] : {std::pair("lr", o.lr),
                                    {"momentum", o.momentum},
                                    {"eps", o.eps},
                                    {"weight_decay", o.weight_decay.value_or(0)}})
    check(value >= 0, "{} must not be negative, but is {}", name, value);
  for (const double beta : o.betas)
    check(beta >= 0 && beta < 1, "a beta must be at least 0 and less than 1, not {}", beta);
  check(!o.nesterov || (o.momentum > 0 && o.dampening == 0),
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

std::function<void()> prepare_step(Method method, const TensorList& params, const optim::Options& o,
                                   const GroupState& state) {
  const Eagerly eagerly;
  const NoGrad no_grad;
  const Uninterrupted whole;
  // SGD's first velocity is the gradient itself, with no dampening.
  std::array<Batch, 2> batches;
  for (size_t i = 0; i < params.size(); ++i) {
    const Tensor grad = params[i].grad();
    if (!grad.defined()) continue;
    bool is_first = false;
    const auto kept = [&](const char* key, bool is_count = false) {
      Tensor t = state.get(i, key);
      if (!t.defined()) {
        state.set(i, key, t = is_count ? zeros({}) : zeros_like(params[i]));
        is_first = true;
      }
      return t;
    };
    const Tensor velocity = method == Method::sgd && o.momentum != 0 ? kept("momentum_buffer") : Tensor();
    Batch& batch = batches[is_first ? 1 : 0];
    batch.params.push_back(params[i]);
    batch.grads.push_back(grad);
    if (velocity.defined()) batch.kept[0].push_back(velocity);
    if (method == Method::sgd) continue;
    const Tensor count = kept("step", true);
    check(count.numel() == 1 && count.dtype() == DType::float32 && count.device() == Device(),
          "a step count must be one float32, on the CPU");
    const Write write = begin_write(count);
    batch.steps.push_back(++*pointer<float>(count));
    batch.kept[0].push_back(kept("exp_avg"));
    batch.kept[1].push_back(kept("exp_avg_sq"));
    if (o.amsgrad) batch.kept[2].push_back(kept("max_exp_avg_sq"));
  }
  return [method, o, batches = std::move(batches)] {
    const Eagerly now;
    const NoGrad unrecorded;
    const Uninterrupted to_the_end;
    const double decay = o.weight_decay.value_or(0);
    for (int i = 0; i < 2; ++i) {
      const auto& [own, grads, kept, steps] = batches[i];
      if (own.empty()) continue;
      method == Method::sgd ? sgd_step_(own, grads, kept[0], o.lr, o.momentum, i == 0 ? o.dampening : 0,
                                        decay, o.nesterov, o.maximize)
                            : adam_step_(own, grads, kept[0], kept[1], kept[2], steps, o.lr, o.betas[0],
                                         o.betas[1], o.eps, decay, method == Method::adamw, o.maximize);
    }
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
  for (const Tensor& t : group.params)
    check(t.is_leaf() && seen.insert(&t.impl_()).second, "each parameter must be a leaf, and be given once");
  param_groups.push_back(std::move(group));
}

void Optimizer::step() {
  const DefaultFloats floats;
  for (size_t first = 0; const auto& [params, options] : param_groups) {
    state_by_place_.resize(std::max(state_by_place_.size(), first + params.size()));
    const auto get = [&](size_t i, const char* key) { return state_by_place_[first + i][key]; };
    const auto set = [&](size_t i, const char* key, const Tensor& t) { state_by_place_[first + i][key] = t; };
    prepare_step(method_, params, options, {get, set})();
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
        if (!state.contains(key) || (name == "momentum_buffer") != (method_ == Method::sgd)) continue;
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
  const detail::Eagerly eagerly;
  const detail::NoGrad no_grad;
  const TensorList grads = detail::gradients_of(parameters);
  if (grads.empty()) return zeros({});
  TensorList norms;
  for (const Tensor& grad : grads) norms.push_back(linalg_vector_norm(grad, norm_type));
  Tensor total = linalg_vector_norm(stack(norms), norm_type);
  const auto norm = total.item<double>();
  detail::check(!error_if_nonfinite || std::isfinite(norm),
                "the norm of the gradients is {}, so they cannot be clipped", norm);
  if (const double factor = max_norm / (norm + 1e-6); !(factor >= 1)) {
    for (const Tensor& grad : grads) grad.mul_(factor);
  }
  return total;
}

void clip_grad_value_(const TensorList& parameters, double clip_value) {
  const detail::NoGrad no_grad;
  for (const Tensor& grad : detail::gradients_of(parameters)) grad.clamp_(-clip_value, clip_value);
}

}  // namespace taper::nn::utils
