// Finding a string or a regular expression in a text.
#pragma once

#include <memory>

#include "text/tokenizer/settings.h"

namespace taper::text::tokenization {

// Takes the bytes from `begin` up to `end` that a pattern matched. It returns false to end the search.
using MatchVisitor = FunctionRef<bool(size_t begin, size_t end)>;

class CompiledRegex;

class Pattern {
 public:
  // Reads {"String": ...} or {"Regex": ...}.
  explicit Pattern(const Json& pattern);
  static Pattern from_string(std::string_view text);
  // The expression is in Oniguruma's syntax.
  static Pattern from_regex(std::string_view source);

  // Visits the matches, which do not overlap, from left to right. Returns false if `visit` did.
  bool for_each_match(std::string_view text, MatchVisitor visit) const;

  bool is_one_character() const { return count_characters(string_) == 1; }
  bool is_regex() const { return regex_ != nullptr; }

 private:
  Pattern() = default;

  std::string string_;
  std::shared_ptr<const CompiledRegex> regex_;
};

}  // namespace taper::text::tokenization
