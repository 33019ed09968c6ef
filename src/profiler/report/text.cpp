#include "profiler/report/text.h"

#include <cmath>

#include "base/check.h"

namespace taper::detail::profiling {
namespace {

// Widths count UTF-8 characters, and not bytes.
bool starts_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) != 0x80; }
int64_t length_of(const std::string& text) { return std::ranges::count_if(text, starts_character); }

}  // namespace

std::string show_time(double microseconds, std::string_view unit) {
  if (unit.empty()) {
    unit = "us";
    if (std::abs(microseconds) >= 1e3) unit = "ms";
    if (std::abs(microseconds) >= 1e6) unit = "s";
  }
  double scale = 1;
  if (unit == "ms") scale = 1e3;
  if (unit == "s") scale = 1e6;
  return show_fixed(microseconds / scale, 3).append(unit);
}

std::string show_percent(double share, int decimals) {
  return std::isfinite(share) ? show_fixed(100 * share, decimals) + "%" : "--";
}

std::string show_amount(double amount, std::string_view unit) {
  constexpr std::array kPrefixes{"", "k", "M", "G", "T", "P"};
  size_t power = 0;
  for (; std::abs(amount) >= 1000 && power + 1 < kPrefixes.size(); ++power) amount /= 1000;
  return format("{} {}{}", show_fixed(amount, power == 0 ? 0 : 2), kPrefixes[power], unit);
}

std::string show_shapes(const std::vector<Shape>& shapes) { return "[" + join(shapes) + "]"; }

std::string show_source(const std::string& source) {
  return source.substr(source.find_last_of("/\\", source.rfind('(')) + 1);
}

TextTable::TextTable(std::vector<Column> columns) : columns_(std::move(columns)), rows_(1) {
  for (const Column& column : columns_) rows_[0].push_back(column.title);
}

void TextTable::add(std::vector<std::string> cells) {
  cells.resize(columns_.size());
  for (size_t i = 0; i < cells.size(); ++i) {
    std::string& cell = cells[i];
    std::ranges::replace_if(cell, [](unsigned char c) { return c < ' ' || c == 0x7F; }, '?');
    const int64_t max_width = columns_[i].max_width;
    if (max_width < 0 || length_of(cell) <= max_width) continue;
    size_t end = 0;
    // Keep whole characters, and leave room for the dots.
    for (int64_t kept = 0;; ++end) {
      if (!starts_character(cell[end])) continue;
      if (kept >= max_width - 3) break;
      ++kept;
    }
    cell.replace(end, std::string::npos, "...");
  }
  rows_.push_back(std::move(cells));
}

std::string TextTable::text() const {
  std::vector<int64_t> widths(columns_.size());
  for (const auto& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], length_of(row[i]));
  }
  std::vector<std::string> dashes;
  for (const int64_t width : widths) dashes.emplace_back(width, '-');
  const std::string rule = join(dashes, "  ") + "\n";
  std::string text = rule;
  for (const auto& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - length_of(row[i]), ' ');
      text += (columns_[i].is_text ? row[i] + padding : padding + row[i]) + "  ";
    }
    text.resize(text.find_last_not_of(' ') + 1);
    text += &row == rows_.data() ? "\n" + rule : "\n";
  }
  return text + rule;
}

}  // namespace taper::detail::profiling
