// Training one model on several ranks, each with a part of the batch. Link the CMake target
// taper::distributed.
//
//   taper::nn::parallel::DistributedDataParallel model(taper::load("model.pt2").requires_grad_());
//   taper::distributed::ZeroRedundancyOptimizer optimizer(taper::optim::AdamW(model.module.parameters()));
//   loss(model(taper::TensorList{x})).backward();  // Each gradient is now the mean over all ranks.
//   optimizer.step();
#pragma once

#include <taper/distributed.h>
#include <taper/nn.h>
#include <taper/optim.h>

namespace taper::nn::parallel {

// Options of DistributedDataParallel.
struct Options {
  // The ranks that train together. The default is all ranks of the job.
  distributed::ProcessGroup process_group = {};
  // Gradients are reduced together, in buckets of up to this many MiB.
  double bucket_cap_mb = 25;
  // Copies the buffers of the group's first rank to the other ranks before each call in training mode.
  bool broadcast_buffers = true;
  // Copies the parameters and buffers of the group's first rank to the other ranks at construction.
  bool init_sync = true;
};

}  // namespace taper::nn::parallel

namespace taper::detail::cluster {

class Reducer;

// The part of DistributedDataParallel that does not depend on the module's type.
class Replica {
 public:
  Replica(const TensorDict& parameters, const TensorDict& buffers, const nn::parallel::Options& options,
          Site site);

  void before_forward(const TensorList& buffers, Site site) const;
  void after_forward(const TensorList& outputs) const;
  // Turns the averaging of gradients on or off, and returns the earlier setting.
  bool set_syncs(bool syncs) const;

  // Between begin_join() and end_join(), each call tells the other ranks that this one still has data. A rank
  // that has none left calls shadow_call() for each of the others' calls.
  void begin_join(bool divide_by_initial_world_size) const;
  enum class Shadowed : uint8_t { nothing, call, call_and_gradients };
  // Takes part in the collectives of the other ranks' next call, with no gradients of its own. There is
  // nothing to shadow if no rank has data left.
  Shadowed shadow_call(const Site& site) const;
  // Gives all ranks the parameters and buffers of a rank that was among the last to have data.
  void end_join(const TensorList& buffers, const Site& site) const;
  // Leaves a join without any collective, after an error.
  void cancel_join() const;

 private:
  std::shared_ptr<Reducer> reducer_;
};

}  // namespace taper::detail::cluster

namespace taper::nn::parallel {

// The result of DistributedDataParallel::no_sync(). The gradients of calls made while the guard lives are
// added up locally, and are not averaged over the ranks.
class NoSyncGuard {
 public:
  explicit NoSyncGuard(detail::cluster::Replica replica)
      : replica_(std::move(replica)), before_(replica_.set_syncs(false)) {}
  NoSyncGuard(const NoSyncGuard&) = delete;
  NoSyncGuard& operator=(const NoSyncGuard&) = delete;
  ~NoSyncGuard() { replica_.set_syncs(before_); }

 private:
  detail::cluster::Replica replica_;
  bool before_;
};

// Wraps a model so that each backward pass averages the gradients over the group, while the pass runs. `M` is
// a Program or a Module. A parameter that some ranks did not use counts as zero on those ranks. A parameter
// that no rank used keeps no gradient.
template <class M>
class DistributedDataParallel {
 public:
  // Checks that all ranks have the same model. Every rank of the group must construct one.
  explicit DistributedDataParallel(M wrapped, const Options& options = {},
                                   detail::cluster::Site site = std::source_location::current())
      : module(std::move(wrapped)),
        site_(std::move(site)),
        replica_(module.named_parameters(), module.named_buffers(), options, site_) {}

  // Calls the model: its forward() if it has one, and otherwise its call operator.
  template <class... A>
  auto operator()(const A&... arguments) {
    replica_.before_forward(buffers_(), site_);
    auto result = [&] {
      if constexpr (requires { module.forward(arguments...); })
        return module.forward(arguments...);
      else if constexpr (std::is_same_v<M, Program> && (std::is_same_v<A, Tensor> && ...))
        return module(TensorList{arguments...});
      else
        return module(arguments...);
    }();
    if constexpr (requires { TensorList{result}; }) replica_.after_forward(TensorList{result});
    return result;
  }

  // Returns a guard that puts off the averaging, to accumulate gradients over several batches.
  [[nodiscard]] NoSyncGuard no_sync() const { return NoSyncGuard(replica_); }

  // Runs `loop`, in which the ranks may call the model unequally often. A rank that has finished contributes
  // zeros to the others' gradients. In the end, all ranks have the model of a rank that finished last.
  // Gradients are divided by the size of the group, or else by the number of ranks that still have data.
  void join(const std::function<void()>& loop, bool divide_by_initial_world_size = true) {
    replica_.begin_join(divide_by_initial_world_size);
    try {
      loop();
      while (replica_.shadow_call(site_) != detail::cluster::Replica::Shadowed::nothing) continue;
      replica_.end_join(buffers_(), site_);
    } catch (...) {
      replica_.cancel_join();
      throw;
    }
  }

  // The wrapped model.
  M module;

 private:
  TensorList buffers_() const {
    TensorList buffers;
    for (const auto& [name, buffer] : module.named_buffers()) buffers.push_back(buffer);
    return buffers;
  }

  detail::cluster::Site site_;
  detail::cluster::Replica replica_;
};

}  // namespace taper::nn::parallel

namespace taper::distributed {

// An optimizer whose state is divided among the ranks. Each rank keeps the state of a share of the
// parameters, updates that share, and sends the new values to the other ranks. state_dict() returns only this
// rank's share of the state.
class ZeroRedundancyOptimizer : public optim::Optimizer {
 public:
  // Takes over an ordinary optimizer that has all the parameters.
  explicit ZeroRedundancyOptimizer(optim::Optimizer optimizer, ProcessGroup process_group = {});

  // Updates the parameters on all ranks. Every rank of the group must call it.
  void step(const detail::cluster::Site& site = std::source_location::current());
  // Takes the whole state of an ordinary optimizer, and keeps this rank's share.
  void load_state_dict(const TensorDict& state);

 private:
  ProcessGroup group_;
};

// Batch normalization in training mode, with the statistics of all the ranks' batches together. The batches
// may differ in size, or be empty. Every rank of the group must call it, and must run its backward pass. The
// running statistics, the weight and the bias may be undefined.
Tensor sync_batch_norm(const Tensor& input, const Tensor& running_mean, const Tensor& running_var,
                       const Tensor& weight, const Tensor& bias, double momentum = 0.1, double eps = 1e-5,
                       const ProcessGroup& group = {},
                       const detail::cluster::Site& site = std::source_location::current());

// Options of sample_indices().
struct SamplerOptions {
  // The number of ranks, and this process's rank. -1 stands for the job's own values.
  int num_replicas = -1, rank = -1;
  // Draws a new order for each epoch.
  bool shuffle = true;
  // The seed of the shuffled order, which must be the same on all ranks.
  int64_t seed = 0;
  // All ranks get equally many examples. To make the count even, true leaves out the last examples, and false
  // repeats the first.
  bool drop_last = false;
};

// Returns this rank's share of the indices of `count` examples in one epoch, like PyTorch's
// DistributedSampler.
Tensor sample_indices(int64_t count, int64_t epoch, const SamplerOptions& options = {});

// Saves a checkpoint. Every rank of the group must call it, with a folder that the ranks share. An entry that
// is equal on all ranks is stored once, and any other entry once for each rank. The folder's old checkpoint
// stays until the new one is complete. Without a job, this process saves alone.
void save_checkpoint(const TensorDict& state, const std::string& folder, const ProcessGroup& group = {},
                     const detail::cluster::Site& site = std::source_location::current());

// Loads the entries of a checkpoint, and needs no job. Where an entry differed between the ranks, it takes
// the value of `rank`, which counts within the group that saved. If the present job has as many ranks as that
// group, `rank` defaults to this process's rank. Otherwise such an entry is an Error unless `rank` is given.
TensorDict load_checkpoint(const std::string& folder, std::optional<int> rank = {});

}  // namespace taper::distributed
