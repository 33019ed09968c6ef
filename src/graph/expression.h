// Conditions and formulas over sizes, as an archive writes them: SymPy's constructor calls or Python's
// infix text. They are parsed as data; nothing in them can run.
#pragma once

#include <span>
#include <string>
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

// As Python spells it.
std::string to_string(const VariableName& name);

class Expression {
 public:
  // `number` gives each variable its index into the values that evaluate() takes.
  Expression(std::string_view text, FunctionRef<int(const VariableName&)> number);

  Scalar evaluate(std::span<const Scalar> variables) const { return evaluate(terms_.size() - 1, variables); }
  // The same by operators, so that a mode sees the steps. It takes both sides of a choice.
  Scalar trace(std::span<const Scalar> variables) const;
  const std::string& text() const { return text_; }
  // Each once.
  const std::vector<int>& variables() const { return variables_; }
  bool is_variable() const { return terms_.back().kind == Kind::variable; }
  // In infix form, with `names` for the variables.
  std::string show(std::span<const std::string> names) const { return show(terms_.size() - 1, names, false); }

 private:
  enum class Kind : uint8_t { constant, variable, call, is_dense };
  struct Term {
    Kind kind;
    Scalar value = {};  // The constant, or the variable's index.
    Arithmetic function = {};
    std::vector<size_t> operands = {};
  };
  class Parser;

  Scalar evaluate(size_t index, std::span<const Scalar> variables) const;
  bool evaluate_is_dense(const Term& term, std::span<const Scalar> variables) const;
  std::string show(size_t index, std::span<const std::string> names, bool nested) const;

  std::string text_;
  std::vector<Term> terms_;  // Operands come before their call.
  std::vector<int> variables_;
};

}  // namespace taper::detail
