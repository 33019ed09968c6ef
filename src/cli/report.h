// A report that prints as aligned text or as one JSON object.
#pragma once

#include <cstdio>
#include <string>
#include <vector>

#include "base/function_ref.h"

namespace taper::cli {

// Replaces control characters, so that names from a file cannot steer the terminal.
void print_line(std::FILE* stream, std::string text);

// What `command` returns, or 1 once its error is printed.
int exit_status(detail::FunctionRef<int()> command);

std::string json_list(const std::vector<std::string>& encoded);

class Report {
 public:
  // `json` is already encoded. A field with no `text` appears only in JSON.
  Report& add(const std::string& key, std::string json, std::vector<std::string> text);
  Report& add(const std::string& key, const std::string& value);
  Report& add(const std::string& key, const std::vector<std::string>& values);
  // The text shows `value` times `scale`, and then the unit.
  Report& add(const std::string& key, double value, const std::string& unit = "", double scale = 1);

  std::string json() const;
  void print(bool as_json) const;

 private:
  struct Field {
    std::string key, json;
    std::vector<std::string> text;
  };
  std::vector<Field> fields_;
};

}  // namespace taper::cli
