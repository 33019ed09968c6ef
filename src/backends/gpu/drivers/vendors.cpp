// The Vendor of a CUDA or HIP device. It opens each library on first use, copies tensors into layouts that
// the library accepts, and chooses among the library's algorithms.
#include "backends/gpu/drivers/vendors.h"

#include "backends/gpu/codegen/kernels/table.h"
#include "backends/gpu/fallback.h"

namespace taper::detail::gpu {
namespace {

// The cache of chosen algorithms is emptied when it reaches this size.
constexpr size_t kMaxCachedAlgorithms = 4096;

// Opens a library on first use. If that fails, the user gets one warning, and Taper's own kernels do the
// work.
template <class Wrapper>
class LazyLibrary {
 public:
  using Open = std::unique_ptr<Wrapper> (*)(Runtime&);
  LazyLibrary(const char* name, Open open) : name_(name), open_(open) {}

  // Returns null if the library is not usable.
  Wrapper* get(Runtime& runtime) {
    if (is_tried_) return wrapper_.get();
    if (is_capturing()) note_host_work();
    try {
      if (runtime.is_amd()) check_rocblas_kernels(runtime);
      wrapper_ = open_(runtime);
      is_tried_ = true;
    } catch (const Error& error) {
      rethrow_if_interrupted(error);
      is_tried_ = true;
      warn(format("{} is not used on {}, so Taper's own kernels do its work: {}", name_,
                  runtime.properties().name, error.what()));
    }
    return wrapper_.get();
  }

 private:
  const char* name_;
  Open open_;
  bool is_tried_ = false;
  std::unique_ptr<Wrapper> wrapper_;
};

// Whether a convolution of `input` has exactly the size of `output`, and all its numbers fit an int. A
// library computes that size itself, but a transposed convolution may have chosen a smaller one.
bool has_standard_output_size(const Tensor& output, const Tensor& input, const Tensor& weight,
                              const Window& w) {
  for (int64_t d = 0; d < w.stride.size(); ++d) {
    // The last position in the padded input at which the window can start.
    const int64_t last_start =
        input.size(2 + d) + 2 * w.padding[d] - w.dilation[d] * (weight.size(2 + d) - 1) - 1;
    if (!fits_int(last_start) || !fits_int(w.padding[d]) || !fits_int(w.stride[d]) ||
        !fits_int(w.dilation[d]))
      return false;
    if (last_start / w.stride[d] + 1 != output.size(2 + d)) return false;
  }
  return true;
}

// How many algorithms to time for a problem. With 0, the first one that runs is taken.
int64_t algorithms_to_time(const DnnProblem& problem) {
  const std::shared_ptr<const Settings> config = settings();
  if (!config->benchmark || config->immediate || problem.kind == DnnProblem::Kind::attention) return 0;
  return config->benchmark_limit > 0 ? config->benchmark_limit : INT64_MAX;
}

// Whether a library can use `t` as it is, with no copy.
bool has_layout(const Tensor& t, const Spec& wanted) {
  return is_dense(t, order_of(wanted.shape, wanted.strides)) &&
         std::bit_cast<uintptr_t>(address(t)) % DnnProblem::kAlignment == 0;
}

// Lists everything on which the choice of an algorithm depends.
std::vector<int64_t> cache_key(const DnnProblem& problem, int64_t to_time) {
  std::vector<int64_t> key{static_cast<int64_t>(problem.kind),
                           static_cast<int64_t>(problem.tensors[0].dtype),
                           problem.window.groups,
                           problem.is_causal,
                           problem.allow_tf32,
                           problem.allow_winograd_and_fft,
                           to_time};
  const auto add = [&](const Shape& list) { key.insert(key.end(), list.begin(), list.end()); };
  for (const Spec& t : problem.tensors) {
    add(t.shape);
    add(t.strides);
  }
  add(problem.window.stride);
  add(problem.window.padding);
  add(problem.window.dilation);
  return key;
}

class VendorLibraries final : public Vendor {
 public:
  explicit VendorLibraries(Runtime& runtime)
      : runtime_(runtime),
        blas_(runtime.is_amd() ? "hipBLAS" : "cuBLAS", open_blas),
        solver_(runtime.is_amd() ? "hipSOLVER" : "cuSOLVER", open_solver),
        dnn_(runtime.is_amd() ? "MIOpen" : "cuDNN", runtime.is_amd() ? open_miopen : open_cudnn) {}

  bool multiply(const Tensor& out, const Tensor& a, const Tensor& b) override {
    return with_library(blas_, out,
                        [&](Blas& blas, Handle stream) { return blas.multiply(stream, out, a, b); });
  }

  bool factorize_cholesky(const Tensor& matrices, const Tensor& info) override {
    return with_library(solver_, matrices, [&](Solver& solver, Handle stream) {
      return solver.factorize_cholesky(stream, matrices, info);
    });
  }

  bool convolve(const Tensor& out, const Tensor& input, const Tensor& weight, const Window& window) override {
    return has_standard_output_size(out, input, weight, window) &&
           run_convolution(DnnProblem::Kind::convolution, {out, input, weight}, 1, window);
  }

  bool correlate(const Tensor& out, const Tensor& grad_output, const Tensor& input,
                 const Window& window) override {
    return has_standard_output_size(grad_output, input, out, window) &&
           run_convolution(DnnProblem::Kind::weight_gradient, {out, grad_output, input}, 2, window);
  }

  bool attend(const Tensor& out, const Tensor& query, const Tensor& key, const Tensor& value, double scale,
              bool is_causal) override {
    const TensorList tensors{out, query, key, value};
    DnnProblem problem{DnnProblem::Kind::attention, {}, {}, is_causal};
    for (const Tensor& t : tensors) {
      // The libraries take both [batch, heads, rows, features] and [batch, rows, heads, features] in memory.
      const Shape order =
          is_dense(t, {0, 2, 1, 3}) && !t.is_contiguous() ? Shape{0, 2, 1, 3} : row_major_order(4);
      problem.tensors.push_back({t.shape(), t.dtype(), dense_strides(t.shape(), order)});
    }
    return scale > 0 && solve(problem, tensors, static_cast<float>(scale));
  }

 private:
  // Calls work(wrapper, stream) under the lock, with the device current. False if the library is not usable.
  template <class Wrapper, class Work>
  bool with_library(LazyLibrary<Wrapper>& library, const Tensor& out, Work work) {
    const std::lock_guard lock(mutex_);
    const Runtime::Current current(runtime_);
    Wrapper* wrapper = library.get(runtime_);
    return wrapper && work(*wrapper, runtime_.launch_stream(gpu_of(out.device()).stream()));
  }

  // Runs a convolution or its weight's gradient. All the tensors get the memory format of the convolution's
  // input, which is at `input_index`.
  bool run_convolution(DnnProblem::Kind kind, TensorList tensors, size_t input_index, Window window) {
    const std::shared_ptr<const Settings> config = settings();
    if (!config->vendor_convolutions || config->deterministic) return false;
    // The libraries have no 1-D convolution, so it runs as a 2-D one of height 1.
    if (window.stride.size() == 1) {
      for (Tensor& t : tensors) t = t.unsqueeze(2);
      window.stride.insert(0, 1);
      window.padding.insert(0, 0);
      window.dilation.insert(0, 1);
    }
    const int64_t rank = tensors[0].dim();
    if (rank != 4 && rank != 5) return false;
    // MIOpen infers the memory format from the strides, and can mistake channels-last in three dimensions.
    const bool is_channels_last = tensors[input_index].stride(1) == 1 &&
                                  !tensors[input_index].is_contiguous() && !(runtime_.is_amd() && rank == 5);
    const Shape order = is_channels_last ? channels_last_order(rank) : row_major_order(rank);
    DnnProblem problem{kind, {}, std::move(window)};
    problem.allow_tf32 = config->convolution_tf32.value_or(config->allow_tf32);
    problem.allow_winograd_and_fft = config->allow_fast_convolutions;
    for (const Tensor& t : tensors)
      problem.tensors.push_back({t.shape(), t.dtype(), dense_strides(t.shape(), order)});
    return solve(problem, tensors, 1);
  }

  // Runs a problem with its cached algorithm, or chooses one first. tensors[0] is the result.
  bool solve(const DnnProblem& problem, const TensorList& tensors, float scale) {
    if (!std::ranges::all_of(tensors, fits_int, &Tensor::numel)) return false;
    const int64_t to_time = algorithms_to_time(problem);
    const Device device = tensors[0].device();
    return with_library(dnn_, tensors[0], [&](DnnLibrary& dnn, Handle stream) {
      const std::vector<int64_t> key = cache_key(problem, to_time);
      const auto cached = algorithms_.find(key);
      const bool is_new = cached == algorithms_.end();
      if (is_new ? !dnn.may_support(problem) : !cached->second) return false;

      // Tensors of another layout are replaced by temporaries. The inputs are copied in, and the result out.
      TensorList staged;
      std::vector<std::byte*> addresses;
      for (size_t i = 0; i < tensors.size(); ++i) {
        const bool fits = has_layout(tensors[i], problem.tensors[i]);
        staged.push_back(fits ? tensors[i] : detail::allocate(problem.tensors[i], device));
        addresses.push_back(address(staged[i]));
        if (!fits && i > 0) copy_elements(staged[i], tensors[i]);
      }
      const auto run = [&](const DnnAlgorithm& candidate) {
        return candidate.run(stream, addresses, scale, runtime_.workspace(device, candidate.workspace_bytes));
      };

      std::shared_ptr<DnnAlgorithm> algorithm;
      if (is_new) {
        if (is_capturing()) note_host_work();
        if (algorithms_.size() == kMaxCachedAlgorithms) algorithms_.clear();
        algorithm = choose_algorithm(dnn, problem, device, to_time, run);
        algorithms_[key] = algorithm;
      } else {
        algorithm = cached->second;
      }
      if (!algorithm) return false;
      const bool has_run = is_new && to_time == 0;
      const int status = has_run ? 0 : run(*algorithm);
      check(status == 0, "{} failed with the status {}", runtime_.is_amd() ? "MIOpen" : "cuDNN", status);
      // The algorithm may own kernels that the graph launches.
      if (is_capturing()) capture_state()->held.push_back(algorithm);
      if (!is_same(staged[0], tensors[0])) copy_elements(tensors[0], staged[0]);
      return true;
    });
  }

  // Returns the fastest of the first `to_time` algorithms that run, or null if none runs. If `to_time` is 0
  // it returns the first that runs, which has then already computed the result.
  std::shared_ptr<DnnAlgorithm> choose_algorithm(DnnLibrary& dnn, const DnnProblem& problem, Device device,
                                                 int64_t to_time, FunctionRef<int(const DnnAlgorithm&)> run) {
    constexpr bool kTryNext = true;
    const Queue& queue = *gpu_of(device).current_queue();
    std::shared_ptr<DnnAlgorithm> best;
    int64_t best_time = INT64_MAX;
    dnn.for_each_algorithm(queue.stream, problem, [&](DnnAlgorithm algorithm) -> bool {
      int64_t time = 0;
      try {
        // The first run is not timed, because it also loads the algorithm's kernels.
        if (run(algorithm) != 0) return kTryNext;
        if (to_time > 0) {
          const Marker start(queue);
          if (run(algorithm) != 0) return kTryNext;
          const Marker end(queue);
          runtime_.wait_on_host(end.event);
          time = runtime_.nanoseconds(start.event, end.event);
        }
      } catch (const Error& error) {
        if (error.kind() != Error::Kind::memory) throw;
        return kTryNext;  // The algorithm's workspace does not fit in memory.
      }
      if (time < best_time) {
        best_time = time;
        best = std::make_shared<DnnAlgorithm>(std::move(algorithm));
      }
      --to_time;
      return to_time > 0;
    });
    return best;
  }

  Runtime& runtime_;
  Mutex mutex_;  // A library's handle serves one call at a time.
  LazyLibrary<Blas> blas_;
  LazyLibrary<Solver> solver_;
  LazyLibrary<DnnLibrary> dnn_;
  // By cache_key(). An entry is null if the library has no algorithm for the problem.
  std::map<std::vector<int64_t>, std::shared_ptr<DnnAlgorithm>> algorithms_;
};

}  // namespace

std::shared_ptr<Vendor> open_vendor(Runtime& runtime) { return std::make_shared<VendorLibraries>(runtime); }

}  // namespace taper::detail::gpu
