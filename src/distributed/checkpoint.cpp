// A checkpoint is a folder: a file from each rank, and an index that names them. New files have new names, so
// replacing the index is the one step that changes what the folder means.
#include <taper/data_parallel.h>

#include <filesystem>

#include "distributed/sharding.h"

namespace taper::detail::cluster {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kIndexFormat = "taper checkpoint";
constexpr int kIndexVersion = 1;

bool is_shard_name(std::string_view name) {
  return name.starts_with("taper-shard-") && name.ends_with(".pt") &&
         name.find_first_of(std::string_view("/\0", 2)) == std::string_view::npos;
}

std::string index_of(const std::string& folder) { return fs::path(folder) / "checkpoint.json"; }

void remove_other_shards(const std::string& folder, const std::vector<std::string>& kept) {
  std::error_code error;  // What cannot be removed does no harm.
  for (fs::directory_iterator file(folder, error); !error && file != fs::directory_iterator();
       file.increment(error)) {
    const std::string name = file->path().filename();
    if (is_shard_name(name) && std::ranges::count(kept, name) == 0) std::remove(file->path().c_str());
  }
}

void write_index(const std::string& folder, const std::vector<std::string>& shards) {
  for (size_t i = 0; i < shards.size(); ++i) {
    std::error_code error;
    check(fs::exists(fs::path(folder) / shards[i], error),
          "it cannot see shard {}. All ranks must share the folder", i);
  }
  AtomicFile file(index_of(folder));
  file.write(
      JsonObject().add("format", kIndexFormat).add("version", kIndexVersion).add("shards", shards).text() +
      "\n");
  file.commit();
  remove_other_shards(folder, shards);
}

}  // namespace

void write_shards(const std::string& folder, const std::optional<distributed::ProcessGroup>& group,
                  const Site& site, FunctionRef<void(const std::string& path)> write) {
  const int rank = group ? group->rank() : 0;
  check(rank >= 0, "this rank is not in the process group");
  const auto gather = [&](const std::string& text) {
    return group ? gather_texts(text, *group, site) : std::vector{text};
  };
  // What fails on one rank is an Error on all.
  const auto together = [&](FunctionRef<void()> part) {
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
  together([&] {
    std::error_code error;
    fs::create_directories(folder, error);
    check(fs::is_directory(folder), "cannot make the folder: {}", error.message());
    write(fs::path(folder) / own);
  });
  together([&] {
    if (rank == 0) write_index(folder, shards);
  });
}

std::vector<std::string> shard_paths(const std::string& folder) {
  return about(index_of(folder), [&] {
    const JsonDocument index(read_file(index_of(folder), false).text());
    const std::optional<Json> kind = index.root().find("format");
    check(kind && kind->string() == kIndexFormat, "this is not the index of a checkpoint");
    const int64_t version = index.root()["version"].integer();
    check(version == kIndexVersion,
          "the checkpoint has version {}, and this release of Taper reads version {}", version,
          kIndexVersion);
    std::vector<std::string> paths;
    for (const Json& name : index.root()["shards"].items()) {
      check(is_shard_name(name.string()), "'{}' is not the name of a shard", name.string());
      paths.push_back(fs::path(folder) / name.string());
    }
    check(!paths.empty(), "the index names no shard");
    return paths;
  });
}

}  // namespace taper::detail::cluster

namespace taper::distributed {

using namespace detail;
using namespace detail::cluster;

void save_checkpoint(const TensorDict& state, const std::string& folder, const ProcessGroup& group,
                     const Site& site) {
  const std::optional<ProcessGroup> savers = is_initialized() ? std::optional(group) : std::nullopt;
  std::set<std::string> taken;
  if (savers && group.rank() >= 0) {
    const std::vector<std::string> lists = gather_texts(
        json_array(state, [](const auto& item) { return json_string(item.first); }), group, site);
    for (int rank = 0; rank < group.rank(); ++rank) {
      const JsonDocument names(lists[rank]);
      for (const Json& name : names.root().items()) taken.emplace(name.string());
    }
  }
  TensorDict own;
  for (const auto& [name, tensor] : state) {
    if (!taken.contains(name)) own[name] = tensor;
  }
  write_shards(folder, savers, site, [&](const std::string& path) { save_tensors(own, path); });
}

TensorDict load_checkpoint(const std::string& folder) {
  TensorDict state;
  for (const std::string& path : shard_paths(folder)) {
    for (const auto& [name, tensor] : load_tensors(path)) {
      if (!state.contains(name)) state[name] = tensor;
    }
  }
  return state;
}

}  // namespace taper::distributed
