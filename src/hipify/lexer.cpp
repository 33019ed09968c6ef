#include "hipify/lexer.h"

#include <algorithm>
#include <array>

#include "base/check.h"

namespace taper::detail::hipify {
namespace {

constexpr auto kWordBytes = [] {
  std::array<bool, 256> table{};
  for (int i = 0; i < 256; ++i) table[i] = is_word_byte(static_cast<char>(i));
  return table;
}();

// Those that begin nothing longer.
constexpr auto kPlainMarks = [] {
  std::array<bool, 256> table{};
  for (const char c : std::string_view("()[]{},;:.=+-*&|!?>")) table[c] = true;
  return table;
}();

constexpr bool is_line_break(char c) { return c == '\n' || c == '\r'; }

// The first place from `at` that is not in a line splice. Compilers allow blanks after the backslash.
size_t past_splices(std::string_view text, size_t at) {
  while (at < text.size() && text[at] == '\\') {
    const size_t end = text.find_first_not_of(" \t", at + 1);
    if (end == std::string_view::npos || !is_line_break(text[end])) break;
    at = end + (text.substr(end, 2) == "\r\n" ? 2 : 1);
  }
  return at;
}

class Lexer {
 public:
  Lexer(std::string_view text, std::vector<Token>& tokens, std::vector<Span>& comments)
      : text_(text), tokens_(tokens), comments_(comments) {
    tokens_.reserve((text.size() / 4) + 256);
    next_ = tokens_.data();
  }

  // Returns whether a token has a line splice inside.
  bool run() {
    size_t at = text_.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0;
    while (at < text_.size()) {
      const char c = text_[at];
      if (c == ' ' || c == '\t' || c == '\f' || c == '\v') {
        for (++at; at < text_.size() && text_[at] == ' ';) ++at;
      } else if (is_line_break(c)) {
        end_line(at++);
      } else if (kWordBytes[static_cast<unsigned char>(c)]) {
        at = is_digit(c) ? number(at) : word(at);
      } else if (kPlainMarks[static_cast<unsigned char>(c)]) {
        at = add(Token::mark, at, at + 1);
      } else {
        at = other(at);
      }
    }
    end_line(text_.size());
    tokens_.resize(count());
    return has_splices_;
  }

 private:
  char peek(size_t at) const { return at < text_.size() ? text_[at] : '\n'; }
  size_t next(size_t at) const { return peek(at + 1) == '\\' ? past_splices(text_, at + 1) : at + 1; }

  [[gnu::always_inline]] size_t add(Token::Kind kind, size_t begin, size_t end, bool spliced = false) {
    const Span span{static_cast<uint32_t>(begin), static_cast<uint32_t>(end)};
    if (next_ == tokens_.data() + tokens_.size()) grow();
    *next_++ = {span, kind, kind == Token::mark ? text_[begin] : '\0', spliced};
    has_splices_ |= spliced;
    at_line_start_ = false;
    return end;
  }

  // A little at a time, so that memory is cleared only if it is used, and just before.
  void grow() {
    tokens_.resize(tokens_.size() + 256);
    next_ = &tokens_[tokens_.size() - 256];
  }

  size_t count() const { return next_ - tokens_.data(); }

  void end_line(size_t at) {
    if (in_directive_) add(Token::line_end, at, at);
    in_directive_ = false;
    at_line_start_ = true;
  }

  // The token that many from the end.
  std::string_view recent(size_t back) const {
    if (back > count()) return {};
    const Token& token = *(next_ - back);
    return text_.substr(token.begin, token.end - token.begin);
  }

  bool follows_directive(std::string_view names) const {
    return in_directive_ && count() >= 2 && next_[-2].kind == Token::directive && is_among(recent(1), names);
  }

  size_t word(size_t begin) {
    size_t end = begin;
    bool spliced = false;
    while (true) {
      while (end < text_.size() && kWordBytes[static_cast<unsigned char>(text_[end])]) ++end;
      if (peek(end) != '\\' || !is_word_byte(peek(past_splices(text_, end)))) break;
      end = past_splices(text_, end);
      spliced = true;
    }
    if (peek(end) == '"' && is_among(text_.substr(begin, end - begin), "R LR uR UR u8R")) {
      if (const size_t raw_end = raw_string_end(end)) return add(Token::string, begin, raw_end);
    }
    add(Token::word, begin, end, spliced);
    // The rest of such a line is prose, and its apostrophes begin nothing.
    return in_directive_ && follows_directive("error warning") ? add_prose(end) : end;
  }

  size_t add_prose(size_t begin) {
    size_t end = past_splices(text_, begin);
    for (; !is_line_break(peek(end)); end = next(end)) {
      if (peek(end) == '/' && peek(next(end)) == '*') break;
      if (peek(end) == '"') end = literal_end(end, '"') - 1;
    }
    return end == begin ? end : add(Token::string, begin, end);
  }

  // A preprocessing number, such as 1'000, 0x1p-3 or 2.5_km.
  size_t number(size_t begin) {
    bool spliced = false;
    for (size_t last = begin;;) {
      const size_t at = next(last);
      const char c = peek(at);
      const bool is_sign = (c == '+' || c == '-') && is_among(text_.substr(last, 1), "e E p P");
      if (!is_word_byte(c) && c != '.' && !is_sign && (c != '\'' || !is_word_byte(peek(next(at)))))
        return add(Token::number, begin, last + 1, spliced);
      spliced |= at != last + 1;
      last = at;
    }
  }

  // 0 if no raw string begins at that quote.
  size_t raw_string_end(size_t quote) const {
    const std::string_view head = text_.substr(quote + 1, 17);
    const size_t length = head.find_first_of("() \\\t\r\n");
    if (length == std::string_view::npos || head[length] != '(') return 0;
    const std::string closer = ")" + std::string(head.substr(0, length)) + '"';
    const size_t found = text_.find(closer, quote + length + 2);
    return found == std::string_view::npos ? text_.size() : found + closer.size();
  }

  // One that is not closed ends with its line.
  size_t literal_end(size_t begin, char closer, bool has_escapes = true) const {
    bool escaped = false;
    for (size_t at = next(begin);; at = next(at)) {
      const char c = peek(at);
      if (is_line_break(c)) return at;
      if (c == closer && !escaped) return at + 1;
      escaped = has_escapes && c == '\\' && !escaped;
    }
  }

  size_t line_comment_end(size_t at) const {
    while (true) {
      while (at < text_.size() && text_[at] > '\r' && text_[at] != '\\') ++at;
      if (is_line_break(peek(at))) return at;
      at = std::max(at + 1, past_splices(text_, at));
    }
  }

  size_t block_comment_end(size_t at) const {
    for (; (at = text_.find('*', at)) != std::string_view::npos; ++at) {
      if (peek(next(at)) == '/') return next(at) + 1;
    }
    return text_.size();
  }

  bool expects_header() const {
    return follows_directive("include include_next import") ||
           (in_directive_ && recent(1) == "(" && is_among(recent(2), "__has_include __has_include_next"));
  }

  size_t other(size_t at) {
    const char c = text_[at];
    if (c == '\\' && past_splices(text_, at) != at) return past_splices(text_, at);
    if (c == '/' && (peek(next(at)) == '/' || peek(next(at)) == '*')) {
      const size_t end = peek(next(at)) == '/' ? line_comment_end(next(at)) : block_comment_end(next(at) + 1);
      comments_.push_back({static_cast<uint32_t>(at), static_cast<uint32_t>(end)});
      return end;
    }
    if ((c == '"' || c == '<') && in_directive_ && expects_header())
      return add(Token::header, at, literal_end(at, c == '<' ? '>' : c, false));
    if (c == '"' || c == '\'') return add(Token::string, at, literal_end(at, c));
    if (c == '#' && at_line_start_) {
      in_directive_ = true;
      return add(Token::directive, at, at + 1);
    }
    return add(Token::mark, at, at + 1);
  }

  std::string_view text_;
  std::vector<Token>& tokens_;
  std::vector<Span>& comments_;
  Token* next_;  // Where `tokens_` is not filled in yet. push_back() would take a fifth of the time.
  bool at_line_start_ = true, in_directive_ = false, has_splices_ = false;
};

// The bytes of `text` that are in line splices, or else the others.
std::string sifted(std::string_view text, bool splices) {
  if (text.find('\\') == std::string_view::npos) return std::string(splices ? "" : text);
  std::string kept;
  for (size_t at = 0; at < text.size();) {
    const size_t end = std::max(past_splices(text, at), at + 1);
    if ((end > at + 1) == splices) kept += text.substr(at, end - at);
    at = end;
  }
  return kept;
}

}  // namespace

bool is_among(std::string_view word, std::string_view words) {
  for (size_t at = 0; !word.empty() && (at = words.find(word, at)) != std::string_view::npos; ++at) {
    const size_t end = at + word.size();
    if ((at == 0 || words[at - 1] == ' ') && (end == words.size() || words[end] == ' ')) return true;
  }
  return false;
}

std::string without_splices(std::string_view text) { return sifted(text, false); }

Tokens::Tokens(std::string_view source) : source_(source) {
  check(source.size() <= kMostSourceBytes, "the source has {} bytes, and the limit is {}", source.size(),
        kMostSourceBytes);
  if (!Lexer(source, tokens_, comments_).run()) return;
  for (size_t i = 0; i < tokens_.size(); ++i) {
    if (tokens_[i].spliced) unspliced_.emplace_back(i, without_splices(bytes(tokens_[i])));
  }
}

std::string_view Tokens::unspliced(size_t i) const {
  return std::ranges::lower_bound(unspliced_, i, {}, &std::pair<size_t, std::string>::first)->second;
}

std::string Tokens::splices(size_t i) const { return sifted(bytes((*this)[i]), true); }

bool Tokens::touches_next(size_t i) const {
  return i < size() && i + 1 < size() && past_splices(source_, tokens_[i].end) == tokens_[i + 1].begin;
}

bool Tokens::spells(size_t i, std::string_view marks) const {
  for (size_t k = 0; k < marks.size(); ++k) {
    if (!is(i + k, marks[k]) || (k > 0 && !touches_next(i + k - 1))) return false;
  }
  return true;
}

}  // namespace taper::detail::hipify
