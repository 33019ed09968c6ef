#include "hipify/editor.h"

#include <algorithm>
#include <tuple>

namespace taper::detail::hipify {

bool Editor::is_reserved(Span span) const {
  const auto next = std::ranges::upper_bound(reserved_, span.begin, {}, &Span::end);
  return next != reserved_.end() && next->begin < span.end;
}

bool Editor::apply(std::vector<Edit> edits) {
  if (std::ranges::any_of(edits, [&](const Edit& edit) { return is_reserved(edit); })) return false;
  std::ranges::move(edits, std::back_inserter(changes.edits));
  return true;
}

// Until finish(), `column` is the place in the whole source.
void Editor::warn(size_t i, const char* kind, std::string_view name, std::string message) {
  changes.warnings.push_back({0, tokens[i].begin, kind, std::string(name), std::move(message)});
}

bool Editor::is_declared_at(size_t i) const {
  return tokens.is(i - 1, Token::word) && !is_directive(i - 2, "define") &&
         !is_among(tokens.text(i - 1), "return else do throw case co_return and or not");
}

std::optional<std::vector<Range>> Editor::arguments(size_t i) {
  if (!tokens.is(i + 1, '(') || is_declared_at(i)) return {};
  const Range inside{i + 2, brackets().partner(i + 1)};
  if (inside.end == Brackets::kNone || brackets().has_directive(inside)) return {};
  return brackets().split(inside);
}

std::string Editor::short_text(Range range) const {
  std::string text;
  for (size_t i = range.first; i < range.end && range.size() <= 16; ++i) {
    if (tokens.text(i).size() > 64) return "";
    text += tokens.text(i);
  }
  return text;
}

Changes Editor::finish() {
  sort_edits(changes.edits);
  const std::string_view source = tokens.source();
  std::ranges::stable_sort(changes.warnings, {}, &Warning::column);
  size_t at = text_start(source), line = 1, line_start = at;
  std::set<std::string> on_line;  // A name is spoken of once in a line.
  std::vector<Warning> kept;
  for (Warning& warning : changes.warnings) {
    for (; at < warning.column; ++at) {
      if (source[at] == '\n' || (source[at] == '\r' && source[at + 1] != '\n')) {
        ++line;
        line_start = at + 1;
        on_line.clear();
      }
    }
    warning.line = line;
    warning.column -= line_start - 1;
    if (on_line.insert(warning.name).second) kept.push_back(std::move(warning));
  }
  changes.warnings = std::move(kept);
  return std::move(changes);
}

}  // namespace taper::detail::hipify
