// Sharing an optimizer's state, and a checkpoint's files, among ranks. C++ and Python keep their own kinds of
// optimizer and of file.
#pragma once

#include "distributed/collectives.h"

namespace taper::detail::cluster {

// The place in a group of `size` that updates each parameter, through all of an optimizer's groups. A group
// that is added later moves none of the earlier.
std::vector<int> owners_of(const std::vector<TensorList>& param_groups, int size);

// Runs `step` while only this rank's own parameters have gradients, and then sends each from its owner.
void sharded_step(const std::vector<TensorList>& param_groups, const distributed::ProcessGroup& group,
                  const Site& site, FunctionRef<void()> step);

// Each member writes its shard, and then the first replaces the index. Without a group, this process is
// alone.
void write_shards(const std::string& folder, const std::optional<distributed::ProcessGroup>& group,
                  const Site& site, FunctionRef<void(const std::string& path)> write);
// By rank.
std::vector<std::string> shard_paths(const std::string& folder);

}  // namespace taper::detail::cluster
