#include "base/atomic_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <sys/xattr.h>

#include <array>

#include "base/checksum.h"
#include "base/system_calls.h"

namespace taper::detail {
namespace {

// Writers of one path at the same time take these names in turn.
constexpr int kMostWriters = 1024;

std::string temporary_name(const std::string& target, int writer) {
  return format("{}.taper-{}-{}.tmp", folder_of(target), checksum_of(file_name_of(target)), writer);
}

bool has_name(int file, const std::string& name) {
  struct stat opened{};
  struct stat named{};
  return fstat(file, &opened) == 0 && lstat(name.c_str(), &named) == 0 && is_same_inode(opened, named);
}

// A writer holds a lock on its temporary file, which ends with its process.
void remove_if_abandoned(const std::string& name) {
  const FileDescriptor file(open(name.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  if (file.is_open() && flock(file.get(), LOCK_EX | LOCK_NB) == 0 && has_name(file.get(), name))
    unlink(name.c_str());
}

// Returns false if this process may not give a file to that owner.
bool copy_permissions(const std::string& path, const struct stat& old, int file) {
  if (fchown(file, old.st_uid, old.st_gid) != 0) return false;
  fchmod(file, old.st_mode & 07777);
  constexpr const char* kAccessList = "system.posix_acl_access";
  std::array<char, 8192> list{};
  const ssize_t size = getxattr(path.c_str(), kAccessList, list.data(), list.size());
  if (size > 0) return fsetxattr(file, kAccessList, list.data(), size, 0) == 0;
  fremovexattr(file, kAccessList);  // The folder may have given it one.
  return true;
}

}  // namespace

AtomicFile::AtomicFile(const std::string& path) : path_(path) {
  check_path(path);
  target_ = follow_links(path);
  struct stat old{};
  const bool exists = stat(path.c_str(), &old) == 0;
  check(!exists || S_ISREG(old.st_mode), "cannot write here: this is not a regular file");
  check_file_call(!exists || faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS) == 0, "write");
  FileDescriptor file(create_temporary(exists ? 0600 : 0666));
  stream_.reset(fdopen(file.get(), "wb"));
  if (!stream_) {
    if (!temporary_.empty()) unlink(temporary_.c_str());
    throw std::bad_alloc();
  }
  const int number = file.release();
  if (exists) may_rename_ = copy_permissions(target_, old, number);
}

AtomicFile::~AtomicFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

int AtomicFile::create_temporary(unsigned mode) {
  // An unnamed file gets its name through /proc.
  if (access("/proc/self/fd", X_OK) == 0) {
    const int file = open(folder_of(target_).c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
    if (file >= 0) return file;
  }
  for (int writer = 0; writer < kMostWriters; ++writer) {
    std::string name = temporary_name(target_, writer);
    remove_if_abandoned(name);
    FileDescriptor file(open(name.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode));
    check_file_call(file.is_open() || errno == EEXIST, "create");
    if (!file.is_open()) continue;
    flock(file.get(), LOCK_EX);
    if (!has_name(file.get(), name)) continue;  // Another writer found it before it was locked.
    temporary_ = std::move(name);
    return file.release();
  }
  fail("cannot create the file: over {} others are writing it", kMostWriters);
}

void AtomicFile::name_temporary() {
  const int file = fileno(stream_.get());
  flock(file, LOCK_EX);
  const std::string source = format("/proc/self/fd/{}", file);
  for (int writer = 0; temporary_.empty(); ++writer) {
    std::string name = temporary_name(target_, writer);
    remove_if_abandoned(name);
    if (linkat(AT_FDCWD, source.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0)
      temporary_ = std::move(name);
    else
      check_file_call(errno == EEXIST && writer < kMostWriters, "create");
  }
}

void AtomicFile::write(std::string_view bytes) {
  check_file_call(bytes.empty() || std::fwrite(bytes.data(), 1, bytes.size(), stream_.get()) == bytes.size(),
                  "write");
}

// For another user's file, which a rename would take from them, and for one that is mounted by itself. The
// room is reserved first, so that a full disk leaves the old contents.
void AtomicFile::overwrite_target(Sync sync) {
  const off_t size = ftello(stream_.get());
  const FileDescriptor target(open(target_.c_str(), O_WRONLY | O_CLOEXEC));
  check_file_call(target.is_open(), "write");
  check_file_call(
      fallocate(target.get(), FALLOC_FL_KEEP_SIZE, 0, size) == 0 || (errno != ENOSPC && errno != EDQUOT),
      "write");
  for (off_t done = 0; done < size;)
    check_file_call(sendfile(target.get(), fileno(stream_.get()), &done, size - done) > 0 || errno == EINTR,
                    "write");
  check_file_call(ftruncate(target.get(), size) == 0 && (sync == Sync::no || fsync(target.get()) == 0),
                  "write");
}

void AtomicFile::commit(Sync sync) {
  std::FILE* const stream = stream_.get();
  check_file_call(std::fflush(stream) == 0 && std::ferror(stream) == 0 &&
                      (sync == Sync::no || fsync(fileno(stream)) == 0),
                  "write");
  // If overwriting is cut short, this name holds the whole of the new file.
  if (temporary_.empty()) name_temporary();
  const std::string folder = folder_of(target_);
  if (may_rename_ && std::rename(temporary_.c_str(), target_.c_str()) == 0) {
    temporary_.clear();
    flock(fileno(stream), LOCK_UN);
    if (sync == Sync::yes) fsync(FileDescriptor(open(folder.c_str(), O_RDONLY | O_CLOEXEC)).get());
    return;
  }
  check_file_call(!may_rename_ || errno == EBUSY, "replace");
  overwrite_target(sync);
  unlink(temporary_.c_str());
  temporary_.clear();
}

}  // namespace taper::detail
