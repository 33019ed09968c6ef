// The interface to the vendors' libraries, such as cuBLAS and cuDNN, for work that they do faster than
// Taper's generated kernels.
#pragma once

#include "backends/gpu/timing.h"

namespace taper::detail::gpu {

// The geometry of a convolution that is not transposed. Each list has an entry for each spatial dimension.
struct Window {
  Shape stride;
  Shape padding;
  Shape dilation;
  int64_t groups;
};

// Each function queues its work on the device's current stream. If the library is missing, or does not
// support the types or strides, the function returns false and has written nothing. All tensors must be on
// the device, have elements and share one type. A graph that is being captured keeps alive whatever the
// function allocates.
class Vendor {
 public:
  // out[..., m, n] = a[..., m, k] times b[..., k, n]. All have the same leading sizes, and a stride may be 0.
  virtual bool multiply(const Tensor& out, const Tensor& a, const Tensor& b) = 0;
  virtual bool convolve(const Tensor& out, const Tensor& input, const Tensor& weight,
                        const Window& window) = 0;
  // The gradient of a convolution's weight, where `large` is the input and `small` is the output's gradient.
  virtual bool correlate(const Tensor& out, const Tensor& small, const Tensor& large,
                         const Window& window) = 0;
  // Overwrites the lower triangles of dense column-major matrices [count, n, n]. `info` is int32 [count].
  virtual bool factorize_cholesky(const Tensor& matrices, const Tensor& info) = 0;
  // Attention on [batch, heads, rows, features], with no mask. There may be fewer heads of keys than of
  // queries.
  virtual bool attend(const Tensor& out, const Tensor& query, const Tensor& key, const Tensor& value,
                      double scale, bool is_causal) = 0;

 protected:
  ~Vendor() = default;
};

// Offers `work` to the vendor's libraries, and returns whether they did it. `name` labels it in a profile,
// and the first tensor is the result. It is not offered if the tensors break Vendor's rules, or if the
// settings forbid it.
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
  const bool is_done = work(*vendor);
  if (!is_done) timed.drop();
  return is_done;
}

}  // namespace taper::detail::gpu
