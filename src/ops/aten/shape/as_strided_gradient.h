// The gradients of as_strided and as_strided_scatter.
#pragma once

#include "core/tensor.h"

namespace taper::detail {

// Both operators address their input's storage, and not its elements. So the gradient is first added into a
// vector that stands for the storage, through one layout, and then read back through the other.
class AsStridedGradient {
 public:
  template <class Args>
  explicit AsStridedGradient(const Args& a)
      : input_{a.self.shape(), a.self.strides(), a.self.storage_offset()},
        view_{values(a.size), values(a.stride), a.storage_offset.value_or(input_.offset).value()},
        first_(std::min(input_.offset, view_.offset)),
        length_(std::max(input_.end(), view_.end()) - first_) {
    // The strides of a captured value are only those of an example, so the gradient cannot be captured.
    if (a.self.impl_().symbol != kNoSymbol) throw_undecided();
  }

  // The gradient of as_strided's input.
  Tensor view_gradient(const Tensor& grad) const;
  // The gradients of as_strided_scatter's `self` and `src`.
  std::array<Tensor, 2> scatter_gradients(const Tensor& grad) const;

 private:
  struct StridedLayout {
    int64_t end() const { return offset + extent(shape, strides); }

    Shape shape;
    Shape strides;
    int64_t offset;
  };

  // Returns a storage vector of zeros with `values` added in. Values that share an address are summed.
  Tensor add_to_storage(const Tensor& values, const StridedLayout& layout) const;
  Tensor read_from_storage(const Tensor& storage, const StridedLayout& layout) const;

  StridedLayout input_;
  StridedLayout view_;
  // The range of the storage that the two layouts cover.
  int64_t first_;
  int64_t length_;
};

}  // namespace taper::detail
