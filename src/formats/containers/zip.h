// Zip archives. A stored entry is a view of the archive's own bytes. Debian 12's minizip ignores the 64-bit
// sizes and offsets of an archive over 4 GiB, so only deflate and the checksum come from libraries.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/checksum.h"
#include "base/file.h"

namespace taper::detail {

inline bool is_zip(const Bytes& bytes) {
  return bytes.text().starts_with("PK\x03\x04") || bytes.text().starts_with("PK\x05\x06");
}

// Refuses a file that was to be verified, and cannot be.
void check_has_checksums(bool has_them);

class ZipReader {
 public:
  explicit ZipReader(Bytes bytes);

  // Makes names relative to the folder that holds `marker`, if any does, and hides all else.
  bool enter_folder_of(std::string_view marker);

  // In the archive's order, without what a desktop adds to a folder that it zips.
  std::vector<std::string> names() const;
  bool has(const std::string& name) const { return entries_.contains(folder_ + name); }
  // Compares the entry with its checksum.
  Bytes read(const std::string& name) { return read_entry(name, true); }
  // For the data of tensors, which is compared only if the bytes ask for that or it is compressed.
  Bytes read_payload(const std::string& name) { return read_entry(name, bytes_.verify); }
  // Whether an entry that was to be checked had no checksum. PyTorch can be told to write none.
  bool lacks_checksums() const { return lacks_checksums_; }

 private:
  struct Entry {
    int64_t number, offset, packed_size, size;
    uint32_t checksum;
    uint16_t flags, method;
  };

  Bytes find_directory() const;
  void read_directory(const Bytes& directory);
  bool is_stray(const std::string& name);
  Bytes read_entry(const std::string& name, bool verify);

  Bytes bytes_;
  bool lacks_checksums_ = false;

  std::string folder_;
  std::map<std::string, Entry> entries_;
};

// Stores entries uncompressed and 64-byte aligned, so that they can be mapped.
class ZipWriter {
 public:
  explicit ZipWriter(ByteSink& file) : file_(file) {}

  void add(const std::string& name, std::initializer_list<std::string_view> parts);
  void finish();

 private:
  ByteSink& file_;
  std::string directory_;
  uint64_t written_ = 0, count_ = 0;
};

}  // namespace taper::detail
