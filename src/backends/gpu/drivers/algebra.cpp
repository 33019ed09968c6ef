// Products of matrices by cuBLAS or hipBLAS, and factorizations by cuSOLVER or hipSOLVER.
#include <filesystem>

#include "backends/gpu/drivers/algebra_api.h"
#include "backends/gpu/drivers/vendors.h"

namespace taper::detail::gpu {
namespace {

// Batches that do not lie evenly take a call each. Past this many, one launch of Taper's kernel does better.
constexpr int64_t kMostCalls = 16;

Library open_blas_library(const Runtime& runtime) {
  return runtime.open({"libcublas.so.12", "libcublas.so.13"}, {"libhipblas.so.2", "libhipblas.so.3"});
}

// The distance between the columns of a matrix whose rows run along dimension `rows`, if it is column-major.
std::optional<int> leading_dimension(const Tensor& t, int64_t rows, int64_t columns) {
  const int64_t leading = t.size(columns) == 1 ? t.size(rows) : t.stride(columns);
  const bool fits = (t.size(rows) == 1 || t.stride(rows) == 1) && leading >= t.size(rows);
  return fits && fits_int(leading) && fits_int(t.size(columns)) ? std::optional<int>(leading) : std::nullopt;
}

// Leading dimensions that all three tensors go through with one stride each.
struct Batch {
  int64_t count;
  std::array<int64_t, 3> strides;
};

// The largest comes last.
std::vector<Batch> batches_of(const std::array<const Tensor*, 3>& tensors) {
  std::vector<Batch> batches;
  for (int64_t d = 0; d < tensors[0]->dim() - 2; ++d) {
    Batch next{tensors[0]->size(d), {tensors[0]->stride(d), tensors[1]->stride(d), tensors[2]->stride(d)}};
    if (next.count == 1) continue;
    if (!batches.empty() && std::ranges::equal(batches.back().strides, next.strides, {}, {},
                                               [&](int64_t stride) { return stride * next.count; })) {
      next.count *= batches.back().count;
      batches.pop_back();
    }
    batches.push_back(next);
  }
  if (batches.empty()) batches.push_back({1, {}});
  std::ranges::sort(batches, {}, &Batch::count);
  return batches;
}

class VendorBlas final : public Blas {
 public:
  explicit VendorBlas(Runtime& runtime)
      : runtime_(runtime), api_{{runtime.is_amd(), open_blas_library(runtime)}} {
    api_.library.require("Install it for faster products");
    call_library(api_.create, &handle_);
  }

  bool multiply(Handle stream, const Tensor& out, const Tensor& a, const Tensor& b) override {
    // A row-major result is the column-major product of the transposes, in the other order.
    const bool is_flipped = leading_dimension(out, -1, -2).has_value();
    const int64_t rows = is_flipped ? -1 : -2;
    const int64_t columns = is_flipped ? -2 : -1;
    const std::array tensors{&out, is_flipped ? &b : &a, is_flipped ? &a : &b};
    std::array<int, 3> leading{};
    std::array<int, 3> forms{};
    for (size_t i = 0; i < 3; ++i) {
      std::optional<int> found = leading_dimension(*tensors[i], rows, columns);
      forms[i] = found ? api_.plain : api_.transposed;
      if (!found && i > 0) found = leading_dimension(*tensors[i], columns, rows);
      if (!found) return false;
      leading[i] = *found;
    }
    std::vector<Batch> outer = batches_of(tensors);
    const Batch inner = outer.back();
    outer.pop_back();
    int64_t calls = 1;
    for (const Batch& batch : outer) calls *= batch.count;
    if (calls > kMostCalls || !fits_int(inner.count)) return false;

    const DType dtype = out.dtype();
    const bool is_double = dtype == DType::float64;
    const std::shared_ptr<const Settings> now = settings();
    const bool is_tf32 = dtype == DType::float32 && now->matmul_tf32.value_or(now->allow_tf32);
    const int type = is_double                 ? BlasApi::kFloat64
                     : dtype == DType::float32 ? BlasApi::kFloat32
                     : dtype == DType::float16 ? BlasApi::kFloat16
                                               : BlasApi::kBFloat16;
    const int compute = is_double                 ? api_.in_float64
                        : is_tf32 && !api_.is_amd ? BlasApi::kInTf32
                                                  : api_.in_float32;
    const auto number = [&](int value) -> const void* {
      static constexpr std::array<float, 2> kFloats{0, 1};
      static constexpr std::array<double, 2> kDoubles{0, 1};
      return is_double ? static_cast<const void*>(&kDoubles[value]) : &kFloats[value];
    };
    // The library's own would be shared by all streams and graphs. cuBLAS forgets it when it gets a stream.
    const Bytes workspace =
        runtime_.workspace(out.device(), int64_t{api_.is_amd || runtime_.capability() >= 90 ? 32 : 4} << 20);
    call_library(api_.set_stream, handle_, stream);
    call_library(api_.set_workspace, handle_, workspace.data, workspace.size);
    call_library(api_.set_mode, handle_, is_tf32 && api_.is_amd ? BlasApi::kTf32Mode : api_.full_sums);

    const auto& gemm = api_.is_amd && runtime_.version() == 6 ? api_.gemm_of_rocm6 : api_.gemm;
    for (int64_t call = 0; call < calls; ++call) {
      std::array starts{address(*tensors[0]), address(*tensors[1]), address(*tensors[2])};
      for (int64_t rest = call; const Batch& batch : outer) {
        for (size_t i = 0; i < 3; ++i) starts[i] += rest % batch.count * batch.strides[i] * itemsize(dtype);
        rest /= batch.count;
      }
      const int status = gemm(handle_, forms[1], forms[2], out.size(rows), out.size(columns), a.size(-1),
                              number(1), starts[1], type, leading[1], inner.strides[1], starts[2], type,
                              leading[2], inner.strides[2], number(0), starts[0], type, leading[0],
                              inner.strides[0], inner.count, compute, api_.any_algorithm);
      if (status == api_.not_supported || status == BlasApi::kOtherArchitecture) return false;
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
        api_{{runtime.is_amd(), runtime.open({"libcusolver.so.11", "libcusolver.so.12"},
                                             {"libhipsolver.so.0", "libhipsolver.so.1"})}} {
    api_.library.require("Install it for faster factorizations");
    call_library(api_.create, &spare_);
  }

  bool factorize_cholesky(Handle stream, const Tensor& matrices, const Tensor& info) override {
    const bool is_double = matrices.dtype() == DType::float64;
    if ((!is_double && matrices.dtype() != DType::float32) || !fits_int(matrices.numel())) return false;
    // A handle has memory of its own, which it may replace. So no graph may hold it, and no two streams share
    // it.
    note_host_work();
    Handle& handle = handles_[stream];
    if (!handle) std::swap(handle, spare_);
    if (!handle) call_library(api_.create, &handle);
    call_library(api_.set_stream, handle, stream);

    const int64_t count = matrices.size(0);
    const auto order = static_cast<int>(matrices.size(1));
    auto* const failures = reinterpret_cast<int*>(address(info));
    if (count == 1 && !api_.is_amd) {  // cuSOLVER's batched form is made for small ones.
      int size = 0;
      call_library(is_double ? api_.size64 : api_.size32, handle, api_.lower, order, address(matrices), order,
                   &size);
      const Bytes workspace =
          runtime_.workspace(info.device(), std::max(size, 1) * itemsize(matrices.dtype()));
      call_library(is_double ? api_.single64 : api_.single32, handle, api_.lower, order, address(matrices),
                   order, workspace.data, size, failures);
      return true;
    }
    std::vector<int64_t> starts;
    for (int64_t i = 0; i < count; ++i)
      starts.push_back(std::bit_cast<int64_t>(address(matrices)) + i * (nbytes(matrices) / count));
    const Tensor table = gpu_of(info.device()).table(starts);
    call_library(is_double ? api_.batched64 : api_.batched32, handle, api_.lower, order, address(table),
                 order, failures, count);
    return true;
  }

 private:
  Runtime& runtime_;
  SolverApi api_;
  Handle spare_ = nullptr;
  std::map<Handle, Handle> handles_;  // By stream.
};

}  // namespace

std::unique_ptr<Blas> open_blas(Runtime& runtime) { return std::make_unique<VendorBlas>(runtime); }
std::unique_ptr<Solver> open_solver(Runtime& runtime) { return std::make_unique<VendorSolver>(runtime); }

// Their files are named for their architectures. Where the folder is not found, nothing is known.
void check_rocblas_kernels(const Runtime& runtime) {
  const char* chosen = std::getenv("ROCBLAS_TENSILE_LIBPATH");
  const std::string folder = chosen ? chosen : open_blas_library(runtime).folder() + "/rocblas";
  const std::string& architecture = runtime.properties().architecture;
  std::error_code error;
  std::filesystem::recursive_directory_iterator file(folder, error);
  for (; !error && file != decltype(file)(); file.increment(error)) {
    if (file->path().filename().string().find(architecture) != std::string::npos) return;
  }
  check(static_cast<bool>(error), "{} has no kernels for {}", folder, architecture);
}

}  // namespace taper::detail::gpu
