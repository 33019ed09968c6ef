// The state that the rules of a translation share: the tokens of one source, and the edits and warnings so
// far.
#pragma once

#include <optional>
#include <set>

#include "hipify/names/name_map.h"
#include "hipify/syntax/brackets.h"
#include "hipify/syntax/edits.h"

namespace taper::detail::hipify {

using NameSet = std::set<std::string, std::less<>>;

// One use of a name or a header that was replaced. Reports count these.
struct Renaming {
  std::string cuda;
  std::string hip;
  std::string_view library;
};

// The result of translating one source.
struct Changes {
  std::vector<Edit> edits;
  std::vector<Warning> warnings;
  std::vector<Renaming> renamings;
  std::vector<std::string> declared;  // The source's own names that merely look like CUDA's.
  NameSet ported;                     // The CUDA names that the source itself defines for HIP.
  size_t launches = 0;
};

class Editor {
 public:
  explicit Editor(std::string_view source) : tokens(source) {}

  const Tokens tokens;
  Changes changes;

  // The brackets are paired on first use, which most sources never reach.
  const Brackets& brackets() { return brackets_ ? *brackets_ : brackets_.emplace(tokens); }

  // These three make an edit at token `i`, but do not apply it.
  Edit insert_before(size_t i, std::string text) const {
    return {{tokens[i].begin, tokens[i].begin}, std::move(text)};
  }
  Edit insert_after(size_t i, std::string text) const {
    return {{tokens[i].end, tokens[i].end}, std::move(text)};
  }
  Edit replace(size_t i, std::string text) const { return {tokens[i], std::move(text)}; }
  // Appends to `edits` the two edits that put `opener` before the range and `closer` after it.
  void wrap(TokenRange range, std::string opener, std::string closer, std::vector<Edit>& edits) const;

  // Protects a span that the custom map has matched from all later edits. The calls must come in the order of
  // the source.
  void reserve(Span span) { reserved_.push_back(span); }
  // Whether the span overlaps a reserved one.
  bool is_reserved(Span span) const;

  // Applies all of the edits and returns true, or applies none if one of them overlaps a reserved span.
  bool apply(std::vector<Edit> edits);
  // Replaces the span with `hip` and then `splices`, and records the renaming.
  void rename(Span span, std::string_view cuda, std::string hip, std::string_view library,
              std::string_view splices = "");
  // Adds a warning at token `i`. `name` is the word that the warning is about.
  void warn(size_t i, const char* kind, std::string_view name, std::string message);

  // Whether token `i` is the name of a directive, as `define` is in `#define`, and is one of `names`.
  bool is_directive(size_t i, std::string_view names) const {
    return tokens.is(i - 1, Token::directive) && is_among(tokens.text(i), names);
  }
  // Whether a type or `#define` seems to come before the word at `i`, so that the word is being declared.
  bool is_declared_at(size_t i) const;
  // The arguments of a call of the word at `i`. Returns nothing if the word is not called, or if a
  // preprocessor line stands among the arguments.
  std::optional<std::vector<TokenRange>> call_arguments(size_t i);
  // The text of the tokens with no space between them. It is empty if the tokens are many or long.
  std::string short_text(TokenRange range) const;

  // Sorts the edits and the warnings, gives each warning its line and column, and returns the changes.
  Changes finish();

 private:
  std::optional<Brackets> brackets_;
  std::vector<Span> reserved_;
};

}  // namespace taper::detail::hipify
