// Distributed checkpoints. A checkpoint is a folder with one shard file from each rank, and an index that
// names the shards. Each save uses new file names, so it takes effect atomically when the index is replaced.
#include <taper/data_parallel.h>

#include <filesystem>
#include <unordered_set>

#include "distributed/collectives/operands.h"
#include "distributed/flight/common.h"
#include "distributed/sharding.h"
#include "formats/containers/json.h"

namespace taper::detail::cluster {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kIndexFormat = "taper checkpoint";
constexpr int kIndexVersion = 2;
constexpr std::string_view kCommon = "common.";
constexpr std::string_view kOwn = "own.";

bool is_shard_name(std::string_view name) {
  return name.starts_with("taper-shard-") && name.ends_with(".pt") &&
         name.find_first_of(std::string_view("/\0", 2)) == std::string_view::npos;
}

std::string index_of(const std::string& folder) { return fs::path(folder) / "checkpoint.json"; }

void remove_other_shards(const std::string& folder, const std::vector<std::string>& kept) {
  std::error_code error;  // A stale shard that cannot be removed does no harm.
  for (fs::directory_iterator file(folder, error); !error && file != fs::directory_iterator();
       file.increment(error)) {
    const std::string name = file->path().filename();
    if (is_shard_name(name) && std::ranges::count(kept, name) == 0) std::remove(file->path().c_str());
  }
}

void check_is_index(const Json& root) {
  const std::optional<Json> kind = root.find("format");
  check(kind && kind->string() == kIndexFormat, "this is not the index of a checkpoint");
}

// Other programs also write files named checkpoint.json, and those must not be overwritten.
void check_is_replaceable(const std::string& index) {
  if (std::error_code error; !fs::exists(index, error) || fs::is_empty(index, error)) return;
  try {
    check_is_index(JsonDocument(read_file(index, false).text()).root());
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    fail("checkpoint.json is not Taper's, and would be lost ({}). Move it away, or choose another folder",
         error.what());
  }
}

void write_index(const std::string& folder, const std::vector<std::string>& shards) {
  for (size_t i = 0; i < shards.size(); ++i) {
    std::error_code error;
    check(fs::exists(fs::path(folder) / shards[i], error),
          "it cannot see the shard of rank {}. All ranks must share the folder", i);
  }
  AtomicFile file(index_of(folder));
  file.write(
      JsonObject().add("format", kIndexFormat).add("version", kIndexVersion).add("shards", shards).text() +
      "\n");
  file.commit();
  remove_other_shards(folder, shards);
}

int64_t hash_of(std::string_view bytes) { return static_cast<int64_t>(std::hash<std::string_view>()(bytes)); }

int64_t hash_of(const StateEntry& entry) {
  std::string text = entry.description;
  for (const Tensor& t : entry.tensors) {
    // Writing such a tensor fails later, in a way that gives all ranks the error.
    if (!t.defined() || is_meta(t)) continue;
    const Tensor flat = contiguous_on(bare(t), {});
    text += format(" {} {} {}", t.dtype(), t.shape(), t.numel() == 0 ? 0 : hash_of(bytes_of(flat).text()));
  }
  return hash_of(text);
}

// Returns the keys that every member has. The first member broadcasts its keys, and all members vote on each.
std::unordered_set<int64_t> common_keys(const std::vector<int64_t>& keys,
                                        const distributed::ProcessGroup& group, const Site& site) {
  const Tensor count = tensor<int64_t>({std::ssize(keys)});
  distributed::broadcast(count, group.ranks()[0], {group}, site);
  const Tensor first = group.rank() == 0 ? tensor(keys) : empty({count.item<int64_t>()}, DType::int64);
  distributed::broadcast(first, group.ranks()[0], {group}, site);
  const std::vector<int64_t> candidates = first.to_vector<int64_t>();
  const std::unordered_set<int64_t> own(keys.begin(), keys.end());
  const Tensor is_held = empty({first.numel()}, DType::bool_);
  for (size_t i = 0; i < candidates.size(); ++i) pointer<bool>(is_held)[i] = own.contains(candidates[i]);
  distributed::all_reduce(is_held, ReduceOp::band, {group}, site);
  std::unordered_set<int64_t> common;
  for (size_t i = 0; i < candidates.size(); ++i) {
    if (pointer<bool>(is_held)[i]) common.insert(candidates[i]);
  }
  return common;
}

// Returns the addresses of the buffers that DistributedDataParallel broadcasts among the saving ranks. An
// address identifies a buffer in any state dict, whatever it is named there.
std::unordered_set<const void*> broadcast_buffers_of(const Group& savers) {
  std::vector<std::shared_ptr<const TensorList>> lists;
  Lock lock = savers.job->lock();
  for (const std::shared_ptr<Group>& group : savers.job->groups) {
    if (group->ranks != savers.ranks) continue;
    for (const auto& list : group->broadcast_buffers) lists.push_back(list.lock());
  }
  lock.unlock();
  std::unordered_set<const void*> addresses;
  for (const auto& list : lists) {
    for (const Tensor& buffer : list ? *list : TensorList()) addresses.insert(address(buffer));
  }
  return addresses;
}

TensorDict part_of(const TensorDict& shard, std::string_view prefix) {
  TensorDict part;
  for (const auto& [name, tensor] : shard) {
    if (name.starts_with(prefix)) part[name.substr(prefix.size())] = tensor;
  }
  return part;
}

std::optional<distributed::ProcessGroup> if_in_job(const distributed::ProcessGroup& group) {
  return distributed::is_initialized() ? std::optional(group) : std::nullopt;
}

}  // namespace

std::vector<Part> parts_of(const std::vector<StateEntry>& entries,
                           const std::optional<distributed::ProcessGroup>& group, const Site& site) {
  check(!group || group->rank() >= 0, "this rank is not in the process group");
  std::vector<Part> parts(entries.size(), Part::common);
  if (!group || group->size() == 1) return parts;
  const EagerScope eagerly;
  const NoGrad no_grad;
  const std::unordered_set<const void*> buffers = broadcast_buffers_of(*group->group_());
  // Each entry has two keys. The first is the hash of the whole entry. The second is the same, except that it
  // ignores the value of a broadcast buffer.
  std::vector<int64_t> keys;
  for (const StateEntry& entry : entries) {
    const int64_t whole = hash_of(entry);
    const bool is_broadcast = entry.tensors.size() == 1 && entry.tensors[0].defined() &&
                              buffers.contains(address(entry.tensors[0]));
    keys.insert(keys.end(), {whole, is_broadcast ? hash_of(entry.description) : whole});
  }
  const std::unordered_set<int64_t> common =
      common_keys(keys, *group, site.on_behalf(flight::kCheckpointSave));
  for (size_t i = 0; i < entries.size(); ++i) {
    if (group->rank() == 0) {
      parts[i] = common.contains(keys[2 * i]) || common.contains(keys[2 * i + 1]) ? Part::common : Part::own;
    } else {
      parts[i] = common.contains(keys[2 * i]) ? Part::none : Part::own;
    }
  }
  return parts;
}

void write_shards(const std::string& folder, const std::optional<distributed::ProcessGroup>& group,
                  const Site& site, FunctionRef<void(const std::string& path)> write) {
  const int rank = group ? group->rank() : 0;
  check(rank >= 0, "this rank is not in the process group");
  const auto gather = [&](const std::string& text) {
    return group ? all_gather_strings(text, *group, site.on_behalf(flight::kCheckpointSave))
                 : std::vector{text};
  };
  // Runs a step on every rank. If it fails on one rank, all ranks raise that Error.
  const auto run_on_all_ranks = [&](FunctionRef<void()> part) {
    std::string own;
    try {
      part();
    } catch (const std::exception& error) {
      own = format("{}: rank {} cannot save the checkpoint: {}", folder, group ? distributed::get_rank() : 0,
                   error.what());
    }
    for (const std::string& failure : gather(own)) check(failure.empty(), "{}", failure);
  };
  const std::string own = format("taper-shard-{}-{}.pt", rank, new_job_name());
  const std::vector<std::string> shards = gather(own);
  run_on_all_ranks([&] {
    std::error_code error;
    fs::create_directories(folder, error);
    check(fs::is_directory(folder), "cannot make the folder: {}", error.message());
    if (rank == 0) check_is_replaceable(index_of(folder));
    write(fs::path(folder) / own);
  });
  run_on_all_ranks([&] {
    if (rank == 0) write_index(folder, shards);
  });
}

CheckpointIndex read_index(const std::string& folder) {
  return with_error_context(index_of(folder), [&] {
    const JsonDocument index(read_file(index_of(folder), false).text());
    check_is_index(index.root());
    const int64_t version = index.root()["version"].integer();
    check(version >= 1 && version <= kIndexVersion,
          "the checkpoint has version {}, and this release of Taper reads versions 1 to {}", version,
          kIndexVersion);
    std::vector<std::string> paths;
    for (const Json& name : index.root()["shards"].items()) {
      check(is_shard_name(name.string()), "'{}' is not the name of a shard", name.string());
      paths.push_back(fs::path(folder) / name.string());
    }
    check(!paths.empty(), "the index names no shard");
    return CheckpointIndex{std::move(paths), version > 1};
  });
}

std::optional<int> saver_for(int savers, std::optional<int> chosen,
                             const std::optional<distributed::ProcessGroup>& group) {
  check(!chosen || (*chosen >= 0 && *chosen < savers), "`rank` is {}, but the checkpoint has ranks 0 to {}",
        chosen.value_or(0), savers - 1);
  if (chosen) return chosen;
  const int rank = group ? group->rank() : 0;
  return rank >= 0 && savers == (group ? group->size() : 1) ? std::optional(rank) : std::nullopt;
}

void refuse_entry(const std::string& folder, const std::string& name, int savers) {
  fail(
      "{0}: '{1}' differs among the {2} ranks that saved it, and this process matches none of them. Load it "
      "on {2} ranks, or pass `rank` to say whose values to take",
      folder, name, savers);
}

}  // namespace taper::detail::cluster

namespace taper::distributed {

using namespace detail;
using namespace detail::cluster;

void save_checkpoint(const TensorDict& state, const std::string& folder, const ProcessGroup& group,
                     const Site& site) {
  const std::optional<ProcessGroup> savers = if_in_job(group);
  std::vector<StateEntry> entries;
  for (const auto& [name, tensor] : state) entries.push_back(StateEntry{name, {tensor}});
  const std::vector<Part> parts = parts_of(entries, savers, site);
  TensorDict shard;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (parts[i] == Part::none) continue;
    shard[std::string(parts[i] == Part::common ? kCommon : kOwn) + entries[i].description] =
        entries[i].tensors[0];
  }
  write_shards(folder, savers, site, [&](const std::string& path) { save_tensors(shard, path); });
}

TensorDict load_checkpoint(const std::string& folder, std::optional<int> rank) {
  const CheckpointIndex index = read_index(folder);
  const auto savers = static_cast<int>(index.shards.size());
  const std::optional<int> saver = saver_for(savers, rank, if_in_job({}));
  TensorDict state;
  std::vector<TensorDict> own;
  for (const std::string& path : index.shards) {
    const TensorDict shard = load_tensors(path);
    for (const auto& [name, tensor] : index.has_parts ? part_of(shard, kCommon) : shard) {
      if (!state.contains(name)) state[name] = tensor;
    }
    own.push_back(index.has_parts ? part_of(shard, kOwn) : TensorDict());
  }
  if (saver) {
    for (const auto& [name, tensor] : own[*saver]) state[name] = tensor;
  }
  // Add the entries that only other ranks saved, such as their shards of an optimizer's state, unless those
  // ranks disagree on the value.
  TensorDict others;
  std::unordered_set<std::string> conflicting;
  for (const TensorDict& part : own) {
    for (const auto& [name, tensor] : part) {
      if (state.contains(name)) continue;
      if (!others.contains(name)) {
        others[name] = tensor;
      } else if (hash_of(StateEntry{name, {tensor}}) != hash_of(StateEntry{name, {others[name]}})) {
        if (!saver) refuse_entry(folder, name, savers);
        conflicting.insert(name);
      }
    }
  }
  for (const auto& [name, tensor] : others) {
    if (!conflicting.contains(name)) state[name] = tensor;
  }
  return state;
}

}  // namespace taper::distributed
