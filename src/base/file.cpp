#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <climits>

#include "base/checksum.h"
#include "base/context.h"
#include "base/memory.h"
#include "base/system_calls.h"

namespace taper::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "the file formats are read as little-endian");

constexpr const char* kChangedWhileRead =
    "the file changed while it was being read. Load it once it is written";

void read_range(int file, const Bytes& bytes, int64_t begin, int64_t end) {
  while (begin < end) {
    const ssize_t count = pread(file, bytes.data + begin, end - begin, begin);
    if (count < 0 && errno == EINTR) continue;
    check_file_call(count >= 0, "read");
    check(count > 0, kChangedWhileRead);
    begin += count;
  }
}

constexpr int64_t kReadStretch = int64_t{2} << 20;  // A huge page.

// Each thread fills whole huge pages, in pieces that are still in its L2 cache when their checksums are
// taken.
void read_in_parallel(int file, const Bytes& bytes, BlockChecksums* checksums) {
  constexpr int64_t kPiece = 4 * BlockChecksums::kBlock;
  Context().parallel_for(ceil_div(bytes.size, kReadStretch), kReadStretch, [&](int64_t first, int64_t last) {
    const int64_t end = std::min(last * kReadStretch, bytes.size);
    for (int64_t begin = first * kReadStretch; begin < end; begin += kPiece) {
      const int64_t piece_end = std::min(begin + kPiece, end);
      read_range(file, bytes, begin, piece_end);
      if (checksums) checksums->take(begin, piece_end);
    }
  });
}

Bytes map_file(int file, int64_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file, 0);
  check_file_call(data != MAP_FAILED, "map");
  return {.data = static_cast<std::byte*>(data),
          .size = size,
          .owner = std::shared_ptr<void>(data, [size](void* start) { munmap(start, size); }),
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

uint32_t Bytes::checksum() const { return checksums ? checksums->of(text()) : checksum_of(text()); }

Bytes read_file(const std::string& path, bool map, bool (*has_checksums)(const Bytes&)) {
  check_path(path);
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));  // A FIFO must not block.
  struct stat before{};
  check_file_call(file.is_open() && fstat(file.get(), &before) == 0, "open");
  check(!S_ISDIR(before.st_mode),
        "this is a folder, not a file. Name a file in it, or if it is an unpacked archive, zip it again");
  check(S_ISREG(before.st_mode), "this is a pipe or a device, not a regular file");
  check(before.st_size > 0, "the file is empty");
  if (map) return map_file(file.get(), before.st_size);

  Bytes bytes = Bytes::allocate(before.st_size);
  std::shared_ptr<BlockChecksums> checksums;
  if (has_checksums) {
    const Bytes head = bytes.slice(0, std::min<int64_t>(bytes.size, 64));
    read_range(file.get(), head, 0, head.size);
    if (has_checksums(head)) checksums = std::make_shared<BlockChecksums>(bytes.text());
  }
  read_in_parallel(file.get(), bytes, checksums.get());
  bytes.checksums = std::move(checksums);
  // It keeps the huge pages that it has. The kernel would otherwise fill the gaps of drop_pages() again.
  if (bytes.size >= kReadStretch) madvise(bytes.data, bytes.size, MADV_NOHUGEPAGE);

  struct stat after{};
  check_file_call(fstat(file.get(), &after) == 0, "read");
  check(after.st_size == before.st_size && after.st_mtim.tv_sec == before.st_mtim.tv_sec &&
            after.st_mtim.tv_nsec == before.st_mtim.tv_nsec,
        kChangedWhileRead);
  return bytes;
}

void drop_pages(std::byte* data, int64_t size) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const auto lead = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % page);
  if (size - lead >= page) madvise(data + lead, (size - lead) / page * page, MADV_DONTNEED);
}

std::string extension_of(std::string_view path) {
  const size_t dot = path.find_last_of("./");
  std::string extension(dot == std::string_view::npos || path[dot] == '/' ? "" : path.substr(dot));
  for (char& c : extension) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return extension;
}

std::string follow_links(std::string path) {
  constexpr int kMostLinks = 40;  // As in Linux.
  for (int followed = 0; followed <= kMostLinks; ++followed) {
    std::array<char, PATH_MAX> buffer{};
    const ssize_t length = readlink(path.c_str(), buffer.data(), buffer.size());
    if (length <= 0) return path;
    const std::string target(buffer.data(), length);
    path = target.starts_with('/') ? target : folder_of(path) + target;
  }
  fail("the symbolic link leads in a circle");
}

bool is_same_file(const std::string& a, const std::string& b) {
  const auto are_one = [](const std::string& x, const std::string& y) {
    struct stat first{};
    struct stat second{};
    return stat(x.c_str(), &first) == 0 && stat(y.c_str(), &second) == 0 && is_same_inode(first, second);
  };
  if (are_one(a, b)) return true;
  const std::string x = follow_links(a);
  const std::string y = follow_links(b);
  return file_name_of(x) == file_name_of(y) && are_one(folder_of(x), folder_of(y));
}

}  // namespace taper::detail
