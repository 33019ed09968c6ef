// Reading and writing zip archives. Only deflate and the checksum come from libraries, because Debian 12's
// minizip ignores the 64-bit sizes and offsets of an archive over 4 GiB.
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

// Throws the error for a file that the caller asked to verify, unless it has checksums.
void check_has_checksums(bool has_them);

// An uncompressed entry is returned as a view of the archive's own bytes, so nothing is copied.
class ZipReader {
 public:
  explicit ZipReader(Bytes bytes);

  // Looks for a file named `marker` in any folder, and returns whether there is one. If so, all names become
  // relative to that folder, and whatever is outside it is hidden.
  bool enter_folder_of(std::string_view marker);

  // The entries in the archive's order. Files that a desktop adds, such as .DS_Store, are left out.
  std::vector<std::string> names() const;
  bool has(const std::string& name) const { return entries_.contains(folder_ + name); }
  // Returns an entry, after comparing it with its checksum.
  Bytes read(const std::string& name) { return read_entry(name, true); }
  // Returns the data of a tensor. It is compared with its checksum only if it is compressed or the archive's
  // bytes ask for that, so that a mapped file's pages need not be touched.
  Bytes read_payload(const std::string& name) { return read_entry(name, bytes_.verify); }
  // Whether an entry that was to be checked had no checksum. PyTorch can be told to write none.
  bool lacks_checksums() const { return lacks_checksums_; }

 private:
  struct Entry {
    int64_t index;   // In the directory.
    int64_t offset;  // Of the entry's local header, which its data follows.
    int64_t compressed_size;
    int64_t size;
    uint32_t checksum;
    uint16_t flags;
    uint16_t method;
  };

  Bytes find_directory() const;
  void read_directory(const Bytes& directory);
  static void read_zip64_sizes(const Bytes& extra_fields, Entry& entry);
  bool is_desktop_file(const std::string& name);
  Bytes read_entry(const std::string& name, bool verify);

  Bytes bytes_;
  bool lacks_checksums_ = false;
  std::string folder_;  // The prefix that enter_folder_of() chose.
  std::map<std::string, Entry> entries_;
};

// Writes entries uncompressed and 64-byte aligned, so that tensors can be mapped from them.
class ZipWriter {
 public:
  explicit ZipWriter(ByteSink& file) : file_(file) {}

  // Adds one entry, whose contents are the parts one after another.
  void add(const std::string& name, std::initializer_list<std::string_view> parts);
  // Writes the directory. Without this call the archive cannot be read.
  void finish();

 private:
  ByteSink& file_;
  std::string directory_;
  uint64_t written_ = 0;
  uint64_t count_ = 0;
};

}  // namespace taper::detail
