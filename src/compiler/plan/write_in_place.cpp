// Copies that a trace can do without, since it knows every use of every region.
#include "compiler/plan/trace.h"
#include "op_args.h"

namespace taper::detail {
namespace {

bool lies_alike(const Tensor& a, const Tensor& b) {
  if (a.shape() != b.shape() || a.dtype() != b.dtype()) return false;
  for (int64_t d = 0; d < a.dim(); ++d) {
    if (a.shape()[d] != 1 && a.strides()[d] != b.strides()[d]) return false;
  }
  return true;
}

bool is_whole(const Tensor& t) { return nbytes(t) == storage_of(t)->size && is_dense(t); }

void drop(Trace& trace, size_t call, std::initializer_list<Region*> regions) {
  trace.calls[call].op = nullptr;
  for (Region* region : regions)
    std::erase_if(region->uses, [&](const Region::Use& use) { return use.call == call; });
}

// Moves every use of `from` into the region of `to`. change(tensor) is called once for each.
void move_uses(Region& from, const Tensor& to, FunctionRef<void(TensorImpl&)> change) {
  std::vector<Region::Use>& uses = region_of(to)->uses;
  for (Region::Use& use : from.uses) {
    TensorImpl& t = use.tensor.impl_();
    if (t.storage.get() == &from) {
      change(t);
      t.storage = to.impl_().storage;
    }
    uses.insert(std::ranges::upper_bound(uses, use.call, {}, &Region::Use::call), use);
  }
  from.uses.clear();
}

// The call that next touches `source`, if it overwrites it with `copy`, and neither changes from then on.
std::optional<size_t> find_write_back(const Trace& trace, size_t after, const Tensor& source,
                                      const Tensor& copy) {
  const auto& uses = region_of(source)->uses;
  const auto next = std::ranges::upper_bound(uses, after, {}, &Region::Use::call);
  if (next == uses.end()) return std::nullopt;
  const Call& call = trace.calls[next->call];
  const auto is = [](const Value& v, const Tensor& t) {
    return region_of(v.get<Tensor>()) == region_of(t) && lies_alike(v.get<Tensor>(), t);
  };
  const auto writes_later = [&](const Region::Use& use) { return use.writes && use.call > next->call; };
  const bool found = call.op == &op_copy_::op && is(call.arguments[0], source) &&
                     is(call.arguments[1], copy) && std::ranges::none_of(uses, writes_later) &&
                     std::ranges::none_of(region_of(copy)->uses, writes_later);
  return found ? std::optional(next->call) : std::nullopt;
}

}  // namespace

void restore_in_place(Trace& trace) {
  // Chains of updates are shortened first, so that the last of them is the first one's region.
  for (const bool writes_back : {false, true}) {
    for (size_t i = 0; i < trace.calls.size(); ++i) {
      if (trace.calls[i].op != &op_clone::op) continue;
      const Tensor source = trace.calls[i].arguments[0].get<Tensor>();
      const Tensor copy = trace.calls[i].results[0];
      Region* from = region_of(source);
      Region* to = region_of(copy);
      if (!from || from->kind == Region::Kind::folded || !is_whole(source) || !lies_alike(source, copy))
        continue;
      if (!writes_back && from->kind == Region::Kind::inner && from->uses.back().call == i) {
        drop(trace, i, {from, to});
        move_uses(*from, copy, [](TensorImpl&) {});
      } else if (const auto back = writes_back && to->kind == Region::Kind::inner
                                       ? find_write_back(trace, i, source, copy)
                                       : std::nullopt) {
        drop(trace, i, {from, to});
        drop(trace, *back, {from, to});
        move_uses(*to, source, [](TensorImpl&) {});
      }
    }
  }
}

void join_in_place(Trace& trace) {
  const auto is_update = [&](const Region::Use& use) {
    return use.writes && trace.calls[use.call].results.empty();
  };
  // Last first, so that a join inside another already has its place.
  for (size_t i = trace.calls.size(); i-- > 0;) {
    const Call& call = trace.calls[i];
    if (call.op != &op_cat::op || std::ranges::any_of(region_of(call.results[0])->uses, is_update)) continue;
    const Tensor& whole = call.results[0];
    const int64_t dim = wrap_dim(call.arguments[1].as<int64_t>(), whole.dim());
    int64_t offset = whole.storage_offset();
    for (const Tensor& piece : call.arguments[0].get<TensorList>()) {
      if (piece.numel() == 0) continue;
      Geometry place(whole);
      place.shape = piece.shape();
      place.offset = std::exchange(offset, offset + piece.shape()[dim] * whole.strides()[dim]);
      Region* region = region_of(piece);
      if (!region || region->kind != Region::Kind::inner || region == region_of(whole) || !is_whole(piece) ||
          piece.dtype() != whole.dtype() || !region->uses[0].writes ||
          std::ranges::any_of(region->uses, is_update))
        continue;
      const Tensor target = make_view(place);
      if (lies_alike(piece, target)) {
        move_uses(*region, whole, [&](TensorImpl& t) {
          t.offset += place.offset * itemsize(whole.dtype()) / itemsize(t.dtype);
        });
        continue;
      }
      // Every use must be of the whole piece, with its dimensions in any order, for its strides to change.
      const auto source_dim = [&](const TensorImpl& t, int64_t d) {
        int64_t found = 0;
        while (found < piece.dim() &&
               (piece.shape()[found] != t.shape[d] || piece.strides()[found] != t.strides[d]))
          ++found;
        return found;
      };
      const auto is_permutation = [&](const Region::Use& use) {
        const TensorImpl& t = use.tensor.impl_();
        for (int64_t d = 0; d < t.shape.size(); ++d) {
          if (t.shape[d] != 1 && source_dim(t, d) == piece.dim()) return false;
        }
        return t.dtype == piece.dtype() && is_whole(use.tensor) &&
               (!use.writes || trace.calls[use.call].op->has(Tag::writes_strided));
      };
      if (order_of(piece) != order_of(target) || !std::ranges::all_of(region->uses, is_permutation)) continue;
      std::vector<Shape> strides;
      for (const Region::Use& use : region->uses) {
        const TensorImpl& t = use.tensor.impl_();
        strides.push_back(t.strides);
        for (int64_t d = 0; d < t.shape.size(); ++d) {
          if (t.shape[d] != 1) strides.back()[d] = place.strides[source_dim(t, d)];
        }
      }
      for (size_t j = 0; j < strides.size(); ++j) region->uses[j].tensor.impl_().strides = strides[j];
      move_uses(*region, whole, [&](TensorImpl& t) { t.offset = place.offset; });
    }
  }
}

}  // namespace taper::detail
