#include "hipify/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <system_error>
#include <tuple>

#include "base/cancel.h"
#include "base/file.h"
#include "hipify/lexer.h"
#include "hipify/paths.h"

namespace taper::detail::hipify {
namespace {

using Status = struct stat;

std::optional<Status> status_of(const std::string& path) {
  Status status{};
  return stat(path.c_str(), &status) == 0 ? std::optional(status) : std::nullopt;
}

void check_call(bool ok, const char* action) {
  if (!ok) fail("cannot {}: {}", action, std::generic_category().message(errno));
}

void walk(const std::string& folder, FunctionRef<bool(const std::string&)> enters,
          std::vector<std::string>& around, size_t& met, std::vector<std::string>& files) {
  stop_if_cancelled();
  std::string self = identity(folder);
  if (std::ranges::count(around, self) > 0) return;
  std::vector<std::pair<std::string, bool>> entries;
  about(folder, [&] {
    const std::unique_ptr<DIR, int (*)(DIR*)> stream(opendir(folder.c_str()), closedir);
    check_call(stream != nullptr, "list the folder");
    while (const dirent* entry = readdir(stream.get())) {
      if (is_among(entry->d_name, ". ..")) continue;
      check(++met <= kMostFiles, "there are more than {} files and folders to look through", kMostFiles);
      const std::string path = (folder == "/" ? "" : folder) + "/" + entry->d_name;
      entries.emplace_back(path, entry->d_type == DT_DIR || (entry->d_type != DT_REG && is_folder(path)));
    }
  });
  std::ranges::sort(entries);
  around.push_back(std::move(self));
  for (auto& [path, leads_on] : entries) {
    if (!leads_on) {
      files.push_back(std::move(path));
    } else if (enters(path)) {
      walk(path, enters, around, met, files);  // The longest path limits the depth.
    }
  }
  around.pop_back();
}

constexpr const char* kStampName = "user.taper.hipify";

std::string stamp_of(Origin origin, std::string_view text) {
  return format("{} {} {}", origin == Origin::copy ? "copy" : "translation", text.size(),
                std::hash<std::string_view>()(text));
}

// If it fails, the file only gets a backup that it did not need.
void stamp(const std::string& path, Origin origin, std::string_view text) {
  const std::string value = stamp_of(origin, text);
  setxattr(path.c_str(), kStampName, value.data(), value.size(), 0);
}

Bytes bytes_of(const std::string& path, const Status& status) {
  return status.st_size > 0 ? read_file(path, false) : Bytes();
}

// As .prehip, or as the first free one of .prehip.1, .prehip.2 and so on. No backup is ever replaced.
std::string back_up(const std::string& path) {
  const std::optional<Status> status = status_of(path);
  if (!status || status->st_size == 0) return "";
  const Bytes bytes = bytes_of(path, *status);
  for (int number = 0;; ++number) {
    std::string name = number == 0 ? path + ".prehip" : format("{}.prehip.{}", path, number);
    if (Status taken{}; lstat(name.c_str(), &taken) == 0) {
      if (S_ISREG(taken.st_mode) && holds(name, bytes.text())) return name;
      continue;
    }
    about(name, [&] {
      AtomicFile file(name);
      file.write(bytes.text());
      file.commit();
      check_call(chmod(name.c_str(), status->st_mode & 0777) == 0, "copy the file's permissions");
    });
    return name;
  }
}

// The backup comes last but for the replacing itself, so that a file that cannot be written gets none.
std::string replace(const std::string& path, std::string_view text, Origin origin, bool keeps) {
  AtomicFile file(path);
  file.write(text);
  std::string backup = keeps ? back_up(path) : "";
  file.commit(keeps ? AtomicFile::Sync::yes : AtomicFile::Sync::no);  // Its own output can be made again.
  stamp(path, origin, text);
  return backup;
}

// Returns the path of the old file's backup, if it needed one.
std::string copy_file(const std::string& source, const Status& status, const std::string& copy) {
  const std::optional<Status> old = status_of(copy);
  const auto time = [](const Status& of) { return std::tuple(of.st_mtim.tv_sec, of.st_mtim.tv_nsec); };
  if (old && time(*old) == time(status) && old->st_size == status.st_size) return "";
  const Origin origin = origin_of(copy);
  // A copy that has been translated in place stays until its source changes.
  if (origin == Origin::translation && time(*old) > time(status)) return "";
  const Bytes bytes = about(source, [&] { return bytes_of(source, status); });
  const bool keeps = origin == Origin::user && !holds(copy, bytes.text());
  if (old && !keeps) chmod(copy.c_str(), old->st_mode | S_IWUSR);  // It has its source's permissions.
  std::string backup = replace(copy, bytes.text(), Origin::copy, keeps);
  const timespec times[] = {status.st_atim, status.st_mtim};
  check_call(
      chmod(copy.c_str(), status.st_mode & 0777) == 0 && utimensat(AT_FDCWD, copy.c_str(), times, 0) == 0,
      "copy the file's permissions and times");
  return backup;
}

}  // namespace

bool is_file(const std::string& path) { return S_ISREG(status_of(path).value_or(Status{}).st_mode); }
bool is_folder(const std::string& path) { return S_ISDIR(status_of(path).value_or(Status{}).st_mode); }

std::string identity(const std::string& path) {
  const std::optional<Status> status = status_of(path);
  return status ? format("{}:{}", status->st_dev, status->st_ino) : "";
}

std::string real_path(const std::string& path) {
  char real[PATH_MAX];
  return realpath(path.c_str(), real) ? real : path;
}

std::vector<std::string> files_below(const std::string& folder,
                                     FunctionRef<bool(const std::string&)> enters) {
  std::vector<std::string> files, around;
  size_t met = 0;
  // A link to a folder that holds this one would lead through all that lies beside it.
  for (std::string path = real_path(folder); path != "/";)
    around.push_back(identity(path = parent_path(path)));
  walk(folder, enters, around, met, files);
  return files;
}

std::string read_source(const std::string& path) {
  const std::optional<Status> status = status_of(path);
  if (Status link{}; !status) {
    const int error = errno;
    check(lstat(path.c_str(), &link) != 0, "this symbolic link leads to no file");
    errno = error;
    check_call(false, "open the file");
  }
  check(static_cast<size_t>(status->st_size) <= kMostSourceBytes,
        "the source has {} bytes, and the limit is {}", status->st_size, kMostSourceBytes);
  return S_ISREG(status->st_mode) && status->st_size == 0 ? "" : std::string(read_file(path, false).text());
}

bool holds(const std::string& path, std::string_view text) {
  const std::optional<Status> status = status_of(path);
  return status && S_ISREG(status->st_mode) && static_cast<size_t>(status->st_size) == text.size() &&
         (text.empty() || read_file(path, false).text() == text);
}

void make_folder(const std::string& path, std::vector<std::string>& made) {
  if (is_folder(path)) return;
  if (errno == ENOENT) make_folder(std::string(parent_path(path)), made);
  if (mkdir(path.c_str(), 0777) == 0) return made.push_back(path);
  const int error = errno;
  check(is_folder(path), "cannot make the folder {}: {}", path,
        error == EEXIST ? "a file has its name" : std::generic_category().message(error));
}

Origin origin_of(const std::string& path) {
  std::array<char, 64> buffer{};
  const ssize_t length = getxattr(path.c_str(), kStampName, buffer.data(), buffer.size());
  if (length <= 0 || !is_file(path)) return Origin::user;
  const std::string_view value(buffer.data(), length);
  const Origin origin = value.starts_with("copy") ? Origin::copy : Origin::translation;
  const Bytes bytes = bytes_of(path, status_of(path).value_or(Status{}));
  return value == stamp_of(origin, bytes.text()) ? origin : Origin::user;
}

void adopt_output(const std::string& path, std::string_view text) { stamp(path, Origin::translation, text); }

std::string write_output(const std::string& path, std::string_view text) {
  return replace(path, text, Origin::translation,
                 origin_of(path) != Origin::translation && !holds(path, text));
}

std::string replace_source(const std::string& path, std::string_view text, bool keeps) {
  return replace(path, text, Origin::translation, keeps);
}

std::vector<Backup> copy_tree(const std::string& from, const std::string& to) {
  std::vector<Backup> backups;
  std::vector<std::string> made;
  make_folder(to, made);
  const std::string goal = identity(to);
  const auto enters = [&](const std::string& folder) {
    return !folder.ends_with("/.git") && !folder.ends_with("/CMakeFiles") && identity(folder) != goal;
  };
  for (const std::string& source : files_below(from, enters)) {
    stop_if_cancelled();
    const std::string copy = absolute_path(relative_path(source, from), to);
    const std::optional<Status> status = status_of(source);
    if (status && !S_ISREG(status->st_mode)) continue;
    about(copy, [&] {
      check(is_inside(to, from) || !is_inside(copy, from),
            "the copy of {} would lie in the project itself. Choose another output folder", source);
      make_folder(std::string(parent_path(copy)), made);
      // A link that leads nowhere stays one, so that it is an error only if it is to be translated.
      if (!status)
        return check_call(symlink(source.c_str(), copy.c_str()) == 0 || errno == EEXIST, "make the link");
      if (std::string backup = copy_file(source, *status, copy); !backup.empty())
        backups.push_back({copy, std::move(backup)});
    });
  }
  return backups;
}

}  // namespace taper::detail::hipify
