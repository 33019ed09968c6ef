// How a program is called: the nesting of its arguments and results, and the conditions on its inputs.
#pragma once

#include <map>

#include "core/value.h"
#include "graph/expression.h"

namespace taper::detail {

struct Tree {
  enum class Kind : uint8_t { leaf, tuple, list, dict, named_tuple };

  int64_t leaves() const;

  Kind kind = Kind::leaf;
  std::vector<Tree> children;
  Values keys;  // Of a dict or a named tuple.
};

class Signature {
 public:
  // One leaf of the arguments. A constant `example` is baked into the graph, which has no input for it.
  struct Input {
    std::string name;
    Value example;
    bool is_constant = false;
    // For each dimension, or for a number itself: nothing where it is fixed at the example's.
    std::vector<std::optional<Expression>> sizes = {};
  };

  struct Range {
    Expression key;
    std::optional<int64_t> low, high;
  };

  Expression parse_size(std::string_view text);
  // `key` is a symbol or a formula. Both limits are inclusive.
  void add_range(std::string_view key, std::optional<int64_t> low, std::optional<int64_t> high);
  // Python text over L['name']. Call it once the inputs are all there.
  void add_guard(const std::string& text);

  const std::vector<Range>& ranges() const { return ranges_; }
  const std::vector<Expression>& guards() const { return guards_; }

  // Of the inputs that are not constants.
  std::vector<std::string> input_names() const;

  // Refuses leaves that the graph was not exported for.
  void check_inputs(std::span<const Value> leaves) const;

  // Such as "float32 [s0, 3]", and "2 <= s0 <= 16".
  std::string describe(const Input& input) const;
  std::vector<std::string> describe_conditions() const;

  Tree arguments;                           // (positional, keywords)
  std::vector<std::string> argument_names;  // Of the positional arguments, then of the keywords.
  std::vector<Input> inputs;
  Tree results;
  std::vector<std::string> output_names;
  // For each dimension of each output, SymPy's text for a size that varies. Any part of it may be missing.
  std::vector<std::vector<std::string>> output_sizes;

 private:
  enum class Property : uint8_t { symbol, size, stride, offset, value };
  struct Variable {
    Property property;
    size_t input = 0;
    int64_t dim = 0;
  };
  class Solver;

  int add_variable(const std::string& name, Variable variable);
  size_t find_input(VariableName path) const;

  std::vector<Variable> variables_;
  std::vector<std::string> variable_names_;
  std::map<std::string, int> variable_index_;
  std::vector<Range> ranges_;
  std::vector<Expression> guards_;
};

}  // namespace taper::detail
