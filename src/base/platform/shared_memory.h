// Memory that several processes map. It has no name, so the system frees it when its last user ends, however
// that user ends.
#pragma once

#include <cstddef>

namespace taper::detail::platform {

// Creates an empty file that lives in memory, and returns its descriptor, which the caller must close.
int create_memory_file();

// A writable mapping of such a file. A forked child shares the mapping, and any other process needs the
// descriptor.
class SharedMemory {
 public:
  // Makes a new file of `size` zeros. A page takes memory only once it is used.
  static SharedMemory create(size_t size);
  // Maps the whole file, and takes over the descriptor.
  explicit SharedMemory(int descriptor);
  SharedMemory(SharedMemory&& other) noexcept;
  SharedMemory& operator=(SharedMemory&&) = delete;
  ~SharedMemory();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  int descriptor() const { return descriptor_; }

 private:
  std::byte* data_ = nullptr;
  size_t size_ = 0;
  int descriptor_ = -1;
};

}  // namespace taper::detail::platform
