// Splits C++ or CUDA source into tokens, as a preprocessor would, and knows where each one's bytes are.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace taper::detail::hipify {

inline constexpr size_t kMostSourceBytes = size_t{256} << 20;
inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

struct Span {
  uint32_t begin = 0, end = 0;
};

struct Token : Span {
  enum Kind : uint8_t {
    word,
    number,
    string,     // With its prefix and quotes. A character literal is one too.
    header,     // What an #include names, with its quotes or brackets.
    mark,       // One character of punctuation: whether `>>>` is one thing depends on what came before.
    directive,  // The # that begins a preprocessor line.
    line_end,   // The empty end of such a line.
    edge,       // Before the first token and after the last.
  };
  Kind kind = edge;
  char character = 0;    // Of a mark.
  bool spliced = false;  // A word or number with a backslash and a new line inside.
};

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
constexpr bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }
constexpr bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
constexpr bool is_word_byte(char c) {
  return is_lower(c) || is_upper(c) || is_digit(c) || c == '_' || c == '$' || (c & 0x80) != 0;
}

// Whether `word` is among the `words`, which have a space between them.
bool is_among(std::string_view word, std::string_view words);

std::string without_splices(std::string_view text);

// Takes any bytes, in linear time. An index outside the tokens, such as 0 - 1, gives an edge.
class Tokens {
 public:
  explicit Tokens(std::string_view source);

  std::string_view source() const { return source_; }
  size_t size() const { return tokens_.size(); }
  const Token& operator[](size_t i) const { return i < tokens_.size() ? tokens_[i] : edge_; }
  const std::vector<Span>& comments() const { return comments_; }

  std::string_view bytes(Span span) const { return {source_.data() + span.begin, span.end - span.begin}; }
  // Without line splices, if it is a word or a number.
  [[gnu::always_inline]] std::string_view text(size_t i) const {
    return (*this)[i].spliced ? unspliced(i) : bytes((*this)[i]);
  }
  bool is(size_t i, Token::Kind kind) const { return (*this)[i].kind == kind; }
  bool is(size_t i, char mark) const { return (*this)[i].character == mark; }
  // Whether nothing but line splices stands between token `i` and the next.
  bool touches_next(size_t i) const;
  // Whether those marks begin at `i`, each touching the next.
  bool spells(size_t i, std::string_view marks) const;
  // The line splices in a token.
  std::string splices(size_t i) const;

 private:
  std::string_view unspliced(size_t i) const;

  std::string_view source_;
  std::vector<Token> tokens_;
  std::vector<Span> comments_;
  std::vector<std::pair<size_t, std::string>> unspliced_;  // By rising index.
  Token edge_;
};

}  // namespace taper::detail::hipify
