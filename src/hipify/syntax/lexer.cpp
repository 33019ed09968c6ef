#include "hipify/syntax/lexer.h"

#include <algorithm>
#include <array>

#include "base/check.h"
#include "base/text.h"

namespace taper::detail::hipify {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

constexpr auto kWordBytes = [] {
  std::array<bool, 256> table{};
  for (int i = 0; i < 256; ++i) table[i] = is_word_byte(static_cast<char>(i));
  return table;
}();

// The punctuation that never begins a comment, a literal, a header's path or a directive.
constexpr auto kPlainPunctuation = [] {
  std::array<bool, 256> table{};
  for (const char c : std::string_view("()[]{},;:.=+-*&|!?>")) table[c] = true;
  return table;
}();

constexpr bool is_line_break(char c) { return c == '\n' || c == '\r'; }

// The first offset from `at` that is not in a line splice. Compilers allow blanks after the backslash.
size_t skip_splices(std::string_view text, size_t at) {
  while (at < text.size() && text[at] == '\\') {
    const size_t end = text.find_first_not_of(" \t", at + 1);
    if (end == kNotFound || !is_line_break(text[end])) break;
    at = end + (text.substr(end, 2) == "\r\n" ? 2 : 1);
  }
  return at;
}

// Each function named scan_...() adds the token that begins at the given offset, and returns where it ends.
class Lexer {
 public:
  Lexer(std::string_view text, std::vector<Token>& tokens, std::vector<Span>& comments)
      : text_(text), tokens_(tokens), comments_(comments) {
    tokens_.reserve((text.size() / 4) + kGrowth);
    free_slot_ = tokens_.data();
  }

  // Returns whether any token has a line splice inside.
  bool run() {
    size_t at = text_start(text_);
    while (at < text_.size()) {
      const char c = text_[at];
      if (c == ' ' || c == '\t' || c == '\f' || c == '\v') {
        ++at;
        while (at < text_.size() && text_[at] == ' ') ++at;
      } else if (is_line_break(c)) {
        end_line(at);
        ++at;
      } else if (kWordBytes[static_cast<unsigned char>(c)]) {
        at = is_digit(c) ? scan_number(at) : scan_word(at);
      } else if (kPlainPunctuation[static_cast<unsigned char>(c)]) {
        at = add(Token::punctuation, at, at + 1);
      } else {
        at = scan_other(at);
      }
    }
    end_line(text_.size());
    tokens_.resize(count());
    return has_splices_;
  }

 private:
  static constexpr size_t kGrowth = 256;

  // The text reads as if line breaks followed its end.
  char peek(size_t at) const { return at < text_.size() ? text_[at] : '\n'; }
  // The offset of the character after the one at `at`, past any line splices.
  size_t next(size_t at) const { return peek(at + 1) == '\\' ? skip_splices(text_, at + 1) : at + 1; }

  // Returns `end`.
  [[gnu::always_inline]] size_t add(Token::Kind kind, size_t begin, size_t end, bool is_spliced = false) {
    if (free_slot_ == tokens_.data() + tokens_.size()) grow();
    const char character = kind == Token::punctuation ? text_[begin] : '\0';
    *free_slot_++ = {span_of(begin, end), kind, character, is_spliced};
    has_splices_ |= is_spliced;
    at_line_start_ = false;
    return end;
  }

  // The vector grows in small steps, so that memory is cleared only if it is used, and just before it is.
  void grow() {
    tokens_.resize(tokens_.size() + kGrowth);
    free_slot_ = &tokens_[tokens_.size() - kGrowth];
  }

  size_t count() const { return free_slot_ - tokens_.data(); }

  void end_line(size_t at) {
    if (in_directive_) add(Token::line_end, at, at);
    in_directive_ = false;
    at_line_start_ = true;
  }

  // The text of a token that has been added. The last one is 1 back.
  std::string_view previous(size_t back) const {
    if (back > count()) return {};
    const Token& token = *(free_slot_ - back);
    return text_.substr(token.begin, token.end - token.begin);
  }

  // Whether the last two tokens are a # and one of these names.
  bool follows_directive(std::string_view names) const {
    return in_directive_ && count() >= 2 && free_slot_[-2].kind == Token::directive &&
           is_among(previous(1), names);
  }

  size_t scan_word(size_t begin) {
    size_t end = begin;
    bool is_spliced = false;
    while (true) {
      while (end < text_.size() && kWordBytes[static_cast<unsigned char>(text_[end])]) ++end;
      if (peek(end) != '\\' || !is_word_byte(peek(skip_splices(text_, end)))) break;
      end = skip_splices(text_, end);
      is_spliced = true;
    }
    if (peek(end) == '"' && is_among(text_.substr(begin, end - begin), "R LR uR UR u8R")) {
      const size_t raw_end = raw_string_end(end);
      if (raw_end != kNotFound) return add(Token::string, begin, raw_end);
    }
    add(Token::word, begin, end, is_spliced);
    return in_directive_ && follows_directive("error warning") ? scan_message(end) : end;
  }

  // The rest of an #error or #warning line is prose, in which an apostrophe begins no literal. It becomes one
  // string token.
  size_t scan_message(size_t begin) {
    size_t end = skip_splices(text_, begin);
    for (; !is_line_break(peek(end)); end = next(end)) {
      if (peek(end) == '/' && peek(next(end)) == '*') break;
      if (peek(end) == '"') end = literal_end(end, '"') - 1;
    }
    return end == begin ? end : add(Token::string, begin, end);
  }

  // A preprocessing number, such as 1'000, 0x1p-3 or 2.5_km.
  size_t scan_number(size_t begin) {
    bool is_spliced = false;
    size_t last = begin;
    while (true) {
      const size_t at = next(last);
      const char c = peek(at);
      const bool is_exponent_sign = (c == '+' || c == '-') && is_among(text_.substr(last, 1), "e E p P");
      const bool is_digit_separator = c == '\'' && is_word_byte(peek(next(at)));
      if (!is_word_byte(c) && c != '.' && !is_exponent_sign && !is_digit_separator) break;
      is_spliced |= at != last + 1;
      last = at;
    }
    return add(Token::number, begin, last + 1, is_spliced);
  }

  // Returns kNotFound if no raw string begins at this quote.
  size_t raw_string_end(size_t quote) const {
    constexpr size_t kMaxDelimiter = 16;  // As the standard has it.
    const std::string_view head = text_.substr(quote + 1, kMaxDelimiter + 1);
    const size_t length = head.find_first_of("() \\\t\r\n");
    if (length == kNotFound || head[length] != '(') return kNotFound;
    const std::string closer = ")" + std::string(head.substr(0, length)) + '"';
    const size_t found = text_.find(closer, quote + length + 2);
    return found == kNotFound ? text_.size() : found + closer.size();
  }

  // A literal that is not closed ends with its line.
  size_t literal_end(size_t begin, char closer, bool has_escapes = true) const {
    bool is_escaped = false;
    for (size_t at = next(begin);; at = next(at)) {
      const char c = peek(at);
      if (is_line_break(c)) return at;
      if (c == closer && !is_escaped) return at + 1;
      is_escaped = has_escapes && c == '\\' && !is_escaped;
    }
  }

  size_t line_comment_end(size_t at) const {
    while (true) {
      // This quick loop stops at every byte that could be a line break or begin a line splice.
      while (at < text_.size() && text_[at] > '\r' && text_[at] != '\\') ++at;
      if (is_line_break(peek(at))) return at;
      at = std::max(at + 1, skip_splices(text_, at));
    }
  }

  size_t block_comment_end(size_t from) const {
    for (size_t star = text_.find('*', from); star != kNotFound; star = text_.find('*', star + 1)) {
      if (peek(next(star)) == '/') return next(star) + 1;
    }
    return text_.size();
  }

  bool expects_header() const {
    if (!in_directive_) return false;
    return follows_directive("include include_next import") ||
           (previous(1) == "(" && is_among(previous(2), "__has_include __has_include_next"));
  }

  size_t add_comment(size_t begin, size_t end) {
    comments_.push_back(span_of(begin, end));
    return end;
  }

  // Line splices, comments, literals, headers' paths, directives, and the rest of the punctuation.
  size_t scan_other(size_t at) {
    const char c = text_[at];
    if (c == '\\' && skip_splices(text_, at) != at) return skip_splices(text_, at);
    if (c == '/') {
      const size_t second = next(at);
      if (peek(second) == '/') return add_comment(at, line_comment_end(second));
      if (peek(second) == '*') return add_comment(at, block_comment_end(second + 1));
    }
    if ((c == '"' || c == '<') && expects_header())
      return add(Token::header, at, literal_end(at, c == '<' ? '>' : c, /*has_escapes=*/false));
    if (c == '"' || c == '\'') return add(Token::string, at, literal_end(at, c));
    if (c == '#' && at_line_start_) {
      in_directive_ = true;
      return add(Token::directive, at, at + 1);
    }
    return add(Token::punctuation, at, at + 1);
  }

  std::string_view text_;
  std::vector<Token>& tokens_;
  std::vector<Span>& comments_;
  // The first element of `tokens_` that is not filled in yet. push_back() would take a fifth of the lexer's
  // time.
  Token* free_slot_;
  bool at_line_start_ = true;
  bool in_directive_ = false;
  bool has_splices_ = false;
};

// With `keeps_splices`, returns only the line splices of `text`. Otherwise returns all its other bytes.
std::string filter_splices(std::string_view text, bool keeps_splices) {
  if (text.find('\\') == kNotFound) return std::string(keeps_splices ? "" : text);
  std::string kept;
  for (size_t at = 0; at < text.size();) {
    const size_t splice_end = skip_splices(text, at);
    const bool is_splice = splice_end > at;
    const size_t end = is_splice ? splice_end : at + 1;
    if (is_splice == keeps_splices) kept += text.substr(at, end - at);
    at = end;
  }
  return kept;
}

}  // namespace

bool is_among(std::string_view word, std::string_view words) {
  if (word.empty()) return false;
  for (size_t at = words.find(word); at != kNotFound; at = words.find(word, at + 1)) {
    const size_t end = at + word.size();
    if ((at == 0 || words[at - 1] == ' ') && (end == words.size() || words[end] == ' ')) return true;
  }
  return false;
}

size_t word_run_end(std::string_view text, size_t at, std::string_view extra_bytes) {
  while (at < text.size() && (is_word_byte(text[at]) || extra_bytes.find(text[at]) != kNotFound)) ++at;
  return at;
}

std::string without_splices(std::string_view text) { return filter_splices(text, false); }

uint32_t text_start(std::string_view source) {
  return static_cast<uint32_t>(source.size() - without_byte_order_mark(source).size());
}

Tokens::Tokens(std::string_view source) : source_(source) {
  check(source.size() <= kMaxSourceBytes, "the source has {} bytes, and the limit is {}", source.size(),
        kMaxSourceBytes);
  const bool has_splices = Lexer(source, tokens_, comments_).run();
  if (!has_splices) return;
  for (size_t i = 0; i < tokens_.size(); ++i) {
    if (tokens_[i].is_spliced) unspliced_.emplace_back(i, without_splices(bytes(tokens_[i])));
  }
}

std::string_view Tokens::unspliced(size_t i) const {
  return std::ranges::lower_bound(unspliced_, i, {}, &std::pair<size_t, std::string>::first)->second;
}

std::string Tokens::splices(size_t i) const { return filter_splices(bytes((*this)[i]), true); }

bool Tokens::touches_next(size_t i) const {
  return i < size() && i + 1 < size() && skip_splices(source_, tokens_[i].end) == tokens_[i + 1].begin;
}

bool Tokens::spells(size_t i, std::string_view punctuation) const {
  for (size_t k = 0; k < punctuation.size(); ++k) {
    if (!is(i + k, punctuation[k])) return false;
    if (k > 0 && !touches_next(i + k - 1)) return false;
  }
  return true;
}

}  // namespace taper::detail::hipify
