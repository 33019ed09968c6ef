#include "text/tokenizer/graphemes.h"

#include "text/tokenizer/characters.h"

namespace taper::text::tokenization {
namespace {

// The values of kGraphemeRoles. Those from `linker` on join the cluster before them.
enum class GraphemeRole : uint8_t {
  other,
  control,
  prefix,
  consonant,
  pictograph,
  linker,
  conjunct_extender,
  extender,
  spacing_mark
};

constexpr char32_t kZeroWidthJoiner = 0x200D;

enum class Hangul : uint8_t { none, leading, vowel, trailing, open_syllable, closed_syllable };

Hangul hangul_of(char32_t c) {
  if (c >= 0xAC00 && c <= 0xD7A3)
    return (c - 0xAC00) % 28 == 0 ? Hangul::open_syllable : Hangul::closed_syllable;
  if ((c >= 0x1100 && c <= 0x115F) || (c >= 0xA960 && c <= 0xA97C)) return Hangul::leading;
  if ((c >= 0x1160 && c <= 0x11A7) || (c >= 0xD7B0 && c <= 0xD7C6)) return Hangul::vowel;
  if ((c >= 0x11A8 && c <= 0x11FF) || (c >= 0xD7CB && c <= 0xD7FB)) return Hangul::trailing;
  return Hangul::none;
}

bool continues_syllable(char32_t before, char32_t c) {
  const Hangul first = hangul_of(before);
  if (first == Hangul::none) return false;
  const Hangul second = hangul_of(c);
  if (first == Hangul::leading) return second != Hangul::none && second != Hangul::trailing;
  return second == Hangul::trailing ||
         (second == Hangul::vowel && (first == Hangul::vowel || first == Hangul::open_syllable));
}

bool is_flag_letter(char32_t c) { return c >= 0x1F1E6 && c <= 0x1F1FF; }

// What the rules need to know of a cluster so far.
class OpenCluster {
 public:
  bool takes(char32_t c, GraphemeRole role) const {
    if (last_role_ == GraphemeRole::control || role == GraphemeRole::control)
      return last_ == '\r' && c == '\n';
    if (role >= GraphemeRole::linker || last_role_ == GraphemeRole::prefix) return true;
    if (role == GraphemeRole::consonant) return is_linked_;
    if (role == GraphemeRole::pictograph) return in_emoji_ && last_ == kZeroWidthJoiner;
    return (has_half_a_flag_ && is_flag_letter(c)) || continues_syllable(last_, c);
  }

  void add(char32_t c, GraphemeRole role) {
    const bool stays_in_conjunct = role == GraphemeRole::linker || role == GraphemeRole::conjunct_extender;
    is_linked_ = in_conjunct_ && stays_in_conjunct && (is_linked_ || role == GraphemeRole::linker);
    in_conjunct_ = role == GraphemeRole::consonant || (in_conjunct_ && stays_in_conjunct);
    const bool stays_in_emoji =
        (stays_in_conjunct || role == GraphemeRole::extender) && last_ != kZeroWidthJoiner;
    in_emoji_ = role == GraphemeRole::pictograph || (in_emoji_ && stays_in_emoji);
    has_half_a_flag_ = !has_half_a_flag_ && is_flag_letter(c);
    last_ = c;
    last_role_ = role;
  }

 private:
  char32_t last_ = 0;
  GraphemeRole last_role_ = GraphemeRole::other;
  bool in_conjunct_ = false;
  bool is_linked_ = false;
  bool in_emoji_ = false;
  bool has_half_a_flag_ = false;
};

}  // namespace

size_t end_of_grapheme_cluster(std::string_view text, size_t at) {
  const CharacterMap& roles = character_table<kGraphemeRoles>();
  OpenCluster cluster;
  for (const size_t begin = at; at < text.size(); at += character_size(text[at])) {
    const char32_t c = character_at(text, at);
    const auto role = static_cast<GraphemeRole>(roles[c]);
    if (at > begin && !cluster.takes(c, role)) break;
    cluster.add(c, role);
  }
  return at;
}

}  // namespace taper::text::tokenization
