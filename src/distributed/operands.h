// Tensors as the engines need them: one run of bytes each.
#pragma once

#include <taper/ops.h>

#include "core/dispatch/op.h"
#include "core/tensor.h"

namespace taper::detail::cluster {

// On the caller's thread. The result has no history, as collectives are not differentiated.
inline Tensor operand(const Tensor& t, bool is_written) {
  check(t.defined(), "a tensor is missing");
  const Eagerly eagerly;
  check(!is_meta(t), "a tensor has no data, as it is on the meta device or its function is being traced");
  if (is_written) {
    check_can_write(t);
    note_write(t.impl_().storage);  // Written::finish() notes its end.
  }
  return bare(t);
}

inline std::string describe(const Tensor& t) { return format("{} {}", t.numel(), t.dtype()); }

// Of one without gaps.
inline Bytes bytes_of(const Tensor& t) { return {address(t), nbytes(t), t.impl_().storage}; }

inline Tensor blank_like(const Tensor& t, Device device) { return allocate({t.shape(), t.dtype()}, device); }
// Contiguous, and on that device.
inline Tensor flat_copy(const Tensor& t, Device device) { return blank_like(t, device).copy_(t); }
inline Tensor flat_on(const Tensor& t, Device device) {
  return t.is_contiguous() && t.device() == device ? t : flat_copy(t, device);
}

// Stands in for a tensor that is not contiguous, or not on `device`, until finish().
struct Written {
  Written(const Tensor& tensor, bool is_read, Device device)
      : target(tensor),
        flat(is_read || (tensor.is_contiguous() && tensor.device() == device) ? flat_on(tensor, device)
                                                                              : blank_like(tensor, device)) {}
  void finish() const {
    storage_of(flat) == storage_of(target) ? note_write(target.impl_().storage) : void(target.copy_(flat));
  }

  Tensor target, flat;
};

}  // namespace taper::detail::cluster
