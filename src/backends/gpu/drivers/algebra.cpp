// Matmuls with cuBLAS or hipBLAS, and Cholesky factorizations with cuSOLVER or hipSOLVER.
#include <filesystem>

#include "backends/gpu/drivers/algebra_api.h"
#include "backends/gpu/drivers/vendors.h"

namespace taper::detail::gpu {
namespace {

// One strided batched GEMM covers only batch dimensions that have a single stride, and the others are looped
// over. Past this many calls, one launch of Taper's own kernel is faster.
constexpr int64_t kMaxGemmCalls = 16;

Library open_blas_library(const Runtime& runtime) {
  return runtime.open_library({"libcublas.so.12", "libcublas.so.13"}, {"libhipblas.so.2", "libhipblas.so.3"});
}

// Returns the leading dimension, as BLAS calls the distance between columns, of the matrix whose rows and
// columns are indexed by those dimensions of `t`. Returns nothing if that matrix is not column-major, or is
// too large.
std::optional<int> leading_dimension(const Tensor& t, int64_t rows, int64_t columns) {
  const int64_t leading = t.size(columns) == 1 ? t.size(rows) : t.stride(columns);
  const bool fits = (t.size(rows) == 1 || t.stride(rows) == 1) && leading >= t.size(rows);
  return fits && fits_int(leading) && fits_int(t.size(columns)) ? std::optional<int>(leading) : std::nullopt;
}

// A run of batch dimensions that each of the three tensors steps through with a single stride.
struct Batch {
  int64_t count;
  std::array<int64_t, 3> strides;
};

// Merges adjacent batch dimensions where all three tensors allow it. The result is never empty, and is sorted
// by count, with the largest last.
std::vector<Batch> merged_batches(const std::array<const Tensor*, 3>& tensors) {
  std::vector<Batch> batches;
  for (int64_t d = 0; d < tensors[0]->dim() - 2; ++d) {
    Batch next{tensors[0]->size(d), {tensors[0]->stride(d), tensors[1]->stride(d), tensors[2]->stride(d)}};
    if (next.count == 1) continue;
    const auto span_of = [&](int64_t stride) { return stride * next.count; };
    if (!batches.empty() && std::ranges::equal(batches.back().strides, next.strides, {}, {}, span_of)) {
      next.count *= batches.back().count;
      batches.pop_back();
    }
    batches.push_back(next);
  }
  if (batches.empty()) batches.push_back({1, {}});
  std::ranges::sort(batches, {}, &Batch::count);
  return batches;
}

int blas_type(DType dtype) {
  if (dtype == DType::float64) return BlasApi::kFloat64;
  if (dtype == DType::float32) return BlasApi::kFloat32;
  return dtype == DType::float16 ? BlasApi::kFloat16 : BlasApi::kBFloat16;
}

// Returns the address of a 0 or a 1 in the compute type, for a GEMM's alpha and beta.
const void* gemm_scalar(int value, bool is_double) {
  static constexpr std::array<float, 2> kFloats{0, 1};
  static constexpr std::array<double, 2> kDoubles{0, 1};
  return is_double ? static_cast<const void*>(&kDoubles[value]) : &kFloats[value];
}

class VendorBlas final : public Blas {
 public:
  explicit VendorBlas(Runtime& runtime)
      : runtime_(runtime), api_{{runtime.is_amd(), open_blas_library(runtime)}} {
    api_.library.require("Install it for faster matmuls");
    call_library(api_.create, &handle_);
  }

  bool multiply(Handle stream, const Tensor& out, const Tensor& a, const Tensor& b) override {
    // BLAS is column-major. For a row-major result it computes transpose(out) = transpose(b) @ transpose(a).
    const bool is_row_major = leading_dimension(out, -1, -2).has_value();
    const int64_t rows = is_row_major ? -1 : -2;
    const int64_t columns = is_row_major ? -2 : -1;
    const std::array tensors{&out, is_row_major ? &b : &a, is_row_major ? &a : &b};
    std::array<int, 3> leading{};
    std::array<int, 3> transposes{};
    for (size_t i = 0; i < 3; ++i) {
      std::optional<int> found = leading_dimension(*tensors[i], rows, columns);
      transposes[i] = found ? api_.no_transpose : api_.transpose;
      if (!found && i > 0) found = leading_dimension(*tensors[i], columns, rows);
      if (!found) return false;
      leading[i] = *found;
    }
    // The largest batch is the GEMM's own, and each index into the others takes a call.
    std::vector<Batch> outer = merged_batches(tensors);
    const Batch inner = outer.back();
    outer.pop_back();
    int64_t calls = 1;
    for (const Batch& batch : outer) calls *= batch.count;
    if (calls > kMaxGemmCalls || !fits_int(inner.count)) return false;

    const DType dtype = out.dtype();
    const bool is_double = dtype == DType::float64;
    const std::shared_ptr<const Settings> config = settings();
    const bool is_tf32 = dtype == DType::float32 && config->matmul_tf32.value_or(config->allow_tf32);
    const int type = blas_type(dtype);
    // cuBLAS takes TF32 as the compute type, and hipBLAS takes it as the math mode.
    int compute = is_double ? api_.compute_float64 : api_.compute_float32;
    if (is_tf32 && !api_.is_amd) compute = BlasApi::kComputeTf32;
    // The library's default workspace would be shared by all streams and graphs, so each call brings its own.
    // It is set after the stream, because setting the stream makes cuBLAS forget it.
    const int64_t workspace_mib = api_.is_amd || runtime_.capability() >= 90 ? 32 : 4;
    const Bytes workspace = runtime_.workspace(out.device(), workspace_mib << 20);
    call_library(api_.set_stream, handle_, stream);
    call_library(api_.set_workspace, handle_, workspace.data, workspace.size);
    call_library(api_.set_math_mode, handle_,
                 is_tf32 && api_.is_amd ? BlasApi::kTf32Mode : api_.full_precision_mode);

    const auto& gemm = api_.is_amd && runtime_.version() == 6 ? api_.gemm_rocm6 : api_.gemm;
    for (int64_t call = 0; call < calls; ++call) {
      std::array starts{address(*tensors[0]), address(*tensors[1]), address(*tensors[2])};
      for (int64_t rest = call; const Batch& batch : outer) {
        for (size_t i = 0; i < 3; ++i) starts[i] += rest % batch.count * batch.strides[i] * itemsize(dtype);
        rest /= batch.count;
      }
      const int status =
          gemm(handle_, transposes[1], transposes[2], out.size(rows), out.size(columns), a.size(-1),
               gemm_scalar(1, is_double), starts[1], type, leading[1], inner.strides[1], starts[2], type,
               leading[2], inner.strides[2], gemm_scalar(0, is_double), starts[0], type, leading[0],
               inner.strides[0], inner.count, compute, api_.default_algorithm);
      if (status == api_.not_supported || status == BlasApi::kArchMismatch) return false;
      check(status == BlasApi::kSuccess, "{} failed with the status {}", gemm.name, status);
    }
    return true;
  }

 private:
  Runtime& runtime_;
  BlasApi api_;
  Handle handle_ = nullptr;
};

class VendorSolver final : public Solver {
 public:
  explicit VendorSolver(Runtime& runtime)
      : runtime_(runtime),
        api_{{runtime.is_amd(), runtime.open_library({"libcusolver.so.11", "libcusolver.so.12"},
                                                     {"libhipsolver.so.0", "libhipsolver.so.1"})}} {
    api_.library.require("Install it for faster factorizations");
    call_library(api_.create, &unused_handle_);
  }

  bool factorize_cholesky(Handle stream, const Tensor& matrices, const Tensor& info) override {
    const bool is_double = matrices.dtype() == DType::float64;
    if ((!is_double && matrices.dtype() != DType::float32) || !fits_int(matrices.numel())) return false;
    // A handle owns device memory, which it may reallocate. So this call cannot be captured in a graph, and
    // each stream needs a handle of its own.
    note_host_work();
    Handle& handle = handles_[stream];
    if (!handle) std::swap(handle, unused_handle_);
    if (!handle) call_library(api_.create, &handle);
    call_library(api_.set_stream, handle, stream);

    const int64_t count = matrices.size(0);
    const auto n = static_cast<int>(matrices.size(1));
    auto* const info_data = reinterpret_cast<int*>(address(info));
    // cuSOLVER's batched function is tuned for small matrices, so a single matrix takes the plain one.
    if (count == 1 && !api_.is_amd) {
      int size = 0;
      call_library(is_double ? api_.potrf_workspace_size64 : api_.potrf_workspace_size32, handle,
                   api_.fill_lower, n, address(matrices), n, &size);
      const Bytes workspace =
          runtime_.workspace(info.device(), std::max(size, 1) * itemsize(matrices.dtype()));
      call_library(is_double ? api_.potrf64 : api_.potrf32, handle, api_.fill_lower, n, address(matrices), n,
                   workspace.data, size, info_data);
      return true;
    }
    // The batched function takes an array, on the device, of the matrices' addresses.
    std::vector<int64_t> starts;
    for (int64_t i = 0; i < count; ++i)
      starts.push_back(std::bit_cast<int64_t>(address(matrices)) + i * (nbytes(matrices) / count));
    const Tensor table = gpu_of(info.device()).table(starts);
    call_library(is_double ? api_.potrf_batched64 : api_.potrf_batched32, handle, api_.fill_lower, n,
                 address(table), n, info_data, count);
    return true;
  }

 private:
  Runtime& runtime_;
  SolverApi api_;
  Handle unused_handle_ = nullptr;    // Made to check that the library works. The first stream takes it.
  std::map<Handle, Handle> handles_;  // By stream.
};

}  // namespace

std::unique_ptr<Blas> open_blas(Runtime& runtime) { return std::make_unique<VendorBlas>(runtime); }
std::unique_ptr<Solver> open_solver(Runtime& runtime) { return std::make_unique<VendorSolver>(runtime); }

// The names of rocBLAS's kernel files contain their architecture. If the folder cannot be read, the check
// passes, since nothing is known.
void check_rocblas_kernels(const Runtime& runtime) {
  const char* requested = std::getenv("ROCBLAS_TENSILE_LIBPATH");
  const std::string folder = requested ? requested : open_blas_library(runtime).folder() + "/rocblas";
  const std::string& architecture = runtime.properties().architecture;
  std::error_code error;
  std::filesystem::recursive_directory_iterator file(folder, error);
  for (; !error && file != decltype(file)(); file.increment(error)) {
    if (file->path().filename().string().find(architecture) != std::string::npos) return;
  }
  check(static_cast<bool>(error), "{} has no kernels for {}", folder, architecture);
}

}  // namespace taper::detail::gpu
