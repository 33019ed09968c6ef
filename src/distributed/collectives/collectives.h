// Internal collectives, which the rest of the library needs in addition to the public ones.
#pragma once

#include "distributed/job/job.h"

namespace taper::detail::cluster {

// An all_reduce with a `purpose`, such as "for bucket 2", on which the ranks must also agree. If a `method`
// is given, it runs instead of the transport's all-reduce. The tensor must then be contiguous and on the CPU.
distributed::Work all_reduce_for(const std::string& purpose, const Tensor& tensor, ReduceOp op,
                                 const distributed::Options& options, Site site,
                                 std::function<void(Communicator&)> method = {});

// A barrier with a timeout other than the group's.
distributed::Work barrier_within(std::optional<Milliseconds> timeout, const distributed::Options& options,
                                 Site site);

// Returns every member's text, by group rank.
std::vector<std::string> all_gather_strings(const std::string& text, const distributed::ProcessGroup& group,
                                            const Site& site);

// Broadcasts each tensor from its source, which is a group rank. Small tensors are packed into one buffer.
// With `if_changed`, a tensor that already has the source's values is not written, so its version counter
// stays the same.
void broadcast_coalesced(const TensorList& tensors, const std::vector<int>& sources, bool if_changed,
                         const distributed::ProcessGroup& group, const Site& site);

}  // namespace taper::detail::cluster
