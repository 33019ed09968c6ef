// Removes the copies that a trace can do without, which it can prove because it knows every use of every
// region.
#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "compiler/plan/trace.h"
#include "op_args.h"

namespace taper::detail {
namespace {

// The stride of a dimension of size 1 does not matter.
bool have_same_layout(const Tensor& a, const Tensor& b) {
  if (a.shape() != b.shape() || a.dtype() != b.dtype()) return false;
  for (int64_t d = 0; d < a.dim(); ++d) {
    if (a.shape()[d] != 1 && a.strides()[d] != b.strides()[d]) return false;
  }
  return true;
}

bool covers_its_region(const Tensor& t) { return nbytes(t) == storage_of(t)->size && is_dense(t); }

// `regions` are those that the call uses.
void drop_call(Trace& trace, size_t call, std::initializer_list<Region*> regions) {
  trace.calls[call].op = nullptr;
  for (Region* region : regions)
    std::erase_if(region->uses, [&](const Region::Use& use) { return use.call == call; });
}

// Moves every use of `from` into the region of `to`. Uses can share a tensor, and `adjust` is called once for
// each distinct tensor.
void move_uses(Region& from, const Tensor& to, FunctionRef<void(TensorImpl&)> adjust) {
  std::vector<Region::Use>& uses = region_of(to)->uses;
  for (Region::Use& use : from.uses) {
    TensorImpl& t = use.tensor.impl_();
    if (t.storage.get() == &from) {
      adjust(t);
      t.storage = to.impl_().storage;
    }
    uses.insert(std::ranges::upper_bound(uses, use.call, {}, &Region::Use::call), use);
  }
  from.uses.clear();
}

// Finds `source.copy_(copy)`, if that is the next call to touch `source`, and neither tensor changes after
// it.
std::optional<size_t> find_write_back(const Trace& trace, size_t after, const Tensor& source,
                                      const Tensor& copy) {
  const auto& uses = region_of(source)->uses;
  const auto next = std::ranges::upper_bound(uses, after, {}, &Region::Use::call);
  if (next == uses.end()) return std::nullopt;
  const Call& call = trace.calls[next->call];
  const auto is_same_view = [](const Value& v, const Tensor& t) {
    return region_of(v.get<Tensor>()) == region_of(t) && have_same_layout(v.get<Tensor>(), t);
  };
  const auto writes_later = [&](const Region::Use& use) { return use.writes && use.call > next->call; };
  const bool found = call.op == &op_copy_::op && is_same_view(call.arguments[0], source) &&
                     is_same_view(call.arguments[1], copy) && std::ranges::none_of(uses, writes_later) &&
                     std::ranges::none_of(region_of(copy)->uses, writes_later);
  return found ? std::optional(next->call) : std::nullopt;
}

// Calls `body` with the index, the source and the result of each clone that copies a whole region as it lies.
void for_whole_clones(Trace& trace, FunctionRef<void(size_t, const Tensor&, const Tensor&)> body) {
  for (size_t i = 0; i < trace.calls.size(); ++i) {
    if (trace.calls[i].op != &op_clone::op) continue;
    const Tensor source = trace.calls[i].arguments[0].get<Tensor>();
    const Tensor copy = trace.calls[i].results[0];
    const Region* region = region_of(source);
    if (region && region->kind != Region::Kind::folded && covers_its_region(source) &&
        have_same_layout(source, copy))
      body(i, source, copy);
  }
}

// Whether a call updates the region in place, as opposed to filling it with a result.
bool is_updated_in_place(const Trace& trace, const Region& region) {
  return std::ranges::any_of(region.uses, [&](const Region::Use& use) {
    return use.writes && trace.calls[use.call].results.empty();
  });
}

// The dimension of `piece` that dimension `dim` of `view` shows, or the rank of `piece` if there is none.
int64_t find_source_dim(const Tensor& piece, const Tensor& view, int64_t dim) {
  for (int64_t d = 0; d < piece.dim(); ++d) {
    if (piece.shape()[d] == view.shape()[dim] && piece.strides()[d] == view.strides()[dim]) return d;
  }
  return piece.dim();
}

// Whether a use would still work if `piece` had other strides. It must show the whole piece, with the
// dimensions in any order, and a kernel that writes it must accept a strided result.
bool allows_other_strides(const Trace& trace, const Region::Use& use, const Tensor& piece) {
  const Tensor& view = use.tensor;
  for (int64_t d = 0; d < view.dim(); ++d) {
    if (view.shape()[d] != 1 && find_source_dim(piece, view, d) == piece.dim()) return false;
  }
  return view.dtype() == piece.dtype() && covers_its_region(view) &&
         (!use.writes || trace.calls[use.call].op->has(Tag::writes_strided));
}

// Has the producer of `piece` write straight to `slot`, which is its part of a concatenation's result, if
// every use allows that.
void move_into_slot(Trace& trace, const Tensor& piece, const Tensor& slot) {
  Region* region = region_of(piece);
  if (!region || region->kind != Region::Kind::inner || region == region_of(slot)) return;
  if (!covers_its_region(piece) || piece.dtype() != slot.dtype()) return;
  if (!region->uses[0].writes || is_updated_in_place(trace, *region)) return;

  if (have_same_layout(piece, slot)) {
    const int64_t byte_offset = slot.storage_offset() * itemsize(slot.dtype());
    move_uses(*region, slot, [&](TensorImpl& t) { t.offset += byte_offset / itemsize(t.dtype); });
    return;
  }

  // The slot has gaps, as when images are concatenated by channel in channels-last order.
  const auto allows = [&](const Region::Use& use) { return allows_other_strides(trace, use, piece); };
  if (order_of(piece) != order_of(slot) || !std::ranges::all_of(region->uses, allows)) return;
  // All the new strides are found before any is set, because `piece` is itself among the uses.
  std::vector<Shape> new_strides;
  for (const Region::Use& use : region->uses) {
    Shape strides = use.tensor.strides();
    for (int64_t d = 0; d < strides.size(); ++d) {
      if (use.tensor.shape()[d] != 1) strides[d] = slot.strides()[find_source_dim(piece, use.tensor, d)];
    }
    new_strides.push_back(std::move(strides));
  }
  for (size_t i = 0; i < new_strides.size(); ++i) region->uses[i].tensor.impl_().strides = new_strides[i];
  move_uses(*region, slot, [&](TensorImpl& t) { t.offset = slot.storage_offset(); });
}

}  // namespace

void restore_in_place(Trace& trace) {
  const auto keep_geometry = [](TensorImpl&) {};
  // A clone is needless if it is the last use of its source. This shortens each chain of updates to one
  // region.
  for_whole_clones(trace, [&](size_t clone, const Tensor& source, const Tensor& copy) {
    Region* from = region_of(source);
    if (from->kind != Region::Kind::inner || from->uses.back().call != clone) return;
    drop_call(trace, clone, {from, region_of(copy)});
    move_uses(*from, copy, keep_geometry);
  });
  // A clone that is updated and then copied back, such as that of a key-value cache, can be updated where it
  // is.
  for_whole_clones(trace, [&](size_t clone, const Tensor& source, const Tensor& copy) {
    Region* from = region_of(source);
    Region* to = region_of(copy);
    if (to->kind != Region::Kind::inner) return;
    const std::optional<size_t> write_back = find_write_back(trace, clone, source, copy);
    if (!write_back) return;
    drop_call(trace, clone, {from, to});
    drop_call(trace, *write_back, {from, to});
    move_uses(*to, source, keep_geometry);
  });
}

// The `cat` stays in the trace. Its kernel skips each piece that is already in its slot.
void join_in_place(Trace& trace) {
  // The last call comes first, so that the result of a nested concatenation has moved before its own pieces
  // do.
  for (size_t i = trace.calls.size(); i-- > 0;) {
    const Call& call = trace.calls[i];
    if (call.op != &op_cat::op) continue;
    const Tensor& result = call.results[0];
    if (is_updated_in_place(trace, *region_of(result))) continue;
    const int64_t dim = wrap_dim(call.arguments[1].as<int64_t>(), result.dim());
    Geometry slot(result);
    for (const Tensor& piece : call.arguments[0].get<TensorList>()) {
      if (piece.numel() == 0) continue;
      slot.shape = piece.shape();
      move_into_slot(trace, piece, make_view(slot));
      slot.offset += piece.shape()[dim] * result.strides()[dim];
    }
  }
}

}  // namespace taper::detail
