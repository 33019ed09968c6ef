// How a program is called: the nesting of its arguments and results, and the conditions on its inputs.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/value.h"
#include "graph/expression.h"

namespace taper::detail {

// The nesting of tuples, lists and dicts around a flat list of values, which PyTorch calls a pytree's spec.
struct Tree {
  enum class Kind : uint8_t { leaf, tuple, list, dict, named_tuple };

  // The number of leaves.
  int64_t leaves() const;

  Kind kind = Kind::leaf;
  std::vector<Tree> children;
  Values keys;  // For a dict or a named tuple, the key of each child.
  // For a class other than tuple, list and dict, the type and the context by which PyTorch rebuilds it.
  std::string python_type = {};
  std::string python_context = {};
};

class Signature {
 public:
  // One leaf of the arguments.
  struct Input {
    std::string name;
    Value example;
    // Whether the export fixed it at the example's value. The graph then has no input for it.
    bool is_constant = false;
    // The expression for each size of a tensor, or for the value of a number. A fixed size has none.
    std::vector<std::optional<Expression>> sizes = {};
  };

  // Inclusive limits on a symbol such as s0, or on an expression of symbols.
  struct Range {
    Expression key;
    std::optional<int64_t> low;
    std::optional<int64_t> high;

    // PyTorch records a minimum of 2 for every dynamic size, but accepts 0 and 1. So only a larger one
    // counts.
    bool has_minimum() const { return low && *low > 2; }
  };

  // What stands for an input that the caller omits: a tensor full of `value`, with the shape of input `like`.
  struct Default {
    size_t like;
    int64_t value;
  };

  // Parses an expression of symbols, and adds the symbols that are new.
  Expression parse_size(std::string_view text);
  void add_range(std::string_view key, std::optional<int64_t> low, std::optional<int64_t> high);

  // The next three refer to `inputs`, which must be complete by then.

  // A guard is a condition in Python's syntax, such as `L['x'].size()[0] % 8 == 0`.
  void add_guard(const std::string& text);
  void add_default(size_t input, Default fill);
  // Records that the export was given one tensor for two inputs. The graph then reads only the input `read`,
  // so callers must pass one tensor for both as well.
  void add_twins(size_t unread, size_t read);

  const std::vector<Range>& ranges() const { return ranges_; }
  const std::vector<Expression>& guards() const { return guards_; }
  // By the index of the input that may be omitted.
  const std::map<size_t, Default>& defaults() const { return defaults_; }
  // From each unread input to the input that the graph reads in its place.
  const std::map<size_t, size_t>& twins() const { return twins_; }

  // The position in `inputs` of the input with this name. An unknown name is an error.
  size_t index_of(std::string_view input) const;
  // Whether the inputs have the same names, dtypes and ranks.
  bool takes_the_inputs_of(const Signature& other) const;
  // The names of the inputs that are not constants.
  std::vector<std::string> input_names() const;

  // Refuses the flattened arguments of a call if the graph was not exported for them.
  void check_inputs(std::span<const Value> leaves) const;

  // Computes each guard and each limit of a range by calling operators, so that a mode can record the checks.
  // The leaves may be symbolic. It leaves out the conditions on strides, and the conditions on a symbol that
  // is not by itself the size of some input.
  std::vector<Scalar> trace_conditions(std::span<const Value> leaves) const;

  // Such as "float32 [s0, 3]".
  std::string describe(const Input& input) const;
  // A line for each range and each guard, such as "s0 <= 16".
  std::vector<std::string> describe_conditions() const;

  Tree arguments;                           // A pair: the positional arguments and the keyword arguments.
  std::vector<std::string> argument_names;  // The positional arguments' names, and then the keywords.
  std::vector<Input> inputs;                // One for each leaf of `arguments`.
  Tree results;
  std::vector<std::string> output_names;
  // For each dimension of each output, SymPy's text for a size that varies. Any part of it may be missing.
  std::vector<std::vector<std::string>> output_sizes;

 private:
  // A variable of an expression is a symbol such as s0, or a property of an input that a guard reads.
  enum class Property : uint8_t { symbol, size, stride, offset, value };
  struct Variable {
    Property property;
    size_t input = 0;
    int64_t dim = 0;
  };
  class Solver;

  // These two return the variable's index, and add the variable only if it is new.
  int add_variable(const std::string& name, Variable variable);
  int add_input_variable(const VariableName& name);
  size_t find_input(std::span<const NameStep> path) const;
  bool is_tensor_input(size_t index) const;
  void check_twins(std::span<const Value> leaves) const;

  std::vector<Variable> variables_;
  std::vector<std::string> variable_names_;
  std::map<std::string, int> variable_index_;
  std::vector<Range> ranges_;
  std::vector<Expression> guards_;
  std::map<size_t, Default> defaults_;
  std::map<size_t, size_t> twins_;
};

}  // namespace taper::detail
