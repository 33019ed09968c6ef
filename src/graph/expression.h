// Symbolic expressions over sizes: guards such as `s0 % 8 == 0`, and derived sizes such as `2*s0 + 1`. An
// archive writes them as SymPy's constructor calls or as Python's infix text. They are parsed as data, and
// never executed.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "core/size.h"

namespace taper::detail {

// One step of a variable's name. A symbol, such as s69, is a single attribute. A guard's reference to an
// input is its whole path: L['x'].size()[0] is the attribute L, the key "x", the call size and the index 0.
struct NameStep {
  enum class Kind : uint8_t { attribute, call, key, index };

  bool operator==(const NameStep&) const = default;

  Kind kind;
  std::string text;
};
using VariableName = std::vector<NameStep>;

// The name as Python spells it.
std::string to_string(const VariableName& name);

class Expression {
 public:
  // `index_of` is called for each variable in the text. It returns that variable's index into the values that
  // evaluate() will be given.
  Expression(std::string_view text, FunctionRef<int(const VariableName&)> index_of);

  Scalar evaluate(std::span<const Scalar> variables) const { return evaluate(terms_.size() - 1, variables); }
  // Like evaluate(), but each step is a call of an operator, so that a mode can record it. The variables may
  // be symbolic, so both sides of a conditional are computed.
  Scalar trace(std::span<const Scalar> variables) const;
  // The text that was parsed.
  const std::string& text() const { return text_; }
  // The index of each variable that occurs, without repeats.
  const std::vector<int>& variables() const { return variables_; }
  // Whether the whole expression is one variable.
  bool is_variable() const { return terms_.back().kind == Kind::variable; }
  // The expression in infix form, for messages. A function that has no infix form is shown as "?".
  std::string show(std::span<const std::string> names) const { return show(terms_.size() - 1, names, false); }

 private:
  // `is_dense` is PyTorch's IsNonOverlappingAndDenseIndicator, whose operands are sizes and then strides.
  enum class Kind : uint8_t { constant, variable, call, is_dense };
  // A node of the syntax tree.
  struct Term {
    Kind kind;
    Scalar value = {};  // The constant, or the variable's index.
    Arithmetic function = {};
    std::vector<size_t> operands = {};  // Indices into `terms_`.
  };
  class Parser;

  Scalar evaluate(size_t index, std::span<const Scalar> variables) const;
  bool evaluate_is_dense(const Term& term, std::span<const Scalar> variables) const;
  std::string show(size_t index, std::span<const std::string> names, bool in_parentheses) const;

  std::string text_;
  std::vector<Term> terms_;  // Operands come before their call, and the root is last.
  std::vector<int> variables_;
};

}  // namespace taper::detail
