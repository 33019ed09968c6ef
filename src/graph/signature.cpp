#include "graph/signature.h"

#include <taper/ops.h>

#include <algorithm>
#include <cmath>

#include "core/dispatch/op.h"

namespace taper::detail {
namespace {

// Compares numbers, strings and None. Two NaNs count as the same.
bool is_same_constant(const Value& a, const Value& b) {
  if (!a.is<Scalar>() || !b.is<Scalar>())
    return (a.is_none() || a.is<std::string>()) && to_string(a) == to_string(b);
  return apply(Arithmetic::eq, a.get<Scalar>(), b.get<Scalar>()).to<bool>() ||
         (std::isnan(a.as<double>()) && std::isnan(b.as<double>()));
}

// Checks all that does not involve symbols: the type, the dtype, the rank and the fixed sizes.
void check_fixed_properties(const Signature::Input& input, const Value& given) {
  if (input.is_constant) {
    if (is_same_constant(input.example, given)) return;
    fail("input '{}' is {}, but it was fixed at {} on export. Export again with the new value", input.name,
         given, input.example);
  }
  if (input.example.is<Scalar>()) {
    const bool takes_floats = input.example.get<Scalar>().is_floating_point();
    const bool is_real = given.is<Scalar>() && !given.get<Scalar>().is_complex();
    const bool fits = is_real && (takes_floats || !given.get<Scalar>().is_floating_point());
    if (!fits) fail_type("input '{}' must be {}, not {}", input.name, input.example.kind(), given.kind());
    return;
  }
  if (!given.is<Tensor>()) fail_type("input '{}' must be a tensor, not {}", input.name, given.kind());
  const auto& t = given.get<Tensor>();
  const auto& example = input.example.get<Tensor>();
  check(t.dtype() == example.dtype(),
        "input '{}' has dtype {}, but the model was exported for {}. Convert it first", input.name, t.dtype(),
        example.dtype());
  check(t.dim() == example.dim(),
        "input '{}' has shape {}, but the model was exported for {} dimensions, as in {}", input.name,
        t.shape(), example.dim(), example.shape());
  for (int64_t d = 0; d < t.dim(); ++d) {
    if (input.sizes[d] || t.shape()[d] == example.shape()[d]) continue;
    fail(
        "input '{}' has shape {}, but dimension {} was fixed at {} on export. Name it in taper.export's "
        "`dynamic`, or in torch.export's `dynamic_shapes`{}",
        input.name, t.shape(), d, example.shape()[d],
        example.shape()[d] == 1 ? " with an example size of 2 or more" : "");
  }
}

}  // namespace

// Finds the symbols' values from the inputs of one call, and checks the sizes, ranges and guards against
// them.
class Signature::Solver {
 public:
  Solver(const Signature& signature, std::span<const Value> leaves)
      : signature_(signature),
        leaves_(leaves),
        values_(signature_.variables_.size()),
        read_from_(signature_.variables_.size()) {}

  void check_all() {
    // Sizes that are plain symbols bind those. Each derived size, such as 2*s0, then binds its one unknown
    // symbol. A last round checks the derived sizes that had several unknowns.
    match_sizes(/*plain_symbols=*/true);
    match_sizes(/*plain_symbols=*/false);
    match_sizes(/*plain_symbols=*/false);
    for (const Range& range : signature_.ranges_) check_range(range);
    read_input_properties();
    for (const Expression& guard : signature_.guards_) check_guard(guard);
  }

 private:
  void match_sizes(bool plain_symbols) {
    for (size_t i = 0; i < leaves_.size(); ++i) {
      for (int64_t d = 0; d < std::ssize(signature_.inputs[i].sizes); ++d) {
        const std::optional<Expression>& size = signature_.inputs[i].sizes[d];
        if (size && size->is_variable() == plain_symbols) match(*size, {Property::size, i, d});
      }
    }
  }

  void check_range(const Range& range) const {
    const Expression& key = range.key;
    if (key.variables().empty() || count_unknown(key) > 0) return;
    const auto value = key.evaluate(values_).to<int64_t>();
    const bool is_too_low = range.has_minimum() && value < range.low;
    const bool is_too_high = range.high && value > range.high;
    if (!is_too_low && !is_too_high) return;
    const std::optional<int64_t>& limit = is_too_low ? range.low : range.high;
    fail("{}, but the export needs {} to be at {} {}", describe_inputs_of(key),
         key.show(signature_.variable_names_), is_too_low ? "least" : "most", limit.value_or(0));
  }

  // Binds the variables by which guards read the inputs directly.
  void read_input_properties() {
    for (size_t v = 0; v < values_.size(); ++v) {
      const Variable& variable = signature_.variables_[v];
      if (variable.property == Property::symbol) continue;
      read_from_[v] = variable;
      values_[v] = read(variable);
    }
  }

  void check_guard(const Expression& guard) const {
    check(count_unknown(guard) == 0, "the inputs' sizes do not decide the export's condition {}",
          guard.text());
    if (guard.evaluate(values_).to<bool>()) return;
    fail("{}, but the export holds only where {}", describe_inputs_of(guard), guard.text());
  }

  Scalar read(const Variable& v) const {
    const Value& leaf = leaves_[v.input];
    if (!leaf.is<Tensor>()) return leaf.get<Scalar>();
    if (v.property == Property::size) return leaf.get<Tensor>().size(v.dim);
    // A run copies the input into its example's memory order, so the caller's own strides do not matter.
    const auto& example = signature_.inputs[v.input].example.get<Tensor>();
    if (v.property == Property::offset) return example.storage_offset();
    return dense_strides(leaf.get<Tensor>().shape(), order_of(example))[v.dim];
  }

  int64_t count_unknown(const Expression& e) const {
    return std::ranges::count_if(e.variables(), [&](int v) { return !read_from_[v]; });
  }

  std::string describe_input(size_t input) const {
    const Value& leaf = leaves_[input];
    const std::string& name = signature_.inputs[input].name;
    if (leaf.is<Tensor>()) return format("input '{}' has shape {}", name, leaf.get<Tensor>().shape());
    return format("input '{}' is {}", name, leaf);
  }

  // The inputs that gave the expression's variables their values, for the start of an error message.
  std::string describe_inputs_of(const Expression& e) const {
    std::vector<std::string> parts;
    for (const int v : e.variables()) {
      const std::string part = describe_input(read_from_[v].value_or(Variable{}).input);
      if (std::ranges::count(parts, part) == 0) parts.push_back(part);
    }
    return parts.empty() ? "the model cannot run" : join(parts, " and ");
  }

  // Checks an input's size against its expression. If one symbol in the expression is unknown, the size binds
  // it.
  void match(const Expression& size, const Variable& source) {
    const Scalar given = read(source);
    const int64_t unknown = count_unknown(size);
    if (unknown > 1) return;
    if (unknown == 1) {
      const int v = *std::ranges::find_if(size.variables(), [&](int i) { return !read_from_[i]; });
      read_from_[v] = source;
      values_[v] = given;
      if (size.is_variable()) return;
      // PyTorch allows only derived sizes that are linear in their symbol, so two points give the line.
      values_[v] = 0;
      const Scalar intercept = size.evaluate(values_);
      values_[v] = 1;
      const Scalar slope = apply(Arithmetic::sub, size.evaluate(values_), intercept);
      values_[v] = apply(Arithmetic::floordiv, apply(Arithmetic::sub, given, intercept), slope);
    }
    const Scalar wanted = size.evaluate(values_);
    if (is_same_constant(wanted, given)) return;
    const std::string formula = size.show(signature_.variable_names_);
    check(unknown == 0, "{}, but dimension {} must be {} for some whole number", describe_input(source.input),
          source.dim, formula);
    fail("{}, but dimension {} is {}, which must be {} as {}", describe_input(source.input), source.dim,
         formula, wanted, describe_inputs_of(size));
  }

  const Signature& signature_;
  std::span<const Value> leaves_;
  // These are indexed by variable.
  std::vector<Scalar> values_;
  std::vector<std::optional<Variable>> read_from_;  // Where the value came from. Empty while it is unknown.
};

int64_t Tree::leaves() const {
  int64_t count = kind == Kind::leaf ? 1 : 0;
  for (const Tree& child : children) count += child.leaves();
  return count;
}

int Signature::add_variable(const std::string& name, Variable variable) {
  const auto [entry, added] = variable_index_.emplace(name, variables_.size());
  if (added) {
    variables_.push_back(variable);
    variable_names_.push_back(name);
  }
  return entry->second;
}

Expression Signature::parse_size(std::string_view text) {
  return {text, [&](const VariableName& name) { return add_variable(to_string(name), {Property::symbol}); }};
}

void Signature::add_range(std::string_view key, std::optional<int64_t> low, std::optional<int64_t> high) {
  ranges_.push_back({parse_size(key), low, high});
}

bool Signature::is_tensor_input(size_t index) const {
  return index < inputs.size() && inputs[index].example.is<Tensor>();
}

void Signature::add_default(size_t input, Default fill) {
  check(is_tensor_input(input) && is_tensor_input(fill.like),
        "an input's default is not a tensor like another input");
  defaults_[input] = fill;
}

void Signature::add_twins(size_t unread, size_t read) {
  check(is_tensor_input(unread) && is_tensor_input(read),
        "two inputs that must be one tensor are not tensors");
  twins_[unread] = read;
}

size_t Signature::index_of(std::string_view input) const {
  const auto found = std::ranges::find(inputs, input, &Input::name);
  check(found != inputs.end(), "there is no input '{}'", input);
  return found - inputs.begin();
}

bool Signature::takes_the_inputs_of(const Signature& other) const {
  return std::ranges::equal(inputs, other.inputs, [](const Input& a, const Input& b) {
    if (a.name != b.name || a.is_constant != b.is_constant || a.example.kind() != b.example.kind())
      return false;
    if (!a.example.is<Tensor>()) return true;
    const auto& x = a.example.get<Tensor>();
    const auto& y = b.example.get<Tensor>();
    return x.dtype() == y.dtype() && x.dim() == y.dim();
  });
}

std::vector<std::string> Signature::input_names() const {
  std::vector<std::string> names;
  for (const Input& input : inputs) {
    if (!input.is_constant) names.push_back(input.name);
  }
  return names;
}

void Signature::check_inputs(std::span<const Value> leaves) const {
  check(leaves.size() == inputs.size(), "the model takes {} inputs, not {}", inputs.size(), leaves.size());
  for (size_t i = 0; i < leaves.size(); ++i) check_fixed_properties(inputs[i], leaves[i]);
  if (!variables_.empty() || !guards_.empty()) Solver(*this, leaves).check_all();
  check_twins(leaves);
}

void Signature::check_twins(std::span<const Value> leaves) const {
  for (const auto& [unread, read] : twins_) {
    const auto& a = leaves[unread].get<Tensor>();
    const auto& b = leaves[read].get<Tensor>();
    if (is_same(a, b) || is_meta(a) || is_meta(b)) continue;
    // Two tensors with equal values will do, unless gradients are needed: only one of the two would get any.
    const bool needs_gradients = dispatch_state().grad_enabled && (is_tracked(a) || is_tracked(b));
    check(!needs_gradients && a.shape() == b.shape() && all((a == b) | (isnan(a) & isnan(b))).item<bool>(),
          "inputs '{}' and '{}' must be the same tensor, as the export was given one for both. Export again "
          "with a tensor for each, or with taper.export",
          inputs[unread].name, inputs[read].name);
  }
}

std::string Signature::describe(const Input& input) const {
  if (input.is_constant) return "fixed at " + to_string(input.example);
  const Value& example = input.example;
  std::vector<std::string> sizes;
  for (int64_t d = 0; d < std::ssize(input.sizes); ++d) {
    if (const std::optional<Expression>& size = input.sizes[d])
      sizes.push_back(size->show(variable_names_));
    else if (example.is<Tensor>())
      sizes.push_back(std::to_string(example.get<Tensor>().size(d)));
  }
  if (example.is<Tensor>()) return format("{} [{}]", example.get<Tensor>().dtype(), join(sizes));
  return format("{} {}", example.kind(), join(sizes));
}

std::vector<std::string> Signature::describe_conditions() const {
  std::vector<std::string> lines;
  for (const Range& range : ranges_) {
    const std::string minimum = range.has_minimum() ? format("{} <= ", range.low.value_or(0)) : "";
    const std::string maximum = range.high ? format(" <= {}", *range.high) : "";
    if (!minimum.empty() || !maximum.empty())
      lines.push_back(format("{}{}{}", minimum, range.key.show(variable_names_), maximum));
  }
  for (const Expression& guard : guards_) lines.push_back(guard.text());
  return lines;
}

}  // namespace taper::detail
