// embedding and embedding_bag, which look up rows of a table.
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// ATen's codes for `mode`.
constexpr int64_t kBagSum = 0;
constexpr int64_t kBagMean = 1;
constexpr int64_t kBagMax = 2;

// Looks up every index, and reduces the rows of each bag with scatter_reduce. The other three results are for
// ATen's backward pass: each index's bag, each bag's size, and the row that each maximum came from. As in
// PyTorch, they are empty or zero where that pass does not need them.
template <class Args>
std::array<Tensor, 4> embedding_bag_ref(const Args& a, int64_t padding, bool for_gradient) {
  check_rank(a.indices, 1, 1, "the indices");
  check_rank(a.offsets, 1, 1, "the offsets");
  check(a.mode >= kBagSum && a.mode <= kBagMax && (a.mode == kBagSum || !a.per_sample_weights.defined()),
        "mode must be 0, 1 or 2, and 0 with per-sample weights, not {}", a.mode);
  const DType index_type = promote_types(a.indices.dtype(), a.offsets.dtype());
  const Size count = size_of(a.indices, 0);
  const Size bags = size_of(a.offsets, 0) - (a.include_last_offset ? 1 : 0);
  const Tensor offsets = a.offsets.to(DType::int64);
  _assert_async(all(diff(offsets, 1, 0, Tensor(), offsets.new_full({1}, count)) >= 0) &
                    all(offsets.slice(0, 0, 1) == 0),
                "the offsets must start at 0, never fall, and not pass the number of indices");
  const Tensor bag = bucketize(arange(count), offsets, false, true) - 1;
  // Padding, and indices past the last offset, go to a spare bag that is then cut off.
  const Tensor slot = masked_fill(bag, (a.indices == padding) | (bag < 0), bags);
  const auto per_bag = [&](const Tensor& values, std::string_view how) {
    return values.new_zeros({bags + 1, size_of(values, 1)})
        .scatter_reduce(0, slot.unsqueeze(1).expand_as(values), values, how, false);
  };
  const Tensor position = arange(count).unsqueeze(1);
  Tensor rows = upcast_half(embedding(a.weight, a.indices, -1, a.scale_grad_by_freq));
  if (a.per_sample_weights.defined()) rows = rows * a.per_sample_weights.view({count, 1});
  // PyTorch's maximum ignores a NaN, unless the NaN comes first in its bag.
  if (a.mode == kBagMax) {
    const Tensor is_later = per_bag(position, "amin").index_select(0, slot) != position;
    rows = masked_fill(rows, isnan(rows) & is_later, -kInfinity);
  }
  std::string_view reduce = "sum";
  if (a.mode == kBagMean) reduce = "mean";
  if (a.mode == kBagMax) reduce = "amax";
  const Tensor result = per_bag(rows, reduce);
  const Tensor sizes = per_bag(ones_like(position), "sum").squeeze(1) * (a.mode == kBagSum ? 0 : 1);
  Tensor max_indices = sizes.clone();
  if (a.mode == kBagMax) {
    const Tensor first =
        per_bag(where(isnan(rows) | (rows == result.index_select(0, slot)), position, count), "amin");
    max_indices = masked_fill(take(constant_pad_nd(a.indices, {0, 1}), first), (sizes == 0).unsqueeze(1), 0);
  }
  // These are the conditions of PyTorch's fast path, which leaves the indices' bags empty.
  const bool plain_sum =
      a.mode == kBagSum && padding < 0 && a.weight.dtype() != DType::float64 && a.weight.stride(1) == 1;
  const Size kept = a.mode == kBagSum && !for_gradient ? size_of(a.offsets, 0) : bags;
  return {result.slice(0, 0, bags).to(a.weight.dtype()),
          bag.slice(0, 0, plain_sum ? 0 : count).to(index_type), sizes.slice(0, 0, kept).to(index_type),
          max_indices.slice(0, 0, kept).to(index_type)};
}

}  // namespace

TAPER_OP(embedding,
         "aten::embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, bool "
         "scale_grad_by_freq=False, bool sparse=False) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.weight, 2, 2, "the weight");
        return a.weight.index_select(0, a.indices.flatten())
            .view(sizes_of(a.indices) + SizeList{size_of(a.weight, 1)});
      },
  .vjp = {Arg::weight, Arg::indices,
          [](const Args& a, const Back& b) {
            return embedding_dense_backward(b.grad, a.indices, size_of(a.weight, 0), a.padding_idx,
                                            a.scale_grad_by_freq);
          }},
};

TAPER_OP(embedding_dense_backward,
         "aten::embedding_dense_backward(Tensor grad_output, Tensor indices, SymInt num_weights, SymInt "
         "padding_idx, bool scale_grad_by_freq) -> Tensor"){
  .ref =
      [](const Args& a) {
        const Tensor rows = a.indices.flatten();
        const Size width = size_of(a.grad_output, -1);
        Tensor grad = masked_fill(a.grad_output.reshape({numel_of(rows), width}),
                                  (rows == a.padding_idx).unsqueeze(1), 0);
        if (a.scale_grad_by_freq) {
          const Tensor counts = rows.new_zeros({a.num_weights}).index_add(0, rows, ones_like(rows));
          grad = grad *
                 reciprocal(counts.to(DType::float64)).to(grad.dtype()).index_select(0, rows).unsqueeze(1);
        }
        return grad.new_zeros({a.num_weights, width}).index_add(0, rows, grad);
      },
};

TAPER_OP(_embedding_bag,
         "aten::_embedding_bag(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq=False, "
         "int mode=0, bool sparse=False, Tensor? per_sample_weights=None, bool include_last_offset=False, "
         "int padding_idx=-1) -> (Tensor, Tensor, Tensor, Tensor)"){
  .ref = [](const Args& a) { return embedding_bag_ref(a, a.padding_idx, true); }};
TAPER_OP(_embedding_bag_forward_only,
         "aten::_embedding_bag_forward_only(Tensor weight, Tensor indices, Tensor offsets, bool "
         "scale_grad_by_freq=False, int mode=0, bool sparse=False, Tensor? per_sample_weights=None, bool "
         "include_last_offset=False, int padding_idx=-1) -> (Tensor, Tensor, Tensor, Tensor)"){
  .ref = [](const Args& a) { return embedding_bag_ref(a, a.padding_idx, false); }};
TAPER_OP(embedding_bag,
         "aten::embedding_bag(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq=False, "
         "int mode=0, bool sparse=False, Tensor? per_sample_weights=None, bool include_last_offset=False) -> "
         "(Tensor, Tensor, Tensor, Tensor)"){
  .ref = [](const Args& a) { return embedding_bag_ref(a, -1, false); }};

TAPER_OP(embedding_bag_padding_idx,
         "aten::embedding_bag.padding_idx(Tensor weight, Tensor indices, Tensor offsets, bool "
         "scale_grad_by_freq, int mode, bool sparse, Tensor? per_sample_weights, bool include_last_offset, "
         "int? padding_idx) -> (Tensor, Tensor, Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        const bool from_end = a.padding_idx.value_or(0) < 0;
        return embedding_bag_ref(
            a, a.padding_idx.value_or(-1) + (from_end ? size_of(a.weight, 0).value() : 0), false);
      },
};

}  // namespace taper::detail
