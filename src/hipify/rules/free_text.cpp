#include "hipify/rules/free_text.h"

#include <algorithm>

#include "base/check.h"

namespace taper::detail::hipify {
namespace {

// A name or a header's path in free text that has a replacement.
struct TextMatch {
  Span span;
  Mapping mapping;
};

// Finds the matches in a comment or a string, one after another.
class TextScanner {
 public:
  TextScanner(const Editor& editor, const NameMap& names, Span span)
      : editor_(editor), names_(names), offset_(span.begin), text_(editor.tokens.bytes(span)) {}

  std::optional<TextMatch> next() {
    while (at_ < text_.size()) {
      const size_t begin = at_;
      // The n of \n does not begin a word.
      if (text_[begin - 1] == '\\' || !is_word_byte(text_[begin])) {
        ++at_;
        continue;
      }
      std::optional<Mapping> mapping = scan_header(begin);
      if (!mapping) mapping = scan_name(begin);
      if (!mapping || mapping->replacement.empty() || mapping->replacement == kDeletedName) continue;
      const Span span = span_of(offset_ + begin, offset_ + at_);
      if (!editor_.is_reserved(span)) return TextMatch{span, *std::move(mapping)};
    }
    return std::nullopt;
  }

 private:
  // These two move `at_` to the end of what they have read.

  std::optional<Mapping> scan_header(size_t begin) {
    if (text_[begin - 1] != '<' && text_[begin - 1] != '"') return std::nullopt;
    at_ = word_run_end(text_, begin, "./");
    return names_.map_header(text_.substr(begin, at_ - begin));
  }

  std::optional<Mapping> scan_name(size_t begin) {
    at_ = word_run_end(text_, begin);
    const std::string_view word = text_.substr(begin, at_ - begin);
    const std::optional<NameEntry> entry = names_.find(word);
    // In prose, `cub` is the library only if it is used as a namespace.
    if (!entry || (word == "cub" && text_.substr(at_, 2) != "::")) return std::nullopt;
    return names_.map_name(word, *entry);
  }

  const Editor& editor_;
  const NameMap& names_;
  size_t offset_;  // Of `text_` in the source.
  std::string_view text_;
  size_t at_ = 1;  // The first byte is a quote or a slash.
};

// Whether string token `i` seems to be a kernel's source, or the name of a function that is looked up at run
// time.
bool looks_like_code(const Tokens& tokens, size_t i) {
  constexpr size_t kMaxDistance = 8;
  const std::string_view text = tokens.text(i);
  if (has_substring(text, "__global__") || has_substring(text, "__device__")) return true;
  if (!text.starts_with("\"cu")) return false;
  for (size_t back = 2; back < kMaxDistance; ++back) {
    if (is_among(tokens.text(i - back), "dlsym GetProcAddress cuGetProcAddress cudaGetDriverEntryPoint"))
      return true;
  }
  return false;
}

bool names_nvidia_library(std::string_view literal) {
  const bool has_prefix = literal.starts_with("\"libcu") || literal.starts_with("\"libnv");
  return has_prefix && has_substring(literal, ".so") && !has_substring(literal, "libcur");  // Not libcurl.
}

}  // namespace

Span string_span(const Tokens& tokens, size_t i) {
  const std::string_view text = tokens.text(i);
  const bool is_raw = is_word_byte(text[0]);
  if (!is_raw) return tokens[i];
  const size_t begin = text.find('(');
  const size_t end = text.ends_with('"') ? text.rfind(')') : std::string_view::npos;
  return span_of(tokens[i].begin + begin, tokens[i].begin + std::clamp(end, begin, text.size()));
}

void translate_free_text(Editor& editor, const NameMap& names, Span span) {
  TextScanner scanner(editor, names, span);
  while (std::optional<TextMatch> match = scanner.next()) {
    editor.rename(match->span, editor.tokens.bytes(match->span), std::move(match->mapping.replacement),
                  match->mapping.library);
  }
}

void warn_about_string(Editor& editor, const NameMap& names, size_t i) {
  const Tokens& tokens = editor.tokens;
  if (looks_like_code(tokens, i)) {
    if (const std::optional<TextMatch> match = TextScanner(editor, names, tokens[i]).next()) {
      const std::string_view name = tokens.bytes(match->span);
      editor.warn(
          i, "string", name,
          format("This string seems to be code, and holds {}. Pass --strings to translate it.", name));
    }
  }
  if (names_nvidia_library(tokens.text(i))) {
    editor.warn(i, "string", tokens.text(i).substr(0, 100),
                "This seems to name a library of NVIDIA's. Load ROCm's in its place.");
  }
}

}  // namespace taper::detail::hipify
