// Parses Jinja's grammar by recursive descent.
#include <algorithm>

#include "text/chat/lexer.h"
#include "text/chat/syntax.h"

namespace taper::text::jinja {
namespace {

using Words = std::initializer_list<std::string_view>;

class ExpressionParser {
 public:
  explicit ExpressionParser(std::string_view source) : lexemes_(lex(source)) {}

 protected:
  using Kind = Expression::Kind;

  const Lexeme& peek(size_t ahead = 0) const { return lexemes_[std::min(at_ + ahead, lexemes_.size() - 1)]; }
  bool sees(std::string_view word, size_t ahead = 0) const {
    const Lexeme& next = peek(ahead);
    return (next.kind == Lexeme::Kind::name || next.kind == Lexeme::Kind::symbol) && next.text == word;
  }
  bool sees_any(Words words) const {
    return std::ranges::any_of(words, [&](std::string_view word) { return sees(word); });
  }
  bool accept(std::string_view word) {
    if (!sees(word)) return false;
    ++at_;
    return true;
  }
  void expect(std::string_view word) {
    if (!accept(word)) fail("expected '{}', not '{}'", word, peek().text);
  }
  const Lexeme& take(Lexeme::Kind kind, std::string_view what) {
    check(peek().kind == kind, "expected {}, not '{}'", what, peek().text);
    return lexemes_[at_++];
  }
  Value take_name() { return Value::string(take(Lexeme::Kind::name, "a name").text); }

  static void append(Expression& parent, Expression operand) {
    check(operand.height < kMaxNesting, "the nesting is deeper than {} levels", kMaxNesting);
    parent.height = std::max(parent.height, operand.height + 1);
    parent.operands.push_back(std::move(operand));
  }
  template <class... Operands>
  static Expression make(Kind kind, Operands... operands) {
    Expression result{kind};
    (append(result, std::move(operands)), ...);
    return result;
  }
  static Expression with_value(Expression expression, Value value) {
    expression.value = std::move(value);
    return expression;
  }

  // Parses items with commas between them, and then `closing`.
  template <class ParseItem>
  void parse_items(std::string_view closing, ParseItem parse_item) {
    while (!sees(closing)) {
      parse_item();
      if (!accept(",")) break;
    }
    expect(closing);
  }

  // One expression, or a tuple without parentheses.
  Expression parse_tuple(bool with_conditional = true) {
    Expression tuple{Kind::tuple};
    do {
      if (!tuple.operands.empty() && (peek().kind == Lexeme::Kind::close || sees(")"))) break;
      Expression item = with_conditional ? parse_expression() : parse_or();
      if (tuple.operands.empty() && !sees(",")) return item;
      append(tuple, std::move(item));
    } while (accept(","));
    return tuple;
  }

  Expression parse_expression() {
    const DepthGuard guard(depth_, kMaxNesting);
    Expression result = parse_or();
    while (accept("if")) {
      result = make(Kind::conditional, std::move(result), parse_or());
      append(result, accept("else") ? parse_expression() : Expression());
    }
    return result;
  }

  Expression parse_filter(Expression input) {
    Expression filter = make(Kind::builtin, std::move(input));
    filter.builtin = &find_filter(take_name().as_view());
    if (accept("(")) parse_arguments(filter);
    // These filters take the name of another filter or of a test.
    const std::string_view name = filter.builtin->name;
    const size_t place = name == "selectattr" || name == "rejectattr" ? 2 : 1;
    if (place < filter.operands.size() && filter.operands[place].kind == Kind::constant) {
      const Value& other = filter.operands[place].value;
      if (name == "map") find_filter(other.as_view());
      if (name.starts_with("select") || name.starts_with("reject")) find_test(other.as_view());
    }
    return filter;
  }

  Expression parse_filters(Expression input) {
    while (accept("|")) input = parse_filter(std::move(input));
    return input;
  }

  std::vector<Lexeme> lexemes_;
  size_t at_ = 0;
  int depth_ = 0;
  // How often the variables `varargs` and `kwargs` have appeared.
  int varargs_seen_ = 0;
  int kwargs_seen_ = 0;

 private:
  Expression parse_or() {
    Expression result = parse_and();
    while (accept("or")) result = make(Kind::logical_or, std::move(result), parse_and());
    return result;
  }

  Expression parse_and() {
    Expression result = parse_not();
    while (accept("and")) result = make(Kind::logical_and, std::move(result), parse_not());
    return result;
  }

  Expression parse_not() {
    if (!accept("not")) return parse_comparison();
    const DepthGuard guard(depth_, kMaxNesting);
    return make(Kind::negation, parse_not());
  }

  Expression parse_comparison() {
    Expression chain = make(Kind::comparison, parse_arithmetic(0));
    while (sees_any({"==", "!=", "<", "<=", ">", ">=", "in"}) || (sees("not") && sees("in", 1))) {
      const Builtin& test = find_test(accept("not") ? "not in" : peek().text);
      ++at_;
      Expression link = make(Kind::builtin, parse_arithmetic(0));
      link.builtin = &test;
      append(chain, std::move(link));
    }
    return chain.operands.size() == 1 ? std::move(chain.operands[0]) : std::move(chain);
  }

  // Parses the operators that bind at least as tightly as `least`. All of them group from the left.
  Expression parse_arithmetic(int least) {
    struct Operator {
      std::string_view symbol;
      int precedence;
      std::optional<Arithmetic> arithmetic;
    };
    static constexpr Operator kOperators[]{{"+", 0, Arithmetic::add},    {"-", 0, Arithmetic::subtract},
                                           {"~", 1, std::nullopt},       {"*", 2, Arithmetic::multiply},
                                           {"/", 2, Arithmetic::divide}, {"//", 2, Arithmetic::floor_divide},
                                           {"%", 2, Arithmetic::modulo}, {"**", 3, Arithmetic::power}};
    Expression result = parse_filters_and_tests(parse_unary());
    for (;;) {
      const Operator* found =
          std::ranges::find_if(kOperators, [&](const Operator& o) { return sees(o.symbol); });
      if (found == std::end(kOperators) || found->precedence < least) return result;
      ++at_;
      result = make(found->arithmetic ? Kind::arithmetic : Kind::concatenation, std::move(result),
                    parse_arithmetic(found->precedence + 1));
      result.arithmetic = found->arithmetic.value_or(Arithmetic::add);
    }
  }

  Expression parse_unary() {
    if (!sees_any({"-", "+"})) return parse_postfix(parse_primary());
    const DepthGuard guard(depth_, kMaxNesting);
    const Builtin& sign = find_filter(lexemes_[at_++].text);
    Expression result = make(Kind::builtin, parse_unary());
    result.builtin = &sign;
    return result;
  }

  Expression parse_filters_and_tests(Expression result) {
    for (result = parse_filters(std::move(result)); accept("is"); result = parse_filters(std::move(result))) {
      const bool is_negated = accept("not");
      result = make(Kind::builtin, std::move(result));
      result.builtin = &find_test(take_name().as_view());
      const bool sees_word = peek().kind == Lexeme::Kind::name && !sees_any({"else", "or", "and"});
      if (accept("(")) {
        parse_arguments(result);
      } else if (sees_word || peek().kind == Lexeme::Kind::constant || sees_any({"[", "{"})) {
        append(result, parse_postfix(parse_primary()));
      }
      if (is_negated) result = make(Kind::negation, std::move(result));
    }
    return result;
  }

  Expression parse_word() {
    const Value name = take_name();
    const std::string_view word = name.as_view();
    if (word == "true" || word == "True") return with_value({Kind::constant}, Value::boolean(true));
    if (word == "false" || word == "False") return with_value({Kind::constant}, Value::boolean(false));
    if (word == "none" || word == "None") return with_value({Kind::constant}, Value::none());
    check(!sees("(") || (word != "lipsum" && word != "cycler"), "Taper does not know the function '{}'",
          word);
    if (word == "varargs") ++varargs_seen_;
    if (word == "kwargs") ++kwargs_seen_;
    return with_value({Kind::variable}, name);
  }

  Expression parse_primary() {
    if (peek().kind == Lexeme::Kind::name) return parse_word();
    Expression result{Kind::tuple};
    if (accept("(")) {
      if (!sees(")")) result = parse_tuple();
      expect(")");
    } else if (accept("[")) {
      result.kind = Kind::list;
      parse_items("]", [&] { append(result, parse_expression()); });
    } else if (accept("{")) {
      result.kind = Kind::dict;
      parse_items("}", [&] {
        append(result, parse_expression());
        expect(":");
        append(result, parse_expression());
      });
    } else {
      result = with_value({Kind::constant}, take(Lexeme::Kind::constant, "an expression").value);
      if (!result.value.is_string()) return result;
      // Strings that stand side by side are one.
      Text text = result.value.as_text();
      while (peek().kind == Lexeme::Kind::constant && peek().value.is_string())
        text.append(lexemes_[at_++].value.as_text());
      result.value = std::move(text);
    }
    return result;
  }

  Expression parse_postfix(Expression result) {
    for (;;) {
      if (accept("(")) {
        if (result.kind == Kind::attribute) check_method_name(result.value.as_view());
        result = make(Kind::call, std::move(result));
        parse_arguments(result);
      } else if (accept("[")) {
        result = parse_subscript(std::move(result));
      } else if (!accept(".")) {
        return result;
      } else if (peek().kind == Lexeme::Kind::constant && peek().value.is_integer()) {
        result = make(Kind::item, std::move(result), parse_primary());
      } else {
        result = with_value(make(Kind::attribute, std::move(result)), take_name());
      }
    }
  }

  Expression parse_subscript(Expression object) {
    Expression result = make(Kind::item, std::move(object), sees(":") ? Expression() : parse_expression());
    if (sees(":")) {
      result.kind = Kind::slice;
      for (int part = 0; part < 2; ++part)
        append(result, accept(":") && !sees_any({":", "]"}) ? parse_expression() : Expression());
    }
    expect("]");
    return result;
  }

  // Parses what follows the opening parenthesis.
  void parse_arguments(Expression& call) {
    parse_items(")", [&] {
      if (accept("*")) return append(call, make(Kind::spread, parse_expression()));
      if (accept("**")) return append(call, make(Kind::spread_named, parse_expression()));
      if (!sees("=", 1)) return append(call, parse_expression());
      const Value name = take_name();
      expect("=");
      append(call, with_value(make(Kind::named, parse_expression()), name));
    });
  }
};

class Parser : ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  Template run() {
    try {
      Body body = parse_body({});
      return {std::move(body), reads_content_parts_};
    } catch (const Error& error) {
      raise(error.kind(), "line {}: {}", {peek().line, error.what()});
    }
  }

 private:
  // Parses statements up to a tag that starts with one of `ends`, and stops at that word.
  Body parse_body(Words ends) {
    const DepthGuard guard(depth_, kMaxNesting);
    Body body;
    while (peek().kind != Lexeme::Kind::end) {
      const Lexeme& first = lexemes_[at_++];
      if (first.kind == Lexeme::Kind::tag_begin && sees_any(ends)) return body;
      Statement statement{Statement::Kind::output, first.line};
      if (first.kind == Lexeme::Kind::data) {
        statement.expressions.push_back(with_value({Kind::constant}, first.value));
      } else if (first.kind == Lexeme::Kind::output_begin) {
        statement.expressions.push_back(parse_tuple());
        take(Lexeme::Kind::close, "'}}'");
      } else {
        parse_tag(statement);
        take(Lexeme::Kind::close, "'%}'");
      }
      body.push_back(std::move(statement));
    }
    if (ends.size() > 0) fail("'{}' is missing", *ends.begin());
    return body;
  }

  // Ends the present tag, and adds a body to the statement. Returns which of `ends` closed the body.
  std::string_view parse_block(Statement& statement, Words ends) {
    accept(":");
    take(Lexeme::Kind::close, "'%}'");
    statement.bodies.push_back(parse_body(ends));
    return lexemes_[at_++].text;
  }

  // For a body that runs as a function, which `break` cannot leave.
  void parse_function_block(Statement& statement, std::string_view end) {
    const int varargs = varargs_seen_;
    const int kwargs = kwargs_seen_;
    const int loops = std::exchange(open_loops_, 0);
    parse_block(statement, {end});
    open_loops_ = loops;
    statement.takes_varargs = varargs_seen_ > varargs;
    statement.takes_kwargs = kwargs_seen_ > kwargs;
  }

  void parse_tag(Statement& statement) {
    const std::string& tag = take(Lexeme::Kind::name, "the name of a tag").text;
    std::vector<Expression>& expressions = statement.expressions;
    if (tag == "if") {
      parse_if(statement);
    } else if (tag == "for") {
      parse_for(statement);
    } else if (tag == "set") {
      statement.kind = Statement::Kind::assign;
      expressions.push_back(parse_targets());
      const bool is_block = !accept("=");
      expressions.push_back(is_block ? parse_filters({Kind::captured}) : parse_tuple());
      if (is_block) parse_block(statement, {"endset"});
    } else if (tag == "macro") {
      statement.kind = Statement::Kind::macro;
      statement.name = take_name();
      expect("(");
      parse_parameters(statement);
      parse_function_block(statement, "endmacro");
    } else if (tag == "call") {
      statement.kind = Statement::Kind::call;
      statement.name = Value::string("caller");
      if (accept("(")) parse_parameters(statement);
      expressions.push_back(parse_expression());
      check(expressions.back().kind == Kind::call, "'call' needs a call");
      parse_function_block(statement, "endcall");
    } else if (tag == "filter") {
      statement.kind = Statement::Kind::filter;
      expressions.push_back(parse_filters(parse_filter({Kind::captured})));
      parse_block(statement, {"endfilter"});
    } else if (tag == "with") {
      parse_with(statement);
    } else if (tag == "generation") {
      // It marks the assistant's text for training, and changes nothing in the output.
      statement.kind = Statement::Kind::with;
      parse_function_block(statement, "endgeneration");
    } else if (tag == "break" || tag == "continue") {
      check(open_loops_ > 0, "'{}' is outside a loop", tag);
      statement.kind = tag == "break" ? Statement::Kind::break_loop : Statement::Kind::continue_loop;
    } else {
      check(!tag.starts_with("end") && tag != "else" && tag != "elif", "unexpected '{}'", tag);
      fail("Taper does not know the tag '{}'", tag);
    }
  }

  void parse_if(Statement& statement) {
    statement.kind = Statement::Kind::branch;
    std::string_view end = "elif";
    while (end == "elif") {
      statement.expressions.push_back(parse_tuple(false));
      end = parse_block(statement, {"endif", "elif", "else"});
    }
    if (end == "else") parse_block(statement, {"endif"});
  }

  void parse_for(Statement& statement) {
    statement.kind = Statement::Kind::loop;
    statement.expressions.push_back(parse_targets());
    expect("in");
    statement.expressions.push_back(parse_tuple(false));
    reads_content_parts_ |= names_content(statement.expressions.back());
    statement.expressions.push_back(accept("if") ? parse_expression() : Expression());
    statement.is_recursive = accept("recursive");
    ++open_loops_;
    const bool has_else = parse_block(statement, {"endfor", "else"}) == "else";
    --open_loops_;
    if (has_else) parse_block(statement, {"endfor"});
  }

  void parse_with(Statement& statement) {
    statement.kind = Statement::Kind::with;
    while (peek().kind != Lexeme::Kind::close) {
      if (!statement.expressions.empty()) expect(",");
      statement.expressions.push_back(parse_targets());
      expect("=");
      statement.expressions.push_back(parse_expression());
    }
    parse_block(statement, {"endwith"});
  }

  void parse_parameters(Statement& statement) {
    parse_items(")", [&] {
      const Value name = take_name();
      statement.expressions.push_back(
          with_value(make(Kind::named, accept("=") ? parse_expression() : Expression()), name));
    });
  }

  // A variable, an attribute of a namespace, or a tuple of targets.
  Expression parse_targets() {
    const DepthGuard guard(depth_, kMaxNesting);
    Expression tuple{Kind::tuple};
    do {
      if (!tuple.operands.empty() && sees_any({")", "in", "="})) break;
      Expression target;
      if (accept("(")) {
        target = parse_targets();
        expect(")");
      } else {
        target = with_value({Kind::variable}, take_name());
        if (accept(".")) target = with_value(make(Kind::attribute, std::move(target)), take_name());
      }
      if (tuple.operands.empty() && !sees(",")) return target;
      append(tuple, std::move(target));
    } while (accept(","));
    return tuple;
  }

  // Whether the expression is `x.content`, `x['content']` or a variable named like them, maybe with filters.
  static bool names_content(const Expression& items) {
    if (items.kind == Kind::builtin) return names_content(items.operands[0]);
    const Value& name = items.kind == Kind::item ? items.operands[1].value : items.value;
    return name.is_string() && name.as_view().ends_with("content");
  }

  int open_loops_ = 0;
  bool reads_content_parts_ = false;
};

}  // namespace

Template parse(std::string_view source) { return Parser(source).run(); }

}  // namespace taper::text::jinja
