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

  // An input that may be omitted is then filled with `value`, in the shape of input `like`.
  struct Default {
    size_t like;
    int64_t value;
  };

  Expression parse_size(std::string_view text);
  // `key` is a symbol or a formula. Both limits are inclusive.
  void add_range(std::string_view key, std::optional<int64_t> low, std::optional<int64_t> high);
  // Python text over L['name']. Call this and the next two once the inputs are all there.
  void add_guard(const std::string& text);
  void add_default(size_t input, Default fill);
  // The export was given one tensor for both, and reads only `read`.
  void add_twins(size_t unread, size_t read);

  const std::vector<Range>& ranges() const { return ranges_; }
  const std::vector<Expression>& guards() const { return guards_; }

  const std::map<size_t, Default>& defaults() const { return defaults_; }
  const std::map<size_t, size_t>& twins() const { return twins_; }

  size_t index_of(std::string_view input) const;
  // Whether the inputs have the same names, dtypes and ranks.
  bool takes_the_inputs_of(const Signature& other) const;
  // Of the inputs that are not constants.
  std::vector<std::string> input_names() const;

  // Refuses leaves that the graph was not exported for.
  void check_inputs(std::span<const Value> leaves) const;

  // Whether each guard and limit holds, as computed by operators on leaves that may be symbolic. It leaves
  // out those on strides, and on symbols that are no size of an input by themselves.
  std::vector<Scalar> trace_conditions(std::span<const Value> leaves) const;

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
  int add_input_variable(const VariableName& name);
  size_t find_input(std::span<const NameStep> path) const;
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
