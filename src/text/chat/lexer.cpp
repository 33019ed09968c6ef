#include "text/chat/lexer.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace taper::text::jinja {
namespace {

bool is_ascii_digit(char c) { return c >= '0' && c <= '9'; }

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source) {}

  std::vector<Lexeme> run() {
    while (at_ < source_.size()) {
      size_t open = source_.find('{', at_);
      while (open != kNowhere && std::string_view("{%#").find(byte(open + 1)) == kNowhere)
        open = source_.find('{', open + 1);
      read_data(std::min(open, source_.size()));
      if (open == kNowhere) break;
      if (byte(open + 1) == '#') {
        skip_comment();
      } else if (const size_t end = end_of_word_tag(open, "raw"); end != kNowhere) {
        read_raw(end);
      } else {
        read_tag(byte(open + 1) == '%');
      }
    }
    add(Lexeme::Kind::end, "the end of the template");
    return std::move(lexemes_);
  }

 private:
  char byte(size_t at) const { return at < source_.size() ? source_[at] : '\0'; }
  bool is_sign(size_t at) const { return byte(at) == '-' || byte(at) == '+'; }
  bool has(size_t at, std::string_view text) const { return source_.substr(at).starts_with(text); }

  int line() {
    line_ += static_cast<int>(std::count(source_.begin() + counted_, source_.begin() + at_, '\n'));
    counted_ = at_;
    return line_;
  }
  void expect(bool ok, std::string_view problem) {
    if (!ok) fail("line {}: {}", line(), problem);
  }
  void add(Lexeme::Kind kind, std::string_view text, Value value = {}) {
    lexemes_.push_back({kind, line(), std::string(text), std::move(value)});
  }

  size_t after_spaces(size_t at) const {
    for (size_t next = at; at < source_.size() && is_space(read_character(source_, next));) at = next;
    return at;
  }

  // Reads the text up to the tag that opens at `open`, and moves past that tag's opening.
  void read_data(size_t open) {
    size_t end = open;
    if (open < source_.size() && byte(open + 2) == '-') {
      for (size_t at = end; at > at_ && is_space(previous_character(source_, at));) end = at;
    } else if (open < source_.size() && byte(open + 2) != '+' && byte(open + 1) != '{') {
      const size_t line_start = at_ + (source_.substr(at_, open - at_).rfind('\n') + 1);
      if ((line_start == 0 || byte(line_start - 1) == '\n') && after_spaces(line_start) == open)
        end = line_start;
    }
    if (end > at_) add(Lexeme::Kind::data, "text", Value::string(source_.substr(at_, end - at_)));
    at_ = std::min(open + (is_sign(open + 2) ? 3 : 2), source_.size());
  }

  // Moves past the closing of a tag, whose sign if any is at `at`, and the white space that it takes along.
  void skip_closing(size_t at, bool trims_newline) {
    at_ = at + (is_sign(at) ? 3 : 2);
    if (byte(at) == '-') at_ = after_spaces(at_);
    if (!is_sign(at) && trims_newline && byte(at_) == '\n') ++at_;
  }

  void skip_comment() {
    const size_t close = source_.find("#}", at_);
    expect(close != kNowhere, "a comment has no end");
    skip_closing(close > at_ && is_sign(close - 1) ? close - 1 : close, true);
  }

  // Returns where the closing starts, if the tag at `open` holds nothing but that word.
  size_t end_of_word_tag(size_t open, std::string_view word) const {
    if (!has(open, "{%")) return kNowhere;
    const size_t start = after_spaces(open + (is_sign(open + 2) ? 3 : 2));
    if (!has(start, word)) return kNowhere;
    const size_t end = after_spaces(start + word.size());
    return has(end + (is_sign(end) ? 1 : 0), "%}") ? end : kNowhere;
  }

  void read_raw(size_t closing) {
    skip_closing(closing, false);
    size_t open = source_.find("{%", at_);
    while (open != kNowhere && end_of_word_tag(open, "endraw") == kNowhere)
      open = source_.find("{%", open + 1);
    expect(open != kNowhere, "'raw' has no 'endraw'");
    read_data(open);
    skip_closing(end_of_word_tag(open, "endraw"), true);
  }

  void read_tag(bool is_block) {
    const std::string_view closing = is_block ? "%}" : "}}";
    add(is_block ? Lexeme::Kind::tag_begin : Lexeme::Kind::output_begin, is_block ? "{%" : "{{");
    // The parser matches the brackets. They are counted here because }} may close two dicts.
    for (int open_brackets = 0;;) {
      at_ = after_spaces(at_);
      expect(at_ < source_.size(), is_block ? "a tag has no '%}'" : "an expression has no '}}'");
      const char first = byte(at_);
      const bool has_sign = first == '-' || (first == '+' && is_block);
      if (open_brackets <= 0 && has(at_ + (has_sign ? 1 : 0), closing)) break;
      if (is_ascii_digit(first)) {
        read_number();
      } else if (first == '\'' || first == '"') {
        read_string();
      } else if (!read_name()) {
        read_symbol();
        if (first == '(' || first == '[' || first == '{') ++open_brackets;
        if (first == ')' || first == ']' || first == '}') --open_brackets;
      }
    }
    add(Lexeme::Kind::close, closing);
    skip_closing(at_, is_block);
  }

  bool read_name() {
    size_t end = at_;
    for (size_t next = end; next < source_.size(); end = next) {
      const char32_t character = read_character(source_, next);
      if (character != '_' && !is_letter(character) && !is_decimal(character)) break;
    }
    if (end == at_) return false;
    add(Lexeme::Kind::name, source_.substr(at_, end - at_));
    at_ = end;
    return true;
  }

  void read_symbol() {
    for (const std::string_view symbol :
         {"//", "**", "==", "!=", ">=", "<=", "+", "-", "/", "*", "%", "~", "[",
          "]",  "(",  ")",  "{",  "}",  ">",  "<", "=", ".", ":", "|", ","}) {
      if (!has(at_, symbol)) continue;
      add(Lexeme::Kind::symbol, symbol);
      at_ += symbol.size();
      return;
    }
    size_t next = at_;
    fail("line {}: unexpected character '{}'", line(), encode_character(read_character(source_, next)));
  }

  size_t after_digits(size_t at, std::string_view digits = "0123456789") const {
    while (digits.find(byte(byte(at) == '_' ? at + 1 : at)) != kNowhere) ++at;
    return at;
  }

  void read_number() {
    const size_t prefix = byte(at_) == '0' ? std::string_view("bBoOxX").find(byte(at_ + 1)) : kNowhere;
    const int base = prefix == kNowhere ? 10 : prefix < 2 ? 2 : prefix < 4 ? 8 : 16;
    const size_t start = base == 10 ? at_ : at_ + 2;
    const size_t whole_end = base == 16 ? after_digits(start, "0123456789abcdefABCDEF") : after_digits(start);
    size_t end = whole_end;
    // In `a.0.1`, the numbers are indices.
    if (base == 10 && byte(at_ - 1) != '.') {
      if (byte(end) == '.' && is_ascii_digit(byte(end + 1))) end = after_digits(end + 1);
      const size_t exponent = end + (is_sign(end + 1) ? 2 : 1);
      if ((byte(end) == 'e' || byte(end) == 'E') && is_ascii_digit(byte(exponent)))
        end = after_digits(exponent);
    }
    const std::string digits = replace_all(source_.substr(start, end - start), "_", "");
    const char* const last = digits.data() + digits.size();
    int64_t integer = 0;
    double real = 0;
    const std::from_chars_result result = end == whole_end
                                              ? std::from_chars(digits.data(), last, integer, base)
                                              : std::from_chars(digits.data(), last, real);
    expect(result.ec == std::errc() && result.ptr == last,
           "a number is malformed, or does not fit in 64 bits");
    add(Lexeme::Kind::constant, "a number", end == whole_end ? Value::integer(integer) : Value::real(real));
    at_ = end;
  }

  // Reads what follows a backslash, by Python's rules.
  std::string read_escape() {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    const char letter = byte(at_);
    expect(letter != 'N', "Taper does not know the escape \\N");
    const bool is_octal = letter >= '0' && letter <= '7';
    const size_t hex_digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (!is_octal && hex_digits == 0) {
      const size_t index = kLetters.find(letter);
      if (index == kNowhere && letter != '\n') return "\\";
      ++at_;
      return letter == '\n' ? "" : std::string(1, kMeanings[index]);
    }
    const std::string_view digits = is_octal ? source_.substr(at_, 3) : source_.substr(++at_, hex_digits);
    uint32_t code = 0;
    const size_t count =
        std::from_chars(digits.data(), digits.data() + digits.size(), code, is_octal ? 8 : 16).ptr -
        digits.data();
    expect(is_octal || (count == hex_digits && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff)),
           "an escape in a string is not a character");
    at_ += count;
    return encode_character(code);
  }

  void read_string() {
    const char quote = source_[at_++];
    std::string text;
    for (;;) {
      expect(at_ < source_.size(), "a string has no end");
      const char next = source_[at_++];
      if (next == quote) break;
      text += next == '\\' ? read_escape() : std::string(1, next);
    }
    add(Lexeme::Kind::constant, "a string", Value::string(text));
  }

  std::string_view source_;
  size_t at_ = 0;
  size_t counted_ = 0;  // `line_` is the line of this offset.
  int line_ = 1;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) {
  check(source.size() <= kMaxTemplateBytes, "it is longer than {} bytes", kMaxTemplateBytes);
  check(to_valid_utf8(source) == source, "it is not UTF-8");
  std::string text = replace_all(replace_all(source, "\r\n", "\n"), "\r", "\n");
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).run();
}

}  // namespace taper::text::jinja
