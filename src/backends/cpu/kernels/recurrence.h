// The steps of a recurrent layer, in float32.
#pragma once

#include "base/context.h"

namespace taper::detail {

enum class Cell : uint8_t { lstm, gru, tanh, relu };

constexpr int64_t gate_count(Cell cell) { return cell == Cell::lstm ? 4 : cell == Cell::gru ? 3 : 1; }

namespace cpu {

// All arrays are contiguous.
struct Recurrence {
  Cell cell;
  int64_t steps, batch, features;
  bool reverse;
  const float* gates;    // [steps, batch, gates * features]: the input's share.
  const float* weight;   // Packed.
  const float* bias;     // May be null.
  const float* initial;  // [batch, features]
  float* memory;         // An LSTM's, which is updated.
  float* out;            // [steps, batch, features]
};

void recur(const Context& context, const Recurrence& recurrence);

}  // namespace cpu
}  // namespace taper::detail
