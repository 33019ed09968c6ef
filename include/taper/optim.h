// Optimizers and learning rate schedules, as in torch.optim.
#pragma once

#include <taper/io.h>

#include <limits>

namespace taper::optim {

// The options of all optimizers. Each optimizer reads the options that PyTorch's optimizer of that name has.
struct Options {
  // The learning rate.
  double lr = 1e-3;
  // For SGD: the momentum factor, and its dampening.
  double momentum = 0, dampening = 0;
  // For Adam and AdamW: the decay rates of the averages of the gradient and of its square.
  std::array<double, 2> betas{0.9, 0.999};
  // For Adam and AdamW: the number that is added to the denominator.
  double eps = 1e-8;
  // The weight decay. The default is 0.01 for AdamW, and 0 for the others.
  std::optional<double> weight_decay = {};
  // `nesterov` is for SGD, and `amsgrad` for Adam and AdamW. `maximize` climbs the gradient instead of
  // descending it.
  bool nesterov = false, amsgrad = false, maximize = false;
};

// Parameters that share their options.
struct ParamGroup {
  // The parameters.
  TensorList params;
  // Their options, which may be changed between steps.
  Options options;
};

// The base of SGD, Adam and AdamW.
class Optimizer {
 public:
  // Updates every parameter that has a gradient, in one pass.
  void step();
  // Removes the gradients of all parameters.
  void zero_grad() const;
  // Adds parameters that have their own options.
  void add_param_group(ParamGroup group);
  // Returns PyTorch's state dict with nested keys joined by dots, as load_tensors() reads it. Examples are
  // "state.0.exp_avg" and "param_groups.0.lr".
  TensorDict state_dict() const;
  // Copies a state in. On any mismatch it throws Error and changes nothing.
  void load_state_dict(const TensorDict& state);

  // The parameters and their options. The constructor makes the first group.
  std::vector<ParamGroup> param_groups;

  enum class Method_ : uint8_t { sgd, adam, adamw };

 protected:
  Optimizer(Method_ method, TensorList params, const Options& options);

 private:
  Method_ method_;
  std::vector<TensorDict> state_by_place_;
};

// Stochastic gradient descent, with optional momentum.
struct SGD : Optimizer {
  // Makes an optimizer with one group of parameters.
  explicit SGD(TensorList params, const Options& options = {})
      : Optimizer(Method_::sgd, std::move(params), options) {}
};

// The Adam optimizer, which adds weight decay to the gradient.
struct Adam : Optimizer {
  // Makes an optimizer with one group of parameters.
  explicit Adam(TensorList params, const Options& options = {})
      : Optimizer(Method_::adam, std::move(params), options) {}
};

// Adam with decoupled weight decay.
struct AdamW : Optimizer {
  // Makes an optimizer with one group of parameters.
  explicit AdamW(TensorList params, const Options& options = {})
      : Optimizer(Method_::adamw, std::move(params), options) {}
};

namespace lr_scheduler {

// A function from the number of a step, and a group's initial learning rate, to the rate for that step. Any
// such function is a schedule.
using Schedule = std::function<double(int64_t step, double base)>;

// Multiplies the rate by `gamma` every `step_size` steps.
Schedule step(int64_t step_size, double gamma = 0.1);

// Multiplies the rate by `gamma` at each milestone.
Schedule multi_step(std::vector<int64_t> milestones, double gamma = 0.1);

// Multiplies the rate by `gamma` on every step.
Schedule exponential(double gamma);

// Uses `factor` times the rate for the first `total_iters` steps.
Schedule constant(double factor = 1.0 / 3, int64_t total_iters = 5);

// Moves from `start_factor` to `end_factor` times the rate, over `total_iters` steps.
Schedule linear(double start_factor = 1.0 / 3, double end_factor = 1, int64_t total_iters = 5);

// Lowers the rate to 0 over `total_iters` steps, along a polynomial.
Schedule polynomial(int64_t total_iters = 5, double power = 1);

// Lowers the rate to `eta_min` over `t_max` steps, along half a cosine.
Schedule cosine_annealing(double t_max, double eta_min = 0);

// Repeats cosine annealing. The first period has `t_0` steps, and each is `t_mult` times as long as the one
// before.
Schedule cosine_annealing_warm_restarts(int64_t t_0, int64_t t_mult = 1, double eta_min = 0);

// Raises the rate to `peak` times its initial value over the fraction `pct_start` of the steps, and then
// lowers it to `end` times its initial value.
Schedule one_cycle(int64_t total_steps, double pct_start = 0.3, double peak = 25, double end = 1e-4,
                   bool cosine = true);

// Switches to the next schedule at each milestone. Each schedule starts from its own step 0.
Schedule sequential(std::vector<Schedule> schedules, std::vector<int64_t> milestones);

// Applies a schedule to the learning rate of each of an optimizer's groups.
class Scheduler {
 public:
  // Sets the rates for step 0. The optimizer must outlive the scheduler.
  Scheduler(Optimizer& optimizer, Schedule schedule);

  // Sets the rates for the next step.
  void step();
  // These save and restore the number of the step and the initial rates.
  TensorDict state_dict() const;
  void load_state_dict(const TensorDict& state);

 private:
  Optimizer& optimizer_;
  Schedule schedule_;
  std::vector<double> base_lrs_;
  int64_t last_epoch_ = 0;
};

// Tells when to lower the learning rate because a metric has stopped improving, like PyTorch's
// ReduceLROnPlateau.
struct Plateau {
  // Takes the latest value of the metric, and returns what to multiply the rates by: 1, or `factor`.
  double step(double metric);

  // Whether a larger metric is better.
  bool maximize = false;
  // The factor by which to lower the rates.
  double factor = 0.1;
  // The number of steps without improvement that are tolerated.
  int64_t patience = 10;
  // The smallest change that counts as an improvement.
  double threshold = 1e-4;
  // Whether `threshold` is a fraction of the best value.
  bool relative = true;
  // The number of steps to wait after lowering the rates, before counting again.
  int64_t cooldown = 0;
  // The best value of the metric so far.
  std::optional<double> best = {};
  // The steps since the last improvement, and the steps of cooldown that are left.
  int64_t num_bad_epochs = 0, cooldown_counter = 0;
};

}  // namespace lr_scheduler
}  // namespace taper::optim
