#include "graph/expression.h"

#include <taper/ops.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <limits>
#include <optional>
#include <utility>

namespace taper::detail {
namespace {

// Limits on what a file may ask for, so that parsing and evaluating cannot overflow the stack.
constexpr int kMaxDepth = 200;
constexpr size_t kMaxTerms = 4000;

struct Infix {
  std::string_view token;
  int level;  // Python's precedence: a higher level binds tighter.
  Arithmetic function;
};
constexpr int kOr = 1;
constexpr int kAnd = 2;
constexpr int kComparison = 4;
constexpr int kUnary = 11;
// The first match wins, so "<=" must come before "<".
constexpr Infix kInfix[] = {
  {"or", 1, Arithmetic::or_},     {"and", 2, Arithmetic::and_}, {"<<", 8, Arithmetic::lshift},
  {">>", 8, Arithmetic::rshift},  {"==", 4, Arithmetic::eq},    {"!=", 4, Arithmetic::ne},
  {"<=", 4, Arithmetic::le},      {">=", 4, Arithmetic::ge},    {"<", 4, Arithmetic::lt},
  {">", 4, Arithmetic::gt},       {"|", 5, Arithmetic::or_},    {"^", 6, Arithmetic::xor_},
  {"&", 7, Arithmetic::and_},     {"+", 9, Arithmetic::add},    {"-", 9, Arithmetic::sub},
  {"**", 12, Arithmetic::pow},    {"*", 10, Arithmetic::mul},   {"//", 10, Arithmetic::floordiv},
  {"/", 10, Arithmetic::truediv}, {"%", 10, Arithmetic::mod},
};

bool is_word_character(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

// The character that follows a backslash in a Python string.
char unescape(char c) {
  if (c == 'n') return '\n';
  if (c == 't') return '\t';
  return c == 'r' ? '\r' : c;
}

}  // namespace

// A recursive-descent parser for the part of Python's grammar that PyTorch writes. Each rule appends terms to
// the expression, and returns the index of the term that stands for what it read.
class Expression::Parser {
 public:
  Parser(Expression& out, std::string_view text, FunctionRef<int(const VariableName&)> index_of)
      : out_(out), rest_(text), index_of_(index_of) {}

  void parse() {
    const size_t root = conditional();
    check(at_end(), "unexpected '{}'", rest_.substr(0, 20));
    // The root must be the last term, which it is not after a function that returns its operand unchanged.
    if (root + 1 != out_.terms_.size()) add(Term(out_.terms_[root]));
  }

 private:
  void skip_spaces() {
    while (!rest_.empty() && std::isspace(static_cast<unsigned char>(rest_[0])) != 0) rest_.remove_prefix(1);
  }
  bool at_end() {
    skip_spaces();
    return rest_.empty();
  }
  // Whether `token` comes next. A keyword does not match the start of a longer word.
  bool peek(std::string_view token) {
    if (at_end() || !rest_.starts_with(token)) return false;
    const bool word_goes_on = rest_.size() > token.size() && is_word_character(rest_[token.size()]);
    return !is_word_character(token[0]) || !word_goes_on;
  }
  bool take(std::string_view token) {
    if (!peek(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }
  void expect(std::string_view token) {
    check(take(token), "expected '{}' before '{}'", token, rest_.substr(0, 20));
  }

  // A name or digits.
  std::string word() {
    skip_spaces();
    const auto end = static_cast<size_t>(std::ranges::find_if_not(rest_, is_word_character) - rest_.begin());
    check(end != 0, "expected a name or a number before '{}'", rest_.substr(0, 20));
    std::string text(rest_.substr(0, end));
    rest_.remove_prefix(end);
    return text;
  }

  // The inside of a string, as Python's repr() writes one.
  std::string quoted() {
    check(peek("'") || peek("\""), "expected a string before '{}'", rest_.substr(0, 20));
    const char quote = rest_[0];
    std::string text;
    size_t i = 1;
    for (; i + 1 < rest_.size() && rest_[i] != quote; ++i) {
      const bool is_escaped = rest_[i] == '\\';
      if (is_escaped) ++i;
      text += is_escaped ? unescape(rest_[i]) : rest_[i];
    }
    check(i < rest_.size() && rest_[i] == quote, "a string is never closed");
    rest_.remove_prefix(i + 1);
    return text;
  }

  size_t add(const Term& term) {
    check(out_.terms_.size() < kMaxTerms, "an expression has more than {} terms", kMaxTerms);
    out_.terms_.push_back(term);
    return out_.terms_.size() - 1;
  }
  size_t constant(Scalar value) { return add({Kind::constant, value}); }
  size_t call(Arithmetic function, size_t a, size_t b = 0, size_t c = 0) {
    return add({Kind::call, {}, function, std::vector{a, b, c}});
  }
  size_t variable(const VariableName& name) {
    const int index = index_of_(name);
    if (std::ranges::count(out_.variables_, index) == 0) out_.variables_.push_back(index);
    return add({Kind::variable, index});
  }

  // `a if condition else b`, or just `a`.
  size_t conditional() {
    const size_t result = infix(0);
    if (!take("if")) return result;
    const size_t condition = infix(0);
    expect("else");
    return call(Arithmetic::if_else, condition, result, nested([&] { return conditional(); }));
  }

  // Runs a rule one level deeper.
  size_t nested(FunctionRef<size_t()> parse) {
    ++depth_;
    check(depth_ <= kMaxDepth, "an expression is nested more than {} deep", kMaxDepth);
    const size_t result = parse();
    --depth_;
    return result;
  }

  // Reads operands joined by operators whose level is higher than `above`.
  size_t infix(int above) {
    size_t left = nested([&] { return unary(); });
    std::optional<Term> compared;  // In a < b < c, b is compared twice.
    for (;;) {
      const Infix* op =
          std::ranges::find_if(kInfix, [&](const Infix& candidate) { return peek(candidate.token); });
      if (op == std::end(kInfix) || op->level <= above) return left;
      expect(op->token);
      // `**` groups to the right, and all the others to the left.
      const int right_above = op->function == Arithmetic::pow ? kUnary : op->level;
      const size_t right = nested([&] { return infix(right_above); });
      // `and` and `or` become conditionals, so that the right side is evaluated only if it is needed.
      if (op->level == kOr) {
        left = call(Arithmetic::if_else, left, constant(true), right);
      } else if (op->level == kAnd) {
        left = call(Arithmetic::if_else, left, right, constant(false));
      } else if (op->level == kComparison && compared) {
        check(compared->operands.empty(), "a chain of comparisons has a formula in its middle");
        left = call(Arithmetic::and_, left, call(op->function, add(*compared), right));
      } else {
        left = call(op->function, left, right);
      }
      compared = op->level == kComparison ? std::optional(out_.terms_[right]) : std::nullopt;
    }
  }

  size_t unary() {
    if (take("not")) return call(Arithmetic::not_, infix(kComparison - 1));
    if (take("-")) return call(Arithmetic::neg, infix(kUnary));
    if (take("(")) {
      const size_t inner = conditional();
      expect(")");
      return inner;
    }
    check(!at_end(), "the expression ends early");
    return std::isdigit(static_cast<unsigned char>(rest_[0])) != 0 ? constant(literal(rest_)) : named();
  }

  // Takes an integer or a float off the front of `text`.
  static Scalar literal(std::string_view& text) {
    int64_t whole = 0;
    double real = 0;
    const auto as_whole = std::from_chars(text.data(), text.data() + text.size(), whole);
    const auto as_real = std::from_chars(text.data(), text.data() + text.size(), real);
    check(as_real.ec == std::errc(), "'{}' is not a number", text.substr(0, 20));
    text.remove_prefix(as_real.ptr - text.data());
    const bool is_integer = as_whole.ptr == as_real.ptr && as_whole.ec == std::errc();
    return is_integer ? Scalar(whole) : Scalar(real);
  }

  // A name with any attributes, subscripts and calls without arguments, such as L['x'].size()[0].
  VariableName path() {
    using enum NameStep::Kind;
    VariableName name{NameStep{attribute, word()}};
    for (;;) {
      check(name.size() < kMaxDepth, "an expression is nested more than {} deep", kMaxDepth);
      if (take(".")) {
        name.push_back({attribute, word()});
      } else if (take("[")) {
        const bool is_key = peek("'") || peek("\"");
        const std::string sign = take("-") ? "-" : "";
        name.push_back(is_key ? NameStep{key, quoted()} : NameStep{index, sign + word()});
        expect("]");
      } else if (name.back().kind == attribute && take("()")) {
        name.back().kind = NameStep::Kind::call;
      } else {
        return name;
      }
    }
  }

  // Anything that starts with a name: a variable, a function call, or a constant such as True.
  size_t named() {
    const VariableName name = path();
    const std::string& last = name.back().text;      // Without its module, as in math.floor.
    if (name[0].text == "L") return variable(name);  // PyTorch's name for the arguments of forward().
    if (take("(")) return function(last);
    if (last == "True" || last == "true") return constant(true);
    if (last == "False" || last == "false") return constant(false);
    if (last == "inf" || last == "oo" || last == "int_oo")
      return constant(std::numeric_limits<double>::infinity());
    if (last == "nan") return constant(std::numeric_limits<double>::quiet_NaN());
    return variable(name);
  }

  // The rest of Symbol('s0', integer=True) or Float('1.5', precision=53). The keyword arguments are ignored.
  size_t constructor(const std::string& name) {
    const std::string text = quoted();
    while (take(",")) {
      word();
      expect("=");
      word();
    }
    expect(")");
    if (name == "Symbol") return variable({NameStep{NameStep::Kind::attribute, text}});
    std::string_view digits = text;
    return call(Arithmetic::to_float, constant(literal(digits)));
  }

  // The rest of a call, after its opening parenthesis.
  size_t function(const std::string& name) {
    if (name == "Symbol" || name == "Float") return constructor(name);
    std::vector<size_t> operands{conditional()};
    while (take(",")) operands.push_back(conditional());
    expect(")");
    if (name == "IsNonOverlappingAndDenseIndicator" && operands.size() % 2 == 0)
      return add({Kind::is_dense, {}, {}, operands});
    if (name == "ModularIndexing" && operands.size() == 3)
      return call(Arithmetic::mod, call(Arithmetic::floordiv, operands[0], operands[1]), operands[2]);
    if (name == "TruncToFloat" && operands.size() == 1)
      return call(Arithmetic::to_float, call(Arithmetic::to_int, operands[0]));
    if (name == "cast_symbool_to_symint_guardless" && operands.size() == 1)
      return call(Arithmetic::add, operands[0], constant(0));
    const std::optional<Arithmetic> found =
        name == "round" && operands.size() == 2 ? Arithmetic::round_decimal : find_arithmetic(name);
    if (!found) fail("the function '{}' is not known", name);
    const size_t count = operand_count(*found);
    check(operands.size() == count || (count == 2 && operands.size() > 2), "{} takes {} operands, not {}",
          name, count, operands.size());
    if (*found == Arithmetic::pos) return operands[0];
    if (count == 1) return call(*found, operands[0]);
    if (count == 3) return call(*found, operands[0], operands[1], operands[2]);
    // SymPy's Add, Mul, Max and others take any number of operands.
    size_t result = operands[0];
    for (size_t i = 1; i < operands.size(); ++i) result = call(*found, result, operands[i]);
    return result;
  }

  Expression& out_;
  std::string_view rest_;
  FunctionRef<int(const VariableName&)> index_of_;
  int depth_ = 0;
};

std::string to_string(const VariableName& name) {
  std::string text;
  for (const auto& [kind, word] : name) {
    using enum NameStep::Kind;
    if (kind == key || kind == index)
      text += format(kind == key ? "['{}']" : "[{}]", word);
    else
      text += format("{}{}{}", text.empty() ? "" : ".", word, kind == call ? "()" : "");
  }
  return text;
}

Expression::Expression(std::string_view text, FunctionRef<int(const VariableName&)> index_of) : text_(text) {
  Parser(*this, text, index_of).parse();
}

bool Expression::evaluate_is_dense(const Term& term, std::span<const Scalar> variables) const {
  const size_t rank = term.operands.size() / 2;
  std::vector<std::pair<int64_t, int64_t>> strides_and_sizes;
  for (size_t d = 0; d < rank; ++d) {
    const auto size = evaluate(term.operands[d], variables).to<int64_t>();
    if (size > 1)
      strides_and_sizes.emplace_back(evaluate(term.operands[rank + d], variables).to<int64_t>(), size);
  }
  std::ranges::sort(strides_and_sizes);
  int64_t expected = 1;
  for (const auto& [stride, size] : strides_and_sizes) {
    if (stride != expected) return false;
    expected = checked_mul(expected, size);
  }
  return true;
}

Scalar Expression::evaluate(size_t index, std::span<const Scalar> variables) const {
  const Term& term = terms_[index];
  if (term.kind == Kind::is_dense) return evaluate_is_dense(term, variables) ? 1 : 0;
  if (term.kind == Kind::constant) return term.value;
  if (term.kind == Kind::variable) return variables[term.value.to<size_t>()];
  const Scalar first = evaluate(term.operands[0], variables);
  if (term.function == Arithmetic::if_else)
    return evaluate(term.operands[first.to<bool>() ? 1 : 2], variables);
  if (operand_count(term.function) == 1) return apply(term.function, first);
  return apply(term.function, first, evaluate(term.operands[1], variables));
}

Scalar Expression::trace(std::span<const Scalar> variables) const {
  std::vector<Scalar> values;
  for (const Term& term : terms_) {
    check(term.kind != Kind::is_dense, "the condition {} depends on how an input lies in memory", text_);
    if (term.kind != Kind::call) {
      values.push_back(term.kind == Kind::constant ? term.value : variables[term.value.to<size_t>()]);
      continue;
    }
    const auto operand = [&](int i) {
      return i < operand_count(term.function) ? values[term.operands[i]] : Scalar(0);
    };
    values.push_back(arithmetic(static_cast<int64_t>(term.function), operand(0), operand(1), operand(2)));
  }
  return values.back();
}

std::string Expression::show(size_t index, std::span<const std::string> names, bool in_parentheses) const {
  const Term& term = terms_[index];
  if (term.kind == Kind::is_dense) return "?";
  if (term.kind == Kind::constant) return to_string(term.value);
  if (term.kind == Kind::variable) return names[term.value.to<size_t>()];
  const auto part = [&](int i) { return show(term.operands[i], names, true); };
  if (term.function == Arithmetic::neg) return "-" + part(0);
  const Infix* op = std::ranges::find(kInfix, term.function, &Infix::function);
  if (op == std::end(kInfix)) return "?";
  return format(in_parentheses ? "({} {} {})" : "{} {} {}", part(0), op->token, part(1));
}

}  // namespace taper::detail
