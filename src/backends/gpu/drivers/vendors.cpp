// Vendor for CUDA and HIP: it opens the libraries, gives them tensors that they take, and chooses among the
// ways that they offer.
#include "backends/gpu/drivers/vendors.h"

#include "backends/gpu/codegen/kernels/table.h"
#include "backends/gpu/fallback.h"

namespace taper::detail::gpu {
namespace {

constexpr size_t kMostChoices = 4096;

// If it does not open, Taper's own kernels do its work, and the user is told once.
template <class Part>
class Lazy {
 public:
  using Open = std::unique_ptr<Part> (*)(Runtime&);
  Lazy(const char* name, Open open) : name_(name), open_(open) {}

  Part* get(Runtime& runtime) {
    if (is_tried_) return part_.get();
    if (rehearsal() && rehearsal()->capturing) note_host_work();
    try {
      if (runtime.is_amd()) check_rocblas_kernels(runtime);
      part_ = open_(runtime);
      is_tried_ = true;
    } catch (const Error& error) {
      rethrow_if_interrupted(error);
      is_tried_ = true;
      warn(format("{} is not used on {}, so Taper's own kernels do its work: {}", name_,
                  runtime.properties().name, error.what()));
    }
    return part_.get();
  }

 private:
  const char* name_;
  Open open_;
  bool is_tried_ = false;
  std::unique_ptr<Part> part_;
};

// A library computes the result's size itself, and a transposed convolution may have chosen a smaller one.
bool fills(const Tensor& small, const Tensor& large, const Tensor& weight, const Window& w) {
  for (int64_t d = 0; d < w.stride.size(); ++d) {
    const int64_t room = large.size(2 + d) + 2 * w.padding[d] - w.dilation[d] * (weight.size(2 + d) - 1) - 1;
    if (w.padding[d] < 0 || !fits_int(room) || !fits_int(w.padding[d] | w.stride[d] | w.dilation[d]) ||
        room / w.stride[d] + 1 != small.size(2 + d))
      return false;
  }
  return true;
}

std::vector<int64_t> key_of(const Problem& p, int64_t timed) {
  std::vector<int64_t> key{static_cast<int64_t>(p.kind),
                           static_cast<int64_t>(p.tensors[0].dtype),
                           p.window.groups,
                           p.is_causal,
                           p.allow_tf32,
                           p.allow_fast_methods,
                           timed};
  const auto add = [&](const Shape& list) { key.insert(key.end(), list.begin(), list.end()); };
  for (const Spec& t : p.tensors) {
    add(t.shape);
    add(t.strides);
  }
  add(p.window.stride);
  add(p.window.padding);
  add(p.window.dilation);
  return key;
}

class Libraries final : public Vendor {
 public:
  explicit Libraries(Runtime& runtime)
      : runtime_(runtime),
        blas_(runtime.is_amd() ? "hipBLAS" : "cuBLAS", open_blas),
        solver_(runtime.is_amd() ? "hipSOLVER" : "cuSOLVER", open_solver),
        networks_(runtime.is_amd() ? "MIOpen" : "cuDNN", runtime.is_amd() ? open_miopen : open_cudnn) {}

  bool multiply(const Tensor& out, const Tensor& a, const Tensor& b) override {
    return with(blas_, out, [&](Blas& blas, Handle stream) { return blas.multiply(stream, out, a, b); });
  }

  bool factorize_cholesky(const Tensor& matrices, const Tensor& info) override {
    return with(solver_, matrices, [&](Solver& solver, Handle stream) {
      return solver.factorize_cholesky(stream, matrices, info);
    });
  }

  bool convolve(const Tensor& out, const Tensor& input, const Tensor& weight, const Window& window) override {
    return fills(out, input, weight, window) &&
           slide(Problem::Kind::convolution, {out, input, weight}, 1, window);
  }

  bool correlate(const Tensor& out, const Tensor& small, const Tensor& large, const Window& window) override {
    return fills(small, large, out, window) &&
           slide(Problem::Kind::correlation, {out, small, large}, 2, window);
  }

  bool attend(const Tensor& out, const Tensor& query, const Tensor& key, const Tensor& value, double scale,
              bool is_causal) override {
    const TensorList tensors{out, query, key, value};
    Problem problem{Problem::Kind::attention, {}, {}, is_causal};
    for (const Tensor& t : tensors) {
      // Heads and rows may come in either order.
      const Shape order =
          is_dense(t, {0, 2, 1, 3}) && !t.is_contiguous() ? Shape{0, 2, 1, 3} : row_major_order(4);
      problem.tensors.push_back({t.shape(), t.dtype(), dense_strides(t.shape(), order)});
    }
    return scale > 0 && solve(problem, tensors, static_cast<float>(scale));
  }

 private:
  template <class Part, class Work>
  bool with(Lazy<Part>& lazy, const Tensor& out, Work work) {
    const std::lock_guard lock(mutex_);
    const Runtime::Current current(runtime_);
    Part* part = lazy.get(runtime_);
    return part && work(*part, runtime_.actual(gpu_of(out.device()).stream()));
  }

  // All get the layout of the tensor at `image`.
  bool slide(Problem::Kind kind, TensorList tensors, size_t image, Window window) {
    const std::shared_ptr<const Settings> now = settings();
    if (!now->vendor_convolutions) return false;
    if (window.stride.size() == 1) {
      for (Tensor& t : tensors) t = t.unsqueeze(2);
      window.stride.insert(0, 1);
      window.padding.insert(0, 0);
      window.dilation.insert(0, 1);
    }
    const int64_t rank = tensors[0].dim();
    if (rank != 4 && rank != 5) return false;
    // MIOpen tells a layout by the strides, and in three dimensions it can mistake them.
    const bool is_last =
        tensors[image].stride(1) == 1 && !tensors[image].is_contiguous() && !(runtime_.is_amd() && rank == 5);
    const Shape order = is_last ? channels_last_order(rank) : row_major_order(rank);
    Problem problem{kind, {}, std::move(window)};
    problem.allow_tf32 = now->convolution_tf32.value_or(now->allow_tf32);
    problem.allow_fast_methods = now->allow_fast_convolutions;
    for (const Tensor& t : tensors)
      problem.tensors.push_back({t.shape(), t.dtype(), dense_strides(t.shape(), order)});
    return solve(problem, tensors, 1);
  }

  bool solve(const Problem& problem, const TensorList& tensors, float scale) {
    if (!std::ranges::all_of(tensors, fits_int, &Tensor::numel)) return false;
    const std::shared_ptr<const Settings> now = settings();
    const bool is_timed = now->benchmark && !now->immediate && problem.kind != Problem::Kind::attention;
    const int64_t timed = !is_timed ? 0 : now->benchmark_limit > 0 ? now->benchmark_limit : INT64_MAX;
    const Device device = tensors[0].device();
    return with(networks_, tensors[0], [&](Networks& networks, Handle stream) {
      const std::vector<int64_t> key = key_of(problem, timed);
      const auto known = choices_.find(key);
      if (known == choices_.end() ? !networks.may_solve(problem) : !known->second) return false;

      TensorList fitted;
      std::vector<std::byte*> addresses;
      for (const Tensor& t : tensors) {
        const Spec& wanted = problem.tensors[fitted.size()];
        const bool fits = is_dense(t, order_of(wanted.shape, wanted.strides)) &&
                          std::bit_cast<uintptr_t>(address(t)) % Problem::kAlignment == 0;
        addresses.push_back(address(fitted.emplace_back(fits ? t : detail::allocate(wanted, device))));
        if (!fits && fitted.size() > 1) copy_elements(fitted.back(), t);
      }
      const auto run = [&](const Way& way) {
        return way.run(stream, addresses, scale, runtime_.workspace(device, way.workspace));
      };

      const bool is_new = known == choices_.end();
      if (is_new && rehearsal() && rehearsal()->capturing) note_host_work();
      if (is_new && choices_.size() == kMostChoices) choices_.clear();
      const std::shared_ptr<Way> way =
          is_new ? choices_[key] = choose(networks, problem, device, timed, run) : known->second;
      if (!way) return false;
      if (const int status = is_new && !is_timed ? 0 : run(*way))
        fail("{} failed with the status {}", runtime_.is_amd() ? "MIOpen" : "cuDNN", status);
      if (rehearsal() && rehearsal()->capturing)
        rehearsal()->held.push_back(way);  // It may own the graph's kernels.
      if (!is_same(fitted[0], tensors[0])) copy_elements(tensors[0], fitted[0]);
      return true;
    });
  }

  // The fastest of the first `timed` that run, or with 0 the first. That one has then done the work.
  std::shared_ptr<Way> choose(Networks& networks, const Problem& problem, Device device, int64_t timed,
                              FunctionRef<int(const Way&)> run) {
    const Queue& queue = *gpu_of(device).current_queue();
    std::shared_ptr<Way> best;
    int64_t least = INT64_MAX;
    networks.offer(queue.stream, problem, [&](Way way) {
      int64_t time = 0;
      try {
        if (run(way) != 0) return true;  // The first run also loads its kernels.
        if (timed > 0) {
          const Marker start(queue);
          if (run(way) != 0) return true;
          const Marker end(queue);
          runtime_.wait_on_host(end.event);
          time = runtime_.nanoseconds(start.event, end.event);
        }
      } catch (const Error& error) {
        if (error.kind() != Error::Kind::memory) throw;
        return true;  // Its workspace does not fit.
      }
      if (time < least) {
        least = time;
        best = std::make_shared<Way>(std::move(way));
      }
      return --timed > 0;
    });
    return best;
  }

  Runtime& runtime_;
  Mutex mutex_;  // A library's handle serves one call at a time.
  Lazy<Blas> blas_;
  Lazy<Solver> solver_;
  Lazy<Networks> networks_;
  std::map<std::vector<int64_t>, std::shared_ptr<Way>> choices_;  // Null where there is none.
};

}  // namespace

std::shared_ptr<Vendor> open_vendor(Runtime& runtime) { return std::make_shared<Libraries>(runtime); }

}  // namespace taper::detail::gpu
