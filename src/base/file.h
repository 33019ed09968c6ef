// Mapped reading and atomic writing of files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>

#include "base/check.h"

namespace taper::detail {

// Writable bytes that keep their owner alive. Writes never reach a file.
struct Bytes {
  std::byte* data = nullptr;
  int64_t size = 0;
  std::shared_ptr<void> owner;
  bool mapped = false;

  static Bytes allocate(int64_t size);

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
};

// Maps the file copy-on-write, or with `map` false reads it into memory.
Bytes read_file(const std::string& path, bool map = true);

// Gives unwritten pages of a mapped file back to the system; a later read brings them in again.
void drop_mapped_pages(std::byte* data, int64_t size);

// Writes beside `path`, and replaces it on commit(). Without that call the old file stays as it was.
class AtomicFile {
 public:
  explicit AtomicFile(const std::string& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes);
  const std::string& path() const { return path_; }
  // What has been written so far.
  Bytes written() const;
  void commit();

 private:
  std::string path_, temporary_;
  std::FILE* stream_ = nullptr;
};

}  // namespace taper::detail
