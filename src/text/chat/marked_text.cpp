#include "text/chat/marked_text.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

namespace taper::text::jinja {
namespace {

utf8proc_category_t category_of(char32_t character) {
  return utf8proc_category(static_cast<int32_t>(character));
}
bool is_cased(char32_t c) { return is_upper(c) || is_lower(c) || category_of(c) == UTF8PROC_CATEGORY_LT; }

bool matches_at(std::string_view text, size_t at, std::string_view wanted) {
  const auto stop = std::mismatch(wanted.begin(), wanted.end(), text.begin() + at).first;
  spend(1 + (stop - wanted.begin()) / 16);
  return stop == wanted.end();
}

// A letter such as ß has no capital of its own, and becomes the capitals of the letters that it folds to.
std::string to_capital(char32_t character, bool starts_word) {
  const auto code = static_cast<int32_t>(character);
  std::array<int32_t, 4> folded{};
  int boundary = 0;
  const auto count = is_lower(character) ? utf8proc_decompose_char(code, folded.data(), folded.size(),
                                                                   UTF8PROC_CASEFOLD, &boundary)
                                         : 1;
  if (count <= 1) return encode_character(starts_word ? utf8proc_totitle(code) : utf8proc_toupper(code));
  std::string capitals;
  for (int i = 0; i < count; ++i)
    capitals += encode_character(starts_word && i > 0 ? folded.at(i) : utf8proc_toupper(folded.at(i)));
  return capitals;
}

std::string to_small(char32_t character, bool ends_word) {
  if (character == U'İ') return "i\u0307";
  if (character == U'Σ' && ends_word) return "ς";
  return encode_character(utf8proc_tolower(static_cast<int32_t>(character)));
}

std::vector<Offsets> split_at_spaces(std::string_view text, int64_t limit, bool from_right) {
  const size_t stop = from_right ? 0 : text.size();
  size_t at = from_right ? text.size() : 0;
  const auto skip = [&](bool spaces) {
    for (size_t next = at; at != stop; at = next)
      if (is_space(from_right ? previous_character(text, next) : read_character(text, next)) != spaces) break;
  };
  std::vector<Offsets> parts;
  for (skip(true); at != stop; skip(true)) {
    const size_t start = at;
    if (limit-- == 0) at = stop;
    skip(false);
    spend(8);
    parts.push_back({std::min(start, at), std::max(start, at)});
  }
  return parts;
}

std::vector<Offsets> split_at(std::string_view text, std::string_view separator, int64_t limit,
                              bool from_right) {
  check(!separator.empty(), "the separator is empty");
  std::vector<Offsets> parts;
  Offsets rest{0, text.size()};
  while (limit-- != 0) {
    const size_t at =
        from_right ? find_last(text.substr(0, rest.end), separator) : find_first(text, separator, rest.begin);
    if (at == kNowhere) break;
    const Offsets before{rest.begin, at};
    const Offsets after{at + separator.size(), rest.end};
    spend(8);
    parts.push_back(from_right ? after : before);
    rest = from_right ? before : after;
  }
  parts.push_back(rest);
  return parts;
}

}  // namespace

std::vector<Offsets> Text::marked_ranges() const {
  std::vector<Offsets> ranges;
  for (size_t at = marks_.find('\1'); at != kNowhere; at = marks_.find('\1', ranges.back().end))
    ranges.push_back({at, std::min(marks_.find('\0', at), size())});
  return ranges;
}

Text& Text::append(std::string_view bytes, bool marked) {
  check_text_size(size() + bytes.size());
  spend_on_bytes(bytes.size());
  bytes_.append(bytes);
  marks_.append(bytes.size(), marked ? '\1' : '\0');
  return *this;
}

Text& Text::append(const Text& other, size_t begin, size_t end) {
  const size_t count = std::min(end, other.size()) - begin;
  check_text_size(size() + count);
  spend_on_bytes(count);
  bytes_.append(other.bytes_, begin, count);
  marks_.append(other.marks_, begin, count);
  return *this;
}

Text& Text::append_repeated(const Text& other, int64_t count) {
  if (other.empty() || count <= 0) return *this;
  check_text_size(std::min<int64_t>(count, INT32_MAX) * other.size());
  for (int64_t i = 0; i < count; ++i) append(other);
  return *this;
}

Text Text::part(size_t begin, size_t end) const {
  Text result;
  result.append(*this, begin, end);
  return result;
}

char32_t previous_character(std::string_view text, size_t& at) {
  at = tokenization::previous_character(text, at);
  return tokenization::character_at(text, at);
}

std::string encode_character(char32_t character) {
  std::string text;
  tokenization::append_character(text, character);
  return text;
}

int64_t count_characters(std::string_view text) {
  spend_on_bytes(text.size());
  return static_cast<int64_t>(tokenization::count_characters(text));
}

size_t character_offset(std::string_view text, int64_t index) {
  size_t at = 0;
  for (; index > 0 && at < text.size(); --index) read_character(text, at);
  spend(at / 8);
  return at;
}

bool is_space(char32_t c) {
  if (c < 0x80) return (c >= 0x09 && c <= 0x0d) || (c >= 0x1c && c <= 0x20);
  return c == 0x85 || (category_of(c) >= UTF8PROC_CATEGORY_ZS && category_of(c) <= UTF8PROC_CATEGORY_ZP);
}
bool is_letter(char32_t c) {
  return category_of(c) >= UTF8PROC_CATEGORY_LU && category_of(c) <= UTF8PROC_CATEGORY_LO;
}
bool is_decimal(char32_t c) { return category_of(c) == UTF8PROC_CATEGORY_ND; }
bool is_upper(char32_t c) { return category_of(c) == UTF8PROC_CATEGORY_LU; }
bool is_lower(char32_t c) { return category_of(c) == UTF8PROC_CATEGORY_LL; }
bool is_printable(char32_t c) {
  return c == ' ' || (category_of(c) != UTF8PROC_CATEGORY_CN && category_of(c) < UTF8PROC_CATEGORY_ZS);
}

size_t find_first(std::string_view text, std::string_view wanted, size_t from) {
  if (wanted.empty()) return from <= text.size() ? from : kNowhere;
  while (from + wanted.size() <= text.size()) {
    const size_t at = std::min(text.find(wanted[0], from), text.size());
    spend_on_bytes(at - from);
    if (at + wanted.size() <= text.size() && matches_at(text, at, wanted)) return at;
    from = at + 1;
  }
  return kNowhere;
}

size_t find_last(std::string_view text, std::string_view wanted) {
  if (wanted.size() > text.size()) return kNowhere;
  for (size_t at = text.size() - wanted.size() + 1; at-- > 0;)
    if (matches_at(text, at, wanted)) return at;
  return kNowhere;
}

Text strip(const Text& text, Side side, const Text* characters) {
  const auto is_stripped = [&](char32_t character) {
    spend();
    return characters ? find_first(characters->view(), encode_character(character)) != kNowhere
                      : is_space(character);
  };
  size_t begin = 0;
  size_t end = text.size();
  if (side != Side::right)
    for (size_t at = begin; at < end && is_stripped(read_character(text.view(), at));) begin = at;
  if (side != Side::left)
    for (size_t at = end; at > begin && is_stripped(previous_character(text.view(), at));) end = at;
  return text.part(begin, end);
}

Text pad(const Text& text, int64_t width, Side side, const Text& fill) {
  check(count_characters(fill.view()) == 1, "the fill must be one character");
  const int64_t missing = std::max<int64_t>(std::max<int64_t>(width, 0) - count_characters(text.view()), 0);
  const int64_t left = side == Side::left    ? missing
                       : side == Side::right ? 0
                                             : missing / 2 + (missing & width & 1);
  Text result;
  result.append_repeated(fill, left).append(text).append_repeated(fill, missing - left);
  return result;
}

Text replace(const Text& text, std::string_view from, const Text& to, int64_t count) {
  Text result;
  size_t copied = 0;
  for (size_t search = 0; count-- != 0;) {
    const size_t at = find_first(text.view(), from, search);
    if (at == kNowhere) break;
    result.append(text, copied, at).append(to);
    search = copied = at + from.size();
    if (!from.empty()) continue;
    // The empty string is found between all characters.
    if (search == text.size()) break;
    read_character(text.view(), search);
  }
  result.append(text, copied);
  return result;
}

std::vector<Offsets> split(std::string_view text, const Text* separator, int64_t limit, Side from) {
  const bool from_right = from == Side::right;
  if (!separator) spend(text.size() / 4);
  std::vector<Offsets> parts = separator ? split_at(text, separator->view(), limit, from_right)
                                         : split_at_spaces(text, limit, from_right);
  if (from_right) std::ranges::reverse(parts);
  return parts;
}

std::vector<Offsets> split_lines(std::string_view text, bool keep_ends) {
  constexpr std::u32string_view kLineEnds = U"\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029";
  spend(text.size() / 4);
  std::vector<Offsets> lines;
  size_t begin = 0;
  for (size_t at = 0; at < text.size();) {
    const size_t end = at;
    if (kLineEnds.find(read_character(text, at)) == kNowhere) continue;
    if (text.substr(end, 2) == "\r\n") ++at;
    spend(8);
    lines.push_back({begin, keep_ends ? at : end});
    begin = at;
  }
  if (begin < text.size()) lines.push_back({begin, text.size()});
  return lines;
}

Text change_case(const Text& text, Case to) {
  const std::string_view bytes = text.view();
  Text result;
  char32_t before = ' ';
  for (size_t at = 0; at < bytes.size();) {
    const size_t start = at;
    const char32_t character = read_character(bytes, at);
    const bool is_first = (to == Case::capitalized && start == 0) || (to == Case::title && !is_cased(before));
    const bool follows_break = is_space(before) || std::u32string_view(U"-({[<").find(before) != kNowhere;
    size_t after = at;
    const bool ends_word =
        is_cased(before) && (at == bytes.size() || !is_cased(read_character(bytes, after)));
    const bool is_capital = is_first || to == Case::upper || (to == Case::title_of_jinja && follows_break);
    result.append(is_capital ? to_capital(character, is_first) : to_small(character, ends_word),
                  text.is_marked(start));
    before = character;
  }
  return result;
}

Text escape_html(const Text& text) {
  constexpr std::string_view kEscaped = "&<>'\"";
  constexpr std::array<std::string_view, 5> kEntities{"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  Text result;
  for (size_t at = 0; at < text.size(); ++at) {
    const size_t index = kEscaped.find(text.view()[at]);
    result.append(index == kNowhere ? text.view().substr(at, 1) : kEntities.at(index), text.is_marked(at));
  }
  return result;
}

}  // namespace taper::text::jinja
