// Shared memory on POSIX systems. memfd_create() is Linux's. Its files do not count against the size of
// /dev/shm, which is small in containers.
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <new>
#include <system_error>

#include "base/check.h"
#include "base/platform/file_descriptor_posix.h"
#include "base/platform/shared_memory.h"

namespace taper::detail::platform {
namespace {

void check_sharing_call(bool succeeded) {
  if (succeeded) return;
  if (errno == ENOMEM) throw std::bad_alloc();
  check(errno != EMFILE,
        "cannot share memory: each shared block holds a file open, and the process may open no more. "
        "Share fewer and larger tensors, or raise the limit with `ulimit -n`");
  fail("cannot share memory: {}", std::generic_category().message(errno));
}

}  // namespace

int create_memory_file() {
  const int descriptor = memfd_create("taper", MFD_CLOEXEC);
  check_sharing_call(descriptor >= 0);
  return descriptor;
}

SharedMemory SharedMemory::create(size_t size) {
  FileDescriptor file(create_memory_file());
  check_sharing_call(ftruncate(file.get(), static_cast<off_t>(size)) == 0);
  return SharedMemory(file.release());
}

SharedMemory::SharedMemory(int descriptor) {
  FileDescriptor file(descriptor);
  struct stat status{};
  check_sharing_call(fstat(descriptor, &status) == 0);
  size_ = static_cast<size_t>(status.st_size);
  void* mapped = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  check_sharing_call(mapped != MAP_FAILED);
  data_ = static_cast<std::byte*>(mapped);
  descriptor_ = file.release();
}

SharedMemory::SharedMemory(SharedMemory&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)),
      size_(other.size_),
      descriptor_(std::exchange(other.descriptor_, -1)) {}

SharedMemory::~SharedMemory() {
  if (!data_) return;
  munmap(data_, size_);
  close(descriptor_);
}

}  // namespace taper::detail::platform
