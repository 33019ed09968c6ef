// Memory on POSIX systems. The huge pages are Linux's transparent huge pages.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>

#include "base/platform/pages.h"

namespace taper::detail::platform {

size_t page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

std::byte* allocate_aligned(size_t size, size_t alignment) {
  void* data = nullptr;
  if (posix_memalign(&data, alignment, size) != 0) return nullptr;
  return static_cast<std::byte*>(data);
}

void free_aligned(std::byte* data) { std::free(data); }

std::byte* allocate_pages(size_t size) {
  // mmap() aligns only to an ordinary page. So a large block is mapped with one huge page to spare, and the
  // parts before and after the aligned range are unmapped again.
  const size_t spare = size >= kHugePageBytes ? kHugePageBytes : 0;
  void* mapped = mmap(nullptr, size + spare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  auto* const start = static_cast<std::byte*>(mapped);
  if (spare == 0) return start;
  const size_t padding = -reinterpret_cast<uintptr_t>(start) % kHugePageBytes;
  std::byte* const aligned = start + padding;
  if (padding != 0) munmap(start, padding);
  munmap(aligned + size, spare - padding);
  madvise(aligned, size, MADV_HUGEPAGE);
  return aligned;
}

void free_pages(std::byte* data, size_t size) { munmap(data, size); }

void discard_pages(std::byte* data, size_t size) { madvise(data, size, MADV_DONTNEED); }

void stop_making_huge_pages(std::byte* data, size_t size) { madvise(data, size, MADV_NOHUGEPAGE); }

}  // namespace taper::detail::platform
