// The collectives that the rest of the library needs beside the public ones.
#pragma once

#include "distributed/job.h"

namespace taper::detail::cluster {

// `purpose` is such as "for bucket 2", and the ranks must agree on it too. A `method` takes the place of
// the engine's own, for a contiguous tensor on the CPU.
distributed::Work all_reduce_for(const std::string& purpose, const Tensor& tensor, ReduceOp op,
                                 const distributed::Options& options, Site site,
                                 std::function<void(Communicator&)> method = {});

distributed::Work barrier_within(std::optional<Milliseconds> timeout, const distributed::Options& options,
                                 Site site);

// Each member's text.
std::vector<std::string> gather_texts(const std::string& text, const distributed::ProcessGroup& group,
                                      const Site& site);

// Gives each tensor the values that its source has, which is a place in the group. Small ones travel
// together. With `if_changed`, one that has those values already is not written.
void broadcast_all(const TensorList& tensors, const std::vector<int>& sources, bool if_changed,
                   const distributed::ProcessGroup& group, const Site& site);

}  // namespace taper::detail::cluster
