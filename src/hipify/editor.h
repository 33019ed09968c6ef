// What the rules of a translation share: the tokens of one source, and the edits and warnings so far.
#pragma once

#include <optional>

#include "hipify/brackets.h"
#include "hipify/edits.h"
#include "hipify/vocabulary.h"

namespace taper::detail::hipify {

using Names = std::set<std::string, std::less<>>;

struct Renaming {
  std::string cuda, hip;
  std::string_view library;
};

struct Changes {
  std::vector<Edit> edits;
  std::vector<Warning> warnings;
  std::vector<Renaming> renamings;    // One for each use.
  std::vector<std::string> declared;  // The source's own names that look like CUDA's.
  Names ported;                       // Those of CUDA's that it defines for HIP itself.
  size_t launches = 0;
};

class Editor {
 public:
  explicit Editor(std::string_view source) : tokens(source) {}

  const Tokens tokens;
  Changes changes;

  // Most sources never need them.
  const Brackets& brackets() { return brackets_ ? *brackets_ : brackets_.emplace(tokens); }

  Edit before(size_t i, std::string text) const {
    return {{tokens[i].begin, tokens[i].begin}, std::move(text)};
  }
  Edit after(size_t i, std::string text) const { return {{tokens[i].end, tokens[i].end}, std::move(text)}; }
  Edit instead(size_t i, std::string text) const { return {tokens[i], std::move(text)}; }

  // Keeps a part of the source from all later edits. The calls must come in the order of the source.
  void reserve(Span span) { reserved_.push_back(span); }
  bool is_reserved(Span span) const;
  // Makes all of the edits, or none if one would cut into a reserved part.
  bool apply(std::vector<Edit> edits);
  void warn(size_t i, const char* kind, std::string_view name, std::string message);

  // Whether token `i` is that word of a directive, as `define` is in `#define`.
  bool is_directive(size_t i, std::string_view names) const {
    return tokens.is(i - 1, Token::directive) && is_among(tokens.text(i), names);
  }
  // Whether a type or `#define` seems to come before the word.
  bool is_declared_at(size_t i) const;
  // Those of a call of the word at `i`. Nothing if it is no call, or a directive stands among them.
  std::optional<std::vector<Range>> arguments(size_t i);
  // The tokens with nothing between them, or nothing if they are many.
  std::string short_text(Range range) const;

  // Sorts the edits and the warnings, and finds the lines of those.
  Changes finish();

 private:
  std::optional<Brackets> brackets_;
  std::vector<Span> reserved_;
};

// The rules that are in files of their own.

// At a launch's first `<`. Returns whether it became a call of hipLaunchKernelGGL.
bool translate_launch(Editor& editor, size_t i, bool rewrite);
// At the CUDA name of a function whose HIP form takes an argument differently.
void adapt_arguments(Editor& editor, size_t i);

// Finds what takes a warp to have 32 lanes, and widens the masks that can be widened.
class WarpRules {
 public:
  explicit WarpRules(Editor& editor) : editor_(editor), tokens_(editor.tokens) {}
  // At a word that begins with an underscore.
  void intrinsic(size_t i);
  void number(size_t i);

 private:
  bool is_full_mask(Range range) const;
  bool names_full_mask(std::string_view name);

  Editor& editor_;
  const Tokens& tokens_;
  std::optional<std::unordered_map<std::string_view, bool>> constants_;
};

}  // namespace taper::detail::hipify
