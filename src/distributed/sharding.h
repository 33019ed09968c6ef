// Shards an optimizer's state and a checkpoint's files among ranks. This is the logic that C++ and Python
// share. Each language has its own optimizer classes and writes its own shard files.
#pragma once

#include "distributed/collectives/collectives.h"

namespace taper::detail::cluster {

// Returns the group rank that updates each parameter, in one list over all parameter groups. `size` is the
// number of ranks. Adding a parameter group later does not change the owners of the earlier ones.
std::vector<int> owners_of(const std::vector<TensorList>& param_groups, int size);

// Runs `step` while only this rank's own parameters have gradients, and then broadcasts each parameter from
// its owner.
void sharded_step(const std::vector<TensorList>& param_groups, const distributed::ProcessGroup& group,
                  const Site& site, FunctionRef<void()> step);

// An entry of a checkpoint. Two ranks have the same entry if its description and its tensors are equal.
struct StateEntry {
  std::string description;  // The entry's name, and every part of its value that is not a tensor.
  TensorList tensors;
};

// Where a rank saves an entry. The "common" part of the first member's shard holds the entries that are equal
// on all members, which the other members then save in no part. The "own" part of each shard holds that
// member's other entries. A buffer that DistributedDataParallel broadcasts is always common, and is also in
// the own part of each member on which it currently differs.
enum class Part : uint8_t { none, common, own };
// Returns the part for each of this rank's entries. All members must call this. Without a group, this process
// saves alone.
std::vector<Part> parts_of(const std::vector<StateEntry>& entries,
                           const std::optional<distributed::ProcessGroup>& group, const Site& site);

// Each member writes its shard by calling `write`, and then the first member replaces the index. A failure on
// one member raises an Error on all.
void write_shards(const std::string& folder, const std::optional<distributed::ProcessGroup>& group,
                  const Site& site, FunctionRef<void(const std::string& path)> write);

struct CheckpointIndex {
  std::vector<std::string> shards;  // The paths, by rank.
  bool has_parts;  // False for version 1, whose shards hold only common entries, with no prefix.
};
CheckpointIndex read_index(const std::string& folder);

// Returns the rank whose own entries this process loads. That is `chosen` if given, or else this process's
// rank if the group has as many ranks as saved the checkpoint. Otherwise there is none.
std::optional<int> saver_for(int savers, std::optional<int> chosen,
                             const std::optional<distributed::ProcessGroup>& group);
// Raises the Error for an entry that differs by rank, when saver_for() has found no rank.
[[noreturn]] void refuse_entry(const std::string& folder, const std::string& name, int savers);

}  // namespace taper::detail::cluster
