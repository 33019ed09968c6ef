// Zip archives, on minizip. A stored entry is a view of the archive's own bytes.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/file.h"

namespace taper::detail {

inline bool is_zip(const Bytes& bytes) {
  return bytes.text().starts_with("PK\x03\x04") || bytes.text().starts_with("PK\x05\x06");
}

class ZipReader {
 public:
  explicit ZipReader(Bytes bytes);
  ZipReader(const ZipReader&) = delete;
  ZipReader& operator=(const ZipReader&) = delete;
  ~ZipReader();

  // Makes names relative to the folder that holds `marker`, if any does, and hides all else.
  bool enter_folder_of(std::string_view marker);

  // In the archive's order.
  std::vector<std::string> names() const;
  bool has(const std::string& name) const { return entries_.contains(folder_ + name); }
  // Checking the checksum of a stored entry reads all of it, so large payloads go unchecked.
  Bytes read(const std::string& name, bool verify = true);

 private:
  struct Entry {
    uint64_t directory_offset, number;
  };

  Bytes bytes_;
  int64_t cursor_ = 0;
  void* handle_ = nullptr;
  std::string folder_;
  std::map<std::string, Entry> entries_;
};

// Stores entries uncompressed and 64-byte aligned, so that they can be mapped.
class ZipWriter {
 public:
  explicit ZipWriter(AtomicFile& file);
  ZipWriter(const ZipWriter&) = delete;
  ZipWriter& operator=(const ZipWriter&) = delete;
  ~ZipWriter();

  void add(const std::string& name, std::initializer_list<std::string_view> parts);
  void finish();

 private:
  AtomicFile& file_;
  void* handle_ = nullptr;
};

}  // namespace taper::detail
