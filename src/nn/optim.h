// The arithmetic of the optimizers and schedulers, which C++ and Python share. Each language stores the state
// in its own way.
#pragma once

#include <taper/optim.h>

#include "base/function_ref.h"

namespace taper::detail {

using Method = optim::Optimizer::Method_;

// Throws if an option is out of its range.
void check_options(const optim::Options& options, Method method);
// Returns the options with one of them changed. `name` is as in a state dict, such as "lr" or "betas.0".
optim::Options with_option(optim::Options options, Method method, std::string_view name, double value);

// Access to the optimizer's state for one group, by a parameter's index and PyTorch's key, such as "exp_avg".
// get() returns an undefined tensor for state that does not exist yet.
struct GroupState {
  FunctionRef<Tensor(size_t, const char*)> get;
  FunctionRef<void(size_t, const char*, const Tensor&)> set;
};

// Creates missing state and counts the step. Returns the function that updates the parameters, which does not
// use `state`, so that Python can run it without the GIL.
std::function<void()> prepare_step(Method method, const TensorList& params, const optim::Options& options,
                                   const GroupState& state);

// Returns the schedule's rate at `step`. If something else has changed the `present` rate since the step
// before, the result keeps that change as a factor.
double scheduled_rate(const optim::lr_scheduler::Schedule& schedule, int64_t step, double base,
                      double present);

// Follows half a cosine from `start` to `end`, as `progress` goes from 0 to 1.
double along_cosine(double start, double end, double progress);
// Returns the steps since the latest restart, and the length of the present cycle. Each cycle is `growth`
// times as long as the one before.
std::pair<int64_t, int64_t> place_in_cycle(int64_t step, int64_t first_length, int64_t growth);
// For a triangular wave, returns the number of whole cycles before `step`, and the height there, from 0 to 1.
std::pair<int64_t, double> place_in_triangle(int64_t step, double period, double rising_share);

// Plateau::step() is these two in turn. count_epoch() returns whether the rates are due to fall.
bool improves(const optim::lr_scheduler::Plateau& plateau, double metric);
bool count_epoch(optim::lr_scheduler::Plateau& plateau, bool has_improved);

}  // namespace taper::detail
