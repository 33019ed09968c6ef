#include "hipify/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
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
    errno = error, check_call(false, "open the file");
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

void write_output(const std::string& path, std::string_view text) {
  Status old{};
  const bool exists = lstat(path.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode))
    return write_for_good(path, text, path);  // It keeps a link, and refuses the rest.
  check_call(!exists || access(path.c_str(), W_OK) == 0, "write the file");
  static std::atomic<uint64_t> count;  // With the process's number, it makes the name of a temporary file.
  std::string temporary;
  int file = -1;
  do {
    temporary = format("{}/.taper-{}-{}.tmp", parent_path(path), getpid(), ++count);
    file = open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  } while (file < 0 && errno == EEXIST);
  check_call(file >= 0, "create the file");
  int error = exists && fchmod(file, old.st_mode & 0777) != 0 ? errno : 0;
  while (!text.empty() && error == 0) {
    const ssize_t done = write(file, text.data(), text.size());
    done >= 0 ? text.remove_prefix(done) : void(error = errno == EINTR ? 0 : errno);
  }
  if (close(file) != 0 && error == 0) error = errno;
  if (error == 0 && rename(temporary.c_str(), path.c_str()) != 0) error = errno;
  if (error != 0) unlink(temporary.c_str()), errno = error;
  check_call(error == 0, "write the file");
}

void write_for_good(const std::string& path, std::string_view text, const std::string& like) {
  check_call(access(path.c_str(), W_OK) == 0 || errno == ENOENT, "write the file");
  AtomicFile file(path);
  file.write(text);
  file.commit();
  if (const std::optional<Status> status = status_of(like)) chmod(path.c_str(), status->st_mode & 0777);
}

void copy_tree(const std::string& from, const std::string& to) {
  std::vector<std::string> made;
  make_folder(to, made);
  const std::string goal = identity(to);
  const auto enters = [&](const std::string& folder) {
    return !folder.ends_with("/.git") && !folder.ends_with("/CMakeFiles") && identity(folder) != goal;
  };
  for (const std::string& source : files_below(from, enters)) {
    stop_if_cancelled();
    const std::string copy = absolute_path(relative_path(source, from), to);
    const std::optional<Status> status = status_of(source), old = status_of(copy);
    const auto time = [](const Status& of) { return std::tuple(of.st_mtim.tv_sec, of.st_mtim.tv_nsec); };
    if (status && (!S_ISREG(status->st_mode) || (old && time(*old) >= time(*status)))) continue;
    about(copy, [&] {
      make_folder(std::string(parent_path(copy)), made);
      // A link that leads nowhere stays one, so that it is an error only if it is to be translated.
      if (!status)
        return check_call(symlink(source.c_str(), copy.c_str()) == 0 || errno == EEXIST, "make the link");
      const Bytes bytes = status->st_size > 0 ? about(source, [&] { return read_file(source); }) : Bytes();
      if (old) chmod(copy.c_str(), old->st_mode | S_IWUSR);
      write_output(copy, bytes.text());
      const timespec times[] = {status->st_atim, status->st_mtim};
      check_call(chmod(copy.c_str(), status->st_mode & 0777) == 0 &&
                     utimensat(AT_FDCWD, copy.c_str(), times, 0) == 0,
                 "copy the file's permissions and times");
    });
  }
}

}  // namespace taper::detail::hipify
