// The wrappers of the individual vendor libraries, which vendors.cpp combines into one Vendor.
#pragma once

#include "backends/gpu/drivers/runtime.h"
#include "backends/gpu/vendor.h"

namespace taper::detail::gpu {

// The Vendor opens each library on first use.
std::shared_ptr<Vendor> open_vendor(Runtime& runtime);

// Calls a function of a vendor library. All of them return 0 for success, and any other status is an Error.
template <class F, class... Arguments>
void call_library(const F& function, Arguments... arguments) {
  const int status = function(arguments...);
  check(status == 0, "{} failed with the status {}", function.name, status);
}

inline bool fits_int(int64_t value) { return value >= 0 && value <= std::numeric_limits<int>::max(); }

// The wrappers below must be created and called with their device current, by one thread at a time. An
// open_*() function raises an Error if its library does not work. `stream` is a result of
// Runtime::launch_stream().

// cuBLAS or hipBLAS.
class Blas {
 public:
  virtual ~Blas() = default;
  virtual bool multiply(Handle stream, const Tensor& out, const Tensor& a, const Tensor& b) = 0;
};
std::unique_ptr<Blas> open_blas(Runtime& runtime);
// Raises an Error if rocBLAS has no kernels for the device. rocBLAS would abort the process, and ROCm's other
// libraries call it too.
void check_rocblas_kernels(const Runtime& runtime);

// cuSOLVER or hipSOLVER.
class Solver {
 public:
  virtual ~Solver() = default;
  virtual bool factorize_cholesky(Handle stream, const Tensor& matrices, const Tensor& info) = 0;
};
std::unique_ptr<Solver> open_solver(Runtime& runtime);

// An operation for cuDNN or MIOpen. Its tensors are dense, are aligned to kAlignment bytes, and have fewer
// than 2^31 elements.
struct DnnProblem {
  enum class Kind : uint8_t { convolution, weight_gradient, attention };
  static constexpr int kAlignment = 16;

  Kind kind;
  // In the order of the parameters of Vendor's function, so the result is first. A convolution has 2 or 3
  // spatial dimensions.
  std::vector<Spec> tensors;
  Window window;
  bool is_causal = false;
  bool allow_tf32 = false;
  bool allow_winograd_and_fft = false;
};

// One of a library's algorithms, prepared for one problem.
struct DnnAlgorithm {
  int64_t workspace_bytes;
  // Queues the work, and returns the library's status. Only attention uses `scale`.
  std::function<int(Handle stream, std::span<std::byte* const> tensors, float scale, const Bytes& workspace)>
      run;
};

// cuDNN or MIOpen.
class DnnLibrary {
 public:
  virtual ~DnnLibrary() = default;
  // A cheap test. If it is false, the library has no algorithm for the problem.
  virtual bool may_support(const DnnProblem& problem) const = 0;
  // Passes the algorithms to `visit`, the most promising first, until it returns false.
  virtual void for_each_algorithm(Handle stream, const DnnProblem& problem,
                                  FunctionRef<bool(DnnAlgorithm)> visit) = 0;
};
std::unique_ptr<DnnLibrary> open_cudnn(Runtime& runtime);
std::unique_ptr<DnnLibrary> open_miopen(Runtime& runtime);

}  // namespace taper::detail::gpu
