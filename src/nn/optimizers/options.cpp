#include "nn/optimizers/options.h"

#include "base/check.h"

namespace taper::optim {

RMSpropOptions::operator Options() const {
  return {.lr = lr,
          .momentum = momentum,
          .eps = eps,
          .weight_decay = weight_decay,
          .maximize = maximize,
          .alpha = alpha,
          .centered = centered};
}

AdagradOptions::operator Options() const {
  return {.lr = lr,
          .eps = eps,
          .weight_decay = weight_decay,
          .maximize = maximize,
          .lr_decay = lr_decay,
          .initial_accumulator_value = initial_accumulator_value};
}

AdadeltaOptions::operator Options() const {
  return {.lr = lr, .eps = eps, .weight_decay = weight_decay, .maximize = maximize, .rho = rho};
}

AdamaxOptions::operator Options() const {
  return {.lr = lr, .betas = betas, .eps = eps, .weight_decay = weight_decay, .maximize = maximize};
}

NAdamOptions::operator Options() const {
  return {.lr = lr,
          .betas = betas,
          .eps = eps,
          .weight_decay = weight_decay,
          .maximize = maximize,
          .momentum_decay = momentum_decay,
          .decoupled_weight_decay = decoupled_weight_decay};
}

RAdamOptions::operator Options() const {
  return {.lr = lr,
          .betas = betas,
          .eps = eps,
          .weight_decay = weight_decay,
          .maximize = maximize,
          .decoupled_weight_decay = decoupled_weight_decay};
}

ASGDOptions::operator Options() const {
  return {
    .lr = lr, .weight_decay = weight_decay, .maximize = maximize, .alpha = alpha, .lambd = lambd, .t0 = t0};
}

RpropOptions::operator Options() const {
  return {.lr = lr, .maximize = maximize, .etas = etas, .step_sizes = step_sizes};
}

SparseAdamOptions::operator Options() const {
  return {.lr = lr, .betas = betas, .eps = eps, .maximize = maximize};
}

AdafactorOptions::operator Options() const {
  return {.lr = lr,
          .weight_decay = weight_decay,
          .maximize = maximize,
          .beta2_decay = beta2_decay,
          .eps2 = eps2,
          .d = d,
          .eps1 = eps1};
}

MuonOptions::operator Options() const {
  return {.lr = lr,
          .momentum = momentum,
          .eps = eps,
          .weight_decay = weight_decay,
          .nesterov = nesterov,
          .ns_coefficients = ns_coefficients,
          .ns_steps = ns_steps,
          .match_rms_adamw = match_rms_adamw};
}

LBFGSOptions::operator Options() const {
  return {.lr = lr,
          .max_iter = max_iter,
          .max_eval = max_eval.value_or(max_iter * 5 / 4),
          .history_size = history_size,
          .tolerance_grad = tolerance_grad,
          .tolerance_change = tolerance_change,
          .strong_wolfe = strong_wolfe};
}

}  // namespace taper::optim

namespace taper::detail {
namespace {

struct MethodRow {
  std::string_view name;
  optim::Options defaults;
  std::vector<std::string_view> state_keys;
};

// The rows are in the order of Method.
const std::vector<MethodRow>& method_rows() {
  using namespace optim;
  static const std::vector<MethodRow> rows = {
    {"sgd", {.weight_decay = 0}, {"momentum_buffer"}},
    {"adam", {.weight_decay = 0}, {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}},
    {"adamw", {.weight_decay = 0.01}, {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}},
    {"rmsprop", RMSpropOptions{}, {"step", "square_avg", "momentum_buffer", "grad_avg"}},
    {"adagrad", AdagradOptions{}, {"step", "sum"}},
    {"adadelta", AdadeltaOptions{}, {"step", "square_avg", "acc_delta"}},
    {"adamax", AdamaxOptions{}, {"step", "exp_avg", "exp_inf"}},
    {"nadam", NAdamOptions{}, {"step", "mu_product", "exp_avg", "exp_avg_sq"}},
    {"radam", RAdamOptions{}, {"step", "exp_avg", "exp_avg_sq"}},
    {"asgd", ASGDOptions{}, {"step", "eta", "mu", "ax"}},
    {"rprop", RpropOptions{}, {"step", "prev", "step_size"}},
    {"sparseadam", SparseAdamOptions{}, {"step", "exp_avg", "exp_avg_sq"}},
    {"adafactor", AdafactorOptions{}, {"step", "row_var", "col_var", "variance"}},
    {"muon", MuonOptions{}, {"momentum_buffer"}},
    {"lbfgs", LBFGSOptions{}, {}},
  };
  return rows;
}

void check_not_negative(std::initializer_list<std::pair<const char*, double>> options) {
  for (const auto& [name, value] : options)
    check(value >= 0, "{} must not be negative, but is {}", name, value);
}

}  // namespace

Method method_named(std::string_view name) {
  const auto found = std::ranges::find(method_rows(), name, &MethodRow::name);
  if (found != method_rows().end()) return static_cast<Method>(found - method_rows().begin());
  std::vector<std::string_view> names;
  for (const MethodRow& row : method_rows()) names.push_back(row.name);
  fail("the method must be one of {}, not '{}'", join(names), name);
}

optim::Options default_options(Method method) { return method_rows()[static_cast<size_t>(method)].defaults; }

std::span<const std::string_view> state_keys(Method method) {
  return method_rows()[static_cast<size_t>(method)].state_keys;
}

void check_options(const optim::Options& options, Method method) {
  check_not_negative({{"lr", options.lr},
                      {"momentum", options.momentum},
                      {"eps", options.eps},
                      {"weight_decay", options.weight_decay.value_or(0)}});
  for (const double beta : options.betas)
    check(beta >= 0 && beta < 1, "a beta must be at least 0 and less than 1, not {}", beta);
  switch (method) {
    case Method::sgd:
      return check(!options.nesterov || (options.momentum > 0 && options.dampening == 0),
                   "Nesterov momentum needs a momentum and no dampening");
    case Method::rmsprop:
      return check_not_negative({{"alpha", options.alpha}});
    case Method::adagrad:
      return check_not_negative(
          {{"lr_decay", options.lr_decay}, {"initial_accumulator_value", options.initial_accumulator_value}});
    case Method::adadelta:
      return check(options.rho >= 0 && options.rho <= 1, "rho must be from 0 to 1, not {}", options.rho);
    case Method::nadam:
      return check_not_negative({{"momentum_decay", options.momentum_decay}});
    case Method::rprop:
      return check(options.etas[0] > 0 && options.etas[0] < 1 && options.etas[1] > 1,
                   "etas must be a factor between 0 and 1 and a factor above 1, not {} and {}",
                   options.etas[0], options.etas[1]);
    case Method::sparse_adam:
      return check(options.eps > 0, "eps must be positive");
    case Method::adafactor:
      check_not_negative({{"eps1", options.eps1.value_or(0)}, {"eps2", options.eps2}});
      check(options.beta2_decay <= 0, "beta2_decay must not be positive, but is {}", options.beta2_decay);
      return check(options.d >= 1, "d must be at least 1, not {}", options.d);
    case Method::muon:
      return check(options.ns_steps >= 0 && options.ns_steps < 100, "ns_steps must be from 0 to 99, not {}",
                   options.ns_steps);
    case Method::lbfgs:
      return check(options.history_size > 0, "history_size must be positive, not {}", options.history_size);
    default:
      return;
  }
}

void exchange_options(
    optim::Options& options, Method method,
    FunctionRef<std::optional<double>(const std::string&, std::optional<double>)> exchange) {
  for_options(options, method, [&]<class T>(const char* name, T& option) {
    if constexpr (std::is_same_v<T, std::optional<double>>) {
      option = exchange(name, option);
    } else if constexpr (std::is_arithmetic_v<T>) {
      const double value = *exchange(name, static_cast<double>(option));
      check(!std::is_same_v<T, int64_t> || std::abs(value) < 1e18, "{} must be a count, not {}", name, value);
      option = static_cast<T>(value);
    } else {
      for (size_t i = 0; i < option.size(); ++i) option[i] = *exchange(format("{}.{}", name, i), option[i]);
    }
  });
}

optim::Options with_option(optim::Options options, Method method, std::string_view name, double value) {
  std::vector<std::string> names;
  exchange_options(options, method, [&](const std::string& own, std::optional<double> present) {
    names.push_back(own);
    return own == name ? value : present;
  });
  check(std::ranges::count(names, name) > 0, "the optimizer has no option '{}', only: {}", name, join(names));
  check_options(options, method);
  return options;
}

}  // namespace taper::detail
