// All the time steps of one direction of a recurrent layer, and of its gradient, in float32.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/kernels/matmul/packed_weight.h"
#include "base/context.h"

namespace taper::detail {

enum class Cell : uint8_t { lstm, gru, tanh, relu };

constexpr int64_t gate_count(Cell cell) {
  if (cell == Cell::lstm) return 4;
  return cell == Cell::gru ? 3 : 1;
}

namespace cpu {

// All arrays are contiguous, and the gates are in PyTorch's order.
struct Recurrence {
  Cell cell;
  int64_t steps;
  int64_t batch;
  int64_t features;
  bool reverse;
  const float* gates;    // [steps, batch, gates * features]: the input's share of each gate.
  PackedWeight weight;   // From the hidden state to the gates.
  const float* bias;     // The bias of that matmul, or null.
  const float* initial;  // [batch, features]: the first hidden state.
  float* memory;         // [batch, features]: an LSTM's cell state, which is updated in place.
  float* out;            // [steps, batch, features]: the hidden state after each step.
};

void recur(const Context& context, const Recurrence& recurrence);

// Sequences of unequal length, from the longest to the shortest. An array of "rows" has step 0 of all of
// them, then step 1 of those that have one, and so on.
struct RaggedRecurrence {
  Cell cell;
  std::span<const int64_t> batch_sizes;  // The sequences that have each step.
  int64_t features;
  bool reverse;
  PackedWeight weight;  // From the hidden state to the gates, and the other way in the backward pass.
};

// The arguments and the results of taper::recur_ragged, which describes them. All are contiguous.
struct RaggedForward {
  const float* gates;
  const float* bias;
  const float* hidden;
  const float* memory;
  float* outputs;
  float* memories;
};

// The arguments and the results of taper::recur_ragged_backward, which describes them. All are contiguous.
struct RaggedBackward {
  const float* grad;
  const float* grad_memory;
  const float* gate_slopes;
  const float* carried_slopes;
  const float* memory_slopes;
  float* of_gates;
  float* of_outputs;
  float* of_hidden;
  float* of_memory;
};

void recur_ragged(const Context& context, const RaggedRecurrence& recurrence, const RaggedForward& arrays);
void recur_ragged_backward(const Context& context, const RaggedRecurrence& recurrence,
                           const RaggedBackward& arrays);

}  // namespace cpu
}  // namespace taper::detail
