// What the commands print: single lines, and reports that are either aligned text or one JSON object.
#pragma once

#include <cstdio>
#include <string>
#include <vector>

#include "base/function_ref.h"
#include "formats/containers/json_writer.h"

namespace taper::cli {

// The exit statuses other than 0.
inline constexpr int kFailure = 1;
inline constexpr int kWrongUsage = 2;

// The body of a main() function. It returns the status that `command` returns. If that throws, it prints the
// error and returns kFailure.
int run_main(detail::FunctionRef<int()> command);

// Replaces control characters with '?', so that a name from a file cannot steer the terminal.
void print_line(std::FILE* stream, const std::string& text);
// Prints a piece of a model's text to standard output at once. It keeps tabs, drops carriage returns, and
// replaces other control characters as print_line() does. `text` must not end inside a character.
void print_piece(std::string_view text);
// Returns encoded JSON with an escape for each control character, also for those that JSON allows in a
// string.
std::string printable_json(std::string_view json);
// Prints encoded JSON and a line break to standard output.
void print_json(const std::string& json);

// A list of fields. In the text, a field's label is its key with spaces for underscores and without a unit.
class Report {
 public:
  // `json` is the value in encoded form, and `text` is its lines. A field with no lines appears only in JSON.
  Report& add(const std::string& key, std::string json, std::vector<std::string> text);
  Report& add(const std::string& key, const std::string& value);
  Report& add(const std::string& key, const std::vector<std::string>& values);
  // The JSON has `value` itself. With a unit, the text shows `value` times `scale`, and then the unit.
  Report& add(const std::string& key, double value, const std::string& unit = "", double scale = 1);
  // Adds the size of the file at `path`. Throws if that file cannot be read.
  Report& add_file_size(const std::string& key, const std::string& path);

  std::string json() const { return json_.text(); }
  void print(bool as_json) const;

 private:
  detail::JsonObject json_;
  std::vector<std::string> lines_;
};

}  // namespace taper::cli
