#include <taper/nn/sequences.h>
#include <taper/ops.h>

#include "base/check.h"

namespace taper::nn::utils::rnn {

PackedSequence pack_padded_sequence(const Tensor& input, const Tensor& lengths, bool batch_first,
                                    bool enforce_sorted) {
  const Tensor counts = lengths.to(Device(), DType::int64);
  if (enforce_sorted) {
    const auto [data, batch_sizes] = detail::_pack_padded_sequence(input, counts, batch_first);
    return {data, batch_sizes};
  }
  const int64_t batch_dim = batch_first ? 0 : 1;
  detail::check(input.dim() >= 2 && counts.shape() == Shape{input.size(batch_dim)},
                "lengths of shape {} do not suit a padded batch of shape {}", counts.shape(), input.shape());
  const auto [sorted, order] = sort(counts, 0, true);
  const Tensor sorted_indices = order.to(input.device());
  const auto [data, batch_sizes] =
      detail::_pack_padded_sequence(input.index_select(batch_dim, sorted_indices), sorted, batch_first);
  return {data, batch_sizes, sorted_indices, argsort(sorted_indices)};
}

PackedSequence pack_sequence(const TensorList& sequences, bool enforce_sorted) {
  const Tensor padded = pad_sequence(sequences, true);
  std::vector<int64_t> lengths;
  for (const Tensor& sequence : sequences) lengths.push_back(sequence.size(0));
  return pack_padded_sequence(padded, tensor(lengths), true, enforce_sorted);
}

std::pair<Tensor, Tensor> pad_packed_sequence(const PackedSequence& sequence, bool batch_first,
                                              double padding_value, std::optional<int64_t> total_length) {
  detail::check(total_length.value_or(1) > 0, "total_length must be positive, not {}",
                total_length.value_or(0));
  const auto [padded, lengths] = detail::_pad_packed_sequence(
      sequence.data, sequence.batch_sizes, batch_first, padding_value, total_length.value_or(0));
  const Tensor& order = sequence.unsorted_indices;
  if (!order.defined()) return {padded, lengths};
  return {padded.index_select(batch_first ? 0 : 1, order), lengths.index_select(0, order.cpu())};
}

}  // namespace taper::nn::utils::rnn
