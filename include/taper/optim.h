// Optimizers and learning rate schedules.
#pragma once

#include <taper/io.h>

#include <limits>

namespace taper::optim {

// Each optimizer reads those that PyTorch's has.
struct Options {
  double lr = 1e-3;
  double momentum = 0, dampening = 0;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  std::optional<double> weight_decay = {};  // By default 0.01 for AdamW, and 0 for the others.
  bool nesterov = false, amsgrad = false, maximize = false;
};

struct ParamGroup {
  TensorList params;
  Options options;
};

// A step updates all parameters that have a gradient, in one pass.
class Optimizer {
 public:
  void step();
  void zero_grad() const;
  void add_param_group(ParamGroup group);
  // PyTorch's, with nested keys joined by dots, as load_tensors() reads it: "state.0.exp_avg" and
  // "param_groups.0.lr".
  TensorDict state_dict() const;
  // On any mismatch it changes nothing.
  void load_state_dict(const TensorDict& state);

  std::vector<ParamGroup> param_groups;

  enum class Method_ : uint8_t { sgd, adam, adamw };

 protected:
  Optimizer(Method_ method, TensorList params, const Options& options);

 private:
  Method_ method_;
  std::vector<TensorDict> state_by_place_;
};

struct SGD : Optimizer {
  explicit SGD(TensorList params, const Options& options = {})
      : Optimizer(Method_::sgd, std::move(params), options) {}
};

struct Adam : Optimizer {
  explicit Adam(TensorList params, const Options& options = {})
      : Optimizer(Method_::adam, std::move(params), options) {}
};

struct AdamW : Optimizer {
  explicit AdamW(TensorList params, const Options& options = {})
      : Optimizer(Method_::adamw, std::move(params), options) {}
};

namespace lr_scheduler {

// The rate at a step, from the one that the group began with. Any such function is a schedule.
using Schedule = std::function<double(int64_t step, double base)>;

Schedule step(int64_t step_size, double gamma = 0.1);
Schedule multi_step(std::vector<int64_t> milestones, double gamma = 0.1);
Schedule exponential(double gamma);
Schedule constant(double factor = 1.0 / 3, int64_t total_iters = 5);
Schedule linear(double start_factor = 1.0 / 3, double end_factor = 1, int64_t total_iters = 5);
Schedule polynomial(int64_t total_iters = 5, double power = 1);
Schedule cosine_annealing(double t_max, double eta_min = 0);
Schedule cosine_annealing_warm_restarts(int64_t t_0, int64_t t_mult = 1, double eta_min = 0);
// From the base up to `peak` times that, and down to `end` times it.
Schedule one_cycle(int64_t total_steps, double pct_start = 0.3, double peak = 25, double end = 1e-4,
                   bool cosine = true);
// Each starts from its own step 0, at its milestone.
Schedule sequential(std::vector<Schedule> schedules, std::vector<int64_t> milestones);

// Sets the rate of each group, at once and then on each step. The optimizer must outlive it.
class Scheduler {
 public:
  Scheduler(Optimizer& optimizer, Schedule schedule);

  void step();
  TensorDict state_dict() const;
  void load_state_dict(const TensorDict& state);

 private:
  Optimizer& optimizer_;
  Schedule schedule_;
  std::vector<double> base_lrs_;
  int64_t last_epoch_ = 0;
};

// Lowers a rate when a metric has stopped improving.
struct Plateau {
  // What to multiply the rates by: 1, or `factor`.
  double step(double metric);

  bool maximize = false;
  double factor = 0.1;
  int64_t patience = 10;
  double threshold = 1e-4;
  bool relative = true;
  int64_t cooldown = 0;
  std::optional<double> best = {};
  int64_t num_bad_epochs = 0, cooldown_counter = 0;
};

}  // namespace lr_scheduler
}  // namespace taper::optim
