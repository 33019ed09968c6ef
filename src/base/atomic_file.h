// Writing a file so that it appears whole or not at all.
#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>
#include <string_view>

namespace taper::detail {

// Where a format's writer puts its bytes.
class ByteSink {
 public:
  ByteSink() = default;
  ByteSink(const ByteSink&) = delete;
  ByteSink& operator=(const ByteSink&) = delete;
  virtual ~ByteSink() = default;

  virtual void write(std::string_view bytes) = 0;
};

struct MemorySink final : ByteSink {
  void write(std::string_view bytes) override { text += bytes; }

  std::string text;
};

// Writes a temporary file, which takes the place of `path` on commit(). Without that call the old file stays
// as it was. It writes through symbolic links, keeps the old file's owner and permissions, and refuses a file
// that may not be written.
//
// The temporary file has no name until it is whole, so a killed process leaves nothing. On a file system
// without such files it has a hidden name, and the next writer of the same path removes what was left.
class AtomicFile final : public ByteSink {
 public:
  enum class Sync : uint8_t { no, yes };

  explicit AtomicFile(const std::string& path);
  ~AtomicFile() override;

  void write(std::string_view bytes) override;
  const std::string& path() const { return path_; }
  // With Sync::yes it returns once the file would survive a loss of power.
  void commit(Sync sync = Sync::yes);

 private:
  struct Closer {
    void operator()(std::FILE* stream) const { std::fclose(stream); }
  };

  int create_temporary(unsigned mode);
  void name_temporary();
  void overwrite_target(Sync sync);

  std::string path_, target_;  // As given, and after its links.
  std::string temporary_;      // Empty while that file has no name.
  std::unique_ptr<std::FILE, Closer> stream_;
  bool may_rename_ = true;
};

}  // namespace taper::detail
