#include "formats/zip.h"

#include <minizip/unzip.h>
#include <minizip/zip.h>

#include <algorithm>
#include <optional>
#include <utility>

namespace taper::detail {
namespace {

constexpr uint64_t kMaxEntries = 1'000'000;
constexpr uint64_t kMaxDeflateRatio = 1032;  // The format's own limit.
constexpr size_t kChunk = size_t{1} << 30;

voidpf open_opaque(voidpf opaque, const void* /*name*/, int /*mode*/) { return opaque; }
int succeed(voidpf /*opaque*/, voidpf /*stream*/) { return 0; }

}  // namespace

ZipReader::ZipReader(Bytes bytes) : bytes_(std::move(bytes)) {
  zlib_filefunc64_def io{};
  io.opaque = this;
  io.zopen64_file = open_opaque;
  io.zclose_file = io.zerror_file = succeed;
  io.zread_file = [](voidpf self, voidpf, void* to, uLong size) -> uLong {
    auto& z = *static_cast<ZipReader*>(self);
    size = std::min<uLong>(size, z.bytes_.size - z.cursor_);
    std::memcpy(to, z.bytes_.data + std::exchange(z.cursor_, z.cursor_ + size), size);
    return size;
  };
  io.ztell64_file = [](voidpf self, voidpf) -> ZPOS64_T { return static_cast<ZipReader*>(self)->cursor_; };
  io.zseek64_file = [](voidpf self, voidpf, ZPOS64_T offset, int origin) -> long {
    auto& z = *static_cast<ZipReader*>(self);
    offset += origin == ZLIB_FILEFUNC_SEEK_CUR   ? z.cursor_
              : origin == ZLIB_FILEFUNC_SEEK_END ? z.bytes_.size
                                                 : 0;
    if (std::cmp_greater(offset, z.bytes_.size)) return -1;
    z.cursor_ = static_cast<int64_t>(offset);
    return 0;
  };
  std::unique_ptr<void, int (*)(unzFile)> handle(unzOpen2_64("", &io), unzClose);
  check(handle != nullptr,
        "this starts as a zip archive but has no directory at its end, so it was probably cut short. Copy or "
        "download it again");
  unz_global_info64 archive{};
  unzGetGlobalInfo64(handle.get(), &archive);
  check(archive.number_entry <= kMaxEntries, "the archive has {} entries, and the limit is {}",
        archive.number_entry, kMaxEntries);
  std::string name(0xFFFF, '\0');
  for (uint64_t i = 0; i < archive.number_entry; ++i) {
    unz_file_info64 info{};
    unz64_file_pos position{};
    check((i == 0 ? unzGoToFirstFile : unzGoToNextFile)(handle.get()) == UNZ_OK &&
              unzGetCurrentFileInfo64(handle.get(), &info, name.data(), name.size(), nullptr, 0, nullptr,
                                      0) == UNZ_OK &&
              unzGetFilePos64(handle.get(), &position) == UNZ_OK,
          "the archive's directory is damaged at entry {}", i);
    std::string path = name.substr(0, info.size_filename);
    std::ranges::replace(path, '\\', '/');  // As some Windows tools write it.
    if (!path.ends_with('/')) entries_[path] = {position.pos_in_zip_directory, i};
  }
  handle_ = handle.release();
}

ZipReader::~ZipReader() { unzClose(handle_); }

bool ZipReader::enter_folder_of(std::string_view marker) {
  std::optional<std::string> best;
  for (const auto& [name, entry] : entries_) {
    if (!name.ends_with(marker)) continue;
    const std::string folder = name.substr(0, name.size() - marker.size());
    if ((folder.empty() || folder.ends_with('/')) && (!best || folder.size() < best->size())) best = folder;
  }
  folder_ = best.value_or(folder_);
  return best.has_value();
}

std::vector<std::string> ZipReader::names() const {
  std::map<uint64_t, std::string> ordered;
  for (const auto& [name, entry] : entries_) {
    if (name.starts_with(folder_)) ordered[entry.number] = name.substr(folder_.size());
  }
  std::vector<std::string> result;
  result.reserve(ordered.size());
  for (auto& [number, name] : ordered) result.push_back(std::move(name));
  return result;
}

Bytes ZipReader::read(const std::string& name, bool verify) {
  const auto found = entries_.find(folder_ + name);
  check(found != entries_.end(), "the archive has no entry '{}'", name);
  const auto sound = [&](bool ok) {
    check(ok, "the archive's entry '{}' is damaged. Copy or download the file again", name);
  };
  const unz64_file_pos position{found->second.directory_offset, found->second.number};
  unz_file_info64 info{};
  sound(unzGoToFilePos64(handle_, &position) == UNZ_OK &&
        unzGetCurrentFileInfo64(handle_, &info, nullptr, 0, nullptr, 0, nullptr, 0) == UNZ_OK);
  check((info.flag & 1) == 0 && (info.compression_method == 0 || info.compression_method == Z_DEFLATED),
        "the archive's entry '{}' is encrypted, or compressed by a method other than deflate", name);
  sound(unzOpenCurrentFile(handle_) == UNZ_OK);
  const auto size = static_cast<int64_t>(info.uncompressed_size);
  Bytes data = bytes_.slice(static_cast<int64_t>(unzGetCurrentFileZStreamPos64(handle_)),
                            static_cast<int64_t>(info.compressed_size));
  const bool stored = info.compression_method == 0;
  sound(stored ? data.size == size : info.uncompressed_size / kMaxDeflateRatio <= info.compressed_size);
  if (!stored) {
    data = Bytes::allocate(size);
    for (int64_t done = 0; done < size;) {
      const int count = unzReadCurrentFile(handle_, data.data + done, std::min<size_t>(size - done, kChunk));
      sound(count > 0);
      done += count;
    }
  }
  // PyTorch can be told to leave checksums at 0.
  if ((verify || !stored) && info.crc != 0)
    sound(crc32_z(0, reinterpret_cast<const Bytef*>(data.data), size) == info.crc);
  return data;
}

ZipWriter::ZipWriter(AtomicFile& file) : file_(file) {
  zlib_filefunc64_def io{};
  fill_fopen64_filefunc(&io);
  io.opaque = file.stream();
  io.zopen64_file = open_opaque;
  io.zclose_file = succeed;
  handle_ = zipOpen2_64("", APPEND_STATUS_CREATE, nullptr, &io);
  check(handle_ != nullptr, "cannot start a zip archive");
}

ZipWriter::~ZipWriter() {
  if (handle_) zipClose(handle_, nullptr);
}

void ZipWriter::add(const std::string& name, std::initializer_list<std::string_view> parts) {
  check(name.size() <= 0xFFFF && name.find('\0') == std::string::npos,
        "a name is too long for a zip archive, or holds a null character");
  size_t size = 0;
  for (const std::string_view part : parts) size += part.size();
  const bool large = size >= 0xFFFFFFFF;
  // The local header is 30 bytes, the name, this padding field's 4, and 20 for zip64 sizes.
  const size_t padding = -(ftello(file_.stream()) + 34 + name.size() + (large ? 20 : 0)) % 64;
  const std::string field =
      std::string{'F', 'B', static_cast<char>(padding), '\0'} + std::string(padding, '\0');
  zip_fileinfo info{};
  info.dosDate = 0x00210000;  // 1980-01-01, so that equal tensors give equal files.
  constexpr uLong kUtf8Names = 1 << 11;
  bool ok =
      zipOpenNewFileInZip4_64(handle_, name.c_str(), &info, field.data(), field.size(), nullptr, 0, nullptr,
                              0, 0, 0, 0, 0, 0, nullptr, 0, 0, kUtf8Names, large ? 1 : 0) == ZIP_OK;
  for (const std::string_view part : parts) {
    for (size_t done = 0; ok && done < part.size(); done += kChunk)
      ok = zipWriteInFileInZip(handle_, part.data() + done, std::min(part.size() - done, kChunk)) == ZIP_OK;
  }
  check(ok && zipCloseFileInZip(handle_) == ZIP_OK, "cannot write the file. Is the disk full?");
}

void ZipWriter::finish() {
  check(zipClose(std::exchange(handle_, nullptr), nullptr) == ZIP_OK,
        "cannot write the file. Is the disk full?");
}

}  // namespace taper::detail
