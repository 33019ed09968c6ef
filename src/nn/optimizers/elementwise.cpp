// The optimizers that treat each element by itself, and weight averaging. Each rule is written once, as a
// fused program, which runs in one pass over the parameters for every float dtype and on every device.
#include <cmath>

#include "base/cancel.h"
#include "core/dispatch/op.h"
#include "nn/optimizers/steps.h"
#include "nn/optimizers/update.h"

namespace taper::detail {
namespace {

using optim::Options;

// The numbers of a parameter's state on which its step depends.
struct Progress {
  bool operator==(const Progress&) const = default;

  double step = 0;
  double mu_product = 0;  // NAdam's product of its momentum factors so far.
  double eta = 0;         // ASGD's rate.
  double mu = 0;          // ASGD's weight of the parameter in its average.
};

// In every rule, input 0 is the parameter, the next inputs are the state that state_tensors() lists, and the
// last input is the gradient.

FusedValue gradient_of(FusedUpdate& u, const Options& o) {
  const FusedValue grad = o.maximize ? -u.last_input() : u.last_input();
  const double decay = o.decoupled_weight_decay ? 0 : o.weight_decay.value_or(0);
  return decay == 0 ? grad : grad.plus(decay, u.input(0));
}

FusedValue shrunk_parameter(FusedUpdate& u, const Options& o) {
  const double decay = o.decoupled_weight_decay ? o.weight_decay.value_or(0) : 0;
  return decay == 0 ? u.input(0) : u.input(0) * (1 - o.lr * decay);
}

// A moving average that starts at zero is too small by this factor.
double bias_after(double step, double decay) { return 1 - std::pow(decay, step); }

// Updates Adam's averages of the gradient and of its square, and returns them.
std::pair<FusedValue, FusedValue> update_moments(FusedUpdate& u, const Options& o, FusedValue grad) {
  return {u.set_average(1, u.input(1).toward(grad, 1 - o.betas[0])),
          u.set_squares(2, u.input(2).with_square(grad, o.betas[1]))};
}

void rmsprop_rule(FusedUpdate& u, const Options& o) {
  const FusedValue grad = gradient_of(u, o);
  FusedValue variance = u.set_squares(1, u.input(1).with_square(grad, o.alpha));
  if (o.centered) {
    const int64_t place = o.momentum > 0 ? 3 : 2;
    const FusedValue mean = u.set_average(place, u.input(place).toward(grad, 1 - o.alpha));
    variance = variance.plus(-1, mean, mean);
  }
  FusedValue change = grad / (variance.sqrt() + o.eps);
  if (o.momentum > 0) change = u.set_average(2, change.plus(o.momentum, u.input(2)));
  u.set(0, u.input(0).plus(-o.lr, change));
}

void adagrad_rule(FusedUpdate& u, const Options& o, double step) {
  const FusedValue grad = gradient_of(u, o);
  const FusedValue squares = u.set(1, u.input(1).plus(1, grad, grad));
  u.set(0, u.input(0).plus(-o.lr / (1 + (step - 1) * o.lr_decay), grad / (squares.sqrt() + o.eps)));
}

void adadelta_rule(FusedUpdate& u, const Options& o) {
  const FusedValue grad = gradient_of(u, o);
  const FusedValue eps = grad.constant(o.eps);
  const FusedValue squares = u.set_squares(1, u.input(1).with_square(grad, o.rho));
  const FusedValue change = (u.input(2).plus(1, eps) / squares.plus(1, eps)).sqrt() * grad;
  u.set_squares(2, u.input(2).with_square(change, o.rho));
  u.set(0, u.input(0).plus(-o.lr, change));
}

void adamax_rule(FusedUpdate& u, const Options& o, double step) {
  const FusedValue grad = gradient_of(u, o);
  const FusedValue mean = u.set_average(1, u.input(1).toward(grad, 1 - o.betas[0]));
  const FusedValue size = grad.abs() + o.eps;
  const FusedValue largest = u.set(2, (u.input(2) * o.betas[1]).maximum(size));
  u.set(0, u.input(0).plus(-o.lr / bias_after(step, o.betas[0]), mean / largest));
}

double nadam_momentum(const Options& o, double step) {
  return o.betas[0] * (1 - std::pow(0.96, step * o.momentum_decay) / 2);
}

void nadam_rule(FusedUpdate& u, const Options& o, const Progress& at) {
  const FusedValue grad = gradient_of(u, o);
  const auto [mean, squares] = update_moments(u, o, grad);
  const double now = nadam_momentum(o, at.step);
  const double next = nadam_momentum(o, at.step + 1);
  const FusedValue ahead =
      (grad * ((1 - now) / (1 - at.mu_product))).plus(next / (1 - at.mu_product * next), mean);
  const FusedValue size =
      grad.constant(o.eps).plus(1 / std::sqrt(bias_after(at.step, o.betas[1])), squares.sqrt());
  const FusedValue change = ahead / size;
  u.set(0, shrunk_parameter(u, o).plus(-o.lr, change));
}

void radam_rule(FusedUpdate& u, const Options& o, double step) {
  const auto [mean, squares] = update_moments(u, o, gradient_of(u, o));
  const double bias = bias_after(step, o.betas[1]);
  // The average of squares is like a plain average over `length` steps, and in the limit over `longest`.
  const double longest = 2 / (1 - o.betas[1]) - 1;
  const double length = longest - 2 * step * std::pow(o.betas[1], step) / bias;
  double rate = o.lr / bias_after(step, o.betas[0]);
  FusedValue change = mean;
  if (length > 5) {
    rate *=
        std::sqrt(bias * (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length));
    change = mean / (squares.sqrt() + o.eps);
  }
  u.set(0, shrunk_parameter(u, o).plus(-rate, change));
}

void asgd_rule(FusedUpdate& u, const Options& o, const Progress& at) {
  const FusedValue grad = gradient_of(u, o);
  const FusedValue param = u.set(0, (u.input(0) * (1 - o.lambd * at.eta)).plus(-at.eta, grad));
  u.set(1, at.mu == 1 ? param : u.input(1).toward(param, at.mu));
}

void rprop_rule(FusedUpdate& u, const Options& o) {
  const FusedValue grad = gradient_of(u, o);
  const FusedValue zero = grad.constant(0);
  const FusedValue agreement = grad * u.input(1);
  const FusedValue has_turned = agreement < zero;
  const FusedValue if_not_turned = (zero < agreement).choose(u.input(2) * o.etas[1], u.input(2));
  const FusedValue size = has_turned.choose(u.input(2) * o.etas[0], if_not_turned);
  // After a turn, an element rests for one step.
  const FusedValue kept = u.set(1, has_turned.choose(zero, grad));
  u.set(0, u.input(0).plus(-1, kept.sign(), u.set(2, size.clamp(o.step_sizes[0], o.step_sizes[1]))));
}

// Unlike Adam's, this rule adds `eps` before it corrects the bias.
void sparse_adam_rule(FusedUpdate& u, const Options& o, double step) {
  const auto [mean, squares] = update_moments(u, o, gradient_of(u, o));
  const double rate = o.lr * std::sqrt(bias_after(step, o.betas[1])) / bias_after(step, o.betas[0]);
  u.set(0, u.input(0).plus(-rate, mean / (squares.sqrt() + o.eps)));
}

void write_rule(FusedUpdate& u, Method method, const Options& o, const Progress& at) {
  switch (method) {
    case Method::rmsprop:
      return rmsprop_rule(u, o);
    case Method::adagrad:
      return adagrad_rule(u, o, at.step);
    case Method::adadelta:
      return adadelta_rule(u, o);
    case Method::adamax:
      return adamax_rule(u, o, at.step);
    case Method::nadam:
      return nadam_rule(u, o, at);
    case Method::radam:
      return radam_rule(u, o, at.step);
    case Method::asgd:
      return asgd_rule(u, o, at);
    case Method::rprop:
      return rprop_rule(u, o);
    default:
      return sparse_adam_rule(u, o, at.step);
  }
}

// A state that has the parameter's shape.
struct StateTensor {
  const char* key;
  double start = 0;
};

std::vector<StateTensor> state_tensors(Method method, const Options& o) {
  switch (method) {
    case Method::rmsprop: {
      std::vector<StateTensor> tensors{{"square_avg"}};
      if (o.momentum > 0) tensors.push_back({"momentum_buffer"});
      if (o.centered) tensors.push_back({"grad_avg"});
      return tensors;
    }
    case Method::adagrad:
      return {{"sum", o.initial_accumulator_value}};
    case Method::adadelta:
      return {{"square_avg"}, {"acc_delta"}};
    case Method::adamax:
      return {{"exp_avg"}, {"exp_inf"}};
    case Method::asgd:
      return {{"ax"}};
    case Method::rprop:
      return {{"prev"}, {"step_size", o.lr}};
    default:
      return {{"exp_avg"}, {"exp_avg_sq"}};
  }
}

// Advances the numbers in a parameter's state, and returns those that this step uses.
Progress advance_numbers(Method method, const Options& o, const GroupState& state, size_t index,
                         const Tensor& param) {
  Progress at{count_step(state, index, param)};
  const auto number = [&](const char* key, double start) {
    return state_or_filled(state, index, key, param, start);
  };
  if (method == Method::nadam) {
    const double momentum = nadam_momentum(o, at.step);
    at.mu_product = momentum * change_number(number("mu_product", 1), [&](double x) { return x * momentum; });
  } else if (method == Method::asgd) {
    const double next_rate = o.lr / std::pow(1 + o.lambd * o.lr * at.step, o.alpha);
    at.eta = change_number(number("eta", o.lr), [&](double) { return next_rate; });
    at.mu = change_number(number("mu", 1), [&](double) { return 1 / std::max(1.0, at.step - o.t0); });
  }
  return at;
}

// The tensors that one call of fused_update_() takes. They share their progress, dtype and device.
struct UpdateBatch {
  Progress progress;
  TensorList written = {};
  TensorList read = {};
};

UpdateBatch& batch_for(std::vector<UpdateBatch>& batches, const Progress& progress, const Tensor& first) {
  const auto found = std::ranges::find_if(batches, [&](const UpdateBatch& batch) {
    return batch.progress == progress && batch.written[0].dtype() == first.dtype() &&
           batch.written[0].device() == first.device();
  });
  return found != batches.end() ? *found : batches.emplace_back(UpdateBatch{progress});
}

// Updates only the rows whose gradient has an element that is not 0.
void update_used_rows(const FusedUpdate& update, std::span<const Tensor> written, const Tensor& grad) {
  if (grad.numel() == 0 || is_meta(grad)) return;
  const Tensor table = atleast_1d(grad);
  const Tensor rows = nonzero(any(table.reshape({table.size(0), -1}) != 0, 1)).squeeze(1);
  TensorList picked;
  for (const Tensor& t : written) picked.push_back(atleast_1d(t).index_select(0, rows));
  update.run(picked, {table.index_select(0, rows)});
  for (size_t k = 0; k < written.size(); ++k) atleast_1d(written[k]).index_copy_(0, rows, picked[k]);
}

}  // namespace

std::function<void()> prepare_elementwise(Method method, const TensorList& params, const Options& options,
                                          const GroupState& state) {
  const std::vector<StateTensor> tensors = state_tensors(method, options);
  std::vector<UpdateBatch> batches;
  for (size_t i = 0; i < params.size(); ++i) {
    const Tensor grad = params[i].grad();
    if (!grad.defined()) continue;
    const Tensor param = as_real_pairs(params[i]);
    UpdateBatch& batch = batch_for(batches, advance_numbers(method, options, state, i, params[i]), param);
    batch.written.push_back(param);
    for (const auto& [key, start] : tensors)
      batch.written.push_back(as_real_pairs(state_or_filled(state, i, key, params[i], start)));
    batch.read.push_back(as_real_pairs(grad));
  }
  return [method, options, width = std::ssize(tensors) + 1, batches = std::move(batches)] {
    for (const auto& [progress, written, grads] : batches) {
      FusedUpdate update(width, 1);
      // A tiny `eps` would not hide what is flushed.
      if (options.eps >= 1e-12 && written[0].dtype() != DType::float64)
        update.negligible = std::numeric_limits<float>::min();
      write_rule(update, method, options, progress);
      if (method != Method::sparse_adam) {
        update.run(written, grads);
        continue;
      }
      for (size_t i = 0; i < grads.size(); ++i)
        update_used_rows(update, std::span(written).subspan(i * width, width), grads[i]);
    }
  };
}

}  // namespace taper::detail

namespace taper::optim::swa_utils {

void update_averages(const TensorList& averages, const TensorList& tensors, double weight) {
  using namespace detail;
  const EagerScope eagerly;
  const NoGrad no_grad;
  const Uninterrupted whole;
  check(averages.size() == tensors.size(), "there are {} averages, but {} tensors", averages.size(),
        tensors.size());
  for (size_t i = 0; i < averages.size(); ++i)
    check(averages[i].shape() == tensors[i].shape(), "average {} has shape {}, but its tensor has {}", i,
          averages[i].shape(), tensors[i].shape());
  std::vector<UpdateBatch> batches;
  for (size_t i = 0; i < averages.size(); ++i) {
    const Tensor average = as_real_pairs(averages[i]);
    const Tensor target = as_real_pairs(tensors[i]).to(average.device());
    if (is_integral(average.dtype())) {
      // A division is exact where the average is whole. The rest is cut off.
      const Tensor start = average.to(DType::float32);
      average.copy_(start + (target.to(DType::float32) - start) / (1 / weight));
      continue;
    }
    UpdateBatch& batch = batch_for(batches, {}, average);
    batch.written.push_back(average);
    batch.read.push_back(target);
  }
  FusedUpdate update(1, 1);
  const FusedValue average = update.input(0);
  // An infinity that has not changed, as in a mask, stays what it is.
  update.set(0, average.equals(update.input(1)).choose(average, average.toward(update.input(1), weight)));
  for (const UpdateBatch& batch : batches) update.run(batch.written, batch.read);
}

}  // namespace taper::optim::swa_utils
