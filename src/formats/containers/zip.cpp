#include "formats/containers/zip.h"

#include <zlib.h>

#include <algorithm>

#include "base/cancel.h"
#include "base/limits.h"

namespace taper::detail {
namespace {

// An archive is its entries, each a local header and then data, followed by a directory with a central header
// for each entry, and an end record that says where the directory is. If a number does not fit the end
// record, a 64-bit end record and a locator for it stand before that. Signatures, sizes and the offsets of
// fields are those of PKWARE's APPNOTE.TXT.
constexpr std::string_view kLocal = "PK\x03\x04";
constexpr std::string_view kCentral = "PK\x01\x02";
constexpr std::string_view kEnd = "PK\x05\x06";
constexpr std::string_view kEnd64 = "PK\x06\x06";
constexpr std::string_view kLocator = "PK\x06\x07";
constexpr int64_t kLocalSize = 30;
constexpr int64_t kCentralSize = 46;
constexpr int64_t kEndSize = 22;
constexpr int64_t kEnd64Size = 56;
constexpr int64_t kLocatorSize = 20;
constexpr int64_t kMaxCommentSize = 0xFFFF;  // A comment may follow the end record.

constexpr uint32_t kSeeZip64 = 0xFFFFFFFF;  // The real number is in the extra field kZip64Field.
constexpr uint16_t kZip64Field = 1;
constexpr uint16_t kEncrypted = 1;        // A flag.
constexpr uint16_t kUtf8Names = 1 << 11;  // A flag.
constexpr uint16_t kStored = 0;           // The method of an entry that is not compressed.

// The first bytes of the "._" files in which macOS keeps a file's attributes.
constexpr std::string_view kAppleDouble("\x00\x05\x16\x07", 4);
constexpr int64_t kMaxDeflateRatio = 1032;  // Deflate cannot compress by more.
// zlib counts in 32 bits, and a cancellation is noticed only between its calls.
constexpr int64_t kChunk = int64_t{16} << 20;

// Limits a size from the file, so that adding two of them cannot overflow.
int64_t saturated(uint64_t size) { return static_cast<int64_t>(std::min(size, uint64_t{1} << 61)); }

bool has_record(const Bytes& bytes, int64_t offset, std::string_view signature, int64_t size) {
  return offset >= 0 && offset <= bytes.size - size && bytes.text().substr(offset).starts_with(signature);
}

// Returns whether `packed` is a deflate stream of exactly the size of `plain`.
bool inflate_into(const Bytes& plain, const Bytes& packed) {
  z_stream stream{};
  int status = inflateInit2(&stream, -MAX_WBITS);
  const std::unique_ptr<z_stream, int (*)(z_stream*)> ending(&stream, inflateEnd);
  Bytef nothing = 0;  // zlib refuses a null output, even an empty one.
  stream.next_in = reinterpret_cast<Bytef*>(packed.data);
  stream.next_out = plain.size > 0 ? reinterpret_cast<Bytef*>(plain.data) : &nothing;
  while (status == Z_OK) {
    stop_if_cancelled();
    stream.avail_in = std::min<int64_t>(packed.size - stream.total_in, kChunk);
    stream.avail_out = std::min<int64_t>(plain.size - stream.total_out, kChunk);
    status = inflate(&stream, Z_NO_FLUSH);
  }
  if (status == Z_MEM_ERROR) throw std::bad_alloc();
  return status == Z_STREAM_END && std::cmp_equal(stream.total_out, plain.size);
}

// Returns the numbers as little-endian fields, each as wide as its type.
template <class... Numbers>
std::string fields(Numbers... numbers) {
  std::string text;
  (text.append(reinterpret_cast<const char*>(&numbers), sizeof numbers), ...);
  return text;
}

template <class T>
T capped(uint64_t number) {
  return static_cast<T>(std::min<uint64_t>(number, std::numeric_limits<T>::max()));
}

}  // namespace

void check_has_checksums(bool has_them) {
  check(has_them, "the file has no checksums, so it cannot be verified");
}

ZipReader::ZipReader(Bytes bytes) : bytes_(std::move(bytes)) {
  read_directory(find_directory());
  std::erase_if(entries_, [&](const auto& entry) { return is_desktop_file(entry.first); });
}

Bytes ZipReader::find_directory() const {
  const int64_t earliest = std::max<int64_t>(bytes_.size - kEndSize - kMaxCommentSize, 0);
  int64_t end = bytes_.size - kEndSize;
  while (end >= earliest && !has_record(bytes_, end, kEnd, kEndSize)) --end;
  const auto expect_whole = [](bool ok) {
    check(ok,
          "this starts as a zip archive but has no directory at its end, so it was probably cut short. Copy "
          "or download it again");
  };
  expect_whole(end >= earliest);
  int64_t size = bytes_.number<uint32_t>(end + 12);
  int64_t offset = bytes_.number<uint32_t>(end + 16);
  if (has_record(bytes_, end - kLocatorSize, kLocator, kLocatorSize)) {
    end = saturated(bytes_.number<uint64_t>(end - kLocatorSize + 8));
    expect_whole(has_record(bytes_, end, kEnd64, kEnd64Size));
    check_limit(Limit::entries, saturated(bytes_.number<uint64_t>(end + 32)),
                "the archive has more than {} entries");
    size = saturated(bytes_.number<uint64_t>(end + 40));
    offset = saturated(bytes_.number<uint64_t>(end + 48));
  }
  // A download that broke off just after a nested archive ends in that archive's end record.
  expect_whole(offset + size <= end && (size == 0 || has_record(bytes_, offset, kCentral, kCentralSize)));
  return bytes_.slice(offset, size);
}

// Each extra field is an id, a length and data. The zip64 field holds 64 bits for each number that the
// header marks with kSeeZip64.
void ZipReader::read_zip64_sizes(const Bytes& extra_fields, Entry& entry) {
  for (int64_t field = 0; field + 4 <= extra_fields.size;
       field += 4 + extra_fields.number<uint16_t>(field + 2)) {
    if (extra_fields.number<uint16_t>(field) != kZip64Field) continue;
    int64_t next = field + 4;
    for (int64_t* value : {&entry.size, &entry.compressed_size, &entry.offset}) {
      if (*value != kSeeZip64 || next + 8 > extra_fields.size) continue;
      *value = saturated(extra_fields.number<uint64_t>(next));
      next += 8;
    }
  }
}

// The loop goes by the directory's size, as some writers' count of entries wraps around at 65,536.
void ZipReader::read_directory(const Bytes& directory) {
  int64_t compressed_total = 0;
  int64_t inflated_total = 0;
  int64_t at = 0;
  for (int64_t index = 0; at < directory.size; ++index) {
    check_limit(Limit::entries, index + 1, "the archive has more than {} entries");
    const auto expect_sound = [&](bool ok) {
      check(ok, "the archive's directory is damaged at entry {}. Copy or download the file again", index);
    };
    expect_sound(has_record(directory, at, kCentral, kCentralSize));
    const auto u16 = [&](int64_t offset) { return directory.number<uint16_t>(at + offset); };
    const auto u32 = [&](int64_t offset) { return directory.number<uint32_t>(at + offset); };
    Entry entry{.index = index,
                .offset = u32(42),
                .compressed_size = u32(20),
                .size = u32(24),
                .checksum = u32(16),
                .flags = u16(8),
                .method = u16(10)};
    const int64_t name_size = u16(28);
    const int64_t extra_size = u16(30);
    const int64_t comment_size = u16(32);
    const int64_t name_start = at + kCentralSize;
    expect_sound(name_start + name_size + extra_size <= directory.size);
    read_zip64_sizes(directory.slice(name_start + name_size, extra_size), entry);

    // Entries that overlap would let a small file hold its bytes many times.
    compressed_total += entry.compressed_size;
    expect_sound(compressed_total <= bytes_.size);
    if (entry.method != kStored) inflated_total = saturated(inflated_total + entry.size);
    check_limit(Limit::unpacked_bytes, inflated_total, "the archive unpacks to more than {} bytes");

    std::string path(directory.text().substr(name_start, name_size));
    std::ranges::replace(path, '\\', '/');  // Some Windows tools write backslashes.
    if (!path.ends_with('/')) entries_[path] = entry;
    at = name_start + name_size + extra_size + comment_size;
  }
}

// A tensor or an extra file may also have a name that begins with "._", so the contents decide for such a
// name.
bool ZipReader::is_desktop_file(const std::string& name) {
  const std::string_view file = std::string_view(name).substr(name.rfind('/') + 1);
  return name.starts_with("__MACOSX/") || file == ".DS_Store" || file == "Thumbs.db" ||
         file == "desktop.ini" ||
         (file.starts_with("._") && read_entry(name, false).text().starts_with(kAppleDouble));
}

bool ZipReader::enter_folder_of(std::string_view marker) {
  std::vector<std::string> folders;
  for (const auto& [name, entry] : entries_) {
    if (!name.ends_with(marker)) continue;
    const std::string folder = name.substr(0, name.size() - marker.size());
    if (folder.empty() || folder.ends_with('/')) folders.push_back(folder);
  }
  if (folders.empty()) return false;
  folder_ = std::ranges::min(folders, {}, &std::string::size);
  for (const std::string& other : folders) {
    check(other.starts_with(folder_),
          "the archive holds several saved files, in '{}' and '{}'. Zip one alone", folder_, other);
  }
  return true;
}

std::vector<std::string> ZipReader::names() const {
  std::map<uint64_t, std::string> ordered;
  for (const auto& [name, entry] : entries_) {
    if (name.starts_with(folder_)) ordered[entry.index] = name.substr(folder_.size());
  }
  std::vector<std::string> result;
  result.reserve(ordered.size());
  for (auto& [index, name] : ordered) result.push_back(std::move(name));
  return result;
}

Bytes ZipReader::read_entry(const std::string& name, bool verify) {
  const auto found = entries_.find(folder_ + name);
  check(found != entries_.end(), "the archive has no entry '{}'", name);
  const auto& [index, offset, compressed_size, size, checksum, flags, method] = found->second;
  const auto expect_sound = [&](bool ok, const char* sign = "") {
    check(ok, "the archive's entry '{}' is damaged{}. Copy or download the file again", name, sign);
  };
  check((flags & kEncrypted) == 0,
        "the archive's entry '{}' is encrypted. Unpack the archive, and zip it with no password", name);
  check(
      method == kStored || method == Z_DEFLATED,
      "the archive's entry '{}' is compressed by a method other than deflate. Unpack the archive, and zip it "
      "again with `zip -r`",
      name);
  expect_sound(has_record(bytes_, offset, kLocal, kLocalSize));
  expect_sound(method == kStored ? size == compressed_size : size / kMaxDeflateRatio <= compressed_size);
  const int64_t name_size = bytes_.number<uint16_t>(offset + 26);
  const int64_t extra_size = bytes_.number<uint16_t>(offset + 28);
  Bytes data = bytes_.slice(offset + kLocalSize + name_size + extra_size, compressed_size);
  if (method != kStored) {
    const Bytes packed = std::exchange(data, Bytes::allocate(size));
    expect_sound(inflate_into(data, packed));
  }
  if ((verify || method != kStored) && data.checksum() != checksum) {
    expect_sound(checksum == 0, ": it does not match its checksum");
    lacks_checksums_ = true;  // A writer that computes no checksums puts 0.
  }
  return data;
}

void ZipWriter::add(const std::string& name, std::initializer_list<std::string_view> parts) {
  check(name.size() <= 0xFFFF && name.find('\0') == std::string::npos,
        "a name is too long for a zip archive, or holds a null character");
  uint64_t size = 0;
  uint32_t checksum = 0;
  for (const std::string_view part : parts) {
    size += part.size();
    checksum = checksum_of(part, checksum);
  }
  const bool is_large = size >= kSeeZip64 || written_ >= kSeeZip64;
  const auto version = static_cast<uint16_t>(is_large ? 45 : 20);  // Of the format: 4.5 has zip64.
  const auto as_32_bits = [&](uint64_t value) { return is_large ? kSeeZip64 : static_cast<uint32_t>(value); };
  constexpr uint32_t kDate = 0x00210000;  // 1980-01-01, so that equal tensors give equal files.
  // The local header and the central one both have these fields.
  const std::string shared = fields(version, kUtf8Names, kStored, kDate, checksum, as_32_bits(size),
                                    as_32_bits(size), capped<uint16_t>(name.size()));

  std::string extra = is_large ? fields(kZip64Field, uint16_t{24}, size, size, written_) : "";
  directory_.append(kCentral).append(fields(version) + shared + fields(capped<uint16_t>(extra.size())));
  directory_.append(10, '\0');  // The comment's length, the disk and the attributes.
  directory_.append(fields(as_32_bits(written_)) + name + extra);

  extra = is_large ? fields(kZip64Field, uint16_t{16}, size, size) : "";
  const auto padding = static_cast<uint16_t>(-(written_ + kLocalSize + name.size() + extra.size() + 4) % 64);
  extra.append("FB" + fields(padding)).append(padding, '\0');  // The field that PyTorch pads with.
  const std::string header =
      std::string(kLocal) + shared + fields(capped<uint16_t>(extra.size())) + name + extra;
  file_.write(header);
  for (const std::string_view part : parts) file_.write(part);
  written_ += header.size() + size;
  ++count_;
}

void ZipWriter::finish() {
  const uint64_t size = directory_.size();
  if (count_ >= 0xFFFF || written_ + size >= kSeeZip64) {
    directory_.append(kEnd64).append(fields(uint64_t{kEnd64Size - 12}, uint16_t{45}, uint16_t{45},
                                            uint64_t{0}, count_, count_, size, written_));
    directory_.append(kLocator).append(fields(uint32_t{0}, written_ + size, uint32_t{1}));
  }
  const auto count = capped<uint16_t>(count_);
  directory_.append(kEnd).append(
      fields(uint32_t{0}, count, count, capped<uint32_t>(size), capped<uint32_t>(written_), uint16_t{0}));
  file_.write(directory_);
}

}  // namespace taper::detail
