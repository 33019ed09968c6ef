// The vendors' libraries, for the work at which they beat generated kernels.
#pragma once

#include "backends/gpu/timing.h"

namespace taper::detail::gpu {

// Of a convolution that is not transposed, with an entry for each spatial dimension.
struct Window {
  Shape stride, padding, dilation;
  int64_t groups;
};

// Each puts its work on the device's current stream, or returns false and has written nothing: where the
// library is missing, or does not take these types or strides. All tensors are on the device, have elements
// and have one type. What is allocated meanwhile stays alive in a graph that is being captured.
class Vendor {
 public:
  // out[..., m, n] = a[..., m, k] times b[..., k, n]. All have the same leading sizes, and a stride may be 0.
  virtual bool multiply(const Tensor& out, const Tensor& a, const Tensor& b) = 0;
  virtual bool convolve(const Tensor& out, const Tensor& input, const Tensor& weight,
                        const Window& window) = 0;
  // The gradient of the weight that makes `small` from `large`.
  virtual bool correlate(const Tensor& out, const Tensor& small, const Tensor& large,
                         const Window& window) = 0;
  // Overwrites the lower triangles of dense column-major matrices [count, n, n]. `info` is int32 [count].
  virtual bool factorize_cholesky(const Tensor& matrices, const Tensor& info) = 0;
  // On [batch, heads, rows, features], with no mask. There may be fewer heads of keys than of queries.
  virtual bool attend(const Tensor& out, const Tensor& query, const Tensor& key, const Tensor& value,
                      double scale, bool is_causal) = 0;

 protected:
  ~Vendor() = default;
};

// Whether the device's vendor did the work, under that name in a profile. The first tensor is the result. It
// is not asked unless all are defined and fit what Vendor expects, and the settings allow it.
inline bool by_vendor(std::string_view name, std::initializer_list<const Tensor*> tensors,
                      FunctionRef<bool(Vendor&)> work) {
  const Tensor& out = **tensors.begin();
  const auto fits = [&](const Tensor* t) {
    return t->defined() && t->numel() > 0 && t->device() == out.device() && t->dtype() == out.dtype();
  };
  if (!std::ranges::all_of(tensors, fits) || !is_floating_point(out.dtype())) return false;
  Gpu& gpu = gpu_of(out.device());
  Vendor* vendor = gpu.driver().vendor();
  if (!vendor || !settings()->vendor_libraries) return false;
  TimedWork timed(gpu, name);
  return work(*vendor) || (timed.drop(), false);
}

}  // namespace taper::detail::gpu
