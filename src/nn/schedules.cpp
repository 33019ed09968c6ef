// Learning rate schedules, in closed form.
#include <taper/ops.h>

#include <cmath>
#include <numbers>

#include "base/numbers.h"
#include "nn/optim.h"

namespace taper::detail {

double scheduled_rate(const optim::lr_scheduler::Schedule& schedule, int64_t step, double base,
                      double present) {
  const double before = step == 0 ? base : schedule(step - 1, base);  // What the schedule set last.
  if (present == before) return schedule(step, base);
  return before == 0 ? present + schedule(step, base) : present / before * schedule(step, base);
}

double along_cosine(double start, double end, double progress) {
  return end + (start - end) * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

std::pair<int64_t, int64_t> place_in_cycle(int64_t step, int64_t first_length, int64_t growth) {
  check(first_length > 0, "a schedule's length must be positive, not {}", first_length);
  int64_t length = first_length;
  while (growth > 1 && step >= length) {
    step -= length;
    length = checked_mul(length, growth);
  }
  return {step % length, length};
}

std::pair<int64_t, double> place_in_triangle(int64_t step, double period, double rising_share) {
  check(period > 0, "a schedule's length must be positive, not {}", period);
  const double cycles = static_cast<double>(step) / period;
  const double x = cycles - std::floor(cycles);
  const bool rises = x <= rising_share && rising_share > 0;
  return {static_cast<int64_t>(cycles), rises ? x / rising_share : (1 - x) / (1 - rising_share)};
}

bool improves(const optim::lr_scheduler::Plateau& plateau, double metric) {
  if (!plateau.best) return !std::isnan(metric);
  const double sign = plateau.maximize ? -1 : 1;
  const double margin = plateau.threshold * (plateau.relative ? *plateau.best : 1);
  return sign * metric < sign * *plateau.best - margin;
}

bool count_epoch(optim::lr_scheduler::Plateau& plateau, bool has_improved) {
  plateau.num_bad_epochs = has_improved || plateau.cooldown_counter > 0 ? 0 : plateau.num_bad_epochs + 1;
  plateau.cooldown_counter = std::max<int64_t>(plateau.cooldown_counter - 1, 0);
  if (plateau.num_bad_epochs <= plateau.patience) return false;
  plateau.cooldown_counter = plateau.cooldown;
  plateau.num_bad_epochs = 0;
  return true;
}

}  // namespace taper::detail

namespace taper::optim::lr_scheduler {
namespace {

using detail::along_cosine;
using detail::check;

double fraction_done(int64_t step, int64_t total) {
  return static_cast<double>(std::min(step, total)) / static_cast<double>(total);
}

void check_positive(double count) { check(count > 0, "a schedule's length must be positive, not {}", count); }

}  // namespace

Schedule step(int64_t step_size, double gamma) {
  check_positive(static_cast<double>(step_size));
  return [=](int64_t at, double base) { return base * std::pow(gamma, std::div(at, step_size).quot); };
}

Schedule multi_step(std::vector<int64_t> milestones, double gamma) {
  return [gamma, milestones = std::move(milestones)](int64_t at, double base) {
    const auto passed = std::ranges::count_if(milestones, [&](int64_t milestone) { return milestone <= at; });
    return base * std::pow(gamma, passed);
  };
}

Schedule exponential(double gamma) { return step(1, gamma); }

Schedule constant(double factor, int64_t total_iters) {
  return [=](int64_t at, double base) { return at < total_iters ? base * factor : base; };
}

Schedule linear(double start_factor, double end_factor, int64_t total_iters) {
  check_positive(static_cast<double>(total_iters));
  return [=](int64_t at, double base) {
    return base * std::lerp(start_factor, end_factor, fraction_done(at, total_iters));
  };
}

Schedule polynomial(int64_t total_iters, double power) {
  check_positive(static_cast<double>(total_iters));
  return [=](int64_t at, double base) { return base * std::pow(1 - fraction_done(at, total_iters), power); };
}

Schedule cosine_annealing(double t_max, double eta_min) {
  check_positive(t_max);
  return
      [=](int64_t at, double base) { return along_cosine(base, eta_min, static_cast<double>(at) / t_max); };
}

Schedule cosine_annealing_warm_restarts(int64_t t_0, int64_t t_mult, double eta_min) {
  check_positive(static_cast<double>(std::min(t_0, t_mult)));
  return [=](int64_t at, double base) {
    const auto [since_restart, length] = detail::place_in_cycle(at, t_0, t_mult);
    return along_cosine(base, eta_min, fraction_done(since_restart, length));
  };
}

Schedule one_cycle(int64_t total_steps, double pct_start, double peak, double end, bool cosine,
                   bool three_phase) {
  check_positive(static_cast<double>(total_steps));
  check(pct_start >= 0 && pct_start <= 1, "pct_start must be from 0 to 1, not {}", pct_start);
  return [=](int64_t at, double base) {
    check(at <= total_steps, "step {} is past the cycle's {}", at, total_steps);
    const double peak_step = pct_start * static_cast<double>(total_steps) - 1;
    const auto now = static_cast<double>(at);
    // The steps at which the phases end, and the factors there.
    std::vector<std::pair<double, double>> corners{{0, 1}, {peak_step, peak}};
    if (three_phase) corners.emplace_back(2 * peak_step, 1);
    corners.emplace_back(total_steps - 1, end);
    size_t phase = 1;
    while (phase + 1 < corners.size() && now > corners[phase].first) ++phase;
    const auto [first_step, from] = corners[phase - 1];
    const auto [last_step, to] = corners[phase];
    const double progress = last_step > first_step ? (now - first_step) / (last_step - first_step) : 1;
    return base * (cosine ? along_cosine(from, to, progress) : std::lerp(from, to, progress));
  };
}

Schedule cyclic(double max_lr, double step_size_up, std::optional<double> step_size_down, double decay) {
  const double period = step_size_up + step_size_down.value_or(step_size_up);
  check_positive(period);
  return [=](int64_t at, double base) {
    const auto [cycles, height] = detail::place_in_triangle(at, period, step_size_up / period);
    return base + (max_lr - base) * height * std::pow(decay, cycles);
  };
}

Schedule sequential(std::vector<Schedule> schedules, std::vector<int64_t> milestones) {
  check(schedules.size() == milestones.size() + 1 && std::ranges::is_sorted(milestones),
        "there must be one more schedule than milestones, which must be in order");
  return [schedules = std::move(schedules), milestones = std::move(milestones)](int64_t at, double base) {
    const auto passed = std::ranges::upper_bound(milestones, at) - milestones.begin();
    return schedules[passed](passed == 0 ? at : at - milestones[passed - 1], base);
  };
}

Scheduler::Scheduler(Optimizer& optimizer, Schedule schedule)
    : optimizer_(optimizer), schedule_(std::move(schedule)) {
  for (ParamGroup& group : optimizer.param_groups) {
    base_lrs_.push_back(group.options.lr);
    group.options.lr = schedule_(0, group.options.lr);
  }
}

void Scheduler::step() {
  ++last_epoch_;
  for (size_t i = 0; i < base_lrs_.size(); ++i) {
    double& rate = optimizer_.param_groups.at(i).options.lr;
    rate = detail::scheduled_rate(schedule_, last_epoch_, base_lrs_[i], rate);
  }
}

TensorDict Scheduler::state_dict() const {
  return {{"last_epoch", scalar_tensor(last_epoch_, DType::int64)}, {"base_lrs", tensor(base_lrs_)}};
}

void Scheduler::load_state_dict(const TensorDict& state) {
  std::vector<double> rates = state.at("base_lrs").to_vector<double>();
  check(rates.size() == base_lrs_.size(), "the state has {} rates for {} groups", rates.size(),
        base_lrs_.size());
  last_epoch_ = state.at("last_epoch").item<int64_t>();
  base_lrs_ = std::move(rates);
}

double Plateau::step(double metric) {
  const bool has_improved = detail::improves(*this, metric);
  if (has_improved) best = metric;
  return detail::count_epoch(*this, has_improved) ? factor : 1;
}

}  // namespace taper::optim::lr_scheduler
