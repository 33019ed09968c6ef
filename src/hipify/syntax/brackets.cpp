#include "hipify/syntax/brackets.h"

namespace taper::detail::hipify {
namespace {

// Keeps a stack of the open brackets. Each bracket is pushed and popped once and nothing recurses, so any
// depth takes linear time. A preprocessor line counts as a bracket, so that no pair reaches into one or out
// of one.
class BracketMatcher {
 public:
  BracketMatcher(const Tokens& tokens, std::vector<uint32_t>& partners)
      : tokens_(tokens), partners_(partners) {}

  void run() {
    for (size_t i = 0; i < tokens_.size(); ++i) {
      const char c = tokens_[i].character;
      if (tokens_.is(i, Token::directive)) {
        push(i, kDirective);
      } else if (tokens_.is(i, Token::line_end)) {
        while (top() != kDirective) pop();
        pop();
      } else if (c == '(' || c == '[' || c == '{') {
        push(i, c);
      } else if (c == ')' || c == ']' || c == '}' || c == ';') {
        visit_closer(i, c);
      } else if (c == '<') {
        i = visit_less(i);
      } else if (c == '>') {
        i = visit_greater(i);
      }
    }
  }

 private:
  static constexpr char kLaunch = 'L';
  static constexpr char kDirective = '#';

  struct OpenBracket {
    size_t token;
    char kind;           // The bracket's character, kLaunch or kDirective.
    size_t first_angle;  // The entries of `angles_` from this index on lie inside the bracket.
  };

  static char opener_of(char closer) {
    if (closer == ')') return '(';
    return closer == ']' ? '[' : '{';
  }

  char top() const { return open_.empty() ? '\0' : open_.back().kind; }
  // The number of unpaired `<` inside the innermost open bracket.
  size_t open_angles() const { return angles_.size() - (open_.empty() ? 0 : open_.back().first_angle); }
  void drop_angles() { angles_.resize(angles_.size() - open_angles()); }
  void push(size_t i, char kind) { open_.push_back({i, kind, angles_.size()}); }
  // Returns the bracket's token.
  size_t pop() {
    drop_angles();
    const size_t token = open_.back().token;
    open_.pop_back();
    return token;
  }
  void pair(size_t opener, size_t closer) {
    partners_[opener] = static_cast<uint32_t>(closer);
    partners_[closer] = static_cast<uint32_t>(opener);
  }

  // The two branches of an #if may each open a bracket that is closed only once. A `}` recovers from that by
  // dropping the round and square brackets that are still open. A `;` ends any launch or template.
  void visit_closer(size_t i, char c) {
    while (top() == kLaunch || (c == '}' && (top() == '(' || top() == '['))) pop();
    if (c == ';') {
      drop_angles();
    } else if (top() == opener_of(c)) {
      pair(pop(), i);
    }
  }

  // Returns the last token that it consumed.
  size_t visit_less(size_t i) {
    if (begins_launch(tokens_, i)) {
      push(i, kLaunch);
      return i + 2;
    }
    if (tokens_.spells(i, "<<") || tokens_.spells(i, "<=")) return i + 1;
    if (tokens_.is(i - 1, Token::word) && tokens_.text(i - 1) != "operator") angles_.push_back(i);
    return i;
  }

  // Whether the run of `>` that ends before token `end` is followed by an operand, and so is an operator.
  bool precedes_operand(size_t end) const {
    if (tokens_.is(end, Token::number) || tokens_.is(end, Token::string)) return true;
    if (tokens_.is(end, Token::word)) return !is_among(tokens_.text(end), "const volatile");
    return tokens_.spells(end - 1, ">=") && !tokens_.spells(end, "==");
  }

  // Consumes a whole run of `>`, and returns its last token. The run may close templates and then a launch.
  size_t visit_greater(size_t first) {
    const bool is_arrow = tokens_.spells(first - 1, "->") && !tokens_.spells(first - 2, "--");
    if (is_arrow) return first;
    size_t end = first;
    while (tokens_.is(end, '>')) ++end;
    const size_t length = end - first;
    const bool ends_launch = top() == kLaunch && length >= 3 && open_angles() < length;
    const bool is_operator = !ends_launch && precedes_operand(end);
    const size_t templates_end = ends_launch ? end - 3 : end;
    for (size_t i = first; i < templates_end && open_angles() > 0; ++i) {
      if (is_operator && length > open_angles()) break;  // A shift inside a template, as in t<n >> 1>.
      if (!is_operator) pair(angles_.back(), i);
      angles_.pop_back();
    }
    if (ends_launch) pair(pop(), end - 1);
    return end - 1;
  }

  const Tokens& tokens_;
  std::vector<uint32_t>& partners_;
  std::vector<OpenBracket> open_;
  std::vector<size_t> angles_;  // Each `<` that may yet turn out to begin a template's arguments.
};

}  // namespace

bool begins_launch(const Tokens& tokens, size_t i) {
  return tokens.spells(i, "<<") && tokens.is(i + 2, '<') && !tokens.is(i + 3, '<') &&
         !tokens.is(i - 1, '<') && tokens.text(i - 1) != "operator";
}

Brackets::Brackets(const Tokens& tokens)
    : tokens_(tokens),
      partners_(tokens.size(), kNone),
      directive_bounds_before_(tokens.size() + 1),
      next_bare_comma_(tokens.size() + 1, kNone) {
  BracketMatcher(tokens, partners_).run();
  for (size_t i = 0; i < tokens.size(); ++i) {
    const bool is_bound = tokens.is(i, Token::directive) || tokens.is(i, Token::line_end);
    directive_bounds_before_[i + 1] = directive_bounds_before_[i] + (is_bound ? 1 : 0);
  }
  for (size_t i = tokens.size(); i-- > 0;) {
    const size_t last = tokens.is(i, '(') && partners_[i] != kNone ? partners_[i] : i;
    next_bare_comma_[i] = tokens.is(i, ',') ? static_cast<uint32_t>(i) : next_bare_comma_[last + 1];
  }
}

std::vector<TokenRange> Brackets::split_at_commas(TokenRange range) const {
  std::vector<TokenRange> parts;
  size_t first = range.first;
  for (size_t i = first; i < range.end; ++i) {
    if (partners_[i] != kNone && partners_[i] > i) {
      i = partners_[i];
    } else if (tokens_.is(i, ',')) {
      parts.push_back({first, i});
      first = i + 1;
    }
  }
  if (range.size() > 0) parts.push_back({first, range.end});
  return parts;
}

}  // namespace taper::detail::hipify
