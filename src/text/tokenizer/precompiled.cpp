// The normalizer Precompiled: SentencePiece's table of replacements, applied as `tokenizers` applies it.
#include <bitset>
#include <cstring>

#include "text/tokenizer/graphemes.h"
#include "text/tokenizer/normalizers.h"

namespace taper::text::tokenization {
namespace {

std::string from_base64(std::string_view text) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  uint32_t bits = 0;
  int count = 0;
  for (const char digit : text.substr(0, text.find_last_not_of('=') + 1)) {
    const size_t value = kDigits.find(digit);
    check(value != std::string_view::npos, "its table is not in base64");
    bits = bits << 6 | static_cast<uint32_t>(value);
    count += 6;
    if (count < 8) continue;
    count -= 8;
    bytes.push_back(static_cast<char>(bits >> count));
  }
  return bytes;
}

// The table is the size of a trie in bytes, that trie as a double array, and the replacements, each ending in
// 0.
class Precompiled {
 public:
  explicit Precompiled(std::string_view table) {
    uint32_t size = 0;
    check(table.size() >= sizeof size, "its table is empty");
    std::memcpy(&size, table.data(), sizeof size);
    table.remove_prefix(sizeof size);
    check(size >= sizeof(uint32_t) && size <= table.size(), "its table is cut short");
    units_.resize(size / sizeof(uint32_t));
    std::memcpy(units_.data(), table.data(), units_.size() * sizeof(uint32_t));
    replacements_ = table.substr(units_.size() * sizeof(uint32_t));
    check_utf8(replacements_, "its table");
    for (char c = 0; c < '\x7F'; ++c) stays_[c] = c != '\r' && !find({&c, 1});
  }

  Piece operator()(Piece piece, Rewriter& rewriter) const {
    const std::string_view text = piece.text;
    size_t copied = 0;
    const auto try_replacing = [&](size_t begin, size_t end) {
      const std::string_view old = text.substr(begin, end - begin);
      const std::optional<std::string_view> replacement = find(old);
      if (!replacement) return false;
      if (copied == 0) rewriter.start(piece);
      rewriter.replace(text.substr(copied, begin - copied));
      rewriter.replace_run(*replacement, count_characters(old));
      copied = end;
      return true;
    };
    for (size_t at = 0; at < text.size();) {
      if (stays_[static_cast<uint8_t>(text[at])] && (at + 1 == text.size() || is_ascii(text[at + 1]))) {
        ++at;
        continue;
      }
      const size_t end = end_of_grapheme_cluster(text, at);
      const bool is_one_character = end - at == character_size(text[at]);
      if (!is_one_character && end - at <= kMaxClusterBytes && try_replacing(at, end)) at = end;
      for (; at < end; at += character_size(text[at])) try_replacing(at, at + character_size(text[at]));
    }
    if (copied == 0) return piece;
    rewriter.replace(text.substr(copied));
    return rewriter.finish();
  }

 private:
  // A longer cluster is looked up one character at a time.
  static constexpr size_t kMaxClusterBytes = 5;

  static uint32_t offset_of(uint32_t unit) { return unit >> 10 << ((unit & 0x200) >> 6); }
  uint32_t unit_at(uint32_t index) const { return index < units_.size() ? units_[index] : 0; }

  // The replacement for the shortest start of `key` that has one.
  std::optional<std::string_view> find(std::string_view key) const {
    uint32_t index = offset_of(units_[0]);
    for (const char c : key) {
      const auto byte = static_cast<uint8_t>(c);
      const uint32_t unit = unit_at(index ^ byte);
      if (byte == 0 || (unit & 0x800000FF) != byte) break;
      index ^= byte ^ offset_of(unit);
      if ((unit & 0x100) == 0) continue;
      const size_t start = unit_at(index) & 0x7FFFFFFF;
      check(start <= replacements_.size() && !is_continuation(replacements_[start]),
            "the table of the normalizer Precompiled is damaged");
      return replacements_.c_str() + start;
    }
    return std::nullopt;
  }

  std::vector<uint32_t> units_;
  std::string replacements_;
  std::bitset<256> stays_;  // The ASCII characters that stay as they are when ASCII follows.
};

}  // namespace

NormalizerStep precompiled_step(std::string_view base64) { return Precompiled(from_base64(base64)); }

}  // namespace taper::text::tokenization
