// Owns a POSIX file descriptor. Only the POSIX platform files and the parts that need Linux use this class.
#pragma once

#include <utility>

namespace taper::detail::platform {

class FileDescriptor {
 public:
  // A negative number, as a failed system call returns, makes a descriptor that is not open.
  explicit FileDescriptor(int number = -1) : number_(number) {}
  FileDescriptor(FileDescriptor&& other) noexcept : number_(other.release()) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileDescriptor();

  bool is_open() const { return number_ >= 0; }
  int get() const { return number_; }
  // The caller must close the descriptor that this returns.
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

}  // namespace taper::detail::platform
