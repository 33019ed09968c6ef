#include "hipify/project/files.h"

#include <algorithm>
#include <filesystem>

#include "base/cancel.h"
#include "base/file.h"
#include "hipify/project/paths.h"
#include "hipify/syntax/lexer.h"

namespace taper::detail::hipify {
namespace {

namespace fs = std::filesystem;
using platform::FileStatus;

bool has_type(const std::string& path, FileStatus::Type type) {
  const std::optional<FileStatus> status = platform::file_status(path);
  return status && status->type == type;
}

// A depth-first search. It is not a recursive_directory_iterator, which neither sorts nor notices circles of
// links.
class FolderSearch {
 public:
  explicit FolderSearch(FunctionRef<bool(const std::string&)> enters) : enters_(enters) {}

  std::vector<std::string> run(const std::string& folder) {
    // A link to a folder above the start would lead the search through everything that lies beside the start.
    for (fs::path path = real_path(folder); path.has_relative_path();) {
      path = path.parent_path();
      ancestors_.push_back(file_id(path.string()));
    }
    search(folder);
    return std::move(files_);
  }

 private:
  static constexpr size_t kMaxEntries = 2'000'000;

  struct Entry {
    std::string path;
    bool is_folder;
  };

  std::vector<Entry> sorted_entries(const std::string& folder) {
    std::vector<Entry> entries;
    std::error_code error;
    for (fs::directory_iterator entry(folder, error); entry != fs::directory_iterator();
         entry.increment(error)) {
      ++entries_seen_;
      check(entries_seen_ <= kMaxEntries, "there are more than {} files and folders to look through",
            kMaxEntries);
      std::error_code ignored;  // A link that leads nowhere counts as a file.
      entries.push_back({entry->path().generic_string(), entry->is_directory(ignored)});
    }
    check(!error, "cannot list the folder: {}", error.message());
    std::ranges::sort(entries, {}, &Entry::path);
    return entries;
  }

  // The system's limit on the length of a path bounds the depth of this recursion.
  void search(const std::string& folder) {
    stop_if_cancelled();
    const std::optional<FileId> id = file_id(folder);
    if (std::ranges::count(ancestors_, id) > 0) return;
    std::vector<Entry> entries = with_error_context(folder, [&] { return sorted_entries(folder); });
    ancestors_.push_back(id);
    for (Entry& entry : entries) {
      if (!entry.is_folder) {
        files_.push_back(std::move(entry.path));
      } else if (enters_(entry.path)) {
        search(entry.path);
      }
    }
    ancestors_.pop_back();
  }

  FunctionRef<bool(const std::string&)> enters_;
  std::vector<std::optional<FileId>> ancestors_;
  size_t entries_seen_ = 0;
  std::vector<std::string> files_;
};

}  // namespace

bool is_file(const std::string& path) { return has_type(path, FileStatus::Type::regular); }
bool is_folder(const std::string& path) { return has_type(path, FileStatus::Type::folder); }

std::optional<FileId> file_id(const std::string& path) {
  const std::optional<FileStatus> status = platform::file_status(path);
  if (!status) return std::nullopt;
  return status->id;
}

std::string real_path(const std::string& path) {
  std::error_code error;
  const fs::path real = fs::canonical(path, error);
  return error ? path : real.generic_string();
}

std::vector<std::string> files_below(const std::string& folder,
                                     FunctionRef<bool(const std::string&)> enters) {
  return FolderSearch(enters).run(folder);
}

std::string read_source(const std::string& path) {
  if (const std::optional<FileStatus> status = platform::file_status(path)) {
    check(static_cast<size_t>(status->size) <= kMaxSourceBytes,
          "the source has {} bytes, and the limit is {}", status->size, kMaxSourceBytes);
    if (status->type == FileStatus::Type::regular && status->size == 0) return "";
  } else {
    std::error_code ignored;
    check(!fs::is_symlink(path, ignored), "this symbolic link leads to no file");
  }
  return std::string(read_file(path).text());
}

bool has_contents(const std::string& path, std::string_view contents) {
  const std::optional<FileStatus> status = platform::file_status(path);
  if (!status || status->type != FileStatus::Type::regular || status->size != std::ssize(contents))
    return false;
  return contents.empty() || read_file(path).text() == contents;
}

void make_folder(const std::string& path, std::vector<std::string>& created) {
  std::error_code error;
  if (fs::is_directory(fs::status(path, error))) return;
  if (error == std::errc::no_such_file_or_directory) make_folder(parent_path(path), created);
  if (fs::create_directory(path, error)) created.push_back(path);
  // Another process may have created the folder meanwhile, which is no error.
  if (!error) return;
  fail("cannot make the folder {}: {}", path,
       error == std::errc::file_exists ? "a file has its name" : error.message());
}

}  // namespace taper::detail::hipify
