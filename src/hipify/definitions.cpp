#include "hipify/definitions.h"

#include <algorithm>
#include <array>

namespace taper::detail::hipify {
namespace {

// Of one definition, so that nested ones take linear time.
constexpr size_t kMostTokens = 256;

bool is_of_hip(std::string_view word) {
  return std::ranges::any_of(std::array{"hip", "HIP", "__hip", "__HIP", "ihip", "miopen", "MIOPEN", "ROC",
                                        "rocblas", "rocsparse", "rocsolver", "rocrand", "rocprim", "rocwmma",
                                        "roctx", "__builtin_amdgcn", "__ockl", "__ocml"},
                             [&](const char* prefix) { return word.starts_with(prefix); });
}

// From `first` to the end of the directive, or to that mark.
Range up_to(const Tokens& tokens, size_t first, char mark) {
  size_t end = first;
  while (end < std::min(tokens.size(), first + kMostTokens) && !tokens.is(end, Token::line_end) &&
         !tokens.is(end, mark))
    ++end;
  return {first, end};
}

// The place of one of those words in the declaration that leads up to `i`.
std::optional<size_t> specifier(const Tokens& tokens, size_t i, std::string_view words) {
  for (size_t back = 1; back <= std::min<size_t>(i, 12); ++back) {
    const std::string_view text = tokens.text(i - back);
    if (is_among(text, words)) return i - back;
    if (tokens.is(i - back, Token::line_end) || is_among(text, "; { } ( =")) break;
  }
  return {};
}

std::optional<Range> function_at(Editor& editor, size_t i) {
  const Tokens& tokens = editor.tokens;
  if (!editor.is_declared_at(i) && !(tokens.is(i - 1, '*') && tokens.is(i - 2, Token::word))) return {};
  const size_t close = editor.brackets().partner(i + 1);
  if (close == Brackets::kNone) return {};
  const size_t open = is_among(tokens.text(close + 1), "noexcept const") ? close + 2 : close + 1;
  if (!tokens.is(open, '{')) return {};
  return Range{i - 1, std::min({editor.brackets().partner(open), i + kMostTokens, tokens.size()})};
}

std::optional<Range> constant_at(const Editor& editor, size_t i) {
  const Tokens& tokens = editor.tokens;
  if (tokens.is(i - 1, '{') || tokens.is(i - 1, ',')) {
    const bool is_enumerator = is_of_hip(tokens.text(i + 2)) && is_among(tokens.text(i + 3), ", }");
    return is_enumerator ? std::optional(Range{i + 2, i + 3}) : std::nullopt;
  }
  // After `const` alone stands a type, that of a parameter with no name.
  if (tokens.text(i - 1) == "const" || !specifier(tokens, i, "const constexpr")) return {};
  return up_to(tokens, i + 2, ';');
}

}  // namespace

std::optional<Range> definition_at(Editor& editor, size_t i) {
  const Tokens& tokens = editor.tokens;
  if (editor.is_directive(i - 1, "define")) return up_to(tokens, i + 1, '\n');
  if (tokens.is(i + 1, '(')) return function_at(editor, i);
  const std::string_view before = tokens.text(i - 1);
  if (tokens.is(i + 1, '=') && !tokens.spells(i + 1, "=="))
    return is_among(before, "using namespace") ? up_to(tokens, i + 2, ';') : constant_at(editor, i);
  if (tokens.is(i + 1, ';')) {
    if (before == "}") return Range{i - 1, i};
    if (const std::optional<size_t> first = specifier(tokens, i, "typedef")) return Range{*first + 1, i};
  }
  if (!tokens.is(i + 1, '{')) return {};
  // A source may open a library's namespace to add to it, but `cute` is also a word that anybody may use.
  const bool is_own = before == "namespace" ? tokens.text(i + 2) == "using" || tokens.text(i) == "cute"
                                            : is_among(before, "struct class union enum");
  return is_own ? std::optional(up_to(tokens, i + 1, ';')) : std::nullopt;
}

bool defines_hip_name(const Tokens& tokens, size_t i, std::string_view hip) {
  if (tokens.text(i - 1) == hip) return tokens.text(i - 2) == "define";
  if (tokens.text(i + 1) == hip) return tokens.text(i - 1) == "typedef";
  return tokens.text(i - 2) == hip && tokens.is(i - 1, '=') &&
         is_among(tokens.text(i - 3), "using namespace");
}

void Definitions::meet(size_t i, std::string_view hip, Platform platform) {
  if (platform == Platform::neither) return;
  const std::optional<Range> meaning = definition_at(editor_, i);
  // An empty macro with a HIP name is a setting, such as CUDA_API_PER_THREAD_DEFAULT_STREAM.
  if (!meaning || (meaning->size() == 0 && !hip.empty())) return;
  bool names_hip = false;
  for (size_t k = meaning->first; k < meaning->end; ++k) {
    const std::string_view word = editor_.tokens.text(k);
    names_hip |= editor_.tokens.is(k, Token::word) && (word == hip || is_of_hip(word));
  }
  ports_to_hip_ |= names_hip;
  const std::string_view name = editor_.tokens.text(i);
  // Sources also define these for an editor's sake, in a branch that no build takes.
  const bool is_version = name == "__CUDA_ARCH__" || name.find("_VER") != std::string_view::npos;
  const bool is_certain = names_hip || platform == Platform::hip || (hip.empty() && !is_version);
  (is_certain ? certain_ : doubtful_).emplace(name);
}

Names Definitions::ported() const {
  Names names = certain_;
  if (ports_to_hip_) names.insert(doubtful_.begin(), doubtful_.end());
  return names;
}

}  // namespace taper::detail::hipify
