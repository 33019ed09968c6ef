// A translation is a list of edits to its source. Every byte outside the edits is kept.
#pragma once

#include "hipify/syntax/lexer.h"

namespace taper::detail::hipify {

// Replaces the span with `text`. An empty span makes an insertion.
struct Edit : Span {
  std::string text;
};

// Sorts edits into the order of the source. Insertions at the same offset keep their order.
void sort_edits(std::vector<Edit>& edits);

// For these two, the edits must be sorted and must not overlap.

std::string apply_edits(std::string_view source, const std::vector<Edit>& edits);
// The changes as `diff -u` prints them. The result is empty if there are no edits.
std::string unified_diff(std::string_view source, const std::vector<Edit>& edits, std::string_view old_name,
                         std::string_view new_name);

// The line ending of the source's first line, or "\n" if it has none.
std::string_view line_ending(std::string_view source);

}  // namespace taper::detail::hipify
