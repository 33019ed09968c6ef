// Files on POSIX systems. Unnamed temporary files, sendfile() and extended attributes are as Linux has them.
#include <fcntl.h>
#include <fnmatch.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <filesystem>
#include <new>
#include <system_error>

#include "base/check.h"
#include "base/checksum.h"
#include "base/platform/file_descriptor_posix.h"
#include "base/platform/files.h"

namespace taper::detail::platform {
namespace {

// `action` is a verb, such as "open". The reason comes from errno.
void check_file_call(bool ok, const char* action) {
  if (ok) return;
  if (errno == ENOMEM) throw std::bad_alloc();
  fail("cannot {} the file: {}", action, std::generic_category().message(errno));
}

FileStatus to_file_status(const struct stat& info) {
  FileStatus status;
  if (S_ISREG(info.st_mode)) status.type = FileStatus::Type::regular;
  if (S_ISDIR(info.st_mode)) status.type = FileStatus::Type::folder;
  status.id = {info.st_dev, info.st_ino};
  status.size = info.st_size;
  status.modified_nanoseconds = info.st_mtim.tv_sec * 1'000'000'000 + info.st_mtim.tv_nsec;
  return status;
}

// The result ends in a slash.
std::string folder_of(const std::string& path) {
  const std::string folder = std::filesystem::path(path).remove_filename().string();
  return folder.empty() ? "./" : folder;
}

std::string file_name_of(const std::string& path) { return std::filesystem::path(path).filename().string(); }

// The path at which a chain of symbolic links ends, whether or not a file is there.
std::string follow_links(std::string path) {
  constexpr int kMaxLinks = 40;  // Linux gives up after this many.
  for (int followed = 0; followed <= kMaxLinks; ++followed) {
    std::array<char, PATH_MAX> buffer{};
    const ssize_t length = readlink(path.c_str(), buffer.data(), buffer.size());
    if (length <= 0) return path;
    const std::string target(buffer.data(), length);
    path = target.starts_with('/') ? target : folder_of(path) + target;
  }
  fail("the symbolic link leads in a circle");
}

bool is_same_existing_file(const std::string& first, const std::string& second) {
  const std::optional<FileStatus> first_status = file_status(first);
  const std::optional<FileStatus> second_status = file_status(second);
  return first_status && second_status && first_status->id == second_status->id;
}

// Whether `name` still leads to the open file. Another process may have removed or replaced that name.
bool has_name(int file, const std::string& name) {
  struct stat opened{};
  struct stat named{};
  if (fstat(file, &opened) != 0 || lstat(name.c_str(), &named) != 0) return false;
  return to_file_status(opened).id == to_file_status(named).id;
}

// Several processes may write the same path at once. Each takes the first of these numbered names that is
// free.
constexpr int kMaxWriters = 1024;

std::string temporary_name(const std::string& target, int writer) {
  return format("{}.taper-{}-{}.tmp", folder_of(target), checksum_of(file_name_of(target)), writer);
}

// A writer locks its temporary file, and the lock ends with the writer's process. So a temporary file that
// can be locked was left by a process that has died.
void remove_if_abandoned(const std::string& name) {
  const FileDescriptor file(open(name.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  if (file.is_open() && flock(file.get(), LOCK_EX | LOCK_NB) == 0 && has_name(file.get(), name))
    unlink(name.c_str());
}

// Gives `file` the owner, the mode and the access control list of the file at `path`, whose status is `old`.
// Returns false if this process is not allowed to.
bool copy_permissions(const std::string& path, const struct stat& old, int file) {
  if (fchown(file, old.st_uid, old.st_gid) != 0) return false;
  fchmod(file, old.st_mode & 07777);
  constexpr const char* kAccessList = "system.posix_acl_access";
  std::array<char, 8192> list{};
  const ssize_t size = getxattr(path.c_str(), kAccessList, list.data(), list.size());
  if (size > 0) return fsetxattr(file, kAccessList, list.data(), size, 0) == 0;
  fremovexattr(file, kAccessList);  // The new file may have inherited a list from its folder.
  return true;
}

}  // namespace

FileDescriptor::~FileDescriptor() {
  if (is_open()) close(number_);
}

void check_path(std::string_view path) {
  check(path.find('\0') == std::string_view::npos, "the path holds a null character");
}

std::optional<FileStatus> file_status(const std::string& path) {
  struct stat info{};
  if (stat(path.c_str(), &info) != 0) return std::nullopt;
  return to_file_status(info);
}

bool is_same_file(const std::string& first, const std::string& second) {
  if (is_same_existing_file(first, second)) return true;
  const std::string first_target = follow_links(first);
  const std::string second_target = follow_links(second);
  return file_name_of(first_target) == file_name_of(second_target) &&
         is_same_existing_file(folder_of(first_target), folder_of(second_target));
}

bool matches_glob(const std::string& pattern, const std::string& text) {
  return fnmatch(pattern.c_str(), text.c_str(), FNM_NOESCAPE) == 0;
}

std::string get_file_attribute(const std::string& path, const char* name) {
  std::array<char, 256> buffer{};
  const ssize_t length = getxattr(path.c_str(), name, buffer.data(), buffer.size());
  return length > 0 ? std::string(buffer.data(), length) : std::string();
}

void set_file_attribute(const std::string& path, const char* name, std::string_view value) {
  setxattr(path.c_str(), name, value.data(), value.size(), 0);
}

InputFile::InputFile(const std::string& path) {
  check_path(path);
  handle_ = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  check_file_call(handle_ >= 0, "open");
}

InputFile::~InputFile() { close(static_cast<int>(handle_)); }

FileStatus InputFile::status() const {
  struct stat info{};
  check_file_call(fstat(static_cast<int>(handle_), &info) == 0, "read");
  return to_file_status(info);
}

bool InputFile::read_at(int64_t offset, std::byte* data, int64_t size) const {
  for (int64_t done = 0; done < size;) {
    const ssize_t count = pread(static_cast<int>(handle_), data + done, size - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    check_file_call(count >= 0, "read");
    if (count == 0) return false;
    done += count;
  }
  return true;
}

std::shared_ptr<void> InputFile::map_copy_on_write(int64_t size) const {
  void* data =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, static_cast<int>(handle_), 0);
  check_file_call(data != MAP_FAILED, "map");
  return {data, [size](void* start) { munmap(start, size); }};
}

// The bytes go to a temporary file in the target's folder, and a rename then puts that file in the target's
// place. Where the file system allows it, the temporary file has no name until all of it is written.
class ReplacementFile::Impl {
 public:
  explicit Impl(const std::string& path);
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() { remove_temporary(); }

  void write(std::string_view bytes);
  void commit(bool sync);

 private:
  struct Closer {
    void operator()(std::FILE* stream) const { std::fclose(stream); }
  };

  FileDescriptor create_temporary(mode_t mode);
  void name_temporary();
  void remove_temporary();
  void overwrite_target(bool sync);

  std::string target_;     // The path, after its symbolic links.
  std::string temporary_;  // Empty while the temporary file has no name.
  std::unique_ptr<std::FILE, Closer> stream_;
  bool may_rename_ = true;  // False if a rename would change the target's owner or permissions.
};

ReplacementFile::Impl::Impl(const std::string& path) {
  check_path(path);
  target_ = follow_links(path);
  struct stat old{};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (exists) {
    check(S_ISREG(old.st_mode), "cannot write here: this is not a regular file");
    check_file_call(faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS) == 0, "write");
  }
  // The replacement of an existing file is private until it has been given that file's permissions.
  FileDescriptor file = create_temporary(exists ? 0600 : 0666);
  stream_.reset(fdopen(file.get(), "wb"));
  if (!stream_) {
    remove_temporary();
    throw std::bad_alloc();
  }
  const int number = file.release();
  if (exists) may_rename_ = copy_permissions(target_, old, number);
}

FileDescriptor ReplacementFile::Impl::create_temporary(mode_t mode) {
  // An unnamed file can be given a name only through /proc.
  if (access("/proc/self/fd", X_OK) == 0) {
    FileDescriptor file(open(folder_of(target_).c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, mode));
    if (file.is_open()) return file;
  }
  for (int writer = 0; writer < kMaxWriters; ++writer) {
    std::string name = temporary_name(target_, writer);
    remove_if_abandoned(name);
    FileDescriptor file(open(name.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode));
    check_file_call(file.is_open() || errno == EEXIST, "create");
    if (!file.is_open()) continue;
    flock(file.get(), LOCK_EX);
    // Before the lock was taken, another writer may have thought the file abandoned and removed it.
    if (!has_name(file.get(), name)) continue;
    temporary_ = std::move(name);
    return file;
  }
  fail("cannot create the file: over {} others are writing it", kMaxWriters);
}

void ReplacementFile::Impl::name_temporary() {
  const int file = fileno(stream_.get());
  flock(file, LOCK_EX);
  const std::string source = format("/proc/self/fd/{}", file);
  for (int writer = 0;; ++writer) {
    std::string name = temporary_name(target_, writer);
    remove_if_abandoned(name);
    if (linkat(AT_FDCWD, source.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0) {
      temporary_ = std::move(name);
      return;
    }
    check_file_call(errno == EEXIST && writer < kMaxWriters, "create");
  }
}

void ReplacementFile::Impl::remove_temporary() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
  temporary_.clear();
}

void ReplacementFile::Impl::write(std::string_view bytes) {
  if (bytes.empty()) return;
  check_file_call(std::fwrite(bytes.data(), 1, bytes.size(), stream_.get()) == bytes.size(), "write");
}

// Copies the temporary file over the target's contents. This serves where a rename cannot: for another user's
// file, which a rename would take from that user, and for a file that is a mount point. The space is reserved
// first, so that a full disk leaves the old contents.
void ReplacementFile::Impl::overwrite_target(bool sync) {
  const off_t size = ftello(stream_.get());
  const FileDescriptor target(open(target_.c_str(), O_WRONLY | O_CLOEXEC));
  check_file_call(target.is_open(), "write");
  const bool is_reserved = fallocate(target.get(), FALLOC_FL_KEEP_SIZE, 0, size) == 0;
  check_file_call(is_reserved || (errno != ENOSPC && errno != EDQUOT), "write");
  for (off_t done = 0; done < size;) {
    const ssize_t count = sendfile(target.get(), fileno(stream_.get()), &done, size - done);
    check_file_call(count > 0 || errno == EINTR, "write");
  }
  check_file_call(ftruncate(target.get(), size) == 0, "write");
  if (sync) check_file_call(fsync(target.get()) == 0, "write");
}

void ReplacementFile::Impl::commit(bool sync) {
  std::FILE* const stream = stream_.get();
  check_file_call(std::fflush(stream) == 0 && std::ferror(stream) == 0, "write");
  if (sync) check_file_call(fsync(fileno(stream)) == 0, "write");
  // A rename needs this name. If the target is overwritten instead and the process is killed meanwhile, the
  // whole of the new file can be found under the name.
  if (temporary_.empty()) name_temporary();
  // This allocates, which must not fail after the rename.
  const std::string folder = folder_of(target_);
  if (may_rename_ && std::rename(temporary_.c_str(), target_.c_str()) == 0) {
    temporary_.clear();
    flock(fileno(stream), LOCK_UN);
    if (sync) {
      const FileDescriptor opened_folder(open(folder.c_str(), O_RDONLY | O_CLOEXEC));
      fsync(opened_folder.get());
    }
    return;
  }
  check_file_call(!may_rename_ || errno == EBUSY, "replace");  // EBUSY means a mount point.
  overwrite_target(sync);
  remove_temporary();
}

ReplacementFile::ReplacementFile(const std::string& path) : impl_(std::make_unique<Impl>(path)) {}

ReplacementFile::~ReplacementFile() = default;

void ReplacementFile::write(std::string_view bytes) { impl_->write(bytes); }

void ReplacementFile::commit(bool sync) { impl_->commit(sync); }

}  // namespace taper::detail::platform
