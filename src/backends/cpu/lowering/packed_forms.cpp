#include "backends/cpu/lowering/packed_forms.h"

#include <taper/ops.h>

#include <algorithm>

#include "base/mutex.h"
#include "core/dispatch/autocast.h"

namespace taper::detail {

// Each tiling's weight is an alias, as the storage must not own itself.
struct PackedForms {
  struct Noted {
    Tiling tiling;  // Its packed tensor has no storage.
    std::weak_ptr<Storage> packed;
    DType dtype;
    uint64_t stamp;
  };

  std::vector<Noted> noted;
  std::vector<AbsentPart> absent;
  bool is_cleared = false;
};

namespace {

// It guards the PackedForms of all storages.
Mutex& forms_mutex() {
  static Mutex mutex;
  return mutex;
}

PackedForms& forms_of(const Tensor& weight) {
  std::shared_ptr<PackedForms>& forms = storage_of(weight)->packed_forms;
  if (!forms) forms = std::make_shared<PackedForms>();
  return *forms;
}

Tensor with_storage(const Tensor& t, std::shared_ptr<Storage> storage) {
  Tensor result = make_view(Geometry(t));
  result.impl_().storage = std::move(storage);
  return result;
}

// Returns the weight over a second storage of the same memory, which does not own it. A write through that
// storage leaves the weight's version as it is.
Tensor alias_of(const Tensor& weight) {
  const Storage& storage = *storage_of(weight);
  return with_storage(weight, std::make_shared<Storage>(Bytes{storage.data, storage.size, nullptr}));
}

// Unpacks only the panels that hold those rows of the tiling's weight, unless it has several groups.
Tensor unpack_rows(const Tiling& tiling, int64_t first_row, int64_t count) {
  Tensor packed = tiling.packed;
  Shape shape = tiling.weight.shape();
  shape[0] = tiling.outputs;
  int64_t first = tiling.first + first_row;
  if (packed.dim() == 4 && packed.size(0) == 1 && packed.size(3) > 0) {
    const int64_t width = packed.size(3);
    const int64_t skipped = first / width;
    packed = packed.narrow(1, skipped, ceil_div(first + count, width) - skipped);
    first -= skipped * width;
    shape[0] = std::min(shape[0] - skipped * width, packed.size(1) * width);
  }
  return unpack_words(packed, shape, tiling.weight.dtype()).narrow(0, first, count);
}

// The caller may be in the middle of anything, even of a kernel.
DispatchState state_for_unpacking() { return dispatch_state().for_internal_work().with_replay(nullptr); }

void refill_weight(const Storage& storage) {
  constexpr int64_t kRowsAtOnce = 1024;  // So the temporary tensors stay small.
  const std::lock_guard lock(forms_mutex());
  if (!storage.refill) return;
  const DefaultFloats floats;
  const DispatchGuard guard(state_for_unpacking());
  PackedForms& forms = *storage.packed_forms;
  if (forms.is_cleared) std::fill_n(storage.data, storage.size, std::byte{});
  for (const auto& [tiling, mend] : forms.absent) {
    const Tensor& weight = tiling.weight;
    for (int64_t row = 0; row < weight.size(0); row += kRowsAtOnce) {
      const int64_t count = std::min(kRowsAtOnce, weight.size(0) - row);
      weight.narrow(0, row, count).copy_(unpack_rows(tiling, row, count));
    }
    if (mend) mend(weight);
  }
  forms.absent.clear();
  storage.refill.store(nullptr, std::memory_order_release);
}

// Returns the packing in which `rows` lie as `dtype` in panels of that shape, with the place of their first.
std::optional<Tiling> find_rows(const Tensor& rows, DType dtype, const Shape& panels) {
  const Storage& storage = *storage_of(rows);
  if (!storage.packed_forms || storage.is_lent()) return std::nullopt;
  for (const PackedForms::Noted& noted : storage.packed_forms->noted) {
    const auto& [weight, packed, first, outputs] = noted.tiling;
    const std::optional<int64_t> row = first_row_in(weight, rows);
    std::shared_ptr<Storage> memory = noted.packed.lock();
    if (row && memory && noted.dtype == dtype && noted.stamp == storage.stamp() && packed.dim() == 4 &&
        packed.size(0) == panels[0] && packed.shape().slice(2, 4) == panels.slice(2, 4))
      return Tiling{rows, with_storage(packed, std::move(memory)), first + *row, outputs};
  }
  return std::nullopt;
}

}  // namespace

void leave_packed(std::vector<AbsentPart> parts, bool is_cleared) {
  const Tensor weight = parts[0].tiling.weight;
  for (AbsentPart& part : parts) part.tiling.weight = alias_of(part.tiling.weight);
  const std::lock_guard lock(forms_mutex());
  PackedForms& forms = forms_of(weight);
  forms.absent = std::move(parts);
  forms.is_cleared = is_cleared;
  storage_of(weight)->refill = refill_weight;
}

void note_packed(const Tiling& tiling, DType dtype, uint64_t stamp) {
  const std::lock_guard lock(forms_mutex());
  std::vector<PackedForms::Noted>& noted = forms_of(tiling.weight).noted;
  std::erase_if(noted,
                [&](const PackedForms::Noted& old) { return old.packed.expired() || old.stamp != stamp; });
  noted.push_back(
      {Tiling{alias_of(tiling.weight), with_storage(tiling.packed, nullptr), tiling.first, tiling.outputs},
       tiling.packed.impl_().storage, dtype, stamp});
}

Tensor find_packed(const TensorList& weights, DType dtype, const Shape& packed_shape) {
  const std::lock_guard lock(forms_mutex());
  const std::optional<Tiling> start = find_rows(weights[0], dtype, packed_shape);
  if (!start) return {};
  int64_t end = start->first;
  for (const Tensor& weight : weights) {
    const std::optional<Tiling> found = find_rows(weight, dtype, packed_shape);
    if (!found || found->first != end || location(found->packed) != location(start->packed)) return {};
    end += weight.size(0);
  }
  const Tensor& packed = start->packed;
  if (start->first == 0 && end == start->outputs) return packed.shape() == packed_shape ? packed : Tensor();
  // A part must be whole panels, as the last one's padding must be zeros.
  const int64_t width = packed_shape[3];
  const bool is_whole_panels = packed.size(0) == 1 && start->first >= 0 && start->first % width == 0 &&
                               (end % width == 0 || end == start->outputs) &&
                               start->first / width + packed_shape[1] <= packed.size(1);
  return is_whole_panels ? packed.narrow(1, start->first / width, packed_shape[1]) : Tensor();
}

Tensor readable_rows(const Tensor& rows) {
  if (!is_left_packed(rows)) return rows;
  std::unique_lock lock(forms_mutex());
  const std::vector<AbsentPart> parts = forms_of(rows).absent;
  lock.unlock();
  for (const AbsentPart& part : parts) {
    const std::optional<int64_t> first = first_row_in(part.tiling.weight, rows);
    if (!first || part.mend) continue;
    const DispatchGuard guard(state_for_unpacking());
    return unpack_rows(part.tiling, *first, rows.size(0));
  }
  return rows;
}

std::optional<int64_t> first_row_in(const Tensor& weight, const Tensor& rows) {
  const int64_t rank = weight.dim();
  if (storage_of(rows)->data != storage_of(weight)->data || rows.dtype() != weight.dtype() ||
      rows.dim() != rank || rank == 0 || rows.strides() != weight.strides() || weight.stride(0) <= 0 ||
      rows.shape().slice(1, rank) != weight.shape().slice(1, rank))
    return std::nullopt;
  const int64_t distance = rows.storage_offset() - weight.storage_offset();
  const int64_t first = distance / weight.stride(0);
  if (distance < 0 || distance % weight.stride(0) != 0 || first + rows.size(0) > weight.size(0))
    return std::nullopt;
  return first;
}

}  // namespace taper::detail
