// Optimizers and learning rate schedules, as in torch.optim.
#pragma once

#include <taper/io.h>

#include <limits>

namespace taper::optim {

// The options of all optimizers. Each optimizer reads the options that PyTorch's optimizer of that name has.
// The defaults here are those of SGD, Adam and AdamW. Each other optimizer has a struct with its own options
// and defaults, such as RMSpropOptions, which describes them and converts to this one.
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
  // The options that only RMSprop, Adagrad, Adadelta, NAdam, RAdam, ASGD and Rprop have.
  double alpha = 0, lr_decay = 0, initial_accumulator_value = 0, rho = 0, momentum_decay = 0, lambd = 0,
         t0 = 0;
  bool centered = false, decoupled_weight_decay = false;
  std::array<double, 2> etas{}, step_sizes{};
  // The options that only Adafactor has.
  double beta2_decay = 0, eps2 = 0, d = 0;
  std::optional<double> eps1 = {};
  // The options that only Muon has.
  std::array<double, 3> ns_coefficients{};
  int64_t ns_steps = 0;
  bool match_rms_adamw = false;
  // The options that only LBFGS has.
  int64_t max_iter = 0, max_eval = 0, history_size = 0;
  double tolerance_grad = 0, tolerance_change = 0;
  bool strong_wolfe = false;
};

// Parameters that share their options.
struct ParamGroup {
  // The parameters.
  TensorList params;
  // Their options, which may be changed between steps.
  Options options;
};

// The base of the optimizers.
class Optimizer {
 public:
  // Updates every parameter that has a gradient, in one pass.
  void step();
  // Calls `closure`, which computes the loss and its gradients, takes a step, and returns that loss. LBFGS
  // needs this form, and calls `closure` several times.
  Tensor step(const std::function<Tensor()>& closure);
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

  enum class Method_ : uint8_t {
    sgd,
    adam,
    adamw,
    rmsprop,
    adagrad,
    adadelta,
    adamax,
    nadam,
    radam,
    asgd,
    rprop,
    sparse_adam,
    adafactor,
    muon,
    lbfgs
  };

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

// The options of RMSprop.
struct RMSpropOptions {
  // Converts them for a ParamGroup.
  operator Options() const;

  // The learning rate.
  double lr = 1e-2;
  // The decay rate of the averages.
  double alpha = 0.99;
  // The number that is added to the denominator.
  double eps = 1e-8;
  // The weight decay, which is added to the gradient.
  double weight_decay = 0;
  // The momentum factor.
  double momentum = 0;
  // Whether to divide by the gradient's standard deviation instead.
  bool centered = false;
  // Whether to climb the gradient instead of descending it.
  bool maximize = false;
};

// Divides the gradient by the root of a moving average of its square.
struct RMSprop : Optimizer {
  // Makes an optimizer with one group of parameters.
  explicit RMSprop(TensorList params, const RMSpropOptions& options = {})
      : Optimizer(Method_::rmsprop, std::move(params), options) {}
};

// The options of Adagrad.
struct AdagradOptions {
  // Converts them for a ParamGroup.
  operator Options() const;

  // The learning rate.
  double lr = 1e-2;
  // After n steps, the rate is divided by 1 + n * lr_decay.
  double lr_decay = 0;
  // The weight decay, which is added to the gradient.
  double weight_decay = 0;
  // The value at which the sum starts.
  double initial_accumulator_value = 0;
  // The number that is added to the denominator.
  double eps = 1e-10;
  // Whether to climb the gradient instead of descending it.
  bool maximize = false;
};

// Divides the gradient by the root of the sum of its squares so far.
struct Adagrad : Optimizer {
  // Makes an optimizer with one group of parameters.
  explicit Adagrad(TensorList params, const AdagradOptions& options = {})
      : Optimizer(Method_::adagrad, std::move(params), options) {}
};

// The options of Adadelta.
struct AdadeltaOptions {
  // Converts them for a ParamGroup.
  operator Options() const;

  // The learning rate.
  double lr = 1;
  // The decay rate of the averages.
  double rho = 0.9;
  // The number that is added to both averages.
  double eps = 1e-6;
  // The weight decay, which is added to the gradient.
  double weight_decay = 0;
  // Whether to climb the gradient instead of descending it.
  bool maximize = false;
};

// Scales the gradient by the size of recent steps over the size of recent gradients.
struct Adadelta : Optimizer {
  // Makes an optimizer with one group of parameters.
  explicit Adadelta(TensorList params, const AdadeltaOptions& options = {})
      : Optimizer(Method_::adadelta, std::move(params), options) {}
};

// The options of Adamax.
struct AdamaxOptions {
  // Converts them for a ParamGroup.
  operator Options() const;

  // The learning rate.
  double lr = 2e-3;
  // The decay rates of the gradient's average and of its maximum.
  std::array<double, 2> betas{0.9, 0.999};
  // The number that is added to the denominator.
  double eps = 1e-8;
  // The weight decay, which is added to the gradient.
  double weight_decay = 0;
  // Whether to climb the gradient instead of descending it.
  bool maximize = false;
};

// Adam with a decaying maximum of the gradient's size in place of its root mean square.
struct Adamax : Optimizer {
  // Makes an optimizer with one group of parameters.
  explicit Adamax(TensorList params, const AdamaxOptions& options = {})
      : Optimizer(Method_::adamax, std::move(params), options) {}
};

// The options of NAdam.
struct NAdamOptions {
  // Converts them for a ParamGroup.
  operator Options() const;

  // The learning rate.
  double lr = 2e-3;
  // The decay rates of the averages of the gradient and of its square.
  std::array<double, 2> betas{0.9, 0.999};
  // The number that is added to the denominator.
  double eps = 1e-8;
  // The weight decay, which is added to the gradient.
  double weight_decay = 0;
  // The speed at which the momentum warms up.
  double momentum_decay = 4e-3;
  // Whether the weight decay shrinks the parameters directly, as AdamW's does.
  bool decoupled_weight_decay = false;
  // Whether to climb the gradient instead of descending it.
  bool maximize = false;
};

// Adam with Nesterov momentum.
struct NAdam : Optimizer {
  // Makes an optimizer with one group of parameters.
  explicit NAdam(TensorList params, const NAdamOptions& options = {})
      : Optimizer(Method_::nadam, std::move(params), options) {}
};

// The options of RAdam.
struct RAdamOptions {
  // Converts them for a ParamGroup.
  operator Options() const;

  // The learning rate.
  double lr = 1e-3;
  // The decay rates of the averages of the gradient and of its square.
  std::array<double, 2> betas{0.9, 0.999};
  // The number that is added to the denominator.
  double eps = 1e-8;
  // The weight decay, which is added to the gradient.
  double weight_decay = 0;
  // Whether the weight decay shrinks the parameters directly, as AdamW's does.
  bool decoupled_weight_decay = false;
  // Whether to climb the gradient instead of descending it.
  bool maximize = false;
};

// Adam with a correction for the variance of its early steps.
struct RAdam : Optimizer {
  // Makes an optimizer with one group of parameters.
  explicit RAdam(TensorList params, const RAdamOptions& options = {})
      : Optimizer(Method_::radam, std::move(params), options) {}
};

// The options of ASGD.
struct ASGDOptions {
  // Converts them for a ParamGroup.
  operator Options() const;

  // The learning rate.
  double lr = 1e-2;
  // The decay of the parameters and of the rate, and the power of the rate's decay.
  double lambd = 1e-4, alpha = 0.75;
  // The step at which averaging starts.
  double t0 = 1e6;
  // The weight decay, which is added to the gradient.
  double weight_decay = 0;
  // Whether to climb the gradient instead of descending it.
  bool maximize = false;
};

// Stochastic gradient descent that keeps an average of the parameters, as its state "ax".
struct ASGD : Optimizer {
  // Makes an optimizer with one group of parameters.
  explicit ASGD(TensorList params, const ASGDOptions& options = {})
      : Optimizer(Method_::asgd, std::move(params), options) {}
};

// The options of Rprop.
struct RpropOptions {
  // Converts them for a ParamGroup.
  operator Options() const;

  // The first step size.
  double lr = 1e-2;
  // The factors by which a step shrinks and grows.
  std::array<double, 2> etas{0.5, 1.2};
  // The smallest and the largest step.
  std::array<double, 2> step_sizes{1e-6, 50};
  // Whether to climb the gradient instead of descending it.
  bool maximize = false;
};

// Moves each element by a step of its own, which grows while the gradient keeps its sign.
struct Rprop : Optimizer {
  // Makes an optimizer with one group of parameters.
  explicit Rprop(TensorList params, const RpropOptions& options = {})
      : Optimizer(Method_::rprop, std::move(params), options) {}
};

// The options of SparseAdam.
struct SparseAdamOptions {
  // Converts them for a ParamGroup.
  operator Options() const;

  // The learning rate.
  double lr = 1e-3;
  // The decay rates of the averages of the gradient and of its square.
  std::array<double, 2> betas{0.9, 0.999};
  // The number that is added to the denominator.
  double eps = 1e-8;
  // Whether to climb the gradient instead of descending it.
  bool maximize = false;
};

// Adam for tables of embeddings. It updates only the rows whose gradient is not all zero.
struct SparseAdam : Optimizer {
  // Makes an optimizer with one group of parameters.
  explicit SparseAdam(TensorList params, const SparseAdamOptions& options = {})
      : Optimizer(Method_::sparse_adam, std::move(params), options) {}
};

// The options of Adafactor.
struct AdafactorOptions {
  // Converts them for a ParamGroup.
  operator Options() const;

  // The largest step, as a fraction of the parameter's root mean square.
  double lr = 1e-2;
  // Step n has the weight n^beta2_decay in the averages.
  double beta2_decay = -0.8;
  // The smallest denominator. The default is the epsilon of the parameter's dtype.
  std::optional<double> eps1 = {};
  // The smallest root mean square that a parameter is taken to have.
  double eps2 = 1e-3;
  // The root mean square at which an update is clipped.
  double d = 1;
  // The weight decay, which shrinks the parameters directly.
  double weight_decay = 0;
  // Whether to climb the gradient instead of descending it.
  bool maximize = false;
};

// Keeps the average squares of a matrix's rows and columns, in place of one for each element.
struct Adafactor : Optimizer {
  // Makes an optimizer with one group of parameters.
  explicit Adafactor(TensorList params, const AdafactorOptions& options = {})
      : Optimizer(Method_::adafactor, std::move(params), options) {}
};

// The options of Muon.
struct MuonOptions {
  // Converts them for a ParamGroup.
  operator Options() const;

  // The learning rate.
  double lr = 1e-3;
  // The weight decay, which shrinks the parameters directly.
  double weight_decay = 0.1;
  // The momentum factor.
  double momentum = 0.95;
  // Whether the momentum is Nesterov's.
  bool nesterov = true;
  // The polynomial of the Newton-Schulz iteration.
  std::array<double, 3> ns_coefficients{3.4445, -4.775, 2.0315};
  // The smallest norm by which the momentum is divided.
  double eps = 1e-7;
  // The number of Newton-Schulz iterations.
  int64_t ns_steps = 5;
  // Whether a step is scaled to the size of AdamW's, like `adjust_lr_fn="match_rms_adamw"`.
  bool match_rms_adamw = false;
};

// Momentum that is made nearly orthogonal before each step. Every parameter must be a matrix.
struct Muon : Optimizer {
  // Makes an optimizer with one group of parameters.
  explicit Muon(TensorList params, const MuonOptions& options = {})
      : Optimizer(Method_::muon, std::move(params), options) {}
};

// The options of LBFGS.
struct LBFGSOptions {
  // Converts them for a ParamGroup.
  operator Options() const;

  // The learning rate.
  double lr = 1;
  // The most iterations in one step.
  int64_t max_iter = 20;
  // The most calls of the closure in one step. The default is 5/4 of `max_iter`.
  std::optional<int64_t> max_eval = {};
  // A step ends when the gradient is this small, or when the loss or the parameters change this little.
  double tolerance_grad = 1e-7, tolerance_change = 1e-9;
  // The number of past iterations from which the curvature is estimated.
  int64_t history_size = 100;
  // Whether to search along each direction, like `line_search_fn="strong_wolfe"`.
  bool strong_wolfe = false;
};

// The limited-memory BFGS method. It has one group of parameters, and its step() needs a closure.
struct LBFGS : Optimizer {
  // Makes an optimizer with one group of parameters.
  explicit LBFGS(TensorList params, const LBFGSOptions& options = {})
      : Optimizer(Method_::lbfgs, std::move(params), options) {}
};

namespace swa_utils {

// Moves each average by the fraction `weight` of the way to its tensor, in one pass. A weight of 1 - decay
// gives an exponential moving average, and 1 / (n + 1) adds a term to the plain average of n.
void update_averages(const TensorList& averages, const TensorList& tensors, double weight);

}  // namespace swa_utils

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
// lowers it to `end` times its initial value. With `three_phase`, it first falls back as fast as it rose.
Schedule one_cycle(int64_t total_steps, double pct_start = 0.3, double peak = 25, double end = 1e-4,
                   bool cosine = true, bool three_phase = false);

// Climbs from the initial rate to `max_lr` over `step_size_up` steps, returns over `step_size_down` steps,
// and repeats. Each cycle is `decay` times as high as the one before.
Schedule cyclic(double max_lr, double step_size_up = 2000, std::optional<double> step_size_down = {},
                double decay = 1);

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
