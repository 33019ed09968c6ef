// Reading and mapping files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>

#include "base/atomic_file.h"
#include "base/check.h"

namespace taper::detail {

class BlockChecksums;

// Writable bytes that keep their owner alive. Writes never reach a file.
struct Bytes {
  std::byte* data = nullptr;
  int64_t size = 0;
  std::shared_ptr<void> owner;
  bool mapped = false;
  bool is_private = false;  // No other library has this memory.
  bool verify = false;      // Readers compare the tensors in it with their checksums.
  std::shared_ptr<const BlockChecksums> checksums = {};

  static Bytes allocate(int64_t size);
  static Bytes copy_of(std::string_view text);

  std::string_view text() const { return {reinterpret_cast<const char*>(data), static_cast<size_t>(size)}; }
  // Refuses a range that the bytes do not hold.
  Bytes slice(int64_t offset, int64_t length) const;
  // A little-endian number at any alignment.
  template <class T>
  T number(int64_t offset) const {
    T value;
    std::memcpy(&value, slice(offset, sizeof value).data, sizeof value);
    return value;
  }
  uint32_t checksum() const;
  // For bytes that are kept after loading, when tensors in them may be written.
  Bytes unverified() const { return {data, size, owner, mapped, is_private}; }
};

// Reads the file into memory, or with `map` maps it copy-on-write. If `has_checksums` says so of the file's
// first bytes, the reading also does most of the work of Bytes::checksum().
Bytes read_file(const std::string& path, bool map = false, bool (*has_checksums)(const Bytes&) = nullptr);

// Gives the whole pages of that range back to the system. A later read finds the file's contents in a
// mapping, and zeros in other memory.
void drop_pages(std::byte* data, int64_t size);

// Such as ".pt2", in lower case. It is empty if the file's name has no dot.
std::string extension_of(std::string_view path);

// Whether both paths lead to one file, or would if that were created.
bool is_same_file(const std::string& a, const std::string& b);

}  // namespace taper::detail
