// What has been packed from a weight. The record lies with the weight's storage, so that every graph that
// reads the weight finds it: those of both modes, the two halves of a training step, and an edited model's.
//
// It serves two ends. A weight is packed only once, and a weight that is packed needs no plain form until
// something reads that. All functions here are safe on any thread.
#pragma once

#include <functional>

#include "graph/exported.h"

namespace taper::detail {

// A weight's part of a packed tensor, with what is needed to get the weight back.
struct AbsentPart {
  Tiling tiling;
  // Turns the unpacked values into the original ones. It is empty if packing lost nothing.
  std::function<void(const Tensor&)> mend = {};
};

// Says that the storage of these parts holds nothing, so that its first reader refills it from them. No
// version changes then, as the values are those that the weight always had. Memory that `parts` may not cover
// must be `cleared` first. No user may have the weight yet.
void leave_packed(std::vector<AbsentPart> parts, bool is_cleared);
inline bool is_left_packed(const Tensor& weight) { return storage_of(weight)->refill != nullptr; }

// Notes that a tiling holds its weight, unscaled and as `dtype`, as long as the weight's storage has that
// `stamp`. It keeps no memory alive.
void note_packed(const Tiling& tiling, DType dtype, uint64_t stamp);

// Returns the panels of that shape in which these weights already lie one after another as `dtype`, or an
// undefined tensor. They may be a part of a larger packing.
Tensor find_packed(const TensorList& weights, DType dtype, const Shape& packed_shape);

// Returns a tensor with the values of `rows`, which are some or all rows of a weight. If the weight is left
// packed, this is a temporary copy where possible, and the weight stays so.
Tensor readable_rows(const Tensor& rows);

// Returns the index of the first of `rows` among those of `weight`, if it is a view of some of those.
std::optional<int64_t> first_row_in(const Tensor& weight, const Tensor& rows);

}  // namespace taper::detail
