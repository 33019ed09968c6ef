// Writing a file so that it appears whole or not at all.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/platform/files.h"

namespace taper::detail {

// The destination of the bytes that a format's writer produces.
class ByteSink {
 public:
  ByteSink() = default;
  ByteSink(const ByteSink&) = delete;
  ByteSink& operator=(const ByteSink&) = delete;
  virtual ~ByteSink() = default;

  virtual void write(std::string_view bytes) = 0;
};

// Collects the bytes in a string.
struct MemorySink final : ByteSink {
  void write(std::string_view bytes) override { text += bytes; }

  std::string text;
};

// Writes a temporary file, which takes the place of `path` on commit(). Without that call, the old file stays
// as it was. An AtomicFile writes through symbolic links and keeps the old file's owner and permissions. Its
// constructor throws if the old file may not be written.
//
// The temporary file has no name until it is complete, so a killed process leaves nothing behind. On a file
// system without unnamed files it has a hidden name, and the next writer of the same path removes what was
// left.
class AtomicFile final : public ByteSink {
 public:
  enum class Sync : uint8_t { no, yes };

  explicit AtomicFile(const std::string& path) : path_(path), file_(path) {}

  void write(std::string_view bytes) override;
  const std::string& path() const { return path_; }
  // With Sync::yes, returns only once the file would survive a loss of power.
  void commit(Sync sync = Sync::yes);

 private:
  std::string path_;
  platform::ReplacementFile file_;
};

// Writes a whole file through an AtomicFile. The message of an error starts with the path.
void write_file_atomically(const std::string& path, std::string_view contents);

}  // namespace taper::detail
