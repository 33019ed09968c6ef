#include "hipify/syntax/edits.h"

#include <algorithm>
#include <span>

#include "base/check.h"

namespace taper::detail::hipify {
namespace {

constexpr size_t kContextLines = 3;

// The bytes [begin, end) of the source with the edits applied. All the edits lie in that range.
std::string apply_edits_in(std::string_view source, size_t begin, size_t end, std::span<const Edit> edits) {
  std::string text;
  text.reserve(end - begin + (edits.size() * 8));
  for (const Edit& edit : edits) {
    text.append(source.substr(begin, edit.begin - begin)).append(edit.text);
    begin = edit.end;
  }
  text.append(source.substr(begin, end - begin));
  return text;
}

// Finds the lines of a text by number or by offset. Lines count from 0, and include their line breaks.
class LineIndex {
 public:
  explicit LineIndex(std::string_view source) : source_(source) {
    for (size_t at = 0; at < source.size(); at = std::min(source.find('\n', at), source.size()) + 1)
      starts_.push_back(at);
  }

  size_t size() const { return starts_.size(); }
  size_t start(size_t line) const { return line < size() ? starts_[line] : source_.size(); }
  size_t line_at(size_t offset) const {
    return starts_.empty() ? 0 : std::ranges::upper_bound(starts_, offset) - starts_.begin() - 1;
  }
  // The lines [first, end).
  std::string_view text(size_t first, size_t end) const {
    return source_.substr(start(first), start(end) - start(first));
  }

 private:
  std::string_view source_;
  std::vector<size_t> starts_;
};

// The lines [first, end) of the source, and the text that takes their place.
struct ChangedLines {
  size_t first;
  size_t end;
  std::string text;
};

// Edits on the same line or on neighbouring lines make one block.
std::vector<ChangedLines> changed_lines(std::string_view source, const LineIndex& lines,
                                        std::span<const Edit> edits) {
  std::vector<ChangedLines> blocks;
  while (!edits.empty()) {
    const size_t first = lines.line_at(edits[0].begin);
    size_t end = first;
    size_t count = 0;
    for (; count < edits.size() && lines.line_at(edits[count].begin) <= end; ++count)
      end = std::min(lines.line_at(edits[count].end) + 1, lines.size());
    std::string text = apply_edits_in(source, lines.start(first), lines.start(end), edits.first(count));
    // If lines were only inserted before the last line, that line has not changed.
    const std::string_view last_line = end > 0 ? lines.text(end - 1, end) : "";
    if (end > 0 && text.ends_with("\n" + std::string(last_line))) {
      text.resize(text.size() - last_line.size());
      --end;
    }
    blocks.push_back({first, end, std::move(text)});
    edits = edits.subspan(count);
  }
  return blocks;
}

// Appends each line of `text` with `sign` in front, and returns the number of lines.
size_t append_diff_lines(std::string& diff, char sign, std::string_view text) {
  const LineIndex lines(text);
  for (size_t i = 0; i < lines.size(); ++i) diff.append(1, sign).append(lines.text(i, i + 1));
  if (!text.empty() && !text.ends_with('\n')) diff += "\n\\ No newline at end of file\n";
  return lines.size();
}

// A hunk's header counts lines from 1, but gives an empty range the number of the line before it.
std::string hunk_range(size_t first, size_t count) {
  return format("{},{}", count > 0 ? first + 1 : first, count);
}

// Quotes a file's name, if it needs that, in the way that `patch` reads.
std::string quoted_for_patch(std::string_view name) {
  constexpr std::string_view kSpecial = "\t\n\r\"\\";
  constexpr std::string_view kEscapes = "tnr\"\\";
  if (name.find_first_of(kSpecial) == std::string_view::npos && !has_substring(name, " "))
    return std::string(name);
  std::string text = "\"";
  for (const char c : name) {
    const size_t special = kSpecial.find(c);
    if (special == std::string_view::npos) {
      text += c;
    } else {
      text += '\\';
      text += kEscapes[special];
    }
  }
  return text + '"';
}

}  // namespace

void sort_edits(std::vector<Edit>& edits) {
  const auto position = [](const Edit& edit) { return uint64_t{edit.begin} << 32 | edit.end; };
  if (!std::ranges::is_sorted(edits, {}, position)) std::ranges::stable_sort(edits, {}, position);
}

std::string apply_edits(std::string_view source, const std::vector<Edit>& edits) {
  return apply_edits_in(source, 0, source.size(), edits);
}

std::string unified_diff(std::string_view source, const std::vector<Edit>& edits, std::string_view old_name,
                         std::string_view new_name) {
  if (edits.empty()) return "";
  const LineIndex lines(source);
  const std::vector<ChangedLines> blocks = changed_lines(source, lines, edits);
  std::string diff = format("--- {}\n+++ {}\n", quoted_for_patch(old_name), quoted_for_patch(new_name));
  // The lines that the hunks so far have had in the old text and in the new text.
  size_t old_total = 0;
  size_t new_total = 0;
  for (size_t i = 0; i < blocks.size();) {
    const size_t first = blocks[i].first - std::min(blocks[i].first, kContextLines);
    std::string hunk;
    size_t line = first;
    size_t new_count = 0;
    // Blocks whose context lines would touch go into one hunk.
    do {
      new_count += append_diff_lines(hunk, ' ', lines.text(line, blocks[i].first));
      append_diff_lines(hunk, '-', lines.text(blocks[i].first, blocks[i].end));
      new_count += append_diff_lines(hunk, '+', blocks[i].text);
      line = blocks[i].end;
      ++i;
    } while (i < blocks.size() && blocks[i].first <= line + (2 * kContextLines));
    const size_t end = std::min(line + kContextLines, lines.size());
    new_count += append_diff_lines(hunk, ' ', lines.text(line, end));
    const size_t old_count = end - first;
    diff += format("@@ -{} +{} @@\n", hunk_range(first, old_count),
                   hunk_range(first + new_total - old_total, new_count));
    diff += hunk;
    old_total += old_count;
    new_total += new_count;
  }
  return diff;
}

std::string_view line_ending(std::string_view source) {
  const size_t at = source.find_first_of("\r\n");
  if (at == std::string_view::npos || source[at] == '\n') return "\n";
  return source.substr(at, 2) == "\r\n" ? "\r\n" : "\r";
}

}  // namespace taper::detail::hipify
