// Formats numbers and tables for people to read.
#pragma once

#include <taper/shape.h>

#include <string>
#include <vector>

namespace taper::detail::profiling {

// `unit` is "s", "ms" or "us". If it is empty, the unit that suits the value is chosen.
std::string show_time(double microseconds, std::string_view unit = {});
std::string show_percent(double share, int decimals = 1);
// Formats an amount in powers of 1000, such as "1.50 MB".
std::string show_amount(double amount, std::string_view unit);
std::string show_shapes(const std::vector<Shape>& shapes);
// Removes the folders from a frame, which leaves a text such as "model.py(12): forward".
std::string show_source(const std::string& source);

// A table whose columns are as wide as their cells. Control characters are replaced, so that a name from a
// user's file cannot control the terminal.
class TextTable {
 public:
  struct Column {
    std::string title;
    bool is_text = false;    // Text is aligned to the left, and numbers to the right.
    int64_t max_width = -1;  // Longer cells are truncated. -1 means no limit.
  };

  explicit TextTable(std::vector<Column> columns);
  // Adds a row. Missing cells at its end are empty.
  void add(std::vector<std::string> cells);
  std::string text() const;

 private:
  std::vector<Column> columns_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace taper::detail::profiling
