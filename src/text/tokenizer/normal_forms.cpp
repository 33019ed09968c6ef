// Unicode's four normal forms. utf8proc knows how characters decompose and compose, which never changes for a
// character once it is assigned. Characters that are newer than those `tokenizers` knows are left alone.
#include <utf8proc.h>

#include <algorithm>

#include "text/tokenizer/characters.h"
#include "text/tokenizer/normalizers.h"

namespace taper::text::tokenization {
namespace {

class NormalForm {
 public:
  NormalForm(bool compatibility, bool compose) : compatibility_(compatibility), compose_(compose) {}

  // Works on each run of characters that can change, together with the character before the run.
  Piece operator()(Piece piece, Rewriter& rewriter) const {
    const std::string_view text = piece.text;
    std::vector<Part> parts;
    size_t copied = 0;
    for (size_t at = skip_ascii(text); at < text.size(); at = skip_ascii(text, at)) {
      size_t begin = at;
      if (!can_change_[read_character(text, at)]) continue;
      if (begin > 0) begin = previous_character(text, begin);
      while (at < text.size() && can_change_[character_at(text, at)]) at += character_size(text[at]);
      if (copied == 0) rewriter.start(piece);
      rewriter.replace(text.substr(copied, begin - copied));
      decompose(text.substr(begin, at - begin), parts);
      if (compose_) compose(parts);
      write(parts, rewriter);
      copied = at;
    }
    if (copied == 0) return piece;
    rewriter.replace(text.substr(copied));
    return rewriter.finish();
  }

 private:
  struct Part {
    char32_t character;
    int16_t combining_class;
    int16_t sources;  // How many characters of the source it takes the place of.
  };

  void decompose(std::string_view text, std::vector<Part>& parts) const {
    parts.clear();
    const auto options =
        static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatibility_ ? UTF8PROC_COMPAT : 0));
    for (size_t at = 0; at < text.size();) {
      const char32_t c = read_character(text, at);
      if (!can_change_[c]) {
        parts.push_back({c, 0, 1});
        continue;
      }
      std::array<int32_t, 18> characters;  // The longest decomposition is that of U+FDFA.
      const auto count = utf8proc_decompose_char(static_cast<int32_t>(c), characters.data(),
                                                 characters.size(), options, nullptr);
      for (int i = 0; i < count; ++i) {
        parts.push_back({static_cast<char32_t>(characters.at(i)),
                         utf8proc_get_property(characters[i])->combining_class, i == 0});
      }
    }
    const auto is_starter = [](const Part& part) { return part.combining_class == 0; };
    for (auto first = parts.begin(); first != parts.end();) {
      const auto last = std::find_if(first, parts.end(), is_starter);
      if (!std::ranges::is_sorted(first, last, {}, &Part::combining_class))
        std::ranges::stable_sort(first, last, {}, &Part::combining_class);
      first = std::find_if_not(last, parts.end(), is_starter);
    }
  }

  std::optional<char32_t> composition(char32_t first, char32_t second) const {
    if (!can_change_[second]) return std::nullopt;
    std::array<int32_t, 2> pair{static_cast<int32_t>(first), static_cast<int32_t>(second)};
    const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    if (utf8proc_normalize_utf32(pair.data(), 2, options) != 1 || !can_change_[pair[0]]) return std::nullopt;
    return pair[0];
  }

  void compose(std::vector<Part>& parts) const {
    size_t count = 0;
    Part* starter = nullptr;
    for (const Part part : parts) {
      if (starter &&
          (starter == &parts[count - 1] || parts[count - 1].combining_class < part.combining_class)) {
        if (const std::optional<char32_t> composed = composition(starter->character, part.character)) {
          starter->character = *composed;
          starter->sources += part.sources;
          continue;
        }
      }
      if (part.combining_class == 0) starter = &parts[count];
      parts[count++] = part;
    }
    parts.resize(count);
  }

  static void write(const std::vector<Part>& parts, Rewriter& rewriter) {
    std::string character;
    for (const Part& part : parts) {
      character.clear();
      append_character(character, part.character);
      rewriter.replace_run(character, part.sources);
    }
  }

  bool compatibility_;
  bool compose_;
  const CharacterMap& can_change_ = character_table<kChangedByNormalForms>();
};

}  // namespace

NormalizerStep normal_form_step(bool compatibility, bool compose) {
  return NormalForm(compatibility, compose);
}

}  // namespace taper::text::tokenization
