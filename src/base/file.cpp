#include "base/file.h"

#include <algorithm>
#include <bit>
#include <filesystem>

#include "base/checksum.h"
#include "base/context.h"
#include "base/memory.h"
#include "base/platform/files.h"
#include "base/platform/pages.h"

namespace taper::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "the file formats are read as little-endian");

constexpr const char* kChangedWhileRead =
    "the file changed while it was being read. Load it once it is written";

// Fills the range [begin, end) of `bytes` from the same range of the file.
void read_range(const platform::InputFile& file, const Bytes& bytes, int64_t begin, int64_t end) {
  check(file.read_at(begin, bytes.data + begin, end - begin), kChangedWhileRead);
}

// Each thread fills whole huge pages. It reads them in chunks that are small enough to be still in its L2
// cache when their checksums are taken.
void read_in_parallel(const platform::InputFile& file, const Bytes& bytes, BlockChecksums* checksums) {
  constexpr int64_t kPage = platform::kHugePageBytes;
  constexpr int64_t kChunk = 4 * BlockChecksums::kBlockBytes;
  Context().parallel_for(ceil_div(bytes.size, kPage), kPage, [&](int64_t first_page, int64_t end_page) {
    const int64_t end = std::min(end_page * kPage, bytes.size);
    for (int64_t begin = first_page * kPage; begin < end; begin += kChunk) {
      const int64_t chunk_end = std::min(begin + kChunk, end);
      read_range(file, bytes, begin, chunk_end);
      if (checksums) checksums->compute_blocks(begin, chunk_end);
    }
  });
}

Bytes map_file(const platform::InputFile& file, int64_t size) {
  const std::shared_ptr<void> mapping = file.map_copy_on_write(size);
  return {.data = static_cast<std::byte*>(mapping.get()),
          .size = size,
          .owner = mapping,
          .mapped = true,
          .is_private = true};
}

}  // namespace

Bytes Bytes::allocate(int64_t size) {
  auto buffer = std::make_shared<Buffer>(size);
  return {.data = buffer->data(), .size = size, .owner = buffer, .is_private = true};
}

Bytes Bytes::copy_of(std::string_view text) {
  Bytes bytes = allocate(std::ssize(text));
  std::ranges::copy(text, reinterpret_cast<char*>(bytes.data));
  return bytes;
}

Bytes Bytes::slice(int64_t offset, int64_t length) const {
  check(offset >= 0 && length >= 0 && offset <= size && length <= size - offset,
        "the data ends after {} bytes, but {} bytes are expected at offset {}. Was the file cut short?", size,
        length, offset);
  Bytes part = *this;
  part.data += offset;
  part.size = length;
  return part;
}

uint32_t Bytes::checksum() const { return checksums ? checksums->checksum(text()) : checksum_of(text()); }

Bytes read_file(const std::string& path, bool map, bool (*has_checksums)(const Bytes&)) {
  using Type = platform::FileStatus::Type;
  const platform::InputFile file(path);
  const platform::FileStatus status = file.status();
  check(status.type != Type::folder,
        "this is a folder, not a file. Name a file in it, or if it is an unpacked archive, zip it again");
  check(status.type == Type::regular, "this is a pipe or a device, not a regular file");
  check(status.size > 0, "the file is empty");
  if (map) return map_file(file, status.size);

  Bytes bytes = Bytes::allocate(status.size);
  std::shared_ptr<BlockChecksums> checksums;
  if (has_checksums) {
    const Bytes head = bytes.slice(0, std::min<int64_t>(bytes.size, 64));
    read_range(file, head, 0, head.size);
    if (has_checksums(head)) checksums = std::make_shared<BlockChecksums>(bytes.text());
  }
  read_in_parallel(file, bytes, checksums.get());
  bytes.checksums = std::move(checksums);
  // Otherwise the system would make huge pages again, and so refill the gaps that drop_pages() leaves later.
  if (bytes.size >= int64_t{platform::kHugePageBytes})
    platform::stop_making_huge_pages(bytes.data, bytes.size);

  const platform::FileStatus after = file.status();
  check(after.size == status.size && after.modified_nanoseconds == status.modified_nanoseconds,
        kChangedWhileRead);
  return bytes;
}

void drop_pages(std::byte* data, int64_t size) {
  const auto page = static_cast<int64_t>(platform::page_bytes());
  const auto to_next_page = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % page);
  const int64_t pages = (size - to_next_page) / page;
  if (pages > 0) platform::discard_pages(data + to_next_page, pages * page);
}

std::string extension_of(std::string_view path) {
  // Unlike path::extension(), this takes a name such as ".pt2" to have an extension.
  const std::string name = std::filesystem::path(path).filename().string();
  const size_t dot = name.rfind('.');
  if (dot == std::string::npos) return "";
  std::string extension = name.substr(dot);
  for (char& c : extension) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return extension;
}

}  // namespace taper::detail
