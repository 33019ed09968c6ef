#include "cli/text/input.h"

#include <array>
#include <cerrno>
#include <cstring>

#include "base/platform/console.h"
#include "base/text.h"
#include "cli/report.h"
#include "text/model_parts.h"

namespace taper::cli {

using namespace detail;

InputStream::InputStream(const std::string& path)
    : name_(path == "-" ? "standard input" : path),
      opened_(path == "-" ? nullptr : std::fopen(path.c_str(), "rb"), std::fclose),
      file_(path == "-" ? stdin : opened_.get()) {
  if (!file_) fail("{}: {}", name_, std::string(std::strerror(errno)));
}

void InputStream::check_readable() const {
  if (std::ferror(file_) != 0) fail("{}: {}", name_, std::string(std::strerror(errno)));
}

std::string InputStream::bytes() {
  std::string all;
  std::array<char, 1 << 16> block;
  while (const size_t count = std::fread(block.data(), 1, block.size(), file_))
    all.append(block.data(), count);
  check_readable();
  return all;
}

std::optional<std::string> InputStream::next_line() {
  int c = std::getc(file_);
  if (follows_carriage_return_ && c == '\n') c = std::getc(file_);
  std::string line;
  for (; c != EOF && c != '\n' && c != '\r' && c != '\0'; c = std::getc(file_)) line += static_cast<char>(c);
  check_readable();
  follows_carriage_return_ = c == '\r';
  ++line_number_;
  if (line_number_ == 1) line = std::string(without_byte_order_mark(line));
  check(to_valid_utf8(line) == line, "{}: line {} is not text in UTF-8. Save the file as UTF-8", name_,
        line_number_);
  check(c != '\0', "{}: line {} has a null byte, as UTF-16 and binary files do. Save the file as UTF-8",
        name_, line_number_);
  if (c == EOF && line.empty()) return std::nullopt;
  return line;
}

std::vector<std::string> InputStream::lines() {
  std::vector<std::string> all;
  while (std::optional<std::string> line = next_line()) all.push_back(std::move(*line));
  while (!all.empty() && all.back().find_first_not_of(" \t") == std::string::npos) all.pop_back();
  check(!all.empty(), "{} has no text", name_);
  return all;
}

std::vector<std::string> text_sources(const Options& options, const TextOptions& text_options) {
  if (!text_options.texts.empty() || !options.inputs.empty()) return options.inputs;
  if (platform::is_stdin_terminal()) print_line(stderr, "Reading standard input. Ctrl-D ends it.");
  return {"-"};
}

std::vector<std::string> read_texts(const Options& options, const TextOptions& text_options) {
  std::vector<std::string> texts = text_options.texts;
  for (const std::string& path : text_sources(options, text_options)) {
    std::vector<std::string> lines = InputStream(path).lines();
    std::ranges::move(lines, std::back_inserter(texts));
  }
  return texts;
}

text::Model open_text_model(const Options& options, const TextOptions& text_options, const char* job,
                            std::initializer_list<text::Task> tasks) {
  text::Model model = text::load(options.path, options.load, text_options.model);
  model.parts_().check_task(job, tasks);
  return model;
}

}  // namespace taper::cli
