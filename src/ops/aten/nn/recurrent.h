// What the recurrent operators share: one time step, and the layout of sequences of unequal length.
#pragma once

#include <taper/tensor.h>

#include <vector>

#include "backends/cpu/kernels/recurrence.h"

namespace taper::detail {

struct RecurrentState {
  Tensor hidden;
  Tensor memory = {};  // The cell state, which only an LSTM has.
};

// One time step. `x` and `h` are the input and the hidden state, each after its linear layer.
RecurrentState cell_step(Cell cell, const Tensor& x, const Tensor& h, const RecurrentState& state);

// The rows of a PackedSequence. The sequences are sorted from the longest to the shortest. Step 0 of all of
// them comes first, then step 1 of those that have one, and so on.
class RaggedLayout {
 public:
  // `batch_sizes` has the number of sequences at each step. They must add up to `rows`.
  RaggedLayout(Shape batch_sizes, int64_t rows);

  const Shape& batch_sizes() const { return batch_sizes_; }
  int64_t steps() const { return batch_sizes_.size(); }
  int64_t batch() const { return batch_sizes_[0]; }
  // The rows of one step.
  Tensor at_step(const Tensor& rows, int64_t step) const;

  // Each of these returns an int64 vector on `device`.

  // For each row, its index in a padded [steps, batch] matrix with these strides.
  Tensor padded_positions(int64_t step_stride, int64_t batch_stride, Device device) const;
  // For each sequence, the row that a pass in that direction ends with.
  Tensor final_rows(bool reverse, Device device) const;
  // For each row, the index of the state before it, among the initial states followed by all rows.
  Tensor previous_rows(bool reverse, Device device) const;
  // For each sequence, its number of steps. This one is on the CPU.
  Tensor lengths() const;

 private:
  Shape batch_sizes_;
  std::vector<int64_t> first_rows_;  // Of each step.
};

// Reads a vector of lengths or of batch sizes, which must be int64 and on the CPU.
Shape read_counts(const Tensor& counts, const char* name);

// Runs one direction of a layer over ragged rows. `gates` is the input's contribution, as [rows, gates], and
// `projection` may be undefined. Returns the hidden state of each row, and leaves the final states in
// `state`.
Tensor run_ragged(Cell cell, const RaggedLayout& layout, const Tensor& gates, const Tensor& weight,
                  const Tensor& bias, const Tensor& projection, bool reverse, RecurrentState& state);

}  // namespace taper::detail
