// Python-style indexing for C++, which Tensor::at() and Tensor::put_at() offer.
#include <taper/indexing.h>
#include <taper/ops.h>

#include "core/dispatch/transform_hooks.h"

namespace taper {
namespace {

// How many of the tensor's dimensions an item indexes. A mask indexes as many as it has.
int64_t dimensions_taken(const Index& item) {
  if (const auto* t = std::get_if<Tensor>(&item.value))
    return t->dtype() == DType::bool_ || t->dtype() == DType::uint8 ? t->dim() : 1;
  return std::holds_alternative<int64_t>(item.value) || std::holds_alternative<Slice>(item.value) ? 1 : 0;
}

// Applies the integers, slices and new axes of `key` to `view`. Returns the tensor indices that remain for
// aten::index, with an undefined entry for each dimension that is kept whole.
TensorList apply_basic_indices(Tensor& view, std::vector<Index> key) {
  int64_t unindexed = view.dim();
  int ellipses = 0;
  for (Index& item : key) {
    // A tensor without dimensions indexes like a number, unless it has one for each example of vmap.
    if (const auto* t = std::get_if<Tensor>(&item.value); t && t->dim() == 0 && !detail::is_batched(*t)) {
      if (t->dtype() == DType::bool_)
        item = t->item<bool>();
      else if (t->dtype() == DType::int64 || t->dtype() == DType::int32)
        item = t->item<int64_t>();
    }
    unindexed -= dimensions_taken(item);
    ellipses += std::holds_alternative<EllipsisType>(item.value) ? 1 : 0;
  }
  detail::check_index(unindexed >= 0 && ellipses <= 1,
                      "too many indices or ellipses for a tensor of shape {}", view.shape());
  TensorList indices;
  int64_t dim = 0;
  for (const Index& item : key) {
    const auto& value = item.value;
    if (const auto* number = std::get_if<int64_t>(&value)) {
      view = view.select(dim, *number);
    } else if (const auto* t = std::get_if<Tensor>(&value)) {
      indices.push_back(*t);
      dim += dimensions_taken(item);
    } else if (const auto* slice = std::get_if<Slice>(&value)) {
      if (slice->start || slice->stop || slice->step != 1)
        view = view.slice(dim, slice->start, slice->stop, slice->step);
      indices.emplace_back();
      ++dim;
    } else if (std::holds_alternative<EllipsisType>(value)) {
      indices.resize(indices.size() + unindexed);
      dim += unindexed;
    } else {  // None adds a dimension. A bool adds one too, and then selects from it as a mask.
      view = view.unsqueeze(dim++);
      indices.push_back(std::holds_alternative<bool>(value) ? full({1}, std::get<bool>(value)) : Tensor());
    }
  }
  while (!indices.empty() && !indices.back().defined()) indices.pop_back();
  return indices;
}

}  // namespace

Tensor Tensor::at(const std::vector<Index>& key) const {
  Tensor view = *this;
  const TensorList indices = apply_basic_indices(view, key);
  if (!indices.empty()) return view.index(indices);
  return detail::is_same(view, *this) ? alias() : view;
}

void Tensor::put_at(const std::vector<Index>& key, const Tensor& value) const {
  Tensor view = *this;
  const TensorList indices = apply_basic_indices(view, key);
  Tensor source = value.to(dtype(), false, /*copy=*/detail::storage_of(value) == detail::storage_of(view));
  // As in PyTorch, the value may have extra leading dimensions of size 1.
  while (source.dim() > (indices.empty() ? view.dim() : 0) && source.size(0) == 1) source = source[0];
  if (indices.empty())
    view.copy_(source);
  else
    view.index_put_(indices, source);
}

}  // namespace taper
