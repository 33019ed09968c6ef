// A store in an append-only file. Each line is a key, a space, the value in hexadecimal, and a full stop. The
// full stop marks the line as complete.
#include <fcntl.h>
#include <unistd.h>

#include <charconv>
#include <map>
#include <thread>

#include "base/cancel.h"
#include "base/platform/file_descriptor_posix.h"
#include "distributed/rendezvous/stores.h"

namespace taper::detail::cluster {
namespace {

using platform::FileDescriptor;

constexpr std::string_view kFirstLine = "taper rendezvous 1\n";

class FileStore : public PolledStore {
 public:
  explicit FileStore(std::string path) : path_(std::move(path)) {
    own_address = host_address();
    server_address = own_address;
    const FileDescriptor file = open_locked();
    std::string start(kFirstLine.size(), '\0');
    const ssize_t count = pread(file.get(), start.data(), start.size(), 0);
    if (count == 0) append(file, kFirstLine);
    check(count == 0 || start == kFirstLine,
          "{}: this file holds something else, not a rendezvous. Name an empty or a new file", path_);
  }

  void set(const std::string& key, const std::string& value) override {
    std::string line = "\n" + key + " ";  // A writer that was killed may have left half a line.
    constexpr std::string_view kDigits = "0123456789abcdef";
    for (const unsigned char byte : value) line += {kDigits[byte >> 4], kDigits[byte & 15]};
    append(open_locked(), line + ".\n");
  }

  std::optional<std::string> find(const std::string& key) override {
    const FileDescriptor file = open_locked();
    parse_lines(read_new_text(file));
    return values_.contains(key) ? std::optional(values_[key]) : std::nullopt;
  }

 private:
  // Returns the text that has been appended since the last call.
  std::string read_new_text(const FileDescriptor& file) {
    std::string text;
    std::array<char, 4096> block;
    while (true) {
      const ssize_t count = pread(file.get(), block.data(), block.size(), bytes_read_);
      if (count <= 0) return text;
      text.append(block.data(), count);
      bytes_read_ += count;
    }
  }

  // Adds the complete lines to `values_`.
  void parse_lines(const std::string& text) {
    size_t start = 0;
    for (size_t end = text.find('\n'); end != std::string::npos;
         start = end + 1, end = text.find('\n', start)) {
      const size_t space = text.find(' ', start);
      if (space >= end || text[end - 1] != '.') continue;
      std::string value;
      for (size_t at = space + 1; at + 2 < end; at += 2) {
        int byte = 0;
        std::from_chars(&text[at], &text[at + 2], byte, 16);
        value += static_cast<char>(byte);
      }
      values_[text.substr(start, space - start)] = value;
    }
  }

  // Opens and locks the file. Doing so for each access also makes NFS show the writes of other hosts.
  FileDescriptor open_locked() const {
    FileDescriptor file(open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
    flock whole{};
    whole.l_type = F_WRLCK;
    bool is_locked = false;
    const auto try_lock = [&] {
      is_locked = fcntl(file.get(), F_SETLK, &whole) == 0;
      return is_locked || (errno != EAGAIN && errno != EACCES);
    };
    if (file.is_open()) poll_until(Clock::now() + std::chrono::seconds(30), try_lock);
    check(is_locked, "{}: cannot open and lock the file: {}", path_, std::strerror(errno));
    return file;
  }

  void append(const FileDescriptor& file, std::string_view text) const {
    errno = ENOSPC;  // A short write does not set errno, and means that the disk is full.
    check(write(file.get(), text.data(), text.size()) == std::ssize(text), "{}: cannot write: {}", path_,
          std::strerror(errno));
  }

  std::string path_;
  off_t bytes_read_ = 0;
  std::map<std::string, std::string> values_;
};

}  // namespace

bool poll_until(Clock::time_point deadline, FunctionRef<bool()> is_done) {
  for (const auto start = Clock::now(); !is_done();) {
    const auto now = Clock::now();
    if (now >= deadline) return false;
    stop_if_cancelled();
    std::this_thread::sleep_for(
        std::clamp<Clock::duration>((now - start) / 8, std::chrono::microseconds(200), Milliseconds(50)));
  }
  return true;
}

std::string PolledStore::get(const std::string& key, Milliseconds timeout) {
  std::optional<std::string> value;
  const auto try_find = [&] {
    value = find(key);
    return value.has_value();
  };
  check(poll_until(Clock::now() + timeout, try_find),
        "a rank did not publish its address, under the key '{}', within the time-out", key);
  return *value;
}

std::shared_ptr<PolledStore> open_file_store(const std::string& path) {
  return std::make_shared<FileStore>(path);
}

}  // namespace taper::detail::cluster
