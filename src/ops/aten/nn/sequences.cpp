// Batches of sequences of unequal length: padding them, and packing them into the rows of a PackedSequence.
#include <numeric>

#include "core/backend.h"
#include "ops/aten/nn/recurrent.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

Tensor index_vector(std::span<const int64_t> numbers, Device device = {}) {
  const Tensor vector = allocate({{std::ssize(numbers)}, DType::int64});
  std::ranges::copy(numbers, pointer<int64_t>(vector));
  return vector.to(device);
}

// Counts, for each k from 0, the entries of a descending list that exceed k. That turns the lengths of
// sequences into the batch sizes of their steps, and those back into the lengths.
Shape conjugate_counts(const Shape& descending) {
  Shape counts;
  for (int64_t i = descending.size(); i > 0; --i)
    while (counts.size() < descending[i - 1]) counts.push_back(i);
  return counts;
}

}  // namespace

RaggedLayout::RaggedLayout(Shape batch_sizes, int64_t rows) : batch_sizes_(std::move(batch_sizes)) {
  check(!batch_sizes_.empty() && batch_sizes_.back() > 0 &&
            std::ranges::is_sorted(batch_sizes_, std::greater()),
        "the batch sizes must be positive and never grow, but are {}", batch_sizes_);
  int64_t total = 0;
  for (const int64_t size : batch_sizes_) {
    check(size <= rows - total, "the batch sizes add up to more than the data's {} rows", rows);
    first_rows_.push_back(total);
    total += size;
  }
  check(total == rows, "the batch sizes add up to {}, but the data has {} rows", total, rows);
}

Tensor RaggedLayout::at_step(const Tensor& rows, int64_t step) const {
  return rows.narrow(0, first_rows_[step], batch_sizes_[step]);
}

Tensor RaggedLayout::padded_positions(int64_t step_stride, int64_t batch_stride, Device device) const {
  std::vector<int64_t> positions;
  for (int64_t step = 0; step < steps(); ++step)
    for (int64_t i = 0; i < batch_sizes_[step]; ++i)
      positions.push_back(step * step_stride + i * batch_stride);
  return index_vector(positions, device);
}

Tensor RaggedLayout::final_rows(bool reverse, Device device) const {
  Shape rows = conjugate_counts(batch_sizes_);
  for (int64_t i = 0; i < batch(); ++i) rows[i] = first_rows_[reverse ? 0 : rows[i] - 1] + i;
  return index_vector(rows, device);
}

Tensor RaggedLayout::previous_rows(bool reverse, Device device) const {
  std::vector<int64_t> rows;
  for (int64_t step = 0; step < steps(); ++step) {
    const int64_t before = reverse ? step + 1 : step - 1;
    const int64_t continued = before >= 0 && before < steps() ? batch_sizes_[before] : 0;
    for (int64_t i = 0; i < batch_sizes_[step]; ++i)
      rows.push_back(i < continued ? batch() + first_rows_[before] + i : i);
  }
  return index_vector(rows, device);
}

Tensor RaggedLayout::lengths() const { return index_vector(conjugate_counts(batch_sizes_)); }

Shape read_counts(const Tensor& counts, const char* name) {
  check(counts.dim() == 1 && counts.dtype() == DType::int64 && has_host_memory(home_of(counts)),
        "{} must be a vector of int64 on the CPU, not {} of shape {} on {}", name, counts.dtype(),
        counts.shape(), to_string(counts.device()));
  Shape numbers;
  for (const Tensor& count : counts.unbind(0)) numbers.push_back(as_size(count.item()).value());
  return numbers;
}

TAPER_OP(_pack_padded_sequence,
         "aten::_pack_padded_sequence(Tensor input, Tensor lengths, bool batch_first) -> (Tensor, Tensor)"){
  .tags = Tag::data_dependent,
  .ref =
      [](const Args& a) {
        check_rank(a.input, 2, kMaxRank);
        const Shape lengths = read_counts(a.lengths, "the lengths");
        const int64_t steps = size_of(a.input, a.batch_first ? 1 : 0).value();
        const int64_t batch = size_of(a.input, a.batch_first ? 0 : 1).value();
        check(a.input.numel() > 0, "an empty tensor cannot be packed");
        check(lengths.size() == batch, "there are {} lengths for {} sequences", lengths.size(), batch);
        check(std::ranges::min(lengths) > 0 && std::ranges::max(lengths) <= steps,
              "each length must be from 1 to the padded length {}, but they are {}", steps, lengths);
        check(
            std::ranges::is_sorted(lengths, std::greater()),
            "the lengths {} must go from the longest to the shortest. Pass enforce_sorted=False to have them "
            "sorted",
            lengths);
        const RaggedLayout layout(conjugate_counts(lengths),
                                  std::accumulate(lengths.begin(), lengths.end(), int64_t{0}));
        const Tensor positions =
            layout.padded_positions(a.batch_first ? 1 : batch, a.batch_first ? steps : 1, a.input.device());
        return std::array{a.input.flatten(0, 1).index_select(0, positions),
                          index_vector(layout.batch_sizes())};
      },
};

TAPER_OP(
        _pad_packed_sequence,
        "aten::_pad_packed_sequence(Tensor data, Tensor batch_sizes, bool batch_first, Scalar padding_value, "
        "int total_length) -> (Tensor, Tensor)"){
  .tags = Tag::data_dependent,
  .ref =
      [](const Args& a) {
        check_rank(a.data, 1, kMaxRank, "the data");
        const RaggedLayout layout(read_counts(a.batch_sizes, "the batch sizes"), size_of(a.data, 0).value());
        const int64_t steps = a.total_length > 0 ? a.total_length : layout.steps();
        check(steps >= layout.steps(), "total_length is {}, but the longest sequence has {} steps", steps,
              layout.steps());
        SizeList sizes = sizes_of(a.data);
        sizes[0] = checked_mul(steps, layout.batch());
        const Tensor positions = layout.padded_positions(layout.batch(), 1, a.data.device());
        const Tensor padded = a.data.new_full(sizes, a.padding_value)
                                  .index_copy(0, positions, a.data)
                                  .unflatten(0, {steps, layout.batch()});
        return std::array{a.batch_first ? padded.transpose(0, 1) : padded, layout.lengths()};
      },
};

TAPER_OP(pad_sequence,
         "aten::pad_sequence(Tensor[] sequences, bool batch_first=False, float padding_value=0., "
         "str padding_side=\"right\") -> Tensor"){
  .ref =
      [](const Args& a) {
        check(!a.sequences.empty(), "there are no sequences to pad");
        check(a.padding_side == "left" || a.padding_side == "right",
              "padding_side must be 'left' or 'right', not '{}'", a.padding_side);
        Size longest = 0;
        for (const Tensor& sequence : a.sequences) {
          check_rank(sequence, 1, kMaxRank, "a sequence");
          longest = max_size(longest, size_of(sequence, 0));
        }
        // One cat() joins the sequences and slices of a single block of padding.
        const Tensor& first = a.sequences[0];
        SizeList sizes = sizes_of(first);
        sizes[0] = longest;
        const Tensor padding = first.new_full(sizes, a.padding_value);
        TensorList parts;
        for (const Tensor& sequence : a.sequences) {
          parts.push_back(sequence.to(first.dtype()));
          parts.insert(parts.end() - (a.padding_side == "left" ? 1 : 0),
                       padding.slice(0, size_of(sequence, 0)));
        }
        sizes.insert(0, std::ssize(a.sequences));
        const Tensor padded = cat(parts).view(sizes);
        return a.batch_first ? padded : padded.transpose(0, 1).contiguous();
      },
};

// A convolution over [time, batch, channels], whose weight is [width, input channels, output channels].
TAPER_OP(conv_tbc, "aten::conv_tbc(Tensor self, Tensor weight, Tensor bias, int pad=0) -> Tensor"){
  .tags = Tag::autocast_low,
  .ref =
      [](const Args& a) {
        check_rank(a.self, 3, 3);
        check_rank(a.weight, 3, 3, "the weight");
        const Tensor result =
            conv1d(a.self.permute({1, 2, 0}), a.weight.permute({2, 1, 0}), a.bias, {1}, SizeList{a.pad});
        return result.permute({2, 0, 1}).contiguous();
      },
};

}  // namespace taper::detail
