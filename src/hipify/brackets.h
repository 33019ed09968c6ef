// Pairs the brackets of a source, in one pass: round, square, curly, a template's and a kernel launch's.
#pragma once

#include "hipify/lexer.h"

namespace taper::detail::hipify {

// The tokens from `first` up to, but without, `end`.
struct Range {
  size_t first, end;
  size_t size() const { return end - first; }
};

// Whether a launch's `<<<` begins at `i`. nvcc also takes `<< <`, as some editors write it.
bool begins_launch(const Tokens& tokens, size_t i);

class Brackets {
 public:
  static constexpr size_t kNone = UINT32_MAX;

  explicit Brackets(const Tokens& tokens);

  // The other bracket of the pair, or kNone. A launch's are its first `<` and its last `>`. Only a compiler
  // knows a template's from two comparisons, so `a < b, c > (d)` is taken for one.
  size_t partner(size_t i) const { return i < partners_.size() ? partners_[i] : kNone; }
  // The parts between the commas that no bracket encloses.
  std::vector<Range> split(Range range) const;
  bool has_directive(Range range) const { return directives_[range.end] != directives_[range.first]; }
  // Whether a macro would take it for several arguments: only round brackets hide a comma from the
  // preprocessor.
  bool has_bare_comma(Range range) const { return comma_after_[range.first] < range.end; }

 private:
  const Tokens& tokens_;
  std::vector<uint32_t> partners_;
  std::vector<uint32_t> directives_;   // How many beginnings and ends of them come before each token.
  std::vector<uint32_t> comma_after_;  // The next one outside round brackets.
};

}  // namespace taper::detail::hipify
