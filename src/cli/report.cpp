#include "cli/report.h"

#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "base/file.h"
#include "base/platform/process.h"

namespace taper::cli {
namespace {

std::string label_of(std::string key) {
  for (const std::string_view unit : {"_bytes", "_ms"}) {
    if (key.ends_with(unit)) key.resize(key.size() - unit.size());
  }
  std::ranges::replace(key, '_', ' ');
  return key;
}

// Puts replace(code) in the place of each control character. Besides those of ASCII, they are U+0080 to
// U+009F, of which U+009B starts a terminal's command just as an escape does.
template <class Replace>
std::string replace_controls(std::string_view text, Replace replace) {
  std::string result;
  result.reserve(text.size());
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const bool takes_two_bytes = byte == 0xC2 && i + 1 < text.size() && (text[i + 1] & 0xE0) == 0x80;
    if (takes_two_bytes) ++i;
    if (takes_two_bytes || byte < ' ' || byte == 0x7F) {
      result += replace(text[i]);
    } else {
      result += text[i];
    }
  }
  return result;
}

}  // namespace

int run_main(detail::FunctionRef<int()> command) {
  detail::platform::exit_on_closed_pipe();
  try {
    const int status = command();
    detail::check(std::fflush(stdout) == 0 && std::ferror(stdout) == 0,
                  "cannot write the report to standard output");
    return status;
  } catch (const std::exception& error) {
    print_line(stderr, error.what());
    return kFailure;
  }
}

void print_line(std::FILE* stream, const std::string& text) {
  const auto replace = [](char c) { return c == '\n' ? "\n" : "?"; };
  std::fputs(replace_controls(text + "\n", replace).c_str(), stream);
}

void print_piece(std::string_view text) {
  const auto replace = [](char c) {
    return c == '\r' ? std::string() : std::string(1, c == '\n' || c == '\t' ? c : '?');
  };
  std::fputs(replace_controls(text, replace).c_str(), stdout);
  detail::check(std::fflush(stdout) == 0, "cannot write to standard output");
}

std::string printable_json(std::string_view json) {
  return replace_controls(json, [](char c) {
    constexpr std::string_view kDigits = "0123456789abcdef";
    return c == '\n' ? "\n" : std::string("\\u00") + kDigits[(c >> 4) & 15] + kDigits[c & 15];
  });
}

void print_json(const std::string& json) { std::puts(printable_json(json).c_str()); }

Report& Report::add(const std::string& key, std::string json, std::vector<std::string> text) {
  json_.encoded(key, std::move(json));
  // Only a field's first line has the label.
  for (size_t i = 0; i < text.size(); ++i)
    lines_.push_back(detail::format("{:<19} {}", i == 0 ? label_of(key) : "", text[i]));
  return *this;
}

Report& Report::add(const std::string& key, const std::string& value) {
  return add(key, detail::json_string(value), {value});
}

Report& Report::add(const std::string& key, const std::vector<std::string>& values) {
  return add(key, detail::json_array(values, detail::json_string),
             values.empty() ? std::vector<std::string>{"none"} : values);
}

Report& Report::add(const std::string& key, double value, const std::string& unit, double scale) {
  std::string text;
  if (!unit.empty()) {
    text = detail::show_digits(value * scale, 4) + " " + unit;
  } else if (value == std::floor(value)) {
    text = detail::show_fixed(value, 0);
  } else {
    text = detail::show_digits(value, 6);
  }
  return add(key, detail::json_number(value), {text});
}

Report& Report::add_file_size(const std::string& key, const std::string& path) {
  const int64_t size =
      detail::with_error_context(path, [&] { return detail::read_file(path, /*map=*/true).size; });
  return add(key, static_cast<double>(size), "MB", 1e-6);
}

void Report::print(bool as_json) const {
  if (as_json) return print_json(json());
  for (const std::string& line : lines_) print_line(stdout, line);
}

}  // namespace taper::cli
