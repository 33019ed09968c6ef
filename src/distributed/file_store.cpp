// A store in a file that only grows. Each line is a key, a space, its value in hexadecimal, and a full stop.
#include <fcntl.h>
#include <unistd.h>

#include <charconv>
#include <map>
#include <thread>

#include "base/cancel.h"
#include "base/platform/file_descriptor_posix.h"
#include "distributed/stores.h"

namespace taper::detail::cluster {
namespace {

using platform::FileDescriptor;

constexpr std::string_view kFirstLine = "taper rendezvous 1\n";

class FileStore : public PolledStore {
 public:
  explicit FileStore(std::string path) : path_(std::move(path)) {
    own_address = server_address = host_address();
    const FileDescriptor file = locked();
    std::string start(kFirstLine.size(), '\0');
    const ssize_t count = pread(file.get(), start.data(), start.size(), 0);
    if (count == 0) append(file, kFirstLine);
    check(count == 0 || start == kFirstLine, "{}: this file holds something else. Name an empty or a new one",
          path_);
  }

  void set(const std::string& key, const std::string& value) override {
    std::string line = "\n" + key + " ";  // A writer that was killed may have left half a line.
    for (const unsigned char byte : value)
      line += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
    append(locked(), line + ".\n");
  }

  std::optional<std::string> find(const std::string& key) override {
    const FileDescriptor file = locked();
    std::string text;
    std::array<char, 4096> block;
    for (ssize_t count = 0; (count = pread(file.get(), block.data(), block.size(), read_)) > 0;
         read_ += count)
      text.append(block.data(), count);
    for (size_t start = 0, end = 0; (end = text.find('\n', start)) != std::string::npos; start = end + 1) {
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
    return values_.contains(key) ? std::optional(values_[key]) : std::nullopt;
  }

 private:
  // Opening and locking are also what makes NFS show other hosts' writes.
  FileDescriptor locked() const {
    FileDescriptor file(open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
    flock whole{};
    whole.l_type = F_WRLCK;
    bool is_locked = false;
    const auto try_lock = [&] {
      return (is_locked = fcntl(file.get(), F_SETLK, &whole) == 0) || (errno != EAGAIN && errno != EACCES);
    };
    if (file.is_open()) poll_until(Clock::now() + std::chrono::seconds(30), try_lock);
    check(is_locked, "{}: cannot open and lock the file: {}", path_, std::strerror(errno));
    return file;
  }

  void append(const FileDescriptor& file, std::string_view text) const {
    errno = ENOSPC;  // What a short write means.
    check(write(file.get(), text.data(), text.size()) == std::ssize(text), "{}: cannot write: {}", path_,
          std::strerror(errno));
  }

  std::string path_;
  off_t read_ = 0;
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
  check(poll_until(Clock::now() + timeout, [&] { return (value = find(key)).has_value(); }),
        "a rank has not given its address, as '{}', within the time-out", key);
  return *value;
}

std::shared_ptr<PolledStore> open_file_store(const std::string& path) {
  return std::make_shared<FileStore>(path);
}

}  // namespace taper::detail::cluster
