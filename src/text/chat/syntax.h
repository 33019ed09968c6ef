// A parsed template, and the functions that make and run one.
#pragma once

#include "text/chat/builtins.h"

namespace taper::text::jinja {

struct Expression {
  // The comments list the operands.
  enum class Kind : uint8_t {
    nothing,  // A part that was left out, such as a bound of a slice.
    constant,
    variable,
    list,
    tuple,
    dict,          // Keys and values, in turns.
    attribute,     // The object.
    item,          // The object and the key.
    slice,         // The object, the start, the stop and the step.
    call,          // The function, and then the arguments.
    builtin,       // What a filter or a test is applied to, and then the arguments.
    named,         // An argument with a name.
    spread,        // The argument `*items`.
    spread_named,  // The argument `**members`.
    captured,      // The text of a `set` or `filter` block's body.
    arithmetic,
    concatenation,
    comparison,  // The first operand, and then for each further one a `builtin` that holds only that one.
    negation,
    logical_and,
    logical_or,
    conditional,  // The result if true, the condition, and the result if false.
  };
  Kind kind = Kind::nothing;
  std::vector<Expression> operands = {};
  // A constant, or the name of a variable, an attribute or an argument.
  Value value = {};
  const Builtin* builtin = nullptr;
  Arithmetic arithmetic = Arithmetic::add;
  int height = 0;
};

struct Statement;
using Body = std::vector<Statement>;

struct Statement {
  // The comments list the expressions, and then the bodies.
  enum class Kind : uint8_t {
    output,  // The value.
    branch,  // The conditions. A body for each, and maybe one for `else`.
    loop,    // The target, the items and the filter. The body, and the one for `else`.
    assign,  // The target and the value. For a block, its body.
    filter,  // The filters. The body.
    with,    // Targets and values, in turns. The body.
    macro,   // Each parameter, as a `named` of its default. The body.
    call,    // The parameters of `caller` as for a macro, and then the call. The body.
    break_loop,
    continue_loop,
  };
  Kind kind;
  int line;
  std::vector<Expression> expressions = {};
  std::vector<Body> bodies = {};
  Value name = {};  // A macro's.
  bool is_recursive = false;
  // Whether a macro's body uses `varargs` and `kwargs`, and so takes further arguments.
  bool takes_varargs = false;
  bool takes_kwargs = false;
};

struct Template {
  Body body;
  // Whether the template loops over a message's content, and so can take a list of parts.
  bool reads_content_parts = false;
};

// Throws an Error with the line and the name of any tag, filter, test or method that Taper does not know.
Template parse(std::string_view source);

// Call it under a Budget.
Text render(const Template& parsed, const Members& variables);

}  // namespace taper::text::jinja
