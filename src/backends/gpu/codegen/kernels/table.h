// The table of the operators that have GPU kernels, and helpers that those kernels share. Only the kernel is
// specific to the GPU. An operator's shape function, checks and ref are those of its TAPER_OP block.
#pragma once

#include <taper/ops.h>

#include <unordered_map>

#include "backends/gpu/codegen/kernel.h"
#include "core/promotion.h"
#include "op_args.h"

namespace taper::detail::gpu {

// One operator's GPU kernel.
struct KernelEntry {
  // Writes the results into `out`, which is empty for an operator that writes its first argument in place.
  // The operator's checks and begin_write() have already run.
  void (*fill)(const AnyArgs&, const TensorList& out) = nullptr;
  // Whether the kernel supports a call. Null means that it supports all calls.
  bool (*accepts)(const AnyArgs&) = nullptr;
  // True for a kernel that only moves elements. The others take no complex numbers, and take float64 only on
  // a device that has it.
  bool takes_any_dtype = false;
};

class KernelTable {
 public:
  // Registers a kernel. `Fill` is a lambda without captures. It takes the operator's Args, followed by the
  // result, by the list of results, or by nothing if the operator works in place.
  template <class Block, class Fill>
  KernelEntry& add(Fill /*unused*/) {
    using Args = typename Block::Args;
    return entries_[&Block::op] = {[](const AnyArgs& any, [[maybe_unused]] const TensorList& out) {
             const auto& a = static_cast<const Args&>(any);
             if constexpr (std::is_invocable_v<Fill, const Args&>)
               Fill{}(a);
             else if constexpr (std::is_same_v<typename Block::Result, Tensor>)
               Fill{}(a, out[0]);
             else
               Fill{}(a, out);
           }};
  }

  // Registers a kernel that supports only some calls. `Accepts` is a lambda without captures that takes the
  // Args and returns whether the call is one of them.
  template <class Block, class Fill, class Accepts>
  KernelEntry& add(Fill fill, Accepts /*unused*/) {
    KernelEntry& added = add<Block>(fill);
    added.accepts = [](const AnyArgs& a) { return Accepts{}(static_cast<const typename Block::Args&>(a)); };
    return added;
  }

  const KernelEntry* find(const Op& op) const {
    const auto found = entries_.find(&op);
    return found == entries_.end() ? nullptr : &found->second;
  }

 private:
  std::unordered_map<const Op*, KernelEntry> entries_;
};

// Each file of this folder registers its kernels with one of these.
void add_attention(KernelTable& table);
void add_copies(KernelTable& table);
void add_filters(KernelTable& table);
void add_indexing(KernelTable& table);
void add_matmuls(KernelTable& table);
void add_matrices(KernelTable& table);
void add_norms(KernelTable& table);
void add_pointwise(KernelTable& table);
void add_quantizers(KernelTable& table);
void add_random(KernelTable& table);
void add_reductions(KernelTable& table);
void add_sorting(KernelTable& table);

// Every operator that is defined by a Map shares one kernel generator, and needs no entry in the table.
bool supports_map(const Map& map);
void fill_map(const Map& map, const Tensor& out);

// Copies with conversion and broadcasting, between any two devices.
void copy_elements(const Tensor& to, const Tensor& from);
// Views a tensor as the integer type of the same size, or as complex128, so that one kernel moves all such
// types.
Tensor as_bits(const Tensor& t);
// Reduces `in` with `op` over the dimensions in which `out` has the size 1. Both must have the same rank.
void reduce_into(PointwiseOp op, const Tensor& in, const Tensor& out);
// Pools or resizes the last dimensions of `in`. `taps` has an entry for each of those dimensions.
void filter_image(Filter filter, const Tensor& in, const std::vector<cpu::Taps>& taps, const Tensor& out);

inline Tensor unsqueeze_if_scalar(const Tensor& t) { return t.dim() == 0 ? t.unsqueeze(0) : t; }
inline Shape without_dim(Shape list, int64_t dim) {
  list.erase(dim);
  return list;
}
// Returns strides with which an operand's offset is its coordinate in dimension `dim`, times `step`.
inline Shape coordinate_strides(int64_t rank, int64_t dim, int64_t step = 1) {
  Shape strides = Shape::filled(rank, 0);
  strides[dim] = step;
  return strides;
}

}  // namespace taper::detail::gpu
