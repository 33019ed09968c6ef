// Finding a job's dumps among files and folders.
#include "distributed/flight/dumps.h"

#include <filesystem>

#include "base/context.h"
#include "distributed/flight/words.h"

namespace taper::detail::flight {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostFiles = 1'000'000;

// In a folder, a dump's name ends in a digit, but for an extension.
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
    for (fs::recursive_directory_iterator each(path, fs::directory_options::skip_permission_denied, error),
         end;
         !error && each != end; each.increment(error)) {
      check(++seen <= kMostFiles, "{}: the folder holds more than {} files", path, kMostFiles);
      const std::string extension = each->path().extension();
      const bool is_known = extension == ".json" || extension == ".pkl" || extension == ".pickle";
      const std::string name = is_known ? each->path().stem() : each->path().filename();
      if (std::error_code ignored;
          name[0] != '.' && name.back() >= '0' && name.back() <= '9' && each->is_regular_file(ignored))
        files.push_back(each->path());
    }
    check(!error, "{}: cannot read the folder: {}", path, error.message());
  }
  check(!files.empty(),
        "{}: there is no dump here. The name of one ends in its rank, as rank_3.json and trace_3 do",
        join(paths));
  std::ranges::sort(files);
  files.erase(std::ranges::unique(files).begin(), files.end());
  return files;
}

}  // namespace

Flight read_flight(const std::vector<std::string>& paths) {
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

  Flight flight{{}, std::move(errors)};
  std::ranges::stable_sort(dumps, std::greater(), [](const auto& dump) { return dump->time; });
  const std::string job = dumps[0]->job;
  if (std::erase_if(dumps, [&](const auto& dump) { return dump->job != job; }) > 0)
    flight.warnings.push_back(
        format("there are dumps of several jobs, and only those of the latest, {}, are used", job));
  for (std::unique_ptr<Dump>& dump : dumps) {
    flight.dumps.resize(std::max<size_t>(flight.dumps.size(), std::max(dump->world_size, dump->rank + 1)));
    std::unique_ptr<Dump>& place = flight.dumps[dump->rank];
    place ? flight.warnings.push_back(
                format("{}: rank {} has a dump already, {}", dump->path, dump->rank, place->path))
          : void(place = std::move(dump));
  }
  return flight;
}

}  // namespace taper::detail::flight
