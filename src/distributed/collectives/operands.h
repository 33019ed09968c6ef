// Prepares tensors for a transport, which needs each tensor as one contiguous range of bytes.
#pragma once

#include <taper/ops.h>

#include "core/dispatch/op.h"
#include "core/tensor.h"

namespace taper::detail::cluster {

// Checks a collective's argument, on the caller's thread. The result is detached from autograd, because
// collectives are not differentiated.
inline Tensor operand(const Tensor& t, bool is_written) {
  check(t.defined(), "a tensor is missing");
  const EagerScope eagerly;
  check(!is_meta(t), "a tensor has no data, as it is on the meta device or its function is being traced");
  if (is_written) {
    check_can_write(t);
    note_write(t.impl_().storage);  // StagedOutput::finish() notes the end of the write.
  }
  return bare(t);
}

// Returns a text such as "100 float32".
inline std::string describe(const Tensor& t) { return format("{} {}", t.numel(), t.dtype()); }

// The tensor must be dense.
inline Bytes bytes_of(const Tensor& t) { return {address(t), nbytes(t), t.impl_().storage}; }

inline Tensor empty_like_on(const Tensor& t, Device device) {
  return allocate({t.shape(), t.dtype()}, device);
}
// Copies the tensor into a new contiguous one on `device`.
inline Tensor contiguous_copy(const Tensor& t, Device device) { return empty_like_on(t, device).copy_(t); }
// Like contiguous_copy(), but returns the tensor itself if it needs no copy.
inline Tensor contiguous_on(const Tensor& t, Device device) {
  return t.is_contiguous() && t.device() == device ? t : contiguous_copy(t, device);
}

// A contiguous tensor on `device`, into which a collective writes in place of its target. It is the target
// itself where possible. Otherwise finish() copies it to the target.
struct StagedOutput {
  // With `is_read`, the staging tensor starts with the target's values.
  StagedOutput(const Tensor& tensor, bool is_read, Device device)
      : target(tensor),
        flat(is_read || (tensor.is_contiguous() && tensor.device() == device)
                 ? contiguous_on(tensor, device)
                 : empty_like_on(tensor, device)) {}
  void finish() const {
    if (storage_of(flat) == storage_of(target)) {
      note_write(target.impl_().storage);
    } else {
      target.copy_(flat);
    }
  }

  Tensor target;
  Tensor flat;
};

}  // namespace taper::detail::cluster
