// Finds a job's dumps among files and folders.
#include "distributed/flight/dumps.h"

#include <filesystem>

#include "base/context.h"
#include "distributed/flight/common.h"

namespace taper::detail::flight {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxFiles = 1'000'000;

// A dump's name ends in a digit, apart from a known extension.
bool is_named_like_dump(const fs::path& path) {
  const std::string extension = path.extension();
  const bool is_known = extension == ".json" || extension == ".pkl" || extension == ".pickle";
  const std::string name = is_known ? path.stem() : path.filename();
  return name[0] != '.' && name.back() >= '0' && name.back() <= '9';
}

// Returns the given files, and the files in the given folders that are named like dumps.
std::vector<std::string> files_in(const std::vector<std::string>& paths) {
  std::vector<std::string> files;
  for (const std::string& path : paths) {
    std::error_code error;
    if (!fs::is_directory(path, error)) {
      check(fs::exists(path, error), "{}: there is no such file or folder", path);
      files.push_back(path);
      continue;
    }
    size_t seen = 0;
    fs::recursive_directory_iterator each(path, fs::directory_options::skip_permission_denied, error);
    for (; !error && each != fs::recursive_directory_iterator(); each.increment(error)) {
      ++seen;
      check(seen <= kMaxFiles, "{}: the folder holds more than {} files", path, kMaxFiles);
      std::error_code ignored;
      if (is_named_like_dump(each->path()) && each->is_regular_file(ignored)) files.push_back(each->path());
    }
    check(!error, "{}: cannot read the folder: {}", path, error.message());
  }
  check(!files.empty(),
        "{}: there is no dump here. A dump's name must end in its rank, as rank_3.json and trace_3 do",
        join(paths));
  std::ranges::sort(files);
  files.erase(std::ranges::unique(files).begin(), files.end());
  return files;
}

}  // namespace

JobDumps read_job_dumps(const std::vector<std::string>& paths) {
  const std::vector<std::string> files = files_in(paths);
  std::vector<std::unique_ptr<Dump>> dumps(files.size());
  std::vector<std::string> errors(files.size());
  Context().parallel_for(std::ssize(files), 64 * Context::kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      try {
        dumps[i] = read_dump(files[i]);
      } catch (const Error& error) {
        rethrow_if_interrupted(error);
        errors[i] = error.what();
      }
    }
  });
  std::erase(dumps, nullptr);
  std::erase(errors, "");
  if (dumps.empty()) fail("{}", errors[0]);

  JobDumps job_dumps{{}, std::move(errors)};
  std::ranges::stable_sort(dumps, std::greater(), [](const auto& dump) { return dump->time; });
  const std::string job = dumps[0]->job;
  if (std::erase_if(dumps, [&](const auto& dump) { return dump->job != job; }) > 0)
    job_dumps.warnings.push_back(
        format("there are dumps of several jobs, and only those of the latest, {}, are used", job));
  for (std::unique_ptr<Dump>& dump : dumps) {
    job_dumps.dumps.resize(
        std::max<size_t>(job_dumps.dumps.size(), std::max(dump->world_size, dump->rank + 1)));
    std::unique_ptr<Dump>& slot = job_dumps.dumps[dump->rank];
    if (slot) {
      job_dumps.warnings.push_back(
          format("{}: rank {} already has the dump {}", dump->path, dump->rank, slot->path));
    } else {
      slot = std::move(dump);
    }
  }
  return job_dumps;
}

}  // namespace taper::detail::flight
