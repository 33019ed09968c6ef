// Files, as the operating system offers them: status, reading, mapping, and replacing a file in one step.
//
// A function that fails throws an Error with the system's reason. The message does not name the path, so the
// caller adds that.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace taper::detail::platform {

// Identifies a file or a folder. All the paths that lead to one file give the same FileId.
struct FileId {
  uint64_t device = 0;
  uint64_t number = 0;

  auto operator<=>(const FileId&) const = default;
};

struct FileStatus {
  enum class Type : uint8_t { regular, folder, other };

  Type type = Type::other;
  FileId id;
  int64_t size = 0;
  int64_t modified_nanoseconds = 0;  // Since 1970.
};

// Throws if the system could not be given this path, which is so when the path holds a null character.
void check_path(std::string_view path);

// Follows symbolic links. Returns nothing if the path leads to no file.
std::optional<FileStatus> file_status(const std::string& path);

// Whether both paths lead to the same file, or would do so once that file is created.
bool is_same_file(const std::string& first, const std::string& second);

// Matches as a shell does, except that `*` also matches slashes and a backslash is an ordinary character.
bool matches_glob(const std::string& pattern, const std::string& text);

// An extended attribute is a short value that the file system stores beside a file's contents. Not every file
// system has them, so setting one may do nothing, and an attribute that cannot be read is empty.
std::string get_file_attribute(const std::string& path, const char* name);
void set_file_attribute(const std::string& path, const char* name, std::string_view value);

// A file that is open for reading.
class InputFile {
 public:
  // Never waits, even if the path leads to a pipe that has no writer.
  explicit InputFile(const std::string& path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  FileStatus status() const;
  // Reads `size` bytes from `offset`. Returns false if the file ends first. Threads may read at the same
  // time.
  bool read_at(int64_t offset, std::byte* data, int64_t size) const;
  // Maps the first `size` bytes. The memory is writable, but writes never reach the file. The mapping lasts
  // until the last copy of the pointer is gone, even if the file is closed before then.
  std::shared_ptr<void> map_copy_on_write(int64_t size) const;

 private:
  intptr_t handle_;
};

// A temporary file that takes the place of `path` when it is committed. This is the system's half of
// AtomicFile, whose comment gives the contract.
class ReplacementFile {
 public:
  explicit ReplacementFile(const std::string& path);
  ReplacementFile(const ReplacementFile&) = delete;
  ReplacementFile& operator=(const ReplacementFile&) = delete;
  ~ReplacementFile();

  void write(std::string_view bytes);
  // With `sync`, returns only once the new file would survive a loss of power.
  void commit(bool sync);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace taper::detail::platform
