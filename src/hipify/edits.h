// A translation is a list of edits to its source. Every byte outside them is kept.
#pragma once

#include "hipify/lexer.h"

namespace taper::detail::hipify {

struct Edit : Span {
  std::string text;
};

// Into the order of the source. Insertions at one place keep their own order.
void sort_edits(std::vector<Edit>& edits);
// The edits must be sorted, and must not overlap.
std::string edited(std::string_view source, const std::vector<Edit>& edits);
// As `diff -u` prints it. Empty without edits.
std::string unified_diff(std::string_view source, const std::vector<Edit>& edits, std::string_view old_name,
                         std::string_view new_name);

// As the first line ends.
std::string_view line_ending(std::string_view source);
// Where the text begins, after any byte-order mark.
inline uint32_t text_start(std::string_view source) {
  return source.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0;
}

}  // namespace taper::detail::hipify
