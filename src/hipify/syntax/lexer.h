// Splits C++ or CUDA source into tokens, as a preprocessor would, and records where each token's bytes are.
//
// A "line splice" is a backslash at the end of a line. It joins that line to the next, even inside a word.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace taper::detail::hipify {

inline constexpr size_t kMaxSourceBytes = size_t{256} << 20;

// The bytes [begin, end) of a source.
struct Span {
  uint32_t begin = 0;
  uint32_t end = 0;
};

inline Span span_of(size_t begin, size_t end) {
  return {static_cast<uint32_t>(begin), static_cast<uint32_t>(end)};
}

struct Token : Span {
  enum Kind : uint8_t {
    word,  // An identifier or a keyword.
    number,
    string,       // A string or character literal, with its prefix and its quotes.
    header,       // The path that an #include names, with its quotes or angle brackets.
    punctuation,  // Always one character, because whether `>>>` is one operator depends on what came before.
    directive,    // The # that begins a preprocessor line.
    line_end,     // An empty token at the end of a preprocessor line.
    none,         // What lies before the first token and after the last.
  };
  Kind kind = none;
  char character = 0;       // For punctuation. It is 0 for every other kind.
  bool is_spliced = false;  // Whether this is a word or a number with a line splice inside.
};

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
constexpr bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }
constexpr bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
// Whether the byte can be part of an identifier. Every byte outside ASCII can.
constexpr bool is_word_byte(char c) {
  return is_lower(c) || is_upper(c) || is_digit(c) || c == '_' || c == '$' || (c & 0x80) != 0;
}

// Whether `word` is one of `words`, which is a list separated by spaces.
bool is_among(std::string_view word, std::string_view words);

inline bool has_substring(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// The end of the run of bytes from `at` that are word bytes or are in `extra_bytes`.
size_t word_run_end(std::string_view text, size_t at, std::string_view extra_bytes = "");

std::string without_splices(std::string_view text);

// The offset at which the text begins, which is after the byte-order mark if there is one.
uint32_t text_start(std::string_view source);

// The tokens of one source. The lexer accepts any bytes, and takes linear time. An index outside the tokens
// gives a token of the kind `none`, so a rule may look at `i - 1` or `i + 1` without checking the bounds.
class Tokens {
 public:
  // The source must outlive this object.
  explicit Tokens(std::string_view source);

  std::string_view source() const { return source_; }
  size_t size() const { return tokens_.size(); }
  const Token& operator[](size_t i) const { return i < tokens_.size() ? tokens_[i] : none_; }
  // Comments are not tokens. They are listed here, in the order of the source.
  const std::vector<Span>& comments() const { return comments_; }

  std::string_view bytes(Span span) const { return {source_.data() + span.begin, span.end - span.begin}; }
  // The text of token `i`. For a word or a number, the line splices are left out.
  [[gnu::always_inline]] std::string_view text(size_t i) const {
    return (*this)[i].is_spliced ? unspliced(i) : bytes((*this)[i]);
  }
  bool is(size_t i, Token::Kind kind) const { return (*this)[i].kind == kind; }
  bool is(size_t i, char punctuation) const { return (*this)[i].character == punctuation; }
  // Whether nothing but line splices stands between token `i` and the next token.
  bool touches_next(size_t i) const;
  // Whether the tokens from `i` spell an operator such as "::", with no space inside it.
  bool spells(size_t i, std::string_view punctuation) const;
  // The line splices inside token `i`. A replacement for the token ends with these, to keep the line numbers.
  std::string splices(size_t i) const;

 private:
  std::string_view unspliced(size_t i) const;

  std::string_view source_;
  std::vector<Token> tokens_;
  std::vector<Span> comments_;
  // The index and the text of each spliced token, sorted by index.
  std::vector<std::pair<size_t, std::string>> unspliced_;
  Token none_;
};

}  // namespace taper::detail::hipify
