#include "hipify/rules/editor.h"

#include <algorithm>
#include <iterator>

namespace taper::detail::hipify {

void Editor::wrap(TokenRange range, std::string opener, std::string closer, std::vector<Edit>& edits) const {
  // A word just before the range must not run into the opener, as `else` would in `else::kernel`.
  if (tokens.is(range.first - 1, Token::word) && tokens.touches_next(range.first - 1)) opener.insert(0, " ");
  edits.push_back(insert_before(range.first, std::move(opener)));
  edits.push_back(insert_after(range.end - 1, std::move(closer)));
}

bool Editor::is_reserved(Span span) const {
  const auto next = std::ranges::upper_bound(reserved_, span.begin, {}, &Span::end);
  return next != reserved_.end() && next->begin < span.end;
}

bool Editor::apply(std::vector<Edit> edits) {
  if (std::ranges::any_of(edits, [&](const Edit& edit) { return is_reserved(edit); })) return false;
  std::ranges::move(edits, std::back_inserter(changes.edits));
  return true;
}

void Editor::rename(Span span, std::string_view cuda, std::string hip, std::string_view library,
                    std::string_view splices) {
  changes.edits.push_back({span, hip + std::string(splices)});
  changes.renamings.push_back({std::string(cuda), std::move(hip), library});
}

// Until finish() runs, a warning's `column` holds its offset in the whole source.
void Editor::warn(size_t i, const char* kind, std::string_view name, std::string message) {
  changes.warnings.push_back({0, tokens[i].begin, kind, std::string(name), std::move(message)});
}

bool Editor::is_declared_at(size_t i) const {
  // In `#define A B`, the word before B is the macro's name and not a type.
  return tokens.is(i - 1, Token::word) && !is_directive(i - 2, "define") &&
         !is_among(tokens.text(i - 1), "return else do throw case co_return and or not");
}

std::optional<std::vector<TokenRange>> Editor::call_arguments(size_t i) {
  if (!tokens.is(i + 1, '(') || is_declared_at(i)) return std::nullopt;
  const TokenRange inside{i + 2, brackets().partner(i + 1)};
  if (inside.end == Brackets::kNone || brackets().has_directive(inside)) return std::nullopt;
  return brackets().split_at_commas(inside);
}

std::string Editor::short_text(TokenRange range) const {
  // These bounds keep the translation linear in the size of the source.
  constexpr size_t kMaxTokens = 16;
  constexpr size_t kMaxTokenBytes = 64;
  if (range.size() > kMaxTokens) return "";
  std::string text;
  for (size_t i = range.first; i < range.end; ++i) {
    if (tokens.text(i).size() > kMaxTokenBytes) return "";
    text += tokens.text(i);
  }
  return text;
}

Changes Editor::finish() {
  sort_edits(changes.edits);
  std::ranges::stable_sort(changes.warnings, {}, &Warning::column);
  const std::string_view source = tokens.source();
  size_t at = text_start(source);
  size_t line = 1;
  size_t line_start = at;
  std::set<std::string> names_on_line;  // A name gets only one warning on each line.
  std::vector<Warning> kept;
  for (Warning& warning : changes.warnings) {
    const size_t offset = warning.column;
    for (; at < offset; ++at) {
      const bool ends_line = source[at] == '\n' || (source[at] == '\r' && source[at + 1] != '\n');
      if (!ends_line) continue;
      ++line;
      line_start = at + 1;
      names_on_line.clear();
    }
    warning.line = line;
    warning.column = offset - line_start + 1;
    if (names_on_line.insert(warning.name).second) kept.push_back(std::move(warning));
  }
  changes.warnings = std::move(kept);
  return std::move(changes);
}

}  // namespace taper::detail::hipify
