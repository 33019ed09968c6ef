#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <random>
#include <system_error>

#include "base/memory.h"

namespace taper::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "the file formats are read as little-endian");

void check_system(bool ok, const char* action) {
  if (!ok && errno == ENOMEM) throw std::bad_alloc();
  if (!ok) fail("cannot {} the file: {}", action, std::generic_category().message(errno));
}

struct Descriptor {
  int fd;
  ~Descriptor() {
    if (fd >= 0) close(fd);
  }
};

}  // namespace

Bytes Bytes::allocate(int64_t size) {
  auto buffer = std::make_shared<Buffer>(size);
  return {buffer->data(), size, buffer};
}

Bytes Bytes::slice(int64_t offset, int64_t length) const {
  check(offset >= 0 && length >= 0 && offset <= size && length <= size - offset,
        "the data ends after {} bytes, but {} bytes are expected at offset {}. Was the file cut short?", size,
        length, offset);
  return {data + offset, length, owner, mapped};
}

Bytes read_file(const std::string& path, bool map) {
  check(path.find('\0') == std::string::npos, "the path holds a null character");
  const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};  // A FIFO must not block.
  struct stat status{};
  check_system(file.fd >= 0 && fstat(file.fd, &status) == 0, "open");
  check(!S_ISDIR(status.st_mode),
        "this is a folder, not a file. Name a file in it, or if it is an unpacked archive, zip it again");
  check(S_ISREG(status.st_mode), "this is a pipe or a device, not a regular file");
  const int64_t size = status.st_size;
  check(size > 0, "the file is empty");
  if (map) {
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.fd, 0);
    check_system(data != MAP_FAILED, "map");
    return {static_cast<std::byte*>(data), size,
            std::shared_ptr<void>(data, [size](void* p) { munmap(p, size); }), true};
  }
  Bytes bytes = Bytes::allocate(size);
  for (int64_t done = 0; done < size;) {
    const ssize_t count = read(file.fd, bytes.data + done, size - done);
    if (count < 0 && errno == EINTR) continue;
    check_system(count >= 0, "read");
    check(count > 0, "the file shrank while it was being read");
    done += count;
  }
  return bytes;
}

void drop_mapped_pages(std::byte* data, int64_t size) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const auto lead = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % page);
  if (size - lead >= page) madvise(data + lead, (size - lead) / page * page, MADV_DONTNEED);
}

AtomicFile::AtomicFile(const std::string& path) : path_(path) {
  check(path.find('\0') == std::string::npos, "the path holds a null character");
  struct stat old{};
  const bool exists = stat(path.c_str(), &old) == 0;
  check(!exists || S_ISREG(old.st_mode), "cannot write here: this is not a regular file");
  if (char real[PATH_MAX]; exists && realpath(path.c_str(), real)) path_ = real;  // Keep a symbolic link.
  temporary_ = format("{}.taper-{}.tmp", path_.substr(0, path_.rfind('/') + 1), std::random_device()());
  stream_ = std::fopen(temporary_.c_str(), "wbxe");
  check_system(stream_ != nullptr, "create");
  if (exists) fchmod(fileno(stream_), old.st_mode & 0777);
}

AtomicFile::~AtomicFile() {
  std::fclose(stream_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  check_system(bytes.empty() || std::fwrite(bytes.data(), 1, bytes.size(), stream_) == bytes.size(), "write");
}

Bytes AtomicFile::written() const {
  check(std::fflush(stream_) == 0, "cannot write: {}", std::strerror(errno));
  return read_file(temporary_, false);
}

void AtomicFile::commit() {
  check_system(std::fflush(stream_) == 0 && std::ferror(stream_) == 0 && fsync(fileno(stream_)) == 0,
               "write");
  check_system(std::rename(temporary_.c_str(), path_.c_str()) == 0, "replace");
  temporary_.clear();
}

}  // namespace taper::detail
