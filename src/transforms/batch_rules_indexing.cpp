// The rules of vmap for the operators that read or write the elements that index tensors select.
#include "op_args.h"
#include "transforms/batch_rules.h"

namespace taper::detail {
namespace {

bool is_mask(const Tensor& index) {
  return index.defined() && (index.dtype() == DType::bool_ || index.dtype() == DType::uint8);
}

// How NumPy's advanced indexing lays out the selection of one example.
struct Selection {
  Selection(const Tensor& self, const TensorList& indices) : rank(self.dim()) {
    bool has_gap = false;
    std::optional<int64_t> last;
    for (int64_t i = 0; i < std::ssize(indices); ++i) {
      if (!indices[i].defined()) continue;
      if (!last) position = i;
      has_gap = has_gap || (last && *last != i - 1);
      last = i;
      index_rank = std::max(index_rank, is_mask(indices[i]) ? 1 : indices[i].dim());
      rank -= is_mask(indices[i]) ? indices[i].dim() : 1;
    }
    check_index(last.has_value() && rank >= 0, "the indices do not suit shape {}", self.shape());
    if (has_gap) position = 0;
    rank += index_rank;
  }

  // The indices of a batch. An index of the examples comes first, so in the batch's selection the indices'
  // dimensions follow the batch directly.
  TensorList batch_indices(const BatchCall& b, const Tensor& self, const TensorList& indices) const {
    const Tensor examples = arange(b.size(), DType::int64, std::nullopt, self.device());
    TensorList all{examples.view(SizeList{b.size()} + SizeList::filled(index_rank, 1))};
    for (const Tensor& index : indices) all.push_back(b.aligned(index, index_rank));
    return all;
  }
  // The indices' dimensions in a batch, if they start at `first` in an example.
  Shape dims_at(int64_t first) const {
    return row_major_order(1 + first + index_rank).slice(1 + first, 1 + first + index_rank);
  }

  int64_t rank;            // Of the selection.
  int64_t index_rank = 0;  // Of the shape that the indices broadcast to.
  int64_t position = 0;    // Where that shape stands in the selection.
};

bool has_batched_mask(const BatchCall& b, const TensorList& indices) {
  return std::ranges::any_of(indices, [&](const Tensor& t) { return is_mask(t) && b.is_batched(t); });
}

Tensor index_batch(const BatchCall& b, const op_index_Tensor::Args& a) {
  check(!has_batched_mask(b, a.indices),
        "a mask selects another number of elements in each example of vmap. Keep the shape fixed, as with "
        "where() or masked_fill()");
  const Selection s(a.self, a.indices);
  TensorList indices = s.batch_indices(b, a.self, a.indices);
  if (!b.is_batched(a.self)) {
    indices.erase(indices.begin());
    return index(a.self, indices).movedim(s.position, 0);
  }
  const Tensor selected = index(b.inner(a.self), indices);
  return s.position == 0 ? selected : selected.movedim(s.dims_at(0), s.dims_at(s.position));
}

// For index_put() and index_put_().
Batches put_batch(const BatchCall& b) {
  const Tensor& self = b.first();
  const auto& indices = b.arguments[1].get<TensorList>();
  const auto& values = b.arguments[2].get<Tensor>();
  const bool accumulates = b.arguments[3].as<bool>();
  if (has_batched_mask(b, indices)) {
    if (indices.size() > 1 || values.dim() > 0 || accumulates || b.op.parameters[0].written)
      return std::nullopt;
    // This is x[mask] = number.
    const Tensor& mask = indices[0];
    if (mask.dim() > self.dim() || mask.shape() != self.shape().slice(0, mask.dim())) return std::nullopt;
    Tensor condition = b.inner(mask).to(DType::bool_);
    while (condition.dim() <= self.dim()) condition = condition.unsqueeze(-1);
    return TensorList{where(condition, b.aligned(values, self.dim()).to(self.dtype()), b.inner(self))};
  }
  const Selection s(self, indices);
  Tensor source = values;
  if (values.dim() > 0 || b.is_batched(values)) {
    source = b.is_batched(values) ? b.inner(values) : values.unsqueeze(0);
    while (source.dim() > s.rank + 1 && source.size(1) == 1) source = source.squeeze(1);
    while (source.dim() <= s.rank) source = source.unsqueeze(1);
    if (s.position > 0) source = source.movedim(s.dims_at(s.position), s.dims_at(0));
    if (values.dim() == 0) source = source.to(self.dtype());
  }
  return b.run({b.batch(self), s.batch_indices(b, self, indices), source, accumulates});
}

// Turns a batch of vectors of indices into an index for gather() or scatter() along `dim` of the batch
// `like`.
Tensor spread_index(const Tensor& indices, int64_t dim, const Tensor& like) {
  SizeList shape = SizeList::filled(like.dim(), 1);
  SizeList expanded = sizes_of(like);
  shape[0] = size_of(indices, 0);
  shape[dim] = expanded[dim] = indices.dim() == 1 ? 1 : size_of(indices, 1);
  return indices.reshape(shape).expand(expanded);
}

Tensor index_select_batch(const BatchCall& b, const op_index_select::Args& a) {
  if (a.self.dim() == 0 || a.index.dim() > 1) return {};
  const int64_t dim = batch_dim(a.self, a.dim);
  const Tensor self = b.inner(a.self);
  const Tensor indices = b.inner(a.index);
  if (!b.is_batched(a.index)) return self.index_select(dim, indices);
  if (b.is_batched(a.self)) return self.gather(dim, spread_index(indices, dim, self));
  const Size count = a.index.dim() == 0 ? 1 : size_of(indices, 1);
  return self.index_select(dim - 1, indices.flatten())
      .unflatten(dim - 1, {b.size(), count})
      .movedim(dim - 1, 0);
}

// For index_add(), index_copy() and index_fill(). Indices that differ between the examples make a scatter.
Batches write_slices(const BatchCall& b) {
  const auto& indices = b.arguments[2].get<Tensor>();
  const Value& source = b.arguments[3];
  if (b.first().dim() == 0 || indices.dim() > 1) return std::nullopt;
  const int64_t dim = batch_dim(b.first(), b.arguments[1].as<int64_t>());
  if (source.is<Tensor>()) {
    Shape expected = b.first().shape();
    expected[dim - 1] = indices.numel();
    if (source.get<Tensor>().shape() != expected) return std::nullopt;
  }
  Values given = b.batches();
  if (!b.is_batched(indices)) {
    given[1] = dim;
    given[2] = indices;
    return b.run(given);
  }
  const auto& self = given[0].get<Tensor>();
  const Tensor all = b.inner(indices);
  if (!source.is<Tensor>()) {
    const Tensor from_start = where(all < 0, all + size_of(self, dim), all);
    return TensorList{self.scatter(dim, spread_index(from_start, dim, self), source.get<Scalar>())};
  }
  const auto& values = given[3].get<Tensor>();
  const Tensor spread = spread_index(all, dim, self);
  if (&b.op == &op_index_copy::op) return TensorList{self.scatter(dim, spread, values)};
  const auto& alpha = given[4].get<Scalar>();
  const bool is_one = alpha.id_() == kNoSymbol && alpha.to<Complex>() == 1.0;
  return TensorList{self.scatter_add(dim, spread, is_one ? values : (values * alpha).to(values.dtype()))};
}

Tensor embedding_batch(const BatchCall& b, const op_embedding::Args& a) {
  if (a.scale_grad_by_freq || a.weight.dim() != 2) return {};
  if (!b.is_batched(a.weight)) return embedding(a.weight, b.inner(a.indices), a.padding_idx, false, a.sparse);
  if (a.padding_idx.value() >= 0) return {};
  const Tensor tables = b.inner(a.weight);
  const Tensor rows = b.batch(a.indices).unsqueeze(-1).flatten(1);
  return tables.gather(1, spread_index(rows, 1, tables))
      .view(SizeList{b.size()} + b.sizes(a.indices) + SizeList{size_of(tables, 2)});
}

Tensor searchsorted_batch(const BatchCall& b, const op_searchsorted_Tensor::Args& a) {
  const auto search = [&](const Tensor& sorted, const Tensor& values, const Tensor& sorter) {
    return searchsorted(sorted, values, a.out_int32, a.right, a.side, sorter);
  };
  if (a.sorted_sequence.dim() != 1) {
    if (a.sorted_sequence.dim() == 0) return {};
    return search(b.batch(a.sorted_sequence), b.batch(a.self), b.batch(a.sorter));
  }
  if (a.self.dim() == 0 && a.self.dtype() != a.sorted_sequence.dtype()) return {};  // It promotes otherwise.
  if (!b.is_batched(a.sorted_sequence) && !b.is_batched(a.sorter))
    return search(a.sorted_sequence, b.inner(a.self), a.sorter);
  const Tensor values = b.batch(a.self);
  return search(b.batch(a.sorted_sequence), values.unsqueeze(-1).flatten(1), b.batch(a.sorter))
      .reshape(sizes_of(values));
}

}  // namespace

void add_indexing_rules(BatchRules& rules) {
  rules.add(
      "aten::gather aten::scatter.src aten::scatter.value aten::scatter_add aten::scatter_reduce.two "
      "taper::combine_at_",
      [](const BatchCall& b) {
        // An empty index may have any rank.
        return b.arguments[2].get<Tensor>().dim() == b.first().dim() ? along_dims(b) : std::nullopt;
      });
  rules.add("aten::index_put aten::index_put_", put_batch);
  rules.add("aten::index_add aten::index_copy aten::index_fill.int_Scalar", write_slices);
  rules.add<op_index_Tensor>(index_batch);
  rules.add<op_index_select>(index_select_batch);
  rules.add<op_embedding>(embedding_batch);
  rules.add<op_searchsorted_Tensor>(searchsorted_batch);
}

}  // namespace taper::detail
