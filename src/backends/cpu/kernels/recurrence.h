// All the time steps of one direction of a recurrent layer, in float32.
#pragma once

#include <cstdint>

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

}  // namespace cpu
}  // namespace taper::detail
