// Numbers and tables as people read them.
#pragma once

#include <taper/shape.h>

#include <string>
#include <vector>

namespace taper::detail::profiling {

// With no unit, the one that suits it.
std::string show_time(double microseconds, std::string_view unit = {});
std::string show_percent(double share, int decimals = 1);
// Such as "1.50 MB", in powers of 1000.
std::string show_amount(double amount, std::string_view unit);
std::string show_shapes(const std::vector<Shape>& shapes);
// "model.py(12): forward", without the folders.
std::string show_source(const std::string& source);

// Columns are as wide as their cells. Control characters are replaced, so that names cannot steer a terminal.
class TextTable {
 public:
  struct Column {
    std::string title;
    bool is_text = false;  // It is aligned to the left.
    int64_t widest = -1;   // Longer cells lose their ends.
  };

  explicit TextTable(std::vector<Column> columns);
  // Cells that are left out are empty.
  void add(std::vector<std::string> cells);
  std::string text() const;

 private:
  std::vector<Column> columns_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace taper::detail::profiling
