// Which operators have kernels on a GPU. An operator's shape function and ref are those of its block.
#pragma once

#include <taper/ops.h>

#include <unordered_map>

#include "backends/gpu/codegen/kernel.h"
#include "core/promotion.h"
#include "op_args.h"

namespace taper::detail::gpu {

struct Implementation {
  // `out` is empty for an operator that writes its first argument. Its checks have run, and so has
  // begin_write().
  void (*fill)(const AnyArgs&, const TensorList& out) = nullptr;
  bool (*accepts)(const AnyArgs&) = nullptr;
  bool only_moves = false;  // So it takes every dtype. The others take no complex numbers.
};

class KernelTable {
 public:
  // `Fill` is a lambda over the block's Args, and then the result, the list of them, or nothing.
  template <class Block, class Fill>
  Implementation& add(Fill /*unused*/) {
    using Args = typename Block::Args;
    return all_[&Block::op] = {[](const AnyArgs& any, [[maybe_unused]] const TensorList& out) {
             const auto& a = static_cast<const Args&>(any);
             if constexpr (std::is_invocable_v<Fill, const Args&>)
               Fill{}(a);
             else if constexpr (std::is_same_v<typename Block::Result, Tensor>)
               Fill{}(a, out[0]);
             else
               Fill{}(a, out);
           }};
  }

  // `Accepts` is a lambda over Args, which says whether the kernel takes a call that the CPU's would.
  template <class Block, class Fill, class Accepts>
  Implementation& add(Fill fill, Accepts /*unused*/) {
    Implementation& added = add<Block>(fill);
    added.accepts = [](const AnyArgs& a) { return Accepts{}(static_cast<const typename Block::Args&>(a)); };
    return added;
  }

  const Implementation* find(const Op& op) const {
    const auto found = all_.find(&op);
    return found == all_.end() ? nullptr : &found->second;
  }

 private:
  std::unordered_map<const Op*, Implementation> all_;
};

void add_attention(KernelTable& table);
void add_copies(KernelTable& table);
void add_filters(KernelTable& table);
void add_indexing(KernelTable& table);
void add_matrices(KernelTable& table);
void add_norms(KernelTable& table);
void add_ordering(KernelTable& table);
void add_pointwise(KernelTable& table);
void add_products(KernelTable& table);
void add_quantizers(KernelTable& table);
void add_random(KernelTable& table);
void add_reductions(KernelTable& table);

// Pointwise primitives all have the one kernel.
bool takes_map(const Map& map);
void fill_map(const Map& map, const Tensor& out);

// Converts and broadcasts, between any two devices.
void copy_elements(const Tensor& to, const Tensor& from);
// The same memory as integers, or complex128, of the same size.
Tensor as_bits(const Tensor& t);
// `t` itself if it lies in that order with no gaps, or else such a copy.
Tensor in_order(const Tensor& t, const Shape& order);
// Folds `in` along the dimensions whose size `out` does not have. Their ranks are equal.
void reduce_into(PointwiseOp step, const Tensor& in, const Tensor& out);
void filter_image(Filter filter, const Tensor& in, const std::vector<cpu::Taps>& taps, const Tensor& out);

inline Tensor with_a_dimension(const Tensor& t) { return t.dim() == 0 ? t.unsqueeze(0) : t; }
inline Shape without(Shape list, int64_t dim) {
  list.erase(dim);
  return list;
}
// Strides by which an operand's offset is its place along one dimension, times `step`.
inline Shape coordinate(int64_t rank, int64_t dim, int64_t step = 1) {
  Shape strides = Shape::filled(rank, 0);
  strides[dim] = step;
  return strides;
}

}  // namespace taper::detail::gpu
