#include "lora/name_pattern.h"

#include "base/check.h"

namespace taper::lora {

// Each function that takes `from` adds states that follow that state, and returns the last of them.
class NamePattern::Parser {
 public:
  Parser(std::vector<State>& states, std::string_view text) : states_(states), rest_(text) {}

  void parse() {
    states_.push_back({Kind::always, {}, {}});
    append(alternatives(0, 0));
    detail::check(rest_.empty(), "it closes a group that is not open");
  }

 private:
  using Kind = State::Kind;
  static constexpr int kMaxDepth = 50;

  size_t append(size_t from, Kind kind = Kind::always, const Bytes& bytes = {}) {
    states_[from].next.push_back(states_.size());
    states_.push_back({kind, bytes, {}});
    return states_.size() - 1;
  }

  bool skip(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  unsigned char take() {
    detail::check(!rest_.empty(), "it ends too early");
    const auto byte = static_cast<unsigned char>(rest_.front());
    rest_.remove_prefix(1);
    return byte;
  }

  static Bytes range(unsigned char first, unsigned char last) {
    Bytes bytes;
    for (size_t byte = first; byte <= last; ++byte) bytes.set(byte);
    return bytes;
  }

  // Reads what follows a backslash.
  Bytes escape() {
    const Bytes digits = range('0', '9');
    const Bytes word = digits | range('a', 'z') | range('A', 'Z') | range('_', '_');
    if (skip("d")) return digits;
    if (skip("w")) return word;
    const unsigned char byte = take();
    detail::check(byte == '_' || !word[byte], "the only escapes of letters and digits are \\d and \\w");
    return range(byte, byte);
  }

  // Reads what follows an opening bracket.
  Bytes set() {
    const bool is_negated = skip("^");
    Bytes bytes;
    do {
      if (skip("\\")) {
        bytes |= escape();
        detail::check(!rest_.starts_with('-') || rest_.starts_with("-]"), "a range starts with an escape");
        continue;
      }
      const unsigned char first = take();
      const unsigned char last = !rest_.starts_with("-]") && skip("-") ? take() : first;
      detail::check(first <= last && last != '\\', "a range in a set is not valid");
      bytes |= range(first, last);
    } while (!skip("]"));
    return is_negated ? ~bytes : bytes;
  }

  size_t atom(size_t from, int depth) {
    if (skip("(?:") || skip("(")) {
      const size_t last = alternatives(from, depth + 1);
      detail::check(skip(")"), "it leaves a group open");
      return last;
    }
    if (skip("^")) return append(from, Kind::at_start);
    if (skip("$")) return append(from, Kind::at_end);
    if (skip(".")) return append(from, Kind::after_byte, ~Bytes());
    if (skip("[")) return append(from, Kind::after_byte, set());
    if (skip("\\")) return append(from, Kind::after_byte, escape());
    detail::check(rest_.find_first_of("*+?{") != 0, "'{}' is not supported there", rest_.substr(0, 1));
    const unsigned char byte = take();
    return append(from, Kind::after_byte, range(byte, byte));
  }

  size_t repetition(size_t from, int depth) {
    const size_t first = append(from);
    const size_t last = append(atom(first, depth));
    if (rest_.find_first_of("*+?") != 0) return last;
    const unsigned char count = take();
    skip("?");  // Being lazy does not change whether a whole name matches.
    const size_t after = append(last);
    if (count != '?') states_[last].next.push_back(first);
    if (count != '+') states_[first].next.push_back(after);
    return after;
  }

  size_t alternatives(size_t from, int depth) {
    detail::check(depth < kMaxDepth, "its groups are nested too deeply");
    const size_t after = states_.size();
    states_.push_back({Kind::always, {}, {}});
    do {
      size_t last = from;
      while (!rest_.empty() && rest_.front() != '|' && rest_.front() != ')') last = repetition(last, depth);
      states_[last].next.push_back(after);
    } while (skip("|"));
    return after;
  }

  std::vector<State>& states_;
  std::string_view rest_;
};

NamePattern::NamePattern(std::string_view text) { Parser(states_, text).parse(); }

// Activates the states that follow the active ones without a byte being read.
void NamePattern::add_free_moves(std::vector<bool>& is_active, bool at_start, bool at_end) const {
  std::vector<size_t> pending;
  for (size_t i = 0; i < states_.size(); ++i) {
    if (is_active[i]) pending.push_back(i);
  }
  while (!pending.empty()) {
    const State& state = states_[pending.back()];
    pending.pop_back();
    const bool is_free = state.kind == State::Kind::always ||
                         (state.kind == State::Kind::at_start && at_start) ||
                         (state.kind == State::Kind::at_end && at_end);
    if (!is_free) continue;
    for (const size_t next : state.next) {
      if (!is_active[next]) pending.push_back(next);
      is_active[next] = true;
    }
  }
}

bool NamePattern::matches(std::string_view name) const {
  std::vector<bool> is_active(states_.size());
  is_active[0] = true;
  add_free_moves(is_active, true, name.empty());
  for (size_t position = 0; position < name.size(); ++position) {
    std::vector<bool> is_next(states_.size());
    for (size_t i = 0; i < states_.size(); ++i) {
      if (!is_active[i] || !states_[i].bytes[static_cast<unsigned char>(name[position])]) continue;
      for (const size_t next : states_[i].next) is_next[next] = true;
    }
    is_active = std::move(is_next);
    add_free_moves(is_active, false, position + 1 == name.size());
  }
  return is_active.back();
}

}  // namespace taper::lora
