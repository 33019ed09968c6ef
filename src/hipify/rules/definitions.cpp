#include "hipify/rules/definitions.h"

#include <algorithm>
#include <array>

namespace taper::detail::hipify {
namespace {

// Only this many tokens of a definition are read, so that nested definitions take linear time.
constexpr size_t kMaxDefinitionTokens = 256;

bool has_hip_prefix(std::string_view word) {
  return std::ranges::any_of(std::array{"hip", "HIP", "__hip", "__HIP", "ihip", "miopen", "MIOPEN", "ROC",
                                        "rocblas", "rocsparse", "rocsolver", "rocrand", "rocprim", "rocwmma",
                                        "roctx", "__builtin_amdgcn", "__ockl", "__ocml"},
                             [&](const char* prefix) { return word.starts_with(prefix); });
}

// The tokens from `first` up to the punctuation `stop`, or up to the end of the preprocessor line.
TokenRange tokens_up_to(const Tokens& tokens, size_t first, char stop) {
  const size_t limit = std::min(tokens.size(), first + kMaxDefinitionTokens);
  size_t end = first;
  while (end < limit && !tokens.is(end, Token::line_end) && !tokens.is(end, stop)) ++end;
  return {first, end};
}

// Finds one of `specifiers` in the declaration that leads up to token `i`.
std::optional<size_t> find_specifier(const Tokens& tokens, size_t i, std::string_view specifiers) {
  constexpr size_t kMaxDistance = 12;
  for (size_t back = 1; back <= std::min(i, kMaxDistance); ++back) {
    const std::string_view text = tokens.text(i - back);
    if (is_among(text, specifiers)) return i - back;
    if (tokens.is(i - back, Token::line_end) || is_among(text, "; { } ( =")) break;
  }
  return std::nullopt;
}

// For `type name(...) {`, where `i` is the name. The range covers the return type, the parameters and the
// body.
std::optional<TokenRange> function_at(Editor& editor, size_t i) {
  const Tokens& tokens = editor.tokens;
  const bool returns_pointer = tokens.is(i - 1, '*') && tokens.is(i - 2, Token::word);
  if (!editor.is_declared_at(i) && !returns_pointer) return std::nullopt;
  const size_t parameters_end = editor.brackets().partner(i + 1);
  if (parameters_end == Brackets::kNone) return std::nullopt;
  size_t body = parameters_end + 1;
  if (is_among(tokens.text(body), "noexcept const")) ++body;
  if (!tokens.is(body, '{')) return std::nullopt;
  return TokenRange{i - 1,
                    std::min({editor.brackets().partner(body), i + kMaxDefinitionTokens, tokens.size()})};
}

// For `name = value`, where `i` is the name of a constant or of an enumerator.
std::optional<TokenRange> constant_at(const Tokens& tokens, size_t i) {
  if (tokens.is(i - 1, '{') || tokens.is(i - 1, ',')) {
    const bool is_enumerator = has_hip_prefix(tokens.text(i + 2)) && is_among(tokens.text(i + 3), ", }");
    if (!is_enumerator) return std::nullopt;
    return TokenRange{i + 2, i + 3};
  }
  // A word directly after `const` is a type. It belongs to a parameter with a default value and no name.
  if (tokens.text(i - 1) == "const" || !find_specifier(tokens, i, "const constexpr")) return std::nullopt;
  return tokens_up_to(tokens, i + 2, ';');
}

// For `name {`, where `i` is the name.
bool defines_type_or_namespace(const Tokens& tokens, size_t i) {
  const std::string_view keyword = tokens.text(i - 1);
  if (keyword != "namespace") return is_among(keyword, "struct class union enum");
  // A source may open a library's namespace just to add to it. So a namespace counts only if it begins with
  // `using`, or if it is called `cute`, which is a word that anybody may choose.
  return tokens.text(i + 2) == "using" || tokens.text(i) == "cute";
}

}  // namespace

std::optional<TokenRange> definition_at(Editor& editor, size_t i) {
  const Tokens& tokens = editor.tokens;
  if (editor.is_directive(i - 1, "define")) return tokens_up_to(tokens, i + 1, '\n');
  if (tokens.is(i + 1, '(')) return function_at(editor, i);
  if (tokens.is(i + 1, '=') && !tokens.spells(i + 1, "==")) {
    const bool is_alias = is_among(tokens.text(i - 1), "using namespace");
    return is_alias ? tokens_up_to(tokens, i + 2, ';') : constant_at(tokens, i);
  }
  if (tokens.is(i + 1, ';')) {
    if (tokens.text(i - 1) == "}") return TokenRange{i - 1, i};  // As in `typedef struct { ... } name;`.
    if (const std::optional<size_t> keyword = find_specifier(tokens, i, "typedef"))
      return TokenRange{*keyword + 1, i};
  }
  if (tokens.is(i + 1, '{') && defines_type_or_namespace(tokens, i)) return tokens_up_to(tokens, i + 1, ';');
  return std::nullopt;
}

bool defines_hip_name(const Tokens& tokens, size_t i, std::string_view hip) {
  if (tokens.text(i - 1) == hip) return tokens.text(i - 2) == "define";
  if (tokens.text(i + 1) == hip) return tokens.text(i - 1) == "typedef";
  return tokens.text(i - 2) == hip && tokens.is(i - 1, '=') &&
         is_among(tokens.text(i - 3), "using namespace");
}

void PortedNames::visit_name(size_t i, std::string_view hip, Target target) {
  if (target == Target::neither) return;
  const Tokens& tokens = editor_.tokens;
  const std::optional<TokenRange> definition = definition_at(editor_, i);
  if (!definition) return;
  // An empty macro that has a HIP name is a setting, such as CUDA_API_PER_THREAD_DEFAULT_STREAM.
  if (definition->size() == 0 && !hip.empty()) return;
  bool mentions_hip = false;
  for (size_t k = definition->first; k < definition->end; ++k) {
    const std::string_view word = tokens.text(k);
    mentions_hip |= tokens.is(k, Token::word) && (word == hip || has_hip_prefix(word));
  }
  any_mentions_hip_ |= mentions_hip;
  const std::string_view name = tokens.text(i);
  // Sources also define version macros only to please an editor, in a branch that no build takes.
  const bool is_version = name == "__CUDA_ARCH__" || has_substring(name, "_VER");
  if (mentions_hip || target == Target::hip || (hip.empty() && !is_version)) {
    certain_.emplace(name);
  } else {
    doubtful_.emplace(name);
  }
}

NameSet PortedNames::names() const {
  NameSet names = certain_;
  if (any_mentions_hip_) names.insert(doubtful_.begin(), doubtful_.end());
  return names;
}

}  // namespace taper::detail::hipify
