// ZeroRedundancyOptimizer, which shards an optimizer's state, and the sampler that shards a data set.
#include "distributed/sharding.h"

#include <taper/data_parallel.h>

#include <charconv>
#include <numeric>

#include "distributed/collectives/operands.h"
#include "distributed/flight/common.h"

namespace taper::detail::cluster {
namespace {

std::vector<TensorList> params_of(const optim::Optimizer& optimizer) {
  std::vector<TensorList> lists;
  for (const optim::ParamGroup& group : optimizer.param_groups) lists.push_back(group.params);
  return lists;
}

}  // namespace

// The assignment is greedy: the largest parameter comes first, and each goes to the rank with the fewest
// elements so far.
std::vector<int> owners_of(const std::vector<TensorList>& param_groups, int size) {
  std::vector<int> owners;
  std::vector<int64_t> loads(size);
  for (const TensorList& params : param_groups) {
    std::vector<size_t> order(params.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return params[i].numel(); });
    const size_t first = owners.size();
    owners.resize(first + params.size());
    for (const size_t i : order) {
      const auto lightest = std::ranges::min_element(loads);
      *lightest += params[i].numel();
      owners[first + i] = static_cast<int>(lightest - loads.begin());
    }
  }
  return owners;
}

void sharded_step(const std::vector<TensorList>& param_groups, const distributed::ProcessGroup& group,
                  const Site& site, FunctionRef<void()> step) {
  const EagerScope eagerly;
  const std::vector<int> owners = owners_of(param_groups, group.size());
  TensorList trained;
  std::vector<int> sources;
  std::vector<std::pair<Tensor, Tensor>> hidden;  // The other ranks' parameters, with their gradients.
  const auto restore = [&] {
    for (const auto& [param, grad] : hidden) param.set_grad(grad);
  };
  try {
    size_t index = 0;
    for (const TensorList& params : param_groups) {
      for (const Tensor& param : params) {
        const int owner = owners[index++];
        if (param.requires_grad() || param.grad().defined()) {
          trained.push_back(param);
          sources.push_back(owner);
        }
        if (owner != group.rank()) {
          hidden.emplace_back(param, param.grad());
          param.set_grad({});
        }
      }
    }
    step();
  } catch (...) {
    restore();
    throw;
  }
  restore();
  broadcast_coalesced(trained, sources, false, group, site.on_behalf(flight::kShardedStep));
}

}  // namespace taper::detail::cluster

namespace taper::distributed {

using namespace detail;
using namespace detail::cluster;

ZeroRedundancyOptimizer::ZeroRedundancyOptimizer(optim::Optimizer optimizer, ProcessGroup process_group)
    : Optimizer(std::move(optimizer)), group_(std::move(process_group)) {
  check(group_.rank() >= 0, "this rank is not in the process group");
  load_state_dict(state_dict());  // Drops the state of the other ranks' parameters.
}

void ZeroRedundancyOptimizer::step(const Site& site) {
  sharded_step(params_of(*this), group_, site, [&] { Optimizer::step(); });
}

void ZeroRedundancyOptimizer::load_state_dict(const TensorDict& state) {
  constexpr std::string_view kPrefix = "state.";
  const std::vector<int> owners = owners_of(params_of(*this), group_.size());
  TensorDict own;
  for (const auto& [name, tensor] : state) {
    // Keep the entries "state.N..." of this rank's parameters, and all entries that belong to no parameter.
    size_t param_index = owners.size();
    if (name.starts_with(kPrefix))
      std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), param_index);
    if (param_index >= owners.size() || owners[param_index] == group_.rank()) own[name] = tensor;
  }
  Optimizer::load_state_dict(own);
}

Tensor sample_indices(int64_t count, int64_t epoch, const SamplerOptions& options) {
  const int replicas = options.num_replicas == -1 ? get_world_size() : options.num_replicas;
  const int rank = options.rank == -1 ? get_rank() : options.rank;
  check(rank >= 0 && rank < replicas, "the rank is {}, but must be from 0 to one less than the {} replicas",
        rank, replicas);
  check(count >= 0, "the number of examples must not be negative, but is {}", count);
  const int64_t per_rank = options.drop_last ? count / replicas : ceil_div(count, replicas);
  const Tensor positions = (arange(per_rank) * replicas + rank).remainder(std::max<int64_t>(count, 1));
  return options.shuffle
             ? randperm(count, Generator(options.seed + epoch), DType::int64).index_select(0, positions)
             : positions;
}

}  // namespace taper::distributed
