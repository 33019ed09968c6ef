// Regular expressions for the names of modules, as PEFT's settings have them. The standard library's would
// link locales into a static executable, and may backtrack without limit on a pattern from a file.
#pragma once

#include <bitset>
#include <cstdint>
#include <string_view>
#include <vector>

namespace taper::lora {

// It has this much of Python's syntax: characters, `.`, `\d`, `\w`, escaped punctuation, sets, groups, `|`,
// `*`,
// `+`, `?`, `^` and `$`. Matching takes time in proportion to the pattern's length times the name's.
class NamePattern {
 public:
  // Throws an Error for any other syntax.
  explicit NamePattern(std::string_view text);

  // Whether the whole name matches.
  bool matches(std::string_view name) const;

 private:
  using Bytes = std::bitset<256>;
  // A state of Thompson's automaton. Its kind says when the states in `next` follow it.
  struct State {
    enum class Kind : uint8_t { always, after_byte, at_start, at_end };

    Kind kind;
    Bytes bytes;
    std::vector<size_t> next;
  };
  class Parser;

  void add_free_moves(std::vector<bool>& is_active, bool at_start, bool at_end) const;

  std::vector<State> states_;  // The first is the start, and the last accepts.
};

}  // namespace taper::lora
