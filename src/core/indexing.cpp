#include <taper/indexing.h>
#include <taper/ops.h>

#include "core/tensor.h"

namespace taper {
namespace {

int64_t dimensions_taken(const Index& item) {
  if (const auto* t = std::get_if<Tensor>(&item.value))
    return t->dtype() == DType::bool_ || t->dtype() == DType::uint8 ? t->dim() : 1;
  return std::holds_alternative<int64_t>(item.value) || std::holds_alternative<Slice>(item.value) ? 1 : 0;
}

// Applies integers and slices, and returns the indices that remain for aten::index.
TensorList narrow_down(Tensor& view, std::vector<Index> key) {
  int64_t spare = view.dim();
  int ellipses = 0;
  for (Index& item : key) {
    if (const auto* t = std::get_if<Tensor>(&item.value); t && t->dim() == 0) {
      if (t->dtype() == DType::bool_)
        item = t->item<bool>();
      else if (t->dtype() == DType::int64 || t->dtype() == DType::int32)
        item = t->item<int64_t>();
    }
    spare -= dimensions_taken(item);
    ellipses += std::holds_alternative<EllipsisType>(item.value) ? 1 : 0;
  }
  detail::check_index(spare >= 0 && ellipses <= 1, "too many indices or ellipses for a tensor of shape {}",
                      view.shape());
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
      indices.resize(indices.size() + spare);
      dim += spare;
    } else {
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
  const TensorList indices = narrow_down(view, key);
  return !indices.empty() ? view.index(indices) : detail::is_same(view, *this) ? alias() : view;
}

void Tensor::put_at(const std::vector<Index>& key, const Tensor& value) const {
  Tensor view = *this;
  const TensorList indices = narrow_down(view, key);
  Tensor source = value.to(dtype(), false, /*copy=*/detail::storage_of(value) == detail::storage_of(view));
  while (source.dim() > (indices.empty() ? view.dim() : 0) && source.size(0) == 1) source = source[0];
  indices.empty() ? view.copy_(source) : view.index_put_(indices, source);
}

}  // namespace taper
