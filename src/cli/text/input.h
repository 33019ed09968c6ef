// Reading what the text commands take from files, pipes and standard input.
#pragma once

#include <cstdio>
#include <memory>
#include <optional>

#include "cli/text/commands.h"

namespace taper::cli {

// The path "-" is standard input.
class InputStream {
 public:
  explicit InputStream(const std::string& path);

  const std::string& name() const { return name_; }
  // Returns all that is left.
  std::string bytes();
  // Returns the next line without its end, which may be LF, CRLF or CR. It drops a byte-order mark, and
  // refuses what is not UTF-8. It reads no further than the line, so a person may be typing.
  std::optional<std::string> next_line();
  // Returns the lines that are left, without the blank ones at the end. It throws if that leaves none.
  std::vector<std::string> lines();

 private:
  void check_readable() const;

  std::string name_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> opened_;
  std::FILE* file_;
  int64_t line_number_ = 0;
  bool follows_carriage_return_ = false;
};

// The paths that a command reads its texts from: those of --file, or standard input if it has no texts at
// all.
std::vector<std::string> text_sources(const Options& options, const TextOptions& text_options);

// Returns the texts in the arguments, or else the lines of text_sources().
std::vector<std::string> read_texts(const Options& options, const TextOptions& text_options);

// Loads the command's model, which must have one of those tasks. So a wrong model is refused before any input
// is waited for.
text::Model open_text_model(const Options& options, const TextOptions& text_options, const char* job,
                            std::initializer_list<text::Task> tasks);

}  // namespace taper::cli
