#include "text/tokenizer/regex_translation.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/text.h"

namespace taper::text::tokenization {
namespace {

constexpr size_t kMaxRegexBytes = 1 << 14;
constexpr int kMaxRegexDepth = 64;
// These two bound the time that a translation takes.
constexpr size_t kMaxSets = 512;
constexpr int kMaxClassEscapes = 256;
constexpr char32_t kAsciiCount = 0x80;
// Until the bytes are assigned, a set stands in the translation as its index between two of these.
constexpr char kSetMark = '@';

struct RegexFlags {
  bool ignore_case = false;
  bool dot_matches_newline = false;
};

// Parses an expression into PCRE2's syntax, with a placeholder for each set of characters.
class RegexParser {
 public:
  explicit RegexParser(std::string_view source) : source_(source) {}

  std::string parse() {
    std::string pattern = alternatives({});
    check(at_end(), "it has a ')' without a '('");
    return pattern;
  }
  const std::vector<CharacterSet>& sets() const { return sets_; }

 private:
  bool at_end() const { return at_ == source_.size(); }
  bool next_is(std::string_view text) const { return source_.substr(at_).starts_with(text); }
  bool take(std::string_view text) {
    if (!next_is(text)) return false;
    at_ += text.size();
    return true;
  }
  char32_t take_character() {
    check(!at_end(), "it ends too early");
    return read_character(source_, at_);
  }
  std::string_view take_through(char last) {
    const size_t end = source_.find(last, at_);
    check(end != std::string_view::npos, "a '{}' is missing", std::string(1, last));
    const size_t begin = std::exchange(at_, end + 1);
    return source_.substr(begin, end - begin);
  }
  [[noreturn]] void refuse(size_t begin) const {
    fail("'{}' is not supported", source_.substr(begin, at_ - begin));
  }
  void descend() {
    ++depth_;
    check(depth_ <= kMaxRegexDepth, "it is nested more than {} deep", kMaxRegexDepth);
  }

  std::string placeholder(const CharacterSet& set) {
    const size_t index = std::ranges::find(sets_, set) - sets_.begin();
    if (index == sets_.size()) sets_.push_back(set);
    check(index < kMaxSets, "it has more than {} different characters and classes", kMaxSets);
    return kSetMark + std::to_string(index) + kSetMark;
  }

  std::string alternatives(RegexFlags flags) {
    descend();
    std::string pattern;
    while (!at_end() && !next_is(")")) {
      if (take("|")) {
        pattern += '|';
        last_folded_ = 0;
      } else {
        pattern += quantified(atom(flags));
      }
    }
    --depth_;
    return pattern;
  }

  // Oniguruma reads a{1,2}+ as (a{1,2})+ and a{2}? as (a{2})?, where PCRE2 sees one quantifier.
  std::string quantified(std::string pattern) {
    for (int count = 0;; ++count) {
      const std::string quantifier = take_quantifier();
      if (quantifier.empty()) return pattern;
      check(count < kMaxRegexDepth, "it is nested more than {} deep", kMaxRegexDepth);
      pattern = (count == 0 ? pattern : "(?:" + pattern + ")") + quantifier;
    }
  }

  std::string take_quantifier() {
    for (const std::string_view quantifier : {"??", "?+", "?", "*?", "*+", "*", "+?", "++", "+"}) {
      if (take(quantifier)) return std::string(quantifier);
    }
    if (!next_is("{")) return "";
    const size_t end = source_.find_first_not_of("0123456789,", at_ + 1);
    if (end == std::string_view::npos || source_[end] != '}') return "";
    const std::string bounds(source_.substr(at_ + 1, end - at_ - 1));
    const auto commas = std::ranges::count(bounds, ',');
    if (bounds.empty() || bounds == "," || commas > 1) return "";
    at_ = end + 1;
    return (bounds[0] == ',' ? "{0" : "{") + bounds + (commas == 1 && take("?") ? "}?" : "}");
  }

  std::string atom(RegexFlags flags) {
    const size_t begin = at_;
    if (!take_quantifier().empty()) refuse(begin);
    if (take("(")) return group(flags);
    for (const std::string_view anchor : {"^", "$", "\\A", "\\z", "\\Z"}) {
      if (take(anchor)) return std::string(anchor);
    }
    if (take("\\b")) return word_boundary("(?:(?<=W)(?!W)|(?<!W)(?=W))");
    if (take("\\B")) return word_boundary("(?:(?<=W)(?=W)|(?<!W)(?!W))");
    const char32_t before = std::exchange(last_folded_, 0);
    if (take(".")) return placeholder(flags.dot_matches_newline ? ~CharacterSet() : ~CharacterSet('\n'));
    if (take("[")) return placeholder(bracketed(flags));
    if (const std::optional<CharacterSet> set = take_class_escape(kOtherRegexWordCharacters)) {
      if (flags.ignore_case && (source_[begin + 1] | 0x20) == 'p')
        fail("(?i) is supported only for ASCII letters");
      return placeholder(*set);
    }
    const char32_t c = take_literal();
    if (!flags.ignore_case) return placeholder(CharacterSet(c));
    last_folded_ = to_lowercase(c);
    for (const std::string_view pair : {"ss", "st", "ff", "fi", "fl"}) {
      if (before == character_at(pair, 0) && last_folded_ == character_at(pair, 1))
        fail("(?i) is not supported for '{}', which is also a single letter", pair);
    }
    return placeholder(with_both_cases(CharacterSet(c)));
  }

  void count_class_escape() {
    ++class_escapes_;
    check(class_escapes_ <= kMaxClassEscapes, "it has more than {} escapes such as \\w", kMaxClassEscapes);
  }

  std::string word_boundary(std::string_view form) {
    count_class_escape();
    return replace_all(form, "W", placeholder(word_characters(kOtherRegexWordCharacters)));
  }

  std::string group(RegexFlags flags) {
    const size_t begin = at_ - 1;
    std::string opening = "(?:";
    if (next_is("?=") || next_is("?!") || next_is("?>") || next_is("?<=") || next_is("?<!")) {
      at_ += next_is("?<") ? 3 : 2;
      opening = source_.substr(begin, at_ - begin);
    } else if (take("?<")) {
      take_through('>');  // Nothing refers to a group's name.
    } else if (take("?")) {
      for (bool on = true; !take(":");) {
        // Flags without a colon hold to the end of the enclosing group, and take its later alternatives in.
        if (take(")")) return opening + alternatives(flags) + ")";
        const char32_t flag = take_character();
        if (flag == '-') {
          on = false;
        } else if (flag == 'i') {
          flags.ignore_case = on;
        } else if (flag == 'm') {
          flags.dot_matches_newline = on;
        } else {
          refuse(begin);
        }
      }
    }
    const std::string inside = alternatives(flags);
    check(take(")"), "a ')' is missing");
    return opening + inside + ")";
  }

  // Parses what follows a '['.
  CharacterSet bracketed(RegexFlags flags) {
    descend();
    const bool is_negated = take("^");
    CharacterSet common = ~CharacterSet();
    CharacterSet set = take("]") ? CharacterSet(']') : CharacterSet();
    while (!take("]")) {
      if (take("&&")) {
        common = common & std::exchange(set, {});
      } else {
        set = set | bracket_item();
      }
    }
    --depth_;
    set = flags.ignore_case ? with_both_cases(set & common) : set & common;
    return is_negated ? ~set : set;
  }

  CharacterSet bracket_item() {
    const size_t begin = at_;
    if (take("[:")) {
      take_through(']');
      refuse(begin);
    }
    if (take("[")) return bracketed({});
    if (std::optional<CharacterSet> set = take_class_escape(kOtherRegexWordCharactersInClass)) return *set;
    const char32_t first = take_literal();
    if (next_is("-]") || next_is("-&&") || !take("-")) return CharacterSet(first);
    if (take("[")) refuse(begin);
    const char32_t last = take_literal();
    if (last < first) refuse(begin);
    return {first, last};
  }

  std::optional<CharacterSet> take_class_escape(std::string_view other_word_characters) {
    const size_t begin = at_;
    if (!next_is("\\") || at_ + 1 == source_.size()) return std::nullopt;
    const char letter = source_[at_ + 1];
    if (std::string_view("dDhHsSwWpP").find(letter) == std::string_view::npos) return std::nullopt;
    at_ += 2;
    count_class_escape();
    bool is_negated = letter < 'a';
    std::optional<CharacterSet> set;
    switch (letter | 0x20) {
      case 'd':
        set = find_property("Nd");
        break;
      case 'h':
        set = CharacterSet('0', '9') | CharacterSet('a', 'f') | CharacterSet('A', 'F');
        break;
      case 's':
        set = white_space();
        break;
      case 'w':
        set = word_characters(other_word_characters);
        break;
      default:
        if (!take("{")) refuse(begin);
        if (take("^")) is_negated = !is_negated;
        set = find_property(take_through('}'));
    }
    if (!set) refuse(begin);
    return is_negated ? ~*set : *set;
  }

  char32_t take_literal() {
    const size_t begin = at_;
    if (!take("\\")) return take_character();
    // \xHH is a byte, which is a character only in ASCII.
    if (take("x{")) return code_point(take_through('}'), kCodePointCount, begin);
    if (take("x")) return code_point(take_digits(2), kAsciiCount, begin);
    if (take("u")) return code_point(take_digits(4), kCodePointCount, begin);
    const char32_t c = take_character();
    const size_t control = std::u32string_view(U"tnvfrae").find(c);
    if (control != std::u32string_view::npos) return U"\t\n\v\f\r\a\x1B"[control];
    if ((c >= '0' && c <= '9') || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z')) refuse(begin);
    return c;
  }

  std::string_view take_digits(size_t count) {
    const size_t begin = at_;
    for (size_t i = 0; i < count; ++i) take_character();
    return source_.substr(begin, at_ - begin);
  }

  char32_t code_point(std::string_view digits, char32_t limit, size_t begin) const {
    uint32_t value = 0;
    const char* const end = digits.data() + digits.size();
    const std::from_chars_result result = std::from_chars(digits.data(), end, value, 16);
    if (result.ec != std::errc() || result.ptr != end || value >= limit) refuse(begin);
    return value;
  }

  // Beyond ASCII, one letter can equal several others, which a byte for each character cannot express.
  static CharacterSet with_both_cases(CharacterSet set) {
    static const CharacterSet cased =
        (*find_property("Ll") | *find_property("Lu") | *find_property("Nl") |
         CharacterSet::parse(kChangedByLowercase) | CharacterSet(0x345) | CharacterSet(U'ⓐ', U'ⓩ')) &
        ~CharacterSet(0, kAsciiCount - 1);
    check((set & cased).empty(), "(?i) is supported only for ASCII letters");
    for (char32_t lower = 'a'; lower <= 'z'; ++lower) {
      const char32_t upper = lower - 'a' + 'A';
      if (!set.contains(lower) && !set.contains(upper)) continue;
      set = set | CharacterSet(lower) | CharacterSet(upper);
      if (lower == 's') set = set | CharacterSet(0x17F);   // The long s.
      if (lower == 'k') set = set | CharacterSet(0x212A);  // The sign for kelvin.
    }
    return set;
  }

  std::string_view source_;
  size_t at_ = 0;
  int depth_ = 0;
  int class_escapes_ = 0;
  char32_t last_folded_ = 0;  // The atom before, if it was a letter under (?i).
  std::vector<CharacterSet> sets_;
};

// Gives each character its byte, and each byte a character that has it.
struct ByteAssignment {
  explicit ByteAssignment(const std::vector<CharacterSet>& sets) {
    for (char32_t c = 0; c < kAsciiCount; ++c) {
      runs.push_back({c + 1, static_cast<uint8_t>(c)});
      samples.push_back(c);
    }
    std::vector<std::pair<char32_t, size_t>> changes{{kCodePointCount, sets.size()}};
    for (size_t i = 0; i < sets.size(); ++i) {
      for (const char32_t bound : sets[i].bounds()) changes.emplace_back(bound, i);
    }
    std::ranges::sort(changes);
    std::map<std::string, uint8_t> bytes;
    std::string membership(sets.size() + 1, 0);
    for (const auto& [bound, set] : changes) {
      if (const char32_t begin = runs.back().end; bound > begin) {
        const auto [found, is_new] = bytes.try_emplace(membership, static_cast<uint8_t>(samples.size()));
        if (is_new) samples.push_back(begin);
        check(samples.size() <= 256, "it tells more than 128 groups of characters apart beyond ASCII");
        runs.push_back({bound, found->second});
      }
      membership[set] ^= 1;
    }
  }

  // A class in PCRE2's syntax.
  std::string bytes_of(const CharacterSet& set) const {
    const auto escaped = [](size_t byte) {
      constexpr std::string_view kDigits = "0123456789abcdef";
      return std::string{'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
    };
    std::string listed;
    for (size_t byte = 0; byte < samples.size(); ++byte) {
      if (set.contains(samples[byte])) listed += escaped(byte);
    }
    return listed.empty() ? "[^\\x00-\\xff]" : "[" + listed + "]";
  }

  std::vector<CharacterMap::Run> runs;
  std::vector<char32_t> samples;
};

}  // namespace

TranslatedRegex translate_regex(std::string_view source) {
  check(source.size() <= kMaxRegexBytes, "it is longer than {} bytes", kMaxRegexBytes);
  RegexParser parser(source);
  const std::string parsed = parser.parse();
  const ByteAssignment assignment(parser.sets());
  std::string pattern;
  for (std::string_view rest = parsed; !rest.empty();) {
    pattern += take_until(rest, kSetMark);
    if (const std::optional<size_t> set = parse_decimal<size_t>(take_until(rest, kSetMark)))
      pattern += assignment.bytes_of(parser.sets()[*set]);
  }
  return {pattern, CharacterMap(assignment.runs)};
}

}  // namespace taper::text::tokenization
