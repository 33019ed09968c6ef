#include "cli/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <utility>

#include "base/check.h"
#include "formats/containers/json.h"

namespace taper::cli {

void print_line(std::FILE* stream, std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return (c < ' ' && c != '\n') || c == 0x7F; }, '?');
  std::fputs((text + "\n").c_str(), stream);
}

int exit_status(detail::FunctionRef<int()> command) {
  // A parent such as Python may have had it ignored. By default, a closed pipe ends the command quietly.
  std::signal(SIGPIPE, SIG_DFL);
  try {
    const int status = command();
    detail::check(std::fflush(stdout) == 0 && std::ferror(stdout) == 0,
                  "cannot write the report to standard output");
    return status;
  } catch (const std::exception& error) {
    print_line(stderr, error.what());
    return 1;
  }
}

std::string json_list(const std::vector<std::string>& encoded) { return "[" + detail::join(encoded) + "]"; }

Report& Report::add(const std::string& key, std::string json, std::vector<std::string> text) {
  fields_.push_back({key, std::move(json), std::move(text)});
  return *this;
}

Report& Report::add(const std::string& key, const std::string& value) {
  return add(key, detail::json_string(value), {value});
}

Report& Report::add(const std::string& key, const std::vector<std::string>& values) {
  std::vector<std::string> encoded(values.size());
  std::ranges::transform(values, encoded.begin(), detail::json_string);
  return add(key, json_list(encoded), values.empty() ? std::vector<std::string>{"none"} : values);
}

Report& Report::add(const std::string& key, double value, const std::string& unit, double scale) {
  const bool whole = value == std::floor(value);
  const std::string exact = whole ? fmt::format("{:.0f}", value) : fmt::format("{:.6g}", value);
  return add(key, exact, {unit.empty() ? exact : fmt::format("{:.4g} {}", value * scale, unit)});
}

std::string Report::json() const {
  std::vector<std::string> members;
  members.reserve(fields_.size());
  for (const Field& field : fields_) members.push_back(detail::json_string(field.key) + ": " + field.json);
  return "{" + detail::join(members) + "}";
}

void Report::print(bool as_json) const {
  if (as_json) return static_cast<void>(std::puts(json().c_str()));
  for (const Field& field : fields_) {
    std::string label = field.key;
    for (const std::string_view unit : {"_bytes", "_ms"}) {
      if (label.ends_with(unit)) label.resize(label.size() - unit.size());
    }
    std::ranges::replace(label, '_', ' ');
    for (const std::string& line : field.text)
      print_line(stdout, fmt::format("{:<19} {}", std::exchange(label, ""), line));
  }
}

}  // namespace taper::cli
