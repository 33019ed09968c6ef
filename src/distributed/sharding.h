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

// An entry of a checkpoint. Ranks have it alike if its description and its tensors are the same.
struct StateEntry {
  std::string description;  // Its name, and all of its value that is no tensor.
  TensorList tensors;
};

// A shard has two parts. The first member's "common" part holds what all members have alike. Each member's
// "own" part holds the rest of its entries. A buffer that DistributedDataParallel will take from the first
// member is common, and also the own of those on which it differs by now.
enum class Part : uint8_t { none, common, own };
// All members call it. Without a group, this process is alone.
std::vector<Part> parts_of(const std::vector<StateEntry>& entries,
                           const std::optional<distributed::ProcessGroup>& group, const Site& site);

// Each member writes its shard, and then the first replaces the index.
void write_shards(const std::string& folder, const std::optional<distributed::ProcessGroup>& group,
                  const Site& site, FunctionRef<void(const std::string& path)> write);

struct CheckpointIndex {
  std::vector<std::string> shards;  // By rank.
  bool has_parts;                   // In version 1, a shard holds plain entries, and all of them are common.
};
CheckpointIndex read_index(const std::string& folder);

// Whose own entries this process takes: those of `chosen`, or of its own rank if as many ranks saved them.
std::optional<int> saver_for(int savers, std::optional<int> chosen,
                             const std::optional<distributed::ProcessGroup>& group);
// For an entry that differs by rank, where there is no such saver.
[[noreturn]] void refuse_entry(const std::string& folder, const std::string& name, int savers);

}  // namespace taper::detail::cluster
