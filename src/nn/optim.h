// The part of the optimizers and schedulers that C++ and Python share. Each keeps the state in its own way.
#pragma once

#include <taper/optim.h>

#include "base/function_ref.h"

namespace taper::detail {

using Method = optim::Optimizer::Method_;

void check_options(const optim::Options& options);
// `name` is as in a state dict.
optim::Options with_option(optim::Options options, Method method, std::string_view name, double value);

// The state of a group's parameters, by their places and PyTorch's keys. What is not there is undefined.
struct GroupState {
  FunctionRef<Tensor(size_t, const char*)> get;
  FunctionRef<void(size_t, const char*, const Tensor&)> set;
};

// Brings the state up to date, and returns the work on the parameters themselves.
std::function<void()> prepare_step(Method method, const TensorList& params, const optim::Options& options,
                                   const GroupState& state);

// The schedule's rate at `step`. Where something else has changed the `present` one, that change is kept.
double scheduled_rate(const optim::lr_scheduler::Schedule& schedule, int64_t step, double base,
                      double present);

// From `start` to `end`, as `progress` goes from 0 to 1.
double along_cosine(double start, double end, double progress);
// The steps since the latest restart, and the length of the present cycle.
std::pair<int64_t, int64_t> place_in_cycle(int64_t step, int64_t first_length, int64_t growth);

// The two halves of Plateau::step. The second returns whether the rates are due to fall.
bool improves(const optim::lr_scheduler::Plateau& plateau, double metric);
bool count_epoch(optim::lr_scheduler::Plateau& plateau, bool has_improved);

}  // namespace taper::detail
