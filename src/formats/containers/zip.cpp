#include "formats/containers/zip.h"

#include <zlib.h>

#include <algorithm>

#include "base/cancel.h"
#include "base/limits.h"

namespace taper::detail {
namespace {

// The records, with their sizes, as PKWARE's APPNOTE.TXT gives them.
constexpr std::string_view kLocal = "PK\x03\x04", kCentral = "PK\x01\x02", kEnd = "PK\x05\x06",
                           kEnd64 = "PK\x06\x06", kLocator = "PK\x06\x07";
constexpr int64_t kLocalSize = 30, kCentralSize = 46, kEndSize = 22, kEnd64Size = 56, kLocatorSize = 20;
constexpr uint32_t kSeeZip64 = 0xFFFFFFFF;
constexpr uint16_t kZip64Field = 1, kEncrypted = 1, kUtf8Names = 1 << 11, kStored = 0;

constexpr std::string_view kAppleDouble("\x00\x05\x16\x07", 4);
constexpr int64_t kMaxDeflateRatio = 1032;  // The format's own limit.
constexpr int64_t kChunk = int64_t{16} << 20;

// So that two of them can be added.
int64_t saturated(uint64_t size) { return static_cast<int64_t>(std::min(size, uint64_t{1} << 61)); }

bool has_record(const Bytes& bytes, int64_t offset, std::string_view signature, int64_t size) {
  return offset >= 0 && offset <= bytes.size - size && bytes.text().substr(offset).starts_with(signature);
}

// Whether `packed` held exactly that many bytes.
bool inflate_into(const Bytes& plain, const Bytes& packed) {
  z_stream stream{};
  int status = inflateInit2(&stream, -MAX_WBITS);
  const std::unique_ptr<z_stream, int (*)(z_stream*)> ending(&stream, inflateEnd);
  Bytef nothing = 0;  // It refuses a null pointer.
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

// Numbers of as many bytes as their types have.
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
  std::erase_if(entries_, [&](const auto& entry) { return is_stray(entry.first); });
}

Bytes ZipReader::find_directory() const {
  const int64_t earliest =
      std::max<int64_t>(bytes_.size - kEndSize - 0xFFFF, 0);  // A comment may follow the end.
  int64_t end = bytes_.size - kEndSize;
  while (end >= earliest && !has_record(bytes_, end, kEnd, kEndSize)) --end;
  const auto is_whole = [](bool ok) {
    check(ok,
          "this starts as a zip archive but has no directory at its end, so it was probably cut short. Copy "
          "or download it again");
  };
  is_whole(end >= earliest);
  int64_t size = bytes_.number<uint32_t>(end + 12);
  int64_t offset = bytes_.number<uint32_t>(end + 16);
  if (has_record(bytes_, end - kLocatorSize, kLocator, kLocatorSize)) {
    end = saturated(bytes_.number<uint64_t>(end - kLocatorSize + 8));
    is_whole(has_record(bytes_, end, kEnd64, kEnd64Size));
    check_limit(Limit::entries, saturated(bytes_.number<uint64_t>(end + 32)),
                "the archive has more than {} entries");
    size = saturated(bytes_.number<uint64_t>(end + 40));
    offset = saturated(bytes_.number<uint64_t>(end + 48));
  }
  // A download that broke off just after an archive inside this one has that one's end.
  is_whole(offset + size <= end && (size == 0 || has_record(bytes_, offset, kCentral, kCentralSize)));
  return bytes_.slice(offset, size);
}

// It goes by the directory's size, as some writers cannot count past 65,535.
void ZipReader::read_directory(const Bytes& directory) {
  int64_t packed = 0;
  int64_t unpacked = 0;
  for (int64_t at = 0, number = 0; at < directory.size; ++number) {
    check_limit(Limit::entries, number + 1, "the archive has more than {} entries");
    const auto is_sound = [&](bool ok) {
      check(ok, "the archive's directory is damaged at entry {}. Copy or download the file again", number);
    };
    is_sound(has_record(directory, at, kCentral, kCentralSize));
    const auto u16 = [&](int64_t offset) { return directory.number<uint16_t>(at + offset); };
    const auto u32 = [&](int64_t offset) { return directory.number<uint32_t>(at + offset); };
    Entry entry{number, u32(42), u32(20), u32(24), u32(16), u16(8), u16(10)};
    const int64_t name_end = kCentralSize + u16(28);
    const int64_t fields_end = name_end + u16(30);
    is_sound(at + fields_end <= directory.size);
    for (int64_t field = name_end; field + 4 <= fields_end; field += 4 + u16(field + 2)) {
      for (int64_t next = field + 4; int64_t* value : {&entry.size, &entry.packed_size, &entry.offset}) {
        if (u16(field) != kZip64Field || *value != kSeeZip64 || next + 8 > fields_end) continue;
        *value = saturated(directory.number<uint64_t>(at + next));
        next += 8;
      }
    }
    is_sound((packed += entry.packed_size) <=
             bytes_.size);  // Entries that overlap would let a small file hold its bytes many times.
    if (entry.method != kStored) unpacked = saturated(unpacked + entry.size);
    check_limit(Limit::unpacked_bytes, unpacked, "the archive unpacks to more than {} bytes");
    std::string path(directory.text().substr(at + kCentralSize, u16(28)));
    std::ranges::replace(path, '\\', '/');  // As some Windows tools write it.
    if (!path.ends_with('/')) entries_[path] = entry;
    at += fields_end + u16(32);
  }
}

// A tensor or an extra file may also have a name that begins with "._", so those go by their contents.
bool ZipReader::is_stray(const std::string& name) {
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
    if (name.starts_with(folder_)) ordered[entry.number] = name.substr(folder_.size());
  }
  std::vector<std::string> result;
  result.reserve(ordered.size());
  for (auto& [number, name] : ordered) result.push_back(std::move(name));
  return result;
}

Bytes ZipReader::read_entry(const std::string& name, bool verify) {
  const auto found = entries_.find(folder_ + name);
  check(found != entries_.end(), "the archive has no entry '{}'", name);
  const auto& [number, offset, packed_size, size, checksum, flags, method] = found->second;
  const auto is_sound = [&](bool ok, const char* sign = "") {
    check(ok, "the archive's entry '{}' is damaged{}. Copy or download the file again", name, sign);
  };
  check((flags & kEncrypted) == 0,
        "the archive's entry '{}' is encrypted. Unpack the archive, and zip it with no password", name);
  check(
      method == kStored || method == Z_DEFLATED,
      "the archive's entry '{}' is compressed by a method other than deflate. Unpack the archive, and zip it "
      "again with `zip -r`",
      name);
  is_sound(has_record(bytes_, offset, kLocal, kLocalSize) &&
           (method == kStored ? size == packed_size : size / kMaxDeflateRatio <= packed_size));
  Bytes data = bytes_.slice(
      offset + kLocalSize + bytes_.number<uint16_t>(offset + 26) + bytes_.number<uint16_t>(offset + 28),
      packed_size);
  if (method != kStored) {
    const Bytes packed = std::exchange(data, Bytes::allocate(size));
    is_sound(inflate_into(data, packed));
  }
  if ((verify || method != kStored) && data.checksum() != checksum) {
    is_sound(checksum == 0, ": it does not match its checksum");
    lacks_checksums_ = true;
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
  const auto version = static_cast<uint16_t>(is_large ? 45 : 20);
  const auto narrowed = [&](uint64_t value) { return is_large ? kSeeZip64 : static_cast<uint32_t>(value); };
  constexpr uint32_t kDate = 0x00210000;  // 1980-01-01, so that equal tensors give equal files.
  const std::string shared = fields(version, kUtf8Names, kStored, kDate, checksum, narrowed(size),
                                    narrowed(size), capped<uint16_t>(name.size()));

  std::string extra = is_large ? fields(kZip64Field, uint16_t{24}, size, size, written_) : "";
  directory_.append(kCentral).append(fields(version) + shared + fields(capped<uint16_t>(extra.size())));
  directory_.append(10, '\0').append(fields(narrowed(written_)) + name + extra);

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
