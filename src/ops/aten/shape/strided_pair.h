// The gradients of as_strided and as_strided_scatter. They go through a line that stands for the storage.
#pragma once

#include "core/tensor.h"

namespace taper::detail {

class StridedPair {
 public:
  template <class Args>
  explicit StridedPair(const Args& a)
      : whole_{a.self.shape(), a.self.strides(), a.self.storage_offset()},
        part_{values(a.size), values(a.stride), a.storage_offset.value_or(whole_.offset).value()},
        first_(std::min(whole_.offset, part_.offset)),
        length_(std::max(whole_.end(), part_.end()) - first_) {
    if (a.self.impl_().symbol != kNoSymbol) throw_undecided();  // A graph's strides are only examples.
  }

  Tensor gradient_of_whole(const Tensor& grad) const;
  std::array<Tensor, 2> gradients_of_scatter(const Tensor& grad) const;

 private:
  struct Placed {
    int64_t end() const { return offset + extent(shape, strides); }

    Shape shape, strides;
    int64_t offset;
  };

  Tensor spread(const Tensor& values, const Placed& place) const;
  Tensor read(const Tensor& line, const Placed& place) const;

  Placed whole_, part_;
  int64_t first_, length_;
};

}  // namespace taper::detail
