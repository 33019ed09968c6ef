// Reading a file into memory, or mapping it.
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

// A range of writable memory, which keeps its owner alive. If the memory holds a file's contents, writes to
// it never reach the file.
struct Bytes {
  std::byte* data = nullptr;
  int64_t size = 0;
  std::shared_ptr<void> owner;
  bool mapped = false;      // The memory is a copy-on-write mapping of a file.
  bool is_private = false;  // Taper allocated or mapped the memory, so no other library can write to it.
  bool verify = false;      // Readers must compare the tensors in these bytes with their stored checksums.
  // Checksums that were taken while the file was read, if any. They make checksum() fast.
  std::shared_ptr<const BlockChecksums> checksums = {};

  // The memory is not initialized.
  static Bytes allocate(int64_t size);
  static Bytes copy_of(std::string_view text);

  std::string_view text() const { return {reinterpret_cast<const char*>(data), static_cast<size_t>(size)}; }
  // Shares a part of the memory. Throws if the range does not lie inside these bytes.
  Bytes slice(int64_t offset, int64_t length) const;
  // Reads a little-endian number, which need not be aligned.
  template <class T>
  T number(int64_t offset) const {
    T value;
    std::memcpy(&value, slice(offset, sizeof value).data, sizeof value);
    return value;
  }
  // The CRC-32 of the bytes.
  uint32_t checksum() const;
  // The same bytes without `verify` and `checksums`. Use this for bytes that are kept after loading, because
  // the tensors in them may be written later, which makes the checksums stale.
  Bytes unverified() const { return {data, size, owner, mapped, is_private}; }
};

// Reads a regular file that is not empty into memory, or with `map` maps it copy-on-write. `has_checksums` is
// given the file's first bytes. If it returns true, the read also does most of the work of Bytes::checksum().
Bytes read_file(const std::string& path, bool map = false, bool (*has_checksums)(const Bytes&) = nullptr);

// Gives the whole pages inside this range back to the system. A later read finds the file's contents in a
// mapping, and zeros in other memory.
void drop_pages(std::byte* data, int64_t size);

// The extension in lower case and with its dot, such as ".pt2". It is empty if the file's name has no dot.
std::string extension_of(std::string_view path);

}  // namespace taper::detail
