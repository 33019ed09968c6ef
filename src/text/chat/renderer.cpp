// Runs a parsed template.
#include <functional>

#include "text/chat/printing.h"
#include "text/chat/syntax.h"

namespace taper::text::jinja {
namespace {

// The variables of the template, of one call of a macro, or of one turn of a loop.
struct Scope {
  explicit Scope(std::shared_ptr<Scope> outer) : outer(std::move(outer)) {}

  void set(const Value& name, const Value& value) {
    const size_t before = variables.size();
    set_member(variables, name, value);
    if (variables.size() > before) charge.add(4 * sizeof(Value));
  }

  std::shared_ptr<Scope> outer;
  Members variables;
  MemoryCharge charge{256};
};
using ScopePointer = std::shared_ptr<Scope>;

// A function that the renderer itself provides. It must capture nothing that can hold it in turn.
class Closure : public Object {
 public:
  explicit Closure(std::function<Value(const Arguments&)> function) : function_(std::move(function)) {}
  std::string type_name() const override { return "function"; }
  Value call(const Arguments& arguments) override { return function_(arguments); }

 private:
  MemoryCharge charge_{128};
  std::function<Value(const Arguments&)> function_;
};

Value make_closure(std::function<Value(const Arguments&)> function) {
  return Value(std::make_shared<Closure>(std::move(function)));
}

// The only value that a template can change. Its attributes lie in a scope that the renderer owns.
class Namespace : public Object {
 public:
  explicit Namespace(Scope& scope) : scope_(scope) {}
  std::string type_name() const override { return "Namespace"; }
  bool is_callable() const override { return false; }
  Value call(const Arguments&) override { fail("a namespace cannot be called"); }
  Value attribute(const Value& name) override {
    const Value* found = find_member(scope_.variables, name);
    return found ? *found : Value::undefined(name);
  }
  void set(const Value& name, const Value& value) {
    check(!name.is_string() || !name.as_view().starts_with('_'),
          "a namespace's attribute cannot start with '_'");
    scope_.set(name, value);
  }

 private:
  Scope& scope_;
};

// The variable `loop`. As in Jinja, the loop's filter sees an item only when that item is needed.
class Loop : public Object, public std::enable_shared_from_this<Loop> {
 public:
  struct State {
    Value source = Value::list({});
    std::function<bool(const Value&)> filter = {};
    std::function<Value(const Value&)> recurse = {};
    int64_t depth = 0;
    size_t filtered = 0;
    Values accepted = {};
    Value last_changed = {};
  };

  std::string type_name() const override { return "LoopContext"; }

  // Returns the item with that index, if there is one.
  std::optional<Value> item(int64_t at) {
    const std::span<const Value> source = state.source.items();
    while (state.filter && std::ssize(state.accepted) <= at && state.filtered < source.size()) {
      const Value& next = source[state.filtered++];
      if (!state.filter(next)) continue;
      charge_.add(2 * sizeof(Value));
      state.accepted.push_back(next);
    }
    const std::span<const Value> items = state.filter ? state.accepted : source;
    return at >= 0 && at < std::ssize(items) ? std::optional(items[at]) : std::nullopt;
  }

  Value attribute(const Value& name) override {
    const std::string_view word = name.as_view();
    if (word == "index0") return Value::integer(index);
    if (word == "index") return Value::integer(index + 1);
    if (word == "first") return Value::boolean(index == 0);
    if (word == "last") return Value::boolean(!item(index + 1));
    if (word == "length") return Value::integer(count());
    if (word == "revindex") return Value::integer(count() - index);
    if (word == "revindex0") return Value::integer(count() - index - 1);
    if (word == "previtem") return item(index - 1).value_or(Value::undefined(name));
    if (word == "nextitem") return item(index + 1).value_or(Value::undefined(name));
    if (word == "depth0") return Value::integer(state.depth);
    if (word == "depth") return Value::integer(state.depth + 1);
    if (word == "cycle")
      return make_closure([loop = shared_from_this()](const Arguments& a) { return loop->cycle(a); });
    if (word == "changed")
      return make_closure([loop = shared_from_this()](const Arguments& a) { return loop->changed(a); });
    return Value::undefined(name);
  }

  Value call(const Arguments& arguments) override {
    check(state.recurse && arguments.positional.size() == 1,
          "only a recursive loop can be called, with its items");
    return state.recurse(arguments[0]);
  }

  State state;
  int64_t index = 0;
  bool is_running = true;

 private:
  int64_t count() {
    item(INT64_MAX);
    return state.filter ? std::ssize(state.accepted) : length(state.source);
  }
  Value cycle(const Arguments& arguments) const {
    check(!arguments.positional.empty(), "'cycle' needs items");
    return arguments[index % arguments.positional.size()];
  }
  Value changed(const Arguments& arguments) {
    check(is_running, "the loop has ended");
    const Value now = Value::list(arguments.positional);
    return Value::boolean(!equal(now, std::exchange(state.last_changed, now)));
  }

  MemoryCharge charge_{sizeof(Loop)};
};

// A template can keep `loop` in a namespace. This empties it at the loop's end, when its functions expire.
struct LoopEnd {
  ~LoopEnd() {
    loop.state = {.source = std::move(empty)};
    loop.is_running = false;
  }
  Loop& loop;
  Value empty = Value::list({});
};

class Renderer {
 public:
  Text run(const Template& parsed, const Members& variables) {
    const ScopePointer scope = std::make_shared<Scope>(nullptr);
    scope->set(Value::string("namespace"),
               make_closure([this](const Arguments& a) { return make_namespace(a); }));
    for (const auto& [name, value] : variables) scope->set(name, value);
    Output out;
    try {
      execute(parsed.body, scope, out);
    } catch (const Error& error) {
      raise(error.kind(), "line {}: {}", {line_, error.what()});
    }
    return std::move(out.text);
  }

 private:
  using Kind = Expression::Kind;
  enum class Flow : uint8_t { next, break_loop, continue_loop };

  struct Output {
    void write(const Value& value) {
      const size_t before = text.size();
      print(value, text);
      charge.add(2 * (text.size() - before));
    }
    Text text;
    MemoryCharge charge;
  };

  static ScopePointer inside(const ScopePointer& scope) { return std::make_shared<Scope>(scope); }

  // Values point at the scopes of macros and namespaces without owning them, so that no cycle can leak.
  Scope& keep(const ScopePointer& scope) {
    kept_charge_.add(4 * sizeof(ScopePointer));
    return *kept_.emplace_back(scope);
  }

  Value make_namespace(const Arguments& arguments) {
    const auto made = std::make_shared<Namespace>(keep(inside(nullptr)));
    for (const auto& [name, value] : members_of(arguments)) made->set(name, value);
    return Value(made);
  }

  Flow execute(const Body& body, const ScopePointer& scope, Output& out) {
    const DepthGuard guard(depth_, kMaxRenderDepth);
    for (const Statement& statement : body) {
      line_ = statement.line;
      spend();
      const Flow flow = execute(statement, scope, out);
      if (flow != Flow::next) return flow;
    }
    return Flow::next;
  }

  Flow execute(const Statement& statement, const ScopePointer& scope, Output& out) {
    const std::vector<Expression>& expressions = statement.expressions;
    switch (statement.kind) {
      case Statement::Kind::output:
        out.write(evaluate(expressions[0], scope));
        break;
      case Statement::Kind::branch:
        for (size_t i = 0; i < statement.bodies.size(); ++i)
          if (i == expressions.size() || is_true(evaluate(expressions[i], scope)))
            return execute(statement.bodies[i], scope, out);
        break;
      case Statement::Kind::loop:
        return run_loop(statement, evaluate(expressions[1], scope), 0, scope, out);
      case Statement::Kind::assign:
        if (!statement.bodies.empty()) return run_capture(statement, scope, out);
        assign(expressions[0], evaluate(expressions[1], scope), scope);
        break;
      case Statement::Kind::filter:
        return run_capture(statement, scope, out);
      case Statement::Kind::with: {
        const ScopePointer inner = inside(scope);
        for (size_t i = 0; i < expressions.size(); i += 2)
          assign(expressions[i], evaluate(expressions[i + 1], scope), inner);
        return execute(statement.bodies[0], inner, out);
      }
      case Statement::Kind::macro:
        scope->set(statement.name, make_macro(statement, scope));
        break;
      case Statement::Kind::call: {
        const Value function = evaluate(expressions.back().operands[0], scope);
        Arguments arguments = evaluate_arguments(expressions.back(), scope);
        arguments.named.emplace_back(statement.name, make_macro(statement, scope));
        out.write(function.object().call(arguments));
        break;
      }
      case Statement::Kind::break_loop:
        return Flow::break_loop;
      case Statement::Kind::continue_loop:
        return Flow::continue_loop;
    }
    return Flow::next;
  }

  // Runs a `set` block or a `filter` block.
  Flow run_capture(const Statement& statement, const ScopePointer& scope, Output& out) {
    const ScopePointer inner = inside(scope);
    Output captured;
    const Flow flow = execute(statement.bodies[0], inner, captured);
    if (flow != Flow::next) return flow;
    // The innermost operand is evaluated first, so no other block can come between.
    captured_ = std::move(captured.text);
    const Value result = evaluate(statement.expressions.back(), inner);
    if (statement.kind == Statement::Kind::filter) {
      out.write(result);
    } else {
      assign(statement.expressions[0], result, scope);
    }
    return Flow::next;
  }

  Flow run_loop(const Statement& statement, const Value& items, int64_t depth, const ScopePointer& scope,
                Output& out) {
    const auto scope_of = [&](const Value& item) {
      ScopePointer inner = inside(scope);
      assign(statement.expressions[0], item, inner);
      return inner;
    };
    const auto loop = std::make_shared<Loop>();
    const LoopEnd end{*loop};
    loop->state.source = iterate(items);
    loop->state.depth = depth;
    if (statement.expressions[2].kind != Kind::nothing)
      loop->state.filter = [&](const Value& item) {
        return is_true(evaluate(statement.expressions[2], scope_of(item)));
      };
    if (statement.is_recursive)
      loop->state.recurse = [&](const Value& children) -> Value {
        Output inner;
        run_loop(statement, children, depth + 1, scope, inner);
        return std::move(inner.text);
      };
    // Jinja runs `else` unless some turn has reached the end of the body.
    bool has_finished_a_turn = false;
    for (; const std::optional<Value> item = loop->item(loop->index); ++loop->index) {
      spend(4);
      const ScopePointer inner = scope_of(*item);
      inner->set(loop_name_, Value(loop));
      const Flow flow = execute(statement.bodies[0], inner, out);
      if (flow == Flow::break_loop) break;
      has_finished_a_turn |= flow == Flow::next;
    }
    if (has_finished_a_turn || statement.bodies.size() == 1) return Flow::next;
    return execute(statement.bodies[1], inside(scope), out);
  }

  void assign(const Expression& target, const Value& value, const ScopePointer& scope) {
    if (target.kind == Kind::variable) return scope->set(target.value, value);
    if (target.kind == Kind::attribute) {
      const Value owner = evaluate(target.operands[0], scope);
      auto* space = owner.is(Value::Kind::object) ? dynamic_cast<Namespace*>(&owner.object()) : nullptr;
      if (!space) owner.fail_expecting("a namespace");
      return space->set(target.value, value);
    }
    const Value all = iterate(value);
    check(all.items().size() == target.operands.size(), "expected {} values to unpack, not {}",
          target.operands.size(), all.items().size());
    for (size_t i = 0; i < target.operands.size(); ++i) assign(target.operands[i], all.items()[i], scope);
  }

  Value make_macro(const Statement& macro, const ScopePointer& scope) {
    keep(scope);
    return make_closure([this, &macro, outer = std::weak_ptr(scope)](const Arguments& arguments) -> Value {
      const ScopePointer inner = inside(outer.lock());
      bind_parameters(macro, arguments, inner);
      const int line = line_;
      Output out;
      execute(macro.bodies[0], inner, out);
      line_ = line;
      return std::move(out.text);
    });
  }

  void bind_parameters(const Statement& macro, const Arguments& arguments, const ScopePointer& scope) {
    const size_t count = macro.expressions.size() - (macro.kind == Statement::Kind::call ? 1 : 0);
    const size_t given = std::min(count, arguments.positional.size());
    Members named = arguments.named;
    const auto take_named = [&](const Value& name) {
      const Value* found = find_member(named, name);
      if (!found) return Value::absent();
      Value value = *found;
      std::erase_if(named, [&](const auto& member) { return equal(member.first, name); });
      return value;
    };
    if (const Value caller = take_named(caller_name_); caller.is_given()) scope->set(caller_name_, caller);
    std::vector<const Expression*> defaulted;
    for (size_t i = 0; i < count; ++i) {
      const Expression& parameter = macro.expressions[i];
      const Value value = i < given ? arguments[i] : take_named(parameter.value);
      scope->set(parameter.value, value.otherwise(Value::undefined(parameter.value)));
      if (value.is(Value::Kind::absent) && parameter.operands[0].kind != Kind::nothing)
        defaulted.push_back(&parameter);
    }
    for (const Expression* parameter : defaulted)
      scope->set(parameter->value, evaluate(parameter->operands[0], scope));
    const Values rest(arguments.positional.begin() + given, arguments.positional.end());
    check((macro.takes_varargs || rest.empty()) && (macro.takes_kwargs || named.empty()),
          "the macro '{}' got an argument that it does not take", macro.name.as_view());
    if (macro.takes_varargs) scope->set(Value::string("varargs"), Value::list(rest, Value::Kind::tuple));
    if (macro.takes_kwargs) scope->set(Value::string("kwargs"), Value::dict(named));
  }

  static Value look_up(const Value& name, const Scope* scope) {
    for (; scope; scope = scope->outer.get())
      if (const Value* found = find_member(scope->variables, name)) return *found;
    return find_function(name);
  }

  // Evaluates all the operands but the first.
  Arguments evaluate_arguments(const Expression& call, const ScopePointer& scope) {
    constexpr size_t kMaxArguments = 1000;
    Arguments arguments;
    for (const Expression& operand : std::span(call.operands).subspan(1)) {
      if (operand.kind == Kind::named) {
        arguments.named.emplace_back(operand.value, evaluate(operand.operands[0], scope));
      } else if (operand.kind == Kind::spread) {
        const Value all = iterate(evaluate(operand.operands[0], scope));
        arguments.positional.insert(arguments.positional.end(), all.items().begin(), all.items().end());
      } else if (operand.kind == Kind::spread_named) {
        const Value all = evaluate(operand.operands[0], scope);
        arguments.named.insert(arguments.named.end(), all.members().begin(), all.members().end());
      } else {
        arguments.positional.push_back(evaluate(operand, scope));
      }
      check(arguments.positional.size() + arguments.named.size() <= kMaxArguments,
            "a call has more than {} arguments", kMaxArguments);
    }
    spend(arguments.positional.size() + arguments.named.size());
    return arguments;
  }

  // For the expressions that need all their operands.
  Value evaluate_strictly(const Expression& expression, const ScopePointer& scope) {
    Values operands;
    operands.reserve(expression.operands.size());
    for (const Expression& operand : expression.operands) operands.push_back(evaluate(operand, scope));
    switch (expression.kind) {
      case Kind::attribute:
        return get_attribute(operands[0], expression.value);
      case Kind::item:
        return get_item(operands[0], operands[1]);
      case Kind::slice:
        return get_slice(operands[0], operands[1], operands[2], operands[3]);
      case Kind::arithmetic:
        return compute(expression.arithmetic, operands[0], operands[1]);
      case Kind::negation:
        return Value::boolean(!is_true(operands[0]));
      case Kind::concatenation: {
        Text text;
        for (const Value& operand : operands) print(operand, text);
        return text;
      }
      case Kind::dict: {
        Members members;
        for (size_t i = 0; i < operands.size(); i += 2) members.emplace_back(operands[i], operands[i + 1]);
        return Value::dict(members);
      }
      default:
        return Value::list(std::move(operands),
                           expression.kind == Kind::list ? Value::Kind::list : Value::Kind::tuple);
    }
  }

  Value compare(const Expression& chain, const ScopePointer& scope) {
    Value left = evaluate(chain.operands[0], scope);
    for (const Expression& link : std::span(chain.operands).subspan(1)) {
      const Arguments right{{evaluate(link.operands[0], scope)}};
      if (!is_true(link.builtin->function(left, right))) return Value::boolean(false);
      left = right[0];
    }
    return Value::boolean(true);
  }

  Value evaluate(const Expression& expression, const ScopePointer& scope) {
    const DepthGuard guard(depth_, kMaxRenderDepth);
    spend();
    const std::vector<Expression>& operands = expression.operands;
    switch (expression.kind) {
      case Kind::nothing:
        return Value::none();
      case Kind::constant:
        return expression.value;
      case Kind::variable:
        return look_up(expression.value, scope.get());
      case Kind::captured:
        return std::move(captured_);
      case Kind::comparison:
        return compare(expression, scope);
      case Kind::call:
      case Kind::builtin: {
        const Value first = evaluate(operands[0], scope);
        const Arguments arguments = evaluate_arguments(expression, scope);
        return expression.builtin ? expression.builtin->call(first, arguments)
                                  : first.object().call(arguments);
      }
      case Kind::logical_and:
      case Kind::logical_or: {
        const Value first = evaluate(operands[0], scope);
        return is_true(first) == (expression.kind == Kind::logical_or) ? first : evaluate(operands[1], scope);
      }
      case Kind::conditional: {
        const Expression& chosen = operands[is_true(evaluate(operands[1], scope)) ? 0 : 2];
        return chosen.kind == Kind::nothing ? Value() : evaluate(chosen, scope);
      }
      default:
        return evaluate_strictly(expression, scope);
    }
  }

  const Value loop_name_ = Value::string("loop");
  const Value caller_name_ = Value::string("caller");
  std::vector<ScopePointer> kept_;
  MemoryCharge kept_charge_;
  Value captured_;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

Text render(const Template& parsed, const Members& variables) { return Renderer().run(parsed, variables); }

}  // namespace taper::text::jinja
