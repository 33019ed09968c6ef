// The core of DistributedDataParallel, which C++ and Python share. It keeps the ranks' copies of a model
// equal.
#include <taper/data_parallel.h>

#include "distributed/collectives/operands.h"
#include "distributed/flight/common.h"
#include "distributed/reducer.h"

namespace taper::detail::cluster {
namespace {

TensorList values_of(const TensorDict& tensors) {
  TensorList values;
  for (const auto& [name, tensor] : tensors) values.push_back(tensor);
  return values;
}

void broadcast_from(int source, const TensorList& tensors, const distributed::ProcessGroup& group,
                    const Site& site) {
  broadcast_coalesced(tensors, std::vector<int>(tensors.size(), source), true, group, site);
}

// The bits in which a rank announces its call during a join.
constexpr int64_t kHasData = 1;
constexpr int64_t kBroadcastsBuffers = 2;
constexpr int64_t kReducesGradients = 4;

// Returns the announcement of the first rank that has data, or 0 if none has.
int64_t exchange_announcements(Reducer& reducer, Reducer::Join& join, int64_t own, const Site& site) {
  const Tensor all = zeros({reducer.group.size()}, DType::int64);
  pointer<int64_t>(all)[reducer.group.rank()] = own;
  all_reduce_for("to find the ranks that have data", all, ReduceOp::sum, {reducer.group}, site);
  const std::vector<int64_t> calls = all.to_vector<int64_t>();
  const auto first = std::ranges::find_if(calls, [](int64_t call) { return call != 0; });
  if (first == calls.end()) return 0;
  join.source = static_cast<int>(first - calls.begin());
  join.active_ranks = static_cast<int>(std::ssize(calls) - std::ranges::count(calls, 0));
  return *first;
}

Reducer::Join& join_of(Reducer& reducer) {
  if (!reducer.join) fail("the model is not in a join");
  return *reducer.join;
}

// Checks that all ranks have the same parameters and buffers. Every rank raises the same Error, which names
// the first difference.
void check_same_model(const TensorDict& parameters, const TensorDict& buffers,
                      const distributed::ProcessGroup& group, const Site& site) {
  std::string lines;
  for (const auto& [name, t] : parameters) {
    lines += format("'{}', {} of shape {}{}{}{}\n", name, t.dtype(), t.shape(),
                    has_host_memory(t.device()) ? "" : " on a GPU",
                    t.is_contiguous() ? "" : format(" and strides {}", t.strides()),
                    t.requires_grad() ? "" : ", frozen");
  }
  for (const auto& [name, t] : buffers)
    lines += format("the buffer '{}', {} of shape {}\n", name, t.dtype(), t.shape());
  const std::vector<std::string> all = all_gather_strings(lines, group, site);
  for (size_t i = 1; i < all.size(); ++i) {
    if (all[i] == all[0]) continue;
    const auto differs = static_cast<size_t>(std::ranges::mismatch(all[0], all[i]).in1 - all[0].begin());
    const size_t start = differs == 0 ? 0 : all[0].rfind('\n', differs - 1) + 1;
    const auto line = [&](const std::string& text) {
      return start < text.size() ? text.substr(start, text.find('\n', start) - start) : "nothing more";
    };
    fail("the ranks have different models: rank {} has {}, where rank {} has {}", group.ranks()[i],
         line(all[i]), group.ranks()[0], line(all[0]));
  }
}

}  // namespace

Replica::Replica(const TensorDict& parameters, const TensorDict& buffers,
                 const nn::parallel::Options& options, Site site) {
  const EagerScope eagerly;
  const distributed::ProcessGroup group(options.process_group.group_());
  site.purpose = flight::kReplicaSetup;
  check(group.rank() >= 0, "this rank is not in the process group");
  check(options.bucket_cap_mb >= 0, "bucket_cap_mb must not be negative, but is {}", options.bucket_cap_mb);
  if (options.init_sync)
    check_same_model(parameters, options.broadcast_buffers ? buffers : TensorDict(), group, site);
  check(std::ranges::any_of(values_of(parameters), &Tensor::requires_grad),
        "no parameter of the model requires grad. For a loaded program, call requires_grad_() first");
  if (options.init_sync) broadcast_from(0, values_of(parameters), group, site);
  if (options.init_sync && options.broadcast_buffers) broadcast_from(0, values_of(buffers), group, site);
  reducer_ = std::make_shared<Reducer>(parameters, group,
                                       static_cast<int64_t>(std::min(options.bucket_cap_mb, 1e9) * (1 << 20)),
                                       std::move(site));
  reducer_->broadcasts_buffers = options.broadcast_buffers;
  if (!options.broadcast_buffers) return;
  *reducer_->buffers = values_of(buffers);
  const Lock lock = group.group_()->job->lock();
  auto& known = group.group_()->broadcast_buffers;
  std::erase_if(known, [](const auto& each) { return each.expired(); });
  known.emplace_back(reducer_->buffers);
}

// As in PyTorch, buffers are broadcast by the first call, and by each call that follows one whose gradients
// are reduced.
void Replica::before_forward(const TensorList& buffers, Site site) const {
  const EagerScope eagerly;
  Reducer& reducer = *reducer_;
  const bool are_stale =
      std::exchange(reducer.has_stale_buffers, dispatch_state().grad_enabled && reducer.syncs);
  const bool has_buffers = reducer.broadcasts_buffers && !buffers.empty();
  // A forward pass that activation checkpointing repeats is no new call.
  if (reducer.join && !is_in_backward()) {
    const int64_t call = kHasData | (has_buffers && are_stale ? kBroadcastsBuffers : 0) |
                         (dispatch_state().grad_enabled && reducer.syncs ? kReducesGradients : 0);
    exchange_announcements(reducer, *reducer.join, call, site);
  }
  if (has_buffers) *reducer.buffers = buffers;
  if (has_buffers && are_stale)
    broadcast_from(reducer.join ? reducer.join->source : 0, buffers, reducer.group,
                   site.on_behalf(flight::kBufferBroadcast));
  if (dispatch_state().grad_enabled) reducer.prepare(reducer.syncs, std::move(site));
}

void Replica::after_forward(const TensorList& outputs) const {
  const EagerScope eagerly;
  if (dispatch_state().grad_enabled && reducer_->syncs) reducer_->watch(outputs);
}

void Replica::begin_join(bool divide_by_initial_world_size) const {
  check(!reducer_->join, "the model is in a join already");
  reducer_->join = Reducer::Join{divide_by_initial_world_size, reducer_->group.size()};
}

Replica::Shadowed Replica::shadow_call(const Site& site) const {
  const EagerScope eagerly;
  Reducer& reducer = *reducer_;
  Reducer::Join& join = join_of(reducer);
  const int64_t call = exchange_announcements(reducer, join, 0, site);
  if (call == 0) return Shadowed::nothing;
  reducer.has_stale_buffers = (call & kReducesGradients) != 0;
  if ((call & kBroadcastsBuffers) != 0)
    broadcast_from(join.source, *reducer.buffers, reducer.group, site.on_behalf(flight::kBufferBroadcast));
  if ((call & kReducesGradients) == 0) return Shadowed::call;
  if (!join.own_grads) {
    TensorList grads;
    for (const Tensor& parameter : reducer.parameters()) grads.push_back(parameter.grad());
    join.own_grads = std::move(grads);
  }
  reducer.shadow(site);
  return Shadowed::call_and_gradients;
}

void Replica::end_join(const TensorList& buffers, const Site& site) const {
  const EagerScope eagerly;
  const int source = join_of(*reducer_).source;
  cancel_join();
  broadcast_from(source, reducer_->parameters(), reducer_->group, site);
  if (reducer_->broadcasts_buffers) broadcast_from(source, buffers, reducer_->group, site);
}

void Replica::cancel_join() const {
  const std::optional<Reducer::Join> join = std::exchange(reducer_->join, std::nullopt);
  if (!join || !join->own_grads) return;
  const TensorList parameters = reducer_->parameters();
  for (size_t i = 0; i < parameters.size(); ++i) parameters[i].set_grad((*join->own_grads)[i]);
}

bool Replica::set_syncs(bool syncs) const { return std::exchange(reducer_->syncs, syncs); }

}  // namespace taper::detail::cluster
