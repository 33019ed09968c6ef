#include "hipify/edits.h"

#include <algorithm>
#include <span>

#include "base/check.h"

namespace taper::detail::hipify {
namespace {

constexpr size_t kContextLines = 3;

std::string edited_part(std::string_view source, size_t begin, size_t end, std::span<const Edit> edits) {
  std::string text;
  text.reserve(end - begin + (edits.size() * 8));
  for (const Edit& edit : edits) {
    text.append(source.substr(begin, edit.begin - begin)).append(edit.text);
    begin = edit.end;
  }
  return std::move(text.append(source.substr(begin, end - begin)));
}

// Whole lines of the source, and what takes their place.
struct Block {
  size_t first, end;
  std::string text;
};

class Lines {
 public:
  explicit Lines(std::string_view source) : source_(source) {
    for (size_t at = 0; at < source.size(); at = std::min(source.find('\n', at), source.size()) + 1)
      starts_.push_back(at);
  }

  size_t size() const { return starts_.size(); }
  size_t start(size_t line) const { return line < size() ? starts_[line] : source_.size(); }
  size_t holding(size_t at) const {
    return starts_.empty() ? 0 : std::ranges::upper_bound(starts_, at) - starts_.begin() - 1;
  }
  std::string_view text(size_t first, size_t end) const {
    return source_.substr(start(first), start(end) - start(first));
  }

 private:
  std::string_view source_;
  std::vector<size_t> starts_;
};

std::vector<Block> changed_blocks(std::string_view source, const Lines& lines, std::span<const Edit> edits) {
  std::vector<Block> blocks;
  while (!edits.empty()) {
    Block block{lines.holding(edits[0].begin), 0, ""};
    size_t count = 0;
    for (; count < edits.size() && (count == 0 || lines.holding(edits[count].begin) <= block.end); ++count)
      block.end = std::min(lines.holding(edits[count].end) + 1, lines.size());
    block.text = edited_part(source, lines.start(block.first), lines.start(block.end), edits.first(count));
    // A line that only had others put before it has not changed.
    const std::string_view last = block.end > 0 ? lines.text(block.end - 1, block.end) : "";
    if (block.end > 0 && block.text.ends_with("\n" + std::string(last))) {
      block.text.resize(block.text.size() - last.size());
      --block.end;
    }
    blocks.push_back(std::move(block));
    edits = edits.subspan(count);
  }
  return blocks;
}

// Returns how many there were.
size_t print_lines(std::string& out, char sign, std::string_view text) {
  const Lines lines(text);
  for (size_t i = 0; i < lines.size(); ++i) out.append(1, sign).append(lines.text(i, i + 1));
  if (!text.empty() && !text.ends_with('\n')) out += "\n\\ No newline at end of file\n";
  return lines.size();
}

// As `patch` reads it.
std::string diff_name(std::string_view name) {
  if (name.find_first_of(" \t\n\r\"\\") == std::string_view::npos) return std::string(name);
  std::string text = "\"";
  for (const char c : name) {
    const size_t escape = std::string_view("\t\n\r\"\\").find(c);
    escape == std::string_view::npos ? text += c : text += {'\\', "tnr\"\\"[escape]};
  }
  return text + '"';
}

}  // namespace

void sort_edits(std::vector<Edit>& edits) {
  const auto place = [](const Edit& edit) { return uint64_t{edit.begin} << 32 | edit.end; };
  if (!std::ranges::is_sorted(edits, {}, place)) std::ranges::stable_sort(edits, {}, place);
}

std::string edited(std::string_view source, const std::vector<Edit>& edits) {
  return edited_part(source, 0, source.size(), edits);
}

std::string unified_diff(std::string_view source, const std::vector<Edit>& edits, std::string_view old_name,
                         std::string_view new_name) {
  if (edits.empty()) return "";
  const Lines lines(source);
  const std::vector<Block> blocks = changed_blocks(source, lines, edits);
  std::string diff = format("--- {}\n+++ {}\n", diff_name(old_name), diff_name(new_name));
  size_t added = 0, removed = 0;  // By the hunks so far.
  for (size_t i = 0; i < blocks.size();) {
    const size_t first = blocks[i].first - std::min(blocks[i].first, kContextLines);
    std::string hunk;
    size_t line = first, count = 0;
    do {
      count += print_lines(hunk, ' ', lines.text(line, blocks[i].first));
      print_lines(hunk, '-', lines.text(blocks[i].first, blocks[i].end));
      count += print_lines(hunk, '+', blocks[i].text);
      line = blocks[i++].end;
    } while (i < blocks.size() && blocks[i].first <= line + (2 * kContextLines));
    const size_t end = std::min(line + kContextLines, lines.size());
    count += print_lines(hunk, ' ', lines.text(line, end));
    diff += format("@@ -{},{} +{},{} @@\n", first + (end > first), end - first,
                   first + added - removed + (count > 0), count);
    diff += hunk;
    added += count;
    removed += end - first;
  }
  return diff;
}

std::string_view line_ending(std::string_view source) {
  const size_t at = source.find_first_of("\r\n");
  if (at == std::string_view::npos || source[at] == '\n') return "\n";
  return source.substr(at, 2) == "\r\n" ? "\r\n" : "\r";
}

}  // namespace taper::detail::hipify
