// What the vendors' libraries share behind Vendor.
#pragma once

#include "backends/gpu/drivers/runtime.h"
#include "backends/gpu/vendor.h"

namespace taper::detail::gpu {

// It opens each library on first use.
std::shared_ptr<Vendor> open_vendor(Runtime& runtime);

// For a function whose status of success is 0, as that of all of them is.
template <class F, class... Arguments>
void call_library(const F& function, Arguments... arguments) {
  const int status = function(arguments...);
  check(status == 0, "{} failed with the status {}", function.name, status);
}

inline bool fits_int(int64_t value) { return value >= 0 && value <= std::numeric_limits<int>::max(); }

// The following are made and called with their device current, by one thread at a time. Making one is an
// Error if its library does not work. `stream` is the one that the work really goes to.

class Blas {
 public:
  virtual ~Blas() = default;
  virtual bool multiply(Handle stream, const Tensor& out, const Tensor& a, const Tensor& b) = 0;
};
std::unique_ptr<Blas> open_blas(Runtime& runtime);
// rocBLAS ends the process on a GPU that it has no kernels for, and ROCm's other libraries call it.
void check_rocblas_kernels(const Runtime& runtime);

class Solver {
 public:
  virtual ~Solver() = default;
  virtual bool factorize_cholesky(Handle stream, const Tensor& matrices, const Tensor& info) = 0;
};
std::unique_ptr<Solver> open_solver(Runtime& runtime);

// Work for cuDNN or MIOpen. Its tensors are dense, start at multiples of 16 bytes and have under 2^31
// elements.
struct Problem {
  enum class Kind : uint8_t { convolution, correlation, attention };
  static constexpr int kAlignment = 16;

  Kind kind;
  std::vector<Spec> tensors;  // As Vendor has them, with the result first. An image has 2 or 3 dimensions.
  Window window;
  bool is_causal = false;
  bool allow_tf32 = false;
  bool allow_fast_methods = false;  // Winograd's, and FFTs.
};

// One that such a library has to solve it.
struct Way {
  int64_t workspace;
  // It gives the library's status.
  std::function<int(Handle stream, std::span<std::byte* const> tensors, float scale, const Bytes& workspace)>
      run;
};

class Networks {
 public:
  virtual ~Networks() = default;
  // Whether it may have a way, which costs nothing to tell.
  virtual bool may_solve(const Problem& problem) const = 0;
  // The most promising first, for as long as `wants_more` says so.
  virtual void offer(Handle stream, const Problem& problem, FunctionRef<bool(Way)> wants_more) = 0;
};
std::unique_ptr<Networks> open_cudnn(Runtime& runtime);
std::unique_ptr<Networks> open_miopen(Runtime& runtime);

}  // namespace taper::detail::gpu
