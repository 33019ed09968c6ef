// The steps of the optimizers other than SGD, Adam and LBFGS, and the handling of a parameter's state.
#pragma once

#include "nn/optim.h"

namespace taper::detail {

// Returns an uninitialized tensor with the shape, dtype and device that this state of the parameter has.
Tensor empty_state(std::string_view key, const Tensor& param);
// Returns a parameter's state of that key. If there is none yet, it starts with every element `start`.
Tensor state_or_filled(const GroupState& state, size_t index, const char* key, const Tensor& param,
                       double start = 0);
// Replaces a state that is one number with change(number), and returns the old number.
double change_number(const Tensor& number, FunctionRef<double(double)> change);
// Counts a step of the parameter, and returns its number. The first is 1.
double count_step(const GroupState& state, size_t index, const Tensor& param);

// Each of these is prepare_step() for some of the methods. The first takes those that treat each element by
// itself.
std::function<void()> prepare_elementwise(Method method, const TensorList& params,
                                          const optim::Options& options, const GroupState& state);
std::function<void()> prepare_adafactor(const TensorList& params, const optim::Options& options,
                                        const GroupState& state);
std::function<void()> prepare_muon(const TensorList& params, const optim::Options& options,
                                   const GroupState& state);

// Throws if the method cannot train this parameter.
void check_parameter(Method method, const Tensor& param);

// As in PyTorch, an optimizer treats a complex number as two real ones.
Tensor as_real_pairs(const Tensor& t);

}  // namespace taper::detail
