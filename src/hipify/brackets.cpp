#include "hipify/brackets.h"

namespace taper::detail::hipify {
namespace {

// No recursion, and each bracket is pushed and popped once, so any depth takes linear time.
class Pairing {
 public:
  Pairing(const Tokens& tokens, std::vector<uint32_t>& partners) : tokens_(tokens), partners_(partners) {}

  void run() {
    for (size_t i = 0; i < tokens_.size(); ++i) {
      const char c = tokens_[i].character;
      if (tokens_.is(i, Token::directive)) {
        open(i, '#');
      } else if (tokens_.is(i, Token::line_end)) {
        while (top() != '#') pop();
        pop();
      } else if (c == '(' || c == '[' || c == '{') {
        open(i, c);
      } else if (c == ')' || c == ']' || c == '}' || c == ';') {
        close(i, c);
      } else if (c == '<') {
        i = less(i);
      } else if (c == '>') {
        i = greater(i);
      }
    }
  }

 private:
  static constexpr char kLaunch = 'L';
  struct Open {
    size_t token;
    char kind;
    size_t first_angle;  // Those of `angles_` from here on are inside it.
  };

  char top() const { return open_.empty() ? '\0' : open_.back().kind; }
  size_t open_angles() const { return angles_.size() - (open_.empty() ? 0 : open_.back().first_angle); }
  void open(size_t i, char kind) { open_.push_back({i, kind, angles_.size()}); }
  void drop_angles() { angles_.resize(angles_.size() - open_angles()); }
  size_t pop() {
    drop_angles();
    const size_t token = open_.back().token;
    open_.pop_back();
    return token;
  }
  void pair(size_t a, size_t b) {
    partners_[a] = static_cast<uint32_t>(b);
    partners_[b] = static_cast<uint32_t>(a);
  }

  // The branches of an #if may each open a bracket that is closed once. A curly one recovers from that.
  void close(size_t i, char c) {
    while (top() == kLaunch || (c == '}' && (top() == '(' || top() == '['))) pop();
    if (c == ';') return drop_angles();
    if (top() == (c == ')' ? '(' : c == ']' ? '[' : '{')) pair(pop(), i);
  }

  // This and the next return the last token that they took.
  size_t less(size_t i) {
    if (begins_launch(tokens_, i)) {
      open(i, kLaunch);
      return i + 2;
    }
    if (tokens_.spells(i, "<<") || tokens_.spells(i, "<=")) return i + 1;
    if (tokens_.is(i - 1, Token::word) && tokens_.text(i - 1) != "operator") angles_.push_back(i);
    return i;
  }

  size_t greater(size_t first) {
    if (tokens_.spells(first - 1, "->") && !tokens_.spells(first - 2, "--")) return first;
    size_t end = first;
    while (tokens_.is(end, '>')) ++end;
    const bool ends_launch = top() == kLaunch && end - first >= 3 && open_angles() < end - first;
    const bool has_operand =
        tokens_.is(end, Token::number) || tokens_.is(end, Token::string) ||
        (tokens_.is(end, Token::word) && !is_among(tokens_.text(end), "const volatile")) ||
        (tokens_.spells(end - 1, ">=") && !tokens_.spells(end, "=="));
    for (size_t i = first; i < end - (ends_launch ? 3 : 0) && open_angles() > 0; ++i) {
      if (has_operand && !ends_launch && end - first > open_angles()) break;  // As in t<n >> 1>.
      if (ends_launch || !has_operand) pair(angles_.back(), i);
      angles_.pop_back();
    }
    if (ends_launch) pair(pop(), end - 1);
    return end - 1;
  }

  const Tokens& tokens_;
  std::vector<uint32_t>& partners_;
  std::vector<Open> open_;
  std::vector<size_t> angles_;  // Each `<` that may yet turn out to be a template's.
};

}  // namespace

bool begins_launch(const Tokens& tokens, size_t i) {
  return tokens.spells(i, "<<") && tokens.is(i + 2, '<') && !tokens.is(i + 3, '<') &&
         !tokens.is(i - 1, '<') && tokens.text(i - 1) != "operator";
}

Brackets::Brackets(const Tokens& tokens)
    : tokens_(tokens),
      partners_(tokens.size(), kNone),
      directives_(tokens.size() + 1),
      comma_after_(tokens.size() + 1, kNone) {
  Pairing(tokens, partners_).run();
  for (size_t i = 0; i < tokens.size(); ++i)
    directives_[i + 1] = directives_[i] + (tokens.is(i, Token::directive) || tokens.is(i, Token::line_end));
  for (size_t i = tokens.size(); i-- > 0;) {
    const size_t last = tokens.is(i, '(') && partners_[i] != kNone ? partners_[i] : i;
    comma_after_[i] = tokens.is(i, ',') ? static_cast<uint32_t>(i) : comma_after_[last + 1];
  }
}

std::vector<Range> Brackets::split(Range range) const {
  std::vector<Range> parts;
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
