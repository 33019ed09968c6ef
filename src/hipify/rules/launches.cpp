#include "hipify/rules/launches.h"

#include <algorithm>

#include "base/check.h"

namespace taper::detail::hipify {
namespace {

// Finds the expression that names the kernel, by reading backwards from a launch's `<<<`.
class KernelFinder {
 public:
  explicit KernelFinder(Editor& editor)
      : editor_(editor), tokens_(editor.tokens), brackets_(editor.brackets()) {}

  // The first token of the expression that ends at token `last`, or Brackets::kNone if there is none.
  size_t first_token(size_t last) const {
    while (true) {
      if (tokens_.is(last, ')') || tokens_.is(last, ']') || tokens_.is(last, '>')) {
        const size_t opener = brackets_.partner(last);
        if (opener == Brackets::kNone || begins_launch(tokens_, opener)) return Brackets::kNone;
        if (tokens_.is(opener, '(') && precedes_statement(opener - 1)) return opener;
        last = opener - 1;
        continue;
      }
      const bool is_pasted_number = tokens_.is(last, Token::number) && tokens_.spells(last - 2, "##");
      if (!tokens_.is(last, Token::word) && !is_pasted_number) return Brackets::kNone;
      const size_t word = tokens_.text(last - 1) == "template" ? last - 1 : last;
      if (tokens_.spells(word - 2, "::")) {
        if (precedes_statement(word - 3)) return word - 2;  // The name begins with `::`.
        last = word - 3;
      } else if (tokens_.spells(word - 2, "->") || tokens_.spells(word - 2, "##")) {
        last = word - 3;
      } else if (tokens_.is(word - 1, '.')) {
        last = word - 2;
      } else {
        return last;
      }
    }
  }

  // Whether a statement can begin after token `i`.
  bool precedes_statement(size_t i) const {
    if (tokens_.is(i, Token::none) || tokens_.is(i, Token::line_end)) return true;
    if (tokens_.is(i, ';') || tokens_.is(i, '{') || tokens_.is(i, '}')) return true;
    // The colon of a label does, but not the colon of `?:` or the end of `::`.
    if (tokens_.is(i, ':')) return !tokens_.is(i - 1, Token::punctuation);
    if (tokens_.is(i, ')')) {
      const size_t head = brackets_.partner(i) - 1;
      return is_among(tokens_.text(head), "if while for switch constexpr _Pragma") ||
             editor_.is_directive(head - 1, "define");
    }
    return is_among(tokens_.text(i), "else do") || editor_.is_directive(i - 1, "define");
  }

  // Whether token `i` ends the use of a macro, which may lead up to a statement as `FOR_EACH(i)` does. A word
  // with no lower-case letter is taken for a macro.
  bool ends_macro(size_t i) const {
    const size_t name = tokens_.is(i, ')') ? brackets_.partner(i) - 1 : i;
    return tokens_.is(name, Token::word) && std::ranges::none_of(tokens_.text(name), is_lower);
  }

 private:
  const Editor& editor_;
  const Tokens& tokens_;
  const Brackets& brackets_;
};

// Turns `kernel<<<grid, block>>>(x)` into `hipLaunchKernelGGL((kernel), dim3(grid), dim3(block), 0, 0, x)`.
// `opener` is the launch's first `<`, and `closer` its last `>`. Returns an empty string, or the reason why
// the launch cannot be rewritten.
std::string_view rewrite_launch(Editor& editor, size_t opener, size_t closer) {
  const Tokens& tokens = editor.tokens;
  const Brackets& brackets = editor.brackets();
  const size_t last = tokens.is(closer + 1, '(') ? brackets.partner(closer + 1) : Brackets::kNone;
  if (last == Brackets::kNone) return "its arguments do not follow it";

  // hipLaunchKernelGGL expands to a `do` statement, so it cannot be part of an expression.
  const KernelFinder finder(editor);
  const size_t first = finder.first_token(opener - 1);
  const bool begins_statement =
      first != Brackets::kNone && (finder.precedes_statement(first - 1) || finder.ends_macro(first - 1));
  const bool ends_statement =
      tokens.is(last + 1, ';') || tokens.is(last + 1, Token::line_end) || tokens.is(last + 1, Token::none);
  if (!begins_statement || !ends_statement) return "it is not a statement of its own";
  if (brackets.has_directive({first, last})) return "a preprocessor line stands inside it";

  // The configuration is the grid, the block, and optionally the shared memory's size and the stream.
  const std::vector<TokenRange> configuration = brackets.split_at_commas({opener + 3, closer - 2});
  const auto is_plain = [&](const TokenRange& part) {
    return part.size() > 0 && tokens.text(part.end - 1) != "__VA_ARGS__" &&
           !tokens.spells(part.end - 3, "...");
  };
  if (configuration.size() < 2 || configuration.size() > 4 || !std::ranges::all_of(configuration, is_plain))
    return "its configuration is not two to four plain arguments";

  std::vector<Edit> edits;
  editor.wrap({first, opener}, "hipLaunchKernelGGL((", ")",
              edits);  // The launch's own last bracket closes the call.
  for (size_t k = 0; k < configuration.size(); ++k) {
    if (k < 2) {
      editor.wrap(configuration[k], "dim3(", ")", edits);
    } else if (brackets.has_bare_comma(configuration[k])) {
      editor.wrap(configuration[k], "(", ")", edits);
    }
  }
  // The three `<` become one comma, and the three `>` become a zero for each part that was left out.
  const size_t missing = 4 - configuration.size();
  for (size_t k = 0; k < 3; ++k) {
    edits.push_back(editor.replace(opener + k, k == 0 ? ", " : ""));
    edits.push_back(editor.replace(closer - k, k < missing ? ", 0" : ""));
  }
  const bool has_arguments = last > closer + 2;
  edits.push_back(editor.replace(closer + 1, has_arguments ? ", " : ""));
  return editor.apply(std::move(edits)) ? "" : "the custom map changes it";
}

// Clang accepts a launch's three brackets only with nothing between them.
void join_brackets(Editor& editor, size_t first, const char* brackets) {
  if (editor.tokens.spells(first, brackets)) return;
  editor.apply(
      {editor.replace(first, brackets), editor.replace(first + 1, ""), editor.replace(first + 2, "")});
}

// Whether the launch reads `<<<...>>>(`, with no other angle bracket inside.
bool is_usual_launch(const Tokens& tokens, size_t i) {
  if (!tokens.spells(i, "<<<")) return false;
  size_t next = i + 3;
  while (next < tokens.size() && !tokens.is(next, '>') && !tokens.is(next, '<')) ++next;
  return tokens.spells(next, ">>>(");
}

}  // namespace

bool translate_launch(Editor& editor, size_t i, bool rewrite) {
  ++editor.changes.launches;
  // Pairing all the brackets would be most of the time that a source takes, and the usual launch does not
  // need it.
  if (!rewrite && is_usual_launch(editor.tokens, i)) return false;
  const size_t closer = editor.brackets().partner(i);
  if (rewrite) {
    const std::string_view obstacle =
        closer == Brackets::kNone ? "its >>> was not found" : rewrite_launch(editor, i, closer);
    if (obstacle.empty()) return true;
    editor.warn(i, "launch", "<<<",
                format("The launch keeps its syntax, which hipcc takes, because {}.", obstacle));
  }
  if (closer != Brackets::kNone) {
    join_brackets(editor, i, "<<<");
    join_brackets(editor, closer - 2, ">>>");
  }
  return false;
}

}  // namespace taper::detail::hipify
