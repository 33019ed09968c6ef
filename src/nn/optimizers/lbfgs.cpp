// The two-loop recursion and the line search are algorithms 7.4, 3.5 and 3.6 in Nocedal and Wright's
// "Numerical Optimization". The safeguards have PyTorch's constants, so that both take the same steps.
#include "nn/optimizers/lbfgs.h"

#include <taper/autograd.h>
#include <taper/ops.h>

#include <cmath>

#include "core/dispatch/op.h"
#include "nn/optimizers/steps.h"

namespace taper::detail {
namespace {

double dot_of(const Tensor& a, const Tensor& b) { return dot(a, b).item<double>(); }
double largest_size(const Tensor& t) { return t.numel() == 0 ? 0 : amax(abs(t)).item<double>(); }

// The loss as a function of the parameters, joined into one real vector.
class FlatProblem {
 public:
  FlatProblem(const TensorList& params, FunctionRef<double()> closure) : params_(params), closure_(closure) {}

  // Returns the loss and the gradient at the present parameters.
  std::pair<double, Tensor> evaluate() {
    ++evaluations;
    const double loss = closure_();
    TensorList parts;
    for (const Tensor& param : params_) {
      const Tensor grad = param.grad();
      parts.push_back(as_real_pairs(grad.defined() ? grad : zeros_like(param)).reshape({-1}));
    }
    return {loss, cat(parts)};
  }

  void move(const Tensor& direction, double distance) const {
    int64_t offset = 0;
    for (const Tensor& param : params_) {
      const Tensor real = as_real_pairs(param);
      real.add_(direction.narrow(0, offset, real.numel()).view(real.shape()), distance);
      offset += real.numel();
    }
  }

  TensorList position() const {
    TensorList copies;
    for (const Tensor& param : params_) copies.push_back(param.clone());
    return copies;
  }

  void return_to(const TensorList& position) const {
    for (size_t i = 0; i < params_.size(); ++i) params_[i].copy_(position[i]);
  }

  int64_t evaluations = 0;

 private:
  const TensorList& params_;
  FunctionRef<double()> closure_;
};

// A point along the direction of a line search.
struct LinePoint {
  double distance;
  double loss;
  double slope;  // The derivative of the loss along the direction.
  Tensor grad;
};

// Returns the minimum of the cubic that has the losses and slopes of both points, kept from `low` to `high`.
// If the cubic has none, it returns the middle of that range.
double cubic_minimum(const LinePoint& a, const LinePoint& b, double low, double high) {
  if (a.distance > b.distance) return cubic_minimum(b, a, low, high);
  const double width = b.distance - a.distance;
  const double bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width;
  const double root = std::sqrt(bend * bend - a.slope * b.slope);
  const double minimum = b.distance - width * (b.slope + root - bend) / (b.slope - a.slope + 2 * root);
  return std::isnan(minimum) ? (low + high) / 2 : std::min(std::max(minimum, low), high);
}

// Looks for a distance at which the loss has fallen enough and the slope has flattened enough, which are the
// strong Wolfe conditions.
class WolfeSearch {
 public:
  // `tries` limits the evaluations after the first.
  WolfeSearch(FlatProblem& problem, Tensor direction, LinePoint start, int64_t tries)
      : problem_(problem),
        direction_(std::move(direction)),
        origin_(problem.position()),
        start_(std::move(start)),
        last_evaluation_(problem.evaluations + 1 + tries) {}

  // Returns the best point that it found. The parameters stay where they were.
  LinePoint run(double first_distance) {
    LinePoint before = start_;
    LinePoint point = probe(first_distance);
    for (int extensions = 0; has_tries(); ++extensions) {
      if (!falls_enough(point) || (extensions > 1 && point.loss >= before.loss)) return zoom(before, point);
      if (is_flat_enough(point)) return point;
      if (point.slope >= 0) return zoom(before, point);
      const double nearest = point.distance + 0.01 * (point.distance - before.distance);
      const double next = cubic_minimum(before, point, nearest, 10 * point.distance);
      before = std::exchange(point, probe(next));
    }
    return zoom(start_, point);
  }

 private:
  bool has_tries() const { return problem_.evaluations < last_evaluation_; }
  // A loss of NaN has not fallen.
  bool falls_enough(const LinePoint& p) const {
    return p.loss <= start_.loss + 1e-4 * p.distance * start_.slope;
  }
  bool is_flat_enough(const LinePoint& p) const { return std::abs(p.slope) <= -0.9 * start_.slope; }

  LinePoint probe(double distance) {
    problem_.move(direction_, distance);
    const auto [loss, grad] = problem_.evaluate();
    problem_.return_to(origin_);
    return {distance, loss, dot_of(grad, direction_), grad};
  }

  // Narrows an interval that holds an acceptable point. `best` is kept as its end with the lower loss.
  LinePoint zoom(LinePoint best, LinePoint other) {
    if (other.loss < best.loss) std::swap(best, other);
    const double reach = largest_size(direction_);
    bool was_at_edge = false;
    while (has_tries()) {
      const double low = std::min(best.distance, other.distance);
      const double high = std::max(best.distance, other.distance);
      if ((high - low) * reach < 1e-9) break;
      double distance = cubic_minimum(best, other, low, high);
      // A guess near an end gains little. One such guess is tried, but a second in a row is moved inward.
      const double margin = (high - low) / 10;
      const bool is_at_edge = std::min(high - distance, distance - low) < margin;
      const bool moves_inward = is_at_edge && (was_at_edge || distance <= low || distance >= high);
      if (moves_inward) distance = std::min(std::max(distance, low + margin), high - margin);
      was_at_edge = is_at_edge && !moves_inward;

      LinePoint point = probe(distance);
      if (!falls_enough(point) || point.loss >= best.loss) {
        other = std::move(point);
        if (other.loss < best.loss) std::swap(best, other);
        continue;
      }
      if (is_flat_enough(point)) return point;
      if (point.slope * (other.distance - best.distance) >= 0) other = best;
      best = std::move(point);
    }
    return best;
  }

  FlatProblem& problem_;
  Tensor direction_;
  TensorList origin_;
  LinePoint start_;
  int64_t last_evaluation_;
};

// Adds the latest iteration to the history, unless it shows no positive curvature.
void remember_iteration(LbfgsState& state, const Tensor& grad, int64_t history_size) {
  const Tensor grad_change = grad - state.prev_flat_grad;
  const Tensor step = state.d * state.t;
  const double curvature = dot_of(grad_change, step);
  if (!(curvature > 1e-10)) return;
  while (std::ssize(state.ro) >= history_size) {
    state.old_dirs.erase(state.old_dirs.begin());
    state.old_stps.erase(state.old_stps.begin());
    state.ro.erase(state.ro.begin());
  }
  state.old_dirs.push_back(grad_change);
  state.old_stps.push_back(step);
  state.ro.push_back(1 / curvature);
  state.h_diag = curvature / dot_of(grad_change, grad_change);
}

// Returns the estimated inverse Hessian times -grad, by the two-loop recursion.
Tensor descent_direction(const LbfgsState& state, const Tensor& grad) {
  const Tensor direction = -grad;
  std::vector<double> shares(state.ro.size());
  for (size_t i = shares.size(); i-- > 0;) {
    shares[i] = state.ro[i] * dot_of(state.old_stps[i], direction);
    direction.add_(state.old_dirs[i], -shares[i]);
  }
  direction.mul_(state.h_diag);
  for (size_t i = 0; i < shares.size(); ++i)
    direction.add_(state.old_stps[i], shares[i] - state.ro[i] * dot_of(state.old_dirs[i], direction));
  return direction;
}

void iterate_lbfgs(FlatProblem& problem, const optim::Options& options, LbfgsState& state) {
  auto [loss, grad] = problem.evaluate();
  for (int64_t left = options.max_iter; left > 0 && !(largest_size(grad) <= options.tolerance_grad); --left) {
    const bool is_first = state.n_iter == 0;
    if (!is_first) remember_iteration(state, grad, options.history_size);
    state.d = descent_direction(state, grad);
    state.prev_flat_grad = grad;
    state.prev_loss = loss;
    ++state.n_iter;
    // Nothing is known of the scale at first, so the first step is kept short.
    state.t = options.lr * (is_first ? std::min(1.0, 1 / sum(abs(grad)).item<double>()) : 1);
    const double slope = dot_of(grad, state.d);
    if (slope > -options.tolerance_change) return;

    if (options.strong_wolfe) {
      const LinePoint found =
          WolfeSearch(problem, state.d, {0, loss, slope, grad}, options.max_eval - problem.evaluations)
              .run(state.t);
      state.t = found.distance;
      loss = found.loss;
      grad = found.grad;
    }
    problem.move(state.d, state.t);
    // After the last iteration, the next step's first evaluation serves.
    if (!options.strong_wolfe && left > 1) std::tie(loss, grad) = problem.evaluate();
    if (problem.evaluations >= options.max_eval ||
        largest_size(state.d) * std::abs(state.t) <= options.tolerance_change ||
        std::abs(loss - state.prev_loss) < options.tolerance_change)
      return;
  }
}

}  // namespace

void step_lbfgs(const TensorList& params, const optim::Options& options, LbfgsState& state,
                FunctionRef<double()> closure) {
  check(state.old_dirs.size() == state.ro.size() && state.old_stps.size() == state.ro.size() &&
            (state.n_iter == 0 || (state.d.defined() && state.prev_flat_grad.defined())),
        "the state of LBFGS is not complete");
  const EagerScope eagerly;
  const NoGrad no_grad;
  const auto with_gradients = [&] {
    const GradModeGuard recording(true);
    return closure();
  };
  FlatProblem problem(params, with_gradients);
  iterate_lbfgs(problem, options, state);
  state.func_evals += problem.evaluations;
}

TensorDict to_tensors(LbfgsState state) {
  TensorDict tensors;
  const auto store = [&]<class T>(const std::string& key, const T& value) {
    if constexpr (std::is_arithmetic_v<T>)
      tensors[key] = scalar_tensor(value, DType::float64);
    else if (value.defined())
      tensors[key] = value;
  };
  state.for_fields([&]<class T>(const char* name, const T& field) {
    if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, Tensor>) {
      store(name, field);
    } else {
      for (size_t i = 0; i < field.size(); ++i) store(format("{}.{}", name, i), field[i]);
    }
  });
  return tensors;
}

LbfgsState lbfgs_state_from(const TensorDict& tensors) {
  const auto read = [&]<class T>(const std::string& key, T& value) {
    if constexpr (std::is_arithmetic_v<T>)
      value = tensors.at(key).item<T>();
    else
      value = tensors.at(key);
  };
  LbfgsState state;
  state.for_fields([&]<class T>(const char* name, T& field) {
    if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, Tensor>) {
      if (tensors.contains(name)) read(name, field);
    } else {
      for (size_t i = 0; tensors.contains(format("{}.{}", name, i)); ++i)
        read(format("{}.{}", name, i), field.emplace_back());
    }
  });
  return state;
}

}  // namespace taper::detail
