// Batches of sequences of unequal length, which RNN, GRU and LSTM take without their padding.
#pragma once

#include <taper/tensor.h>

#include <optional>
#include <utility>

namespace taper::nn::utils::rnn {

// Sequences that are sorted from the longest to the shortest, and stored step by step.
struct PackedSequence {
  // Step 0 of all sequences, then step 1 of those that have one, and so on.
  Tensor data;
  // The number of sequences at each step, as int64 on the CPU.
  Tensor batch_sizes;
  // The original position of each sorted sequence. It is undefined if they were given in that order.
  Tensor sorted_indices = {};
  // The inverse of that permutation.
  Tensor unsorted_indices = {};
};

// Packs a padded batch of shape [time, batch, ...]. With `enforce_sorted`, the lengths must not grow.
PackedSequence pack_padded_sequence(const Tensor& input, const Tensor& lengths, bool batch_first = false,
                                    bool enforce_sorted = true);
// Packs a list of sequences, each of shape [length, ...].
PackedSequence pack_sequence(const TensorList& sequences, bool enforce_sorted = true);
// Returns the padded batch and the lengths, both in the original order.
std::pair<Tensor, Tensor> pad_packed_sequence(const PackedSequence& sequence, bool batch_first = false,
                                              double padding_value = 0,
                                              std::optional<int64_t> total_length = {});

}  // namespace taper::nn::utils::rnn
