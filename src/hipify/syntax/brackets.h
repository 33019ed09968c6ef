// Pairs the brackets of a source in one pass: round, square and curly ones, a template's, and a kernel
// launch's.
#pragma once

#include "hipify/syntax/lexer.h"

namespace taper::detail::hipify {

// The tokens [first, end).
struct TokenRange {
  size_t first;
  size_t end;

  size_t size() const { return end - first; }
};

// Whether the `<<<` of a kernel launch begins at token `i`. nvcc also accepts `<< <`, which some editors
// write.
bool begins_launch(const Tokens& tokens, size_t i);

class Brackets {
 public:
  static constexpr size_t kNone = UINT32_MAX;

  explicit Brackets(const Tokens& tokens);

  // The other bracket of the pair that token `i` belongs to, or kNone. The pair of a launch is its first `<`
  // and its last `>`. Only a compiler can tell a template's brackets from two comparisons, so `a < b, c >
  // (d)` is taken for a template.
  size_t partner(size_t i) const { return i < partners_.size() ? partners_[i] : kNone; }
  // Splits the range at the commas that no brackets enclose.
  std::vector<TokenRange> split_at_commas(TokenRange range) const;
  // Whether a preprocessor line begins or ends inside the range.
  bool has_directive(TokenRange range) const {
    return directive_bounds_before_[range.end] != directive_bounds_before_[range.first];
  }
  // Whether a macro would take the range for several arguments. Only round brackets hide a comma from the
  // preprocessor.
  bool has_bare_comma(TokenRange range) const { return next_bare_comma_[range.first] < range.end; }

 private:
  // Each vector has an entry for each token, so that a question takes constant time.
  const Tokens& tokens_;
  std::vector<uint32_t> partners_;
  std::vector<uint32_t> directive_bounds_before_;  // How many `directive` and `line_end` tokens come earlier.
  std::vector<uint32_t> next_bare_comma_;          // The next comma that is not inside later round brackets.
};

}  // namespace taper::detail::hipify
