#include "graph/expression.h"

#include <cctype>
#include <charconv>
#include <limits>

namespace taper::detail {
namespace {

constexpr int kMaxDepth = 200;
constexpr size_t kMaxTerms = 4000;

struct Infix {
  std::string_view token;
  int level;  // Python's precedence: a higher level binds tighter.
  Arithmetic function;
};
constexpr int kComparison = 4;
constexpr int kUnary = 11;
// A token comes before any that is its prefix.
constexpr Infix kInfix[] = {
  {"or", 1, Arithmetic::or_},     {"and", 2, Arithmetic::and_}, {"<<", 8, Arithmetic::lshift},
  {">>", 8, Arithmetic::rshift},  {"==", 4, Arithmetic::eq},    {"!=", 4, Arithmetic::ne},
  {"<=", 4, Arithmetic::le},      {">=", 4, Arithmetic::ge},    {"<", 4, Arithmetic::lt},
  {">", 4, Arithmetic::gt},       {"|", 5, Arithmetic::or_},    {"^", 6, Arithmetic::xor_},
  {"&", 7, Arithmetic::and_},     {"+", 9, Arithmetic::add},    {"-", 9, Arithmetic::sub},
  {"**", 12, Arithmetic::pow},    {"*", 10, Arithmetic::mul},   {"//", 10, Arithmetic::floordiv},
  {"/", 10, Arithmetic::truediv}, {"%", 10, Arithmetic::mod},
};

bool is_word(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

}  // namespace

class Expression::Parser {
 public:
  Parser(Expression& out, std::string_view text, FunctionRef<int(const VariableName&)> number)
      : out_(out), rest_(text), number_(number) {}

  void parse() {
    const size_t root = conditional();
    check(at_end(), "unexpected '{}'", rest_.substr(0, 20));
    if (root + 1 != out_.terms_.size()) add(Term(out_.terms_[root]));
  }

 private:
  bool at_end() {
    while (!rest_.empty() && std::isspace(static_cast<unsigned char>(rest_[0])) != 0) rest_.remove_prefix(1);
    return rest_.empty();
  }
  bool peek(std::string_view token) {
    return !at_end() && rest_.starts_with(token) &&
           !(is_word(token[0]) && rest_.size() > token.size() && is_word(rest_[token.size()]));
  }
  bool take(std::string_view token) {
    if (!peek(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }
  void expect(std::string_view token) {
    check(take(token), "expected '{}' before '{}'", token, rest_.substr(0, 20));
  }

  // A name, digits, or the inside of a quoted string.
  std::string word() {
    const bool quoted = peek("'") || peek("\"");
    const size_t end =
        quoted ? rest_.find(rest_[0], 1) : std::ranges::find_if_not(rest_, is_word) - rest_.begin();
    check(end != 0 && end != std::string_view::npos, "expected a name or a number before '{}'",
          rest_.substr(0, 20));
    std::string text(quoted ? rest_.substr(1, end - 1) : rest_.substr(0, end));
    rest_.remove_prefix(end + (quoted ? 1 : 0));
    return text;
  }

  size_t add(const Term& term) {
    check(out_.terms_.size() < kMaxTerms, "an expression has more than {} terms", kMaxTerms);
    out_.terms_.push_back(term);
    return out_.terms_.size() - 1;
  }
  size_t constant(Scalar value) { return add({Kind::constant, value}); }
  size_t call(Arithmetic function, size_t a, size_t b = 0, size_t c = 0) {
    return add({Kind::call, {}, function, {a, b, c}});
  }
  size_t variable(const VariableName& name) {
    const int index = number_(name);
    if (std::ranges::count(out_.variables_, index) == 0) out_.variables_.push_back(index);
    return add({Kind::variable, index});
  }

  size_t conditional() {
    size_t result = infix(0);
    if (!take("if")) return result;
    const size_t condition = infix(0);
    expect("else");
    return call(Arithmetic::if_else, condition, result, nested([&] { return conditional(); }));
  }

  size_t nested(FunctionRef<size_t()> parse) {
    check(++depth_ <= kMaxDepth, "an expression is nested more than {} deep", kMaxDepth);
    const size_t result = parse();
    --depth_;
    return result;
  }

  size_t infix(int above) {
    size_t left = nested([&] { return unary(); });
    std::optional<Term> compared;  // In a < b < c, b is compared twice.
    for (;;) {
      const Infix* op =
          std::ranges::find_if(kInfix, [&](const Infix& candidate) { return peek(candidate.token); });
      if (op == std::end(kInfix) || op->level <= above) return left;
      expect(op->token);
      const size_t right =
          nested([&] { return infix(op->function == Arithmetic::pow ? kUnary : op->level); });
      if (op->level <= 2) {  // The right side of `and` or `or` is evaluated only if it is needed.
        left = op->level == 1 ? call(Arithmetic::if_else, left, constant(true), right)
                              : call(Arithmetic::if_else, left, right, constant(false));
      } else if (op->level == kComparison && compared) {
        check(compared->kind != Kind::call, "a chain of comparisons has a formula in its middle");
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

  static Scalar literal(std::string_view& text) {
    int64_t whole = 0;
    double real = 0;
    const auto as_whole = std::from_chars(text.data(), text.data() + text.size(), whole);
    const auto as_real = std::from_chars(text.data(), text.data() + text.size(), real);
    check(as_real.ec == std::errc(), "'{}' is not a number", text.substr(0, 20));
    text.remove_prefix(as_real.ptr - text.data());
    return as_whole.ptr == as_real.ptr && as_whole.ec == std::errc() ? Scalar(whole) : Scalar(real);
  }

  size_t named() {
    VariableName name{word()};
    for (;;) {
      if (take(".")) {
        name.push_back(word());
      } else if (take("[")) {
        name.push_back(word());
        expect("]");
      } else if (!take("()")) {
        break;
      }
    }
    const std::string& last = name.back();
    if (name[0] == "L") return variable(name);
    if (take("(")) return function(last);
    if (last == "True" || last == "true" || last == "False" || last == "false")
      return constant(last[1] == 'r');
    if (last == "inf" || last == "oo" || last == "int_oo")
      return constant(std::numeric_limits<double>::infinity());
    return variable(name);
  }

  size_t function(const std::string& name) {
    if (name == "Symbol" || name == "Float") {
      const std::string text = word();
      while (take(",")) word(), expect("="), word();
      expect(")");
      std::string_view digits = text;
      return name == "Symbol" ? variable({text}) : call(Arithmetic::to_float, constant(literal(digits)));
    }
    const std::optional<Arithmetic> found = find_arithmetic(name);
    if (!found) fail("the function '{}' is not known", name);
    std::vector<size_t> operands{conditional()};
    while (take(",")) operands.push_back(conditional());
    expect(")");
    const size_t count = operand_count(*found);
    check(operands.size() == count || (count == 2 && operands.size() > 2), "{} takes {} operands, not {}",
          name, count, operands.size());
    if (*found == Arithmetic::pos) return operands[0];
    if (count != 2)
      return call(*found, operands[0], count == 3 ? operands[1] : 0, count == 3 ? operands[2] : 0);
    size_t result = operands[0];
    for (size_t i = 1; i < operands.size(); ++i) result = call(*found, result, operands[i]);
    return result;
  }

  Expression& out_;
  std::string_view rest_;
  FunctionRef<int(const VariableName&)> number_;
  int depth_ = 0;
};

Expression::Expression(std::string_view text, FunctionRef<int(const VariableName&)> number) : text_(text) {
  Parser(*this, text, number).parse();
}

Scalar Expression::evaluate(size_t index, std::span<const Scalar> variables) const {
  const Term& term = terms_[index];
  if (term.kind != Kind::call)
    return term.kind == Kind::constant ? term.value : variables[term.value.to<size_t>()];
  const Scalar first = evaluate(term.operands[0], variables);
  if (term.function == Arithmetic::if_else)
    return evaluate(term.operands[first.to<bool>() ? 1 : 2], variables);
  return apply(term.function, first,
               operand_count(term.function) == 2 ? evaluate(term.operands[1], variables) : 0);
}

std::string Expression::show(size_t index, std::span<const std::string> names, bool nested) const {
  const Term& term = terms_[index];
  if (term.kind != Kind::call)
    return term.kind == Kind::constant ? to_string(term.value) : names[term.value.to<size_t>()];
  const auto part = [&](int i) { return show(term.operands[i], names, true); };
  if (term.function == Arithmetic::neg) return "-" + part(0);
  const Infix* op = std::ranges::find(kInfix, term.function, &Infix::function);
  if (op == std::end(kInfix)) return "?";
  return format(nested ? "({} {} {})" : "{} {} {}", part(0), op->token, part(1));
}

}  // namespace taper::detail
