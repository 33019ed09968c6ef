// Training one model on several ranks, each with a part of the batch. Link taper::distributed.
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

struct Options {
  distributed::ProcessGroup process_group = {};
  double bucket_cap_mb = 25;      // Gradients are reduced together until they fill this many MiB.
  bool broadcast_buffers = true;  // A call in training first takes those of the group's first rank.
  bool init_sync = true;          // So does the constructor, with the parameters.
};

}  // namespace taper::nn::parallel

namespace taper::detail::cluster {

class Reducer;

// What DistributedDataParallel is for any kind of module.
class Replica {
 public:
  Replica(const TensorDict& parameters, const TensorDict& buffers, const nn::parallel::Options& options,
          Site site);

  void before_forward(const TensorList& buffers, Site site) const;
  void after_forward(const TensorList& outputs) const;
  // It returns the setting before.
  bool set_syncs(bool syncs) const;

 private:
  std::shared_ptr<Reducer> reducer_;
};

}  // namespace taper::detail::cluster

namespace taper::nn::parallel {

// While it lives, the calls of a model are ones whose gradients are only added up locally.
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

// The backward pass of a call averages the gradients over the group, while it runs. A parameter that some
// ranks did not use counts as zero there, and one that none used keeps no gradient. `M` is a Program or a
// Module.
template <class M>
class DistributedDataParallel {
 public:
  explicit DistributedDataParallel(M wrapped, const Options& options = {},
                                   detail::cluster::Site site = std::source_location::current())
      : module(std::move(wrapped)),
        site_(std::move(site)),
        replica_(module.named_parameters(), module.named_buffers(), options, site_) {}

  // By the module's own forward(), if it has one.
  template <class... A>
  auto operator()(const A&... arguments) {
    TensorList buffers;
    for (const auto& [name, buffer] : module.named_buffers()) buffers.push_back(buffer);
    replica_.before_forward(buffers, site_);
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

  [[nodiscard]] NoSyncGuard no_sync() const { return NoSyncGuard(replica_); }

  M module;

 private:
  detail::cluster::Site site_;
  detail::cluster::Replica replica_;
};

}  // namespace taper::nn::parallel

namespace taper::distributed {

// Each rank updates a share of the parameters, keeps the state of those alone, and sends their new values to
// the others. state_dict() is this rank's part of the state, and load_state_dict() takes the whole.
class ZeroRedundancyOptimizer : public optim::Optimizer {
 public:
  explicit ZeroRedundancyOptimizer(optim::Optimizer optimizer, ProcessGroup process_group = {});

  void step(const detail::cluster::Site& site = std::source_location::current());
  void load_state_dict(const TensorDict& state);

 private:
  ProcessGroup group_;
};

struct SamplerOptions {
  int num_replicas = -1, rank = -1;  // By default those of the job.
  bool shuffle = true;
  int64_t seed = 0;
  // Leaves out the last examples, in place of repeating the first, so that all ranks have as many.
  bool drop_last = false;
};

// This rank's share of the indices of `count` examples, in an epoch.
Tensor sample_indices(int64_t count, int64_t epoch, const SamplerOptions& options = {});

// All ranks of the group call it, on a folder that they share. An entry that they have alike is stored once,
// and any other for each rank. The folder's old checkpoint stays until the new one is whole. Without a job,
// this process saves alone.
void save_checkpoint(const TensorDict& state, const std::string& folder, const ProcessGroup& group = {},
                     const detail::cluster::Site& site = std::source_location::current());
// The entries of all ranks that saved. It needs no job. Where they differ it takes those of `rank`, a place
// in the group that saved, which by default is this rank if the job has as many. With neither, it is an
// Error.
TensorDict load_checkpoint(const std::string& folder, std::optional<int> rank = {});

}  // namespace taper::distributed
