#include "text/tokenizer/normalizers.h"

#include <algorithm>

#include "base/cancel.h"
#include "text/tokenizer/characters.h"
#include "text/tokenizer/pattern.h"

namespace taper::text::tokenization {
namespace {

// Several steps that each lengthen a text would multiply. One normal form makes at most 11 times the bytes.
constexpr size_t kMaxGrowth = 64;

// Calls change(c, text of c, rewriter) in place of each character that `is_changed` picks.
template <class IsChanged, class Change>
NormalizerStep character_step(IsChanged is_changed, Change change) {
  return [=](Piece piece, Rewriter& rewriter) {
    const std::string_view text = piece.text;
    size_t copied = 0;
    for (size_t at = 0; at < text.size();) {
      const size_t begin = at;
      const char32_t c = read_character(text, at);
      if (!is_changed(c)) continue;
      if (copied == 0) rewriter.start(piece);
      rewriter.replace(text.substr(copied, begin - copied));
      change(c, text.substr(begin, at - begin), rewriter);
      copied = at;
    }
    if (copied == 0) return piece;
    rewriter.replace(text.substr(copied));
    return rewriter.finish();
  };
}

NormalizerStep removing_step(const CharacterMap& removed) {
  return character_step([&removed](char32_t c) { return removed[c]; },
                        [](char32_t, std::string_view text, Rewriter& rewriter) { rewriter.drop(text); });
}

// Removes some characters, and turns some others into spaces.
template <class IsRemoved, class IsSpace>
NormalizerStep cleaning_step(IsRemoved is_removed, IsSpace is_space) {
  return character_step([=](char32_t c) { return (c < ' ' || c > '~') && (is_removed(c) || is_space(c)); },
                        [=](char32_t c, std::string_view text, Rewriter& rewriter) {
                          return is_removed(c) ? rewriter.drop(text) : rewriter.replace(" ");
                        });
}

NormalizerStep nmt_step() {
  const auto is_removed = [](char32_t c) {
    return (c >= 1 && c <= 8) || c == 0xB || (c >= 0xE && c <= 0x1F) || c == 0x7F || c == 0x8F || c == 0x9F;
  };
  const auto is_space = [](char32_t c) {
    return (c >= '\t' && c <= '\r') || c == 0x1680 || (c >= 0x200B && c <= 0x200F) || c == 0x2028 ||
           c == 0x2029 || c == 0x2581 || c == 0xFEFF || c == 0xFFFD;
  };
  return cleaning_step(is_removed, is_space);
}

NormalizerStep lowercase_step() {
  const CharacterMap& capitals = character_table<kChangedByLowercase>();
  return character_step([&capitals](char32_t c) { return capitals[c]; },
                        [](char32_t c, std::string_view, Rewriter& rewriter) {
                          if (c == U'İ') return rewriter.expand("i\u0307");
                          std::string lower;
                          append_character(lower, to_lowercase(c));
                          rewriter.replace(lower);
                        });
}

bool is_chinese_for_bert(char32_t c) {
  if (c < 0x3400) return false;
  return c <= 0x4DBF || (c >= 0x4E00 && c <= 0x9FFF) || (c >= 0xF900 && c <= 0xFAFF) ||
         (c >= 0x20000 && c <= 0x2A6DF) || (c >= 0x2A700 && c <= 0x2B81F) || (c >= 0x2B920 && c <= 0x2CEAF) ||
         (c >= 0x2F800 && c <= 0x2FA1F);
}

void add_bert_steps(const Json& settings, std::vector<NormalizerStep>& steps) {
  if (settings["clean_text"].boolean()) {
    const CharacterMap& controls = character_table<kBertControls>();
    steps.push_back(cleaning_step([&controls](char32_t c) { return controls[c]; },
                                  [](char32_t c) { return is_white_space(c); }));
  }
  if (settings["handle_chinese_chars"].boolean()) {
    steps.push_back(character_step([](char32_t c) { return is_chinese_for_bert(c); },
                                   [](char32_t, std::string_view text, Rewriter& rewriter) {
                                     rewriter.prepend(" ");
                                     rewriter.replace(text);
                                     rewriter.append(" ");
                                   }));
  }
  const bool lowercase = settings["lowercase"].boolean();
  if (flag_of(settings, "strip_accents", lowercase)) {
    steps.push_back(normal_form_step(false, false));
    steps.push_back(removing_step(character_table<kNonspacingMarks>()));
  }
  if (lowercase) steps.push_back(lowercase_step());
}

NormalizerStep strip_step(bool left, bool right) {
  return [=](Piece piece, Rewriter&) {
    const size_t begin = left ? skip_white_space(piece.text, 0) : 0;
    const size_t end = right ? skip_white_space_backward(piece.text, piece.text.size()) : piece.text.size();
    return piece.slice(begin, std::max(begin, end));
  };
}

NormalizerStep replace_step(const Pattern& pattern, const std::string& content) {
  return [=](Piece piece, Rewriter& rewriter) {
    size_t copied = 0;
    bool is_changed = false;
    pattern.for_each_match(piece.text, [&](size_t begin, size_t end) {
      if (!is_changed) rewriter.start(piece);
      is_changed = true;
      rewriter.replace(piece.text.substr(copied, begin - copied));
      rewriter.drop(piece.text.substr(begin, end - begin));
      rewriter.append(content);
      copied = end;
      return true;
    });
    if (!is_changed) return piece;
    rewriter.replace(piece.text.substr(copied));
    return rewriter.finish();
  };
}

NormalizerStep prepend_step(const std::string& prefix) {
  return [=](Piece piece, Rewriter& rewriter) {
    rewriter.start(piece);
    rewriter.prepend(prefix);
    rewriter.replace(piece.text);
    return rewriter.finish();
  };
}

bool lies_within(std::string_view part, std::string_view whole) {
  return std::less_equal()(whole.data(), part.data()) &&
         std::less()(part.data(), whole.data() + whole.size());
}

}  // namespace

Normalizer::Normalizer(const Json& root) {
  for_each_step(root, "normalizer", "normalizers",
                [&](std::string_view type, const Json& settings) { add(type, settings); });
}

void Normalizer::add(std::string_view type, const Json& settings) {
  if (type == "BertNormalizer") {
    add_bert_steps(settings, steps_);
  } else if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    steps_.push_back(normal_form_step(type[2] == 'K', type.back() == 'C'));
  } else if (type == "Lowercase") {
    steps_.push_back(lowercase_step());
  } else if (type == "Strip") {
    steps_.push_back(strip_step(settings["strip_left"].boolean(), settings["strip_right"].boolean()));
  } else if (type == "StripAccents") {
    steps_.push_back(removing_step(character_table<kCombiningMarks>()));
  } else if (type == "Nmt") {
    steps_.push_back(nmt_step());
  } else if (type == "Precompiled") {
    steps_.push_back(precompiled_step(settings["precompiled_charsmap"].string()));
  } else if (type == "Replace") {
    steps_.push_back(replace_step(Pattern(settings["pattern"]), std::string(text_of(settings["content"]))));
  } else if (type == "Prepend") {
    steps_.push_back(prepend_step(std::string(text_of(settings["prepend"]))));
  } else if (type == "ByteLevel") {
    steps_.emplace_back(to_byte_level);
  } else {
    fail("Taper does not know it");
  }
}

Piece Normalizer::normalize(Piece piece, Scratch& scratch) const {
  const size_t max_size = kMaxGrowth * piece.text.size() + kMaxTokenBytes;
  for (Rewriter& rewriter : scratch) rewriter.limit_size(max_size);
  size_t unused = 0;
  for (const NormalizerStep& step : steps_) {
    if (piece.text.empty()) break;
    if (piece.text.size() > kMaxTokenBytes) stop_if_cancelled();
    const Piece result = step(piece, scratch[unused]);
    if (!lies_within(result.text, piece.text)) unused = 1 - unused;
    piece = result;
  }
  return piece;
}

}  // namespace taper::text::tokenization
