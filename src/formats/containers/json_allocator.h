// The allocator that Taper gives to RapidJSON.
#pragma once

#include <rapidjson/allocators.h>

#include <new>

namespace taper::detail {

// RapidJSON's own allocator returns null when memory runs out, and RapidJSON then writes through that
// pointer. This one throws instead.
struct JsonAllocator : rapidjson::CrtAllocator {
  void* Malloc(size_t size) { return checked(CrtAllocator::Malloc(size), size); }
  void* Realloc(void* old, size_t old_size, size_t size) {
    return checked(CrtAllocator::Realloc(old, old_size, size), size);
  }

 private:
  static void* checked(void* block, size_t size) {
    if (!block && size != 0) throw std::bad_alloc();
    return block;
  }
};

}  // namespace taper::detail
