// What the code that calls the operating system on files shares.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <new>
#include <string>
#include <system_error>
#include <utility>

#include "base/check.h"

namespace taper::detail {

// `action` is a verb, such as "open". The cause comes from errno.
inline void check_file_call(bool ok, const char* action) {
  if (ok) return;
  if (errno == ENOMEM) throw std::bad_alloc();
  fail("cannot {} the file: {}", action, std::generic_category().message(errno));
}

inline void check_path(const std::string& path) {
  check(path.find('\0') == std::string::npos, "the path holds a null character");
}

inline bool is_same_inode(const struct stat& a, const struct stat& b) {
  return a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

// With its last slash.
inline std::string folder_of(const std::string& path) {
  const size_t slash = path.rfind('/');
  return slash == std::string::npos ? "./" : path.substr(0, slash + 1);
}

inline std::string file_name_of(const std::string& path) { return path.substr(path.rfind('/') + 1); }

// Where a chain of symbolic links ends, whether or not a file is there.
std::string follow_links(std::string path);

class FileDescriptor {
 public:
  explicit FileDescriptor(int number) : number_(number) {}
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;
  ~FileDescriptor() {
    if (is_open()) close(number_);
  }

  bool is_open() const { return number_ >= 0; }
  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

}  // namespace taper::detail
