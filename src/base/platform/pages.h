// Memory from the operating system: aligned blocks from the heap, and whole pages.
#pragma once

#include <cstddef>

namespace taper::detail::platform {

inline constexpr size_t kHugePageBytes = size_t{2} << 20;

size_t page_bytes();

// A block from the heap, or null if there is no memory. `alignment` is a power of two.
std::byte* allocate_aligned(size_t size, size_t alignment);
void free_aligned(std::byte* data);

// New pages that hold zeros, or null if there is no memory. `size` is a multiple of the page size. A block of
// at least kHugePageBytes is aligned to a huge page, and is given huge pages if the system has them.
std::byte* allocate_pages(size_t size);
void free_pages(std::byte* data, size_t size);

// On a machine with several NUMA nodes, asks for these untouched pages to be spread evenly over the nodes
// that the process may run on. A policy that the user has set, as with numactl, is left alone.
void spread_over_memory_nodes(std::byte* data, size_t size);

// Gives the physical memory of these whole pages back to the system. The addresses stay valid: a later read
// finds the file's contents in a mapped file, and zeros in other memory.
void discard_pages(std::byte* data, size_t size);

// Tells the system to make no new huge pages in this range. The range keeps the huge pages that it has.
void stop_making_huge_pages(std::byte* data, size_t size);

}  // namespace taper::detail::platform
