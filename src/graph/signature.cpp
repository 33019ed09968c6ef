#include "graph/signature.h"

#include <taper/ops.h>

#include <cmath>

#include "core/dispatch/op.h"

namespace taper::detail {
namespace {

bool is_same_constant(const Value& a, const Value& b) {
  if (!a.is<Scalar>() || !b.is<Scalar>())
    return (a.is_none() || a.is<std::string>()) && to_string(a) == to_string(b);
  return apply(Arithmetic::eq, a.get<Scalar>(), b.get<Scalar>()).to<bool>() ||
         (std::isnan(a.as<double>()) && std::isnan(b.as<double>()));
}

void check_kind(const Signature::Input& input, const Value& given) {
  if (input.is_constant) {
    if (is_same_constant(input.example, given)) return;
    fail("input '{}' is {}, but it was fixed at {} on export. Export again with the new value", input.name,
         given, input.example);
  }
  if (input.example.is<Scalar>()) {
    const bool fits =
        given.is<Scalar>() && !given.get<Scalar>().is_complex() &&
        (input.example.get<Scalar>().is_floating_point() || !given.get<Scalar>().is_floating_point());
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
    fail("input '{}' has shape {}, but dimension {} was fixed at {} on export. Export with dynamic_shapes{}",
         input.name, t.shape(), d, example.shape()[d],
         example.shape()[d] == 1 ? " and an example size of 2 or more" : " to let it vary");
  }
}

}  // namespace

// Finds the symbols' values from one call's inputs.
class Signature::Solver {
 public:
  Solver(const Signature& signature, std::span<const Value> leaves)
      : s_(signature), leaves_(leaves), values_(s_.variables_.size()), origins_(s_.variables_.size()) {}

  void check_all() {
    // Plain symbols first, then formulas in one unknown, then all that remains.
    for (int round = 0; round < 3; ++round) {
      for (size_t i = 0; i < leaves_.size(); ++i) {
        for (int64_t d = 0; d < std::ssize(s_.inputs[i].sizes); ++d) {
          const std::optional<Expression>& size = s_.inputs[i].sizes[d];
          if (size && size->is_variable() == (round == 0)) match(*size, {Property::size, i, d});
        }
      }
    }
    for (const auto& [key, low, high] : s_.ranges_) {
      if (key.variables().empty() || count_unknown(key) > 0) continue;
      const auto value = key.evaluate(values_).to<int64_t>();
      // Like PyTorch, this takes sizes 0 and 1 where the recorded minimum is 2.
      const bool too_low = low && *low > 2 && value < *low;
      if (!too_low && value <= high.value_or(value)) continue;
      fail("{}, but the export needs {} to be at {} {}", origin(key), key.show(s_.variable_names_),
           too_low ? "least" : "most", too_low ? low.value_or(0) : high.value_or(0));
    }
    for (size_t v = 0; v < values_.size(); ++v) {
      if (s_.variables_[v].property != Property::symbol) values_[v] = read(*(origins_[v] = s_.variables_[v]));
    }
    for (const Expression& condition : s_.guards_) {
      check(count_unknown(condition) == 0, "the inputs' sizes do not decide the export's condition {}",
            condition.text());
      if (condition.evaluate(values_).to<bool>()) continue;
      fail("{}, but the export holds only where {}", origin(condition), condition.text());
    }
  }

 private:
  Scalar read(const Variable& v) const {
    const Value& leaf = leaves_[v.input];
    if (!leaf.is<Tensor>()) return leaf.get<Scalar>();
    if (v.property == Property::size) return leaf.get<Tensor>().size(v.dim);
    // A run brings the input to its example's order, with no gaps.
    const Shape strides =
        dense_strides(leaf.get<Tensor>().shape(), order_of(s_.inputs[v.input].example.get<Tensor>()));
    return v.property == Property::stride ? strides[v.dim]
                                          : s_.inputs[v.input].example.get<Tensor>().storage_offset();
  }

  int64_t count_unknown(const Expression& e) const {
    return std::ranges::count_if(e.variables(), [&](int v) { return !origins_[v]; });
  }

  std::string state(size_t input) const {
    const Value& leaf = leaves_[input];
    return format(
        "input '{}' {}", s_.inputs[input].name,
        leaf.is<Tensor>() ? "has shape " + to_string(leaf.get<Tensor>().shape()) : "is " + to_string(leaf));
  }

  std::string origin(const Expression& e) const {
    std::vector<std::string> parts;
    for (const int v : e.variables()) {
      const std::string part = state(origins_[v].value_or(Variable{}).input);
      if (std::ranges::count(parts, part) == 0) parts.push_back(part);
    }
    return parts.empty() ? "the model cannot run" : join(parts, " and ");
  }

  void match(const Expression& size, const Variable& place) {
    const Scalar given = read(place);
    const int64_t unknown = count_unknown(size);
    if (unknown > 1) return;
    if (unknown == 1) {  // Export allows only formulas that are linear in their symbol.
      const int v = *std::ranges::find_if(size.variables(), [&](int i) { return !origins_[i]; });
      origins_[v] = place;
      values_[v] = given;
      if (size.is_variable()) return;
      const auto at = [&](int64_t x) {
        values_[v] = x;
        return size.evaluate(values_);
      };
      const Scalar base = at(0);
      values_[v] = apply(Arithmetic::floordiv, apply(Arithmetic::sub, given, base),
                         apply(Arithmetic::sub, at(1), base));
    }
    const Scalar wanted = size.evaluate(values_);
    if (is_same_constant(wanted, given)) return;
    const std::string formula = size.show(s_.variable_names_);
    check(unknown == 0, "{}, but dimension {} must be {} for some whole number", state(place.input),
          place.dim, formula);
    fail("{}, but dimension {} is {}, which must be {} as {}", state(place.input), place.dim, formula, wanted,
         origin(size));
  }

  const Signature& s_;
  std::span<const Value> leaves_;
  std::vector<Scalar> values_;
  std::vector<std::optional<Variable>> origins_;
};

int64_t Tree::leaves() const {
  int64_t count = kind == Kind::leaf ? 1 : 0;
  for (const Tree& child : children) count += child.leaves();
  return count;
}

int Signature::add_variable(const std::string& name, Variable variable) {
  const auto [place, added] = variable_index_.emplace(name, variables_.size());
  if (added) {
    variables_.push_back(variable);
    variable_names_.push_back(name);
  }
  return place->second;
}

Expression Signature::parse_size(std::string_view text) {
  return {text, [&](const VariableName& name) { return add_variable(to_string(name), {Property::symbol}); }};
}

void Signature::add_range(std::string_view key, std::optional<int64_t> low, std::optional<int64_t> high) {
  ranges_.push_back({parse_size(key), low, high});
}

void Signature::add_default(size_t input, Default fill) {
  const auto is_tensor = [&](size_t i) { return i < inputs.size() && inputs[i].example.is<Tensor>(); };
  check(is_tensor(input) && is_tensor(fill.like), "an input's default is not a tensor like another input");
  defaults_[input] = fill;
}

void Signature::add_twins(size_t unread, size_t read) {
  const auto is_tensor = [&](size_t i) { return i < inputs.size() && inputs[i].example.is<Tensor>(); };
  check(is_tensor(unread) && is_tensor(read), "two inputs that must be one tensor are not tensors");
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
    return !a.example.is<Tensor>() || (a.example.get<Tensor>().dtype() == b.example.get<Tensor>().dtype() &&
                                       a.example.get<Tensor>().dim() == b.example.get<Tensor>().dim());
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
  for (size_t i = 0; i < leaves.size(); ++i) check_kind(inputs[i], leaves[i]);
  if (!variables_.empty() || !guards_.empty()) Solver(*this, leaves).check_all();
  check_twins(leaves);
}

void Signature::check_twins(std::span<const Value> leaves) const {
  for (const auto& [unread, read] : twins_) {
    const auto& a = leaves[unread].get<Tensor>();
    const auto& b = leaves[read].get<Tensor>();
    if (is_same(a, b) || is_meta(a) || is_meta(b)) continue;
    // All of the gradient would go to one of two tensors that only hold the same values.
    const bool needs_gradients = grad_enabled && (is_tracked(a) || is_tracked(b));
    check(!needs_gradients && a.shape() == b.shape() && all((a == b) | (isnan(a) & isnan(b))).item<bool>(),
          "inputs '{}' and '{}' must be the same tensor, as the export was given one for both. Export again "
          "with a tensor for each, or with taper.export",
          inputs[unread].name, inputs[read].name);
  }
}

std::string Signature::describe(const Input& input) const {
  if (input.is_constant) return "fixed at " + to_string(input.example);
  std::vector<std::string> sizes;
  for (const std::optional<Expression>& size : input.sizes) {
    sizes.push_back(size ? size->show(variable_names_)
                    : input.example.is<Tensor>()
                        ? std::to_string(input.example.get<Tensor>().size(std::ssize(sizes)))
                        : "");
  }
  return input.example.is<Tensor>() ? format("{} [{}]", input.example.get<Tensor>().dtype(), join(sizes))
                                    : format("{} {}", input.example.kind(), join(sizes));
}

std::vector<std::string> Signature::describe_conditions() const {
  std::vector<std::string> lines;
  for (const auto& [key, low, high] : ranges_) {
    const bool bounded_below = low && *low > 2;
    if (bounded_below || high)
      lines.push_back((bounded_below ? format("{} <= ", *low) : "") + key.show(variable_names_) +
                      (high ? format(" <= {}", *high) : ""));
  }
  for (const Expression& guard : guards_) lines.push_back(guard.text());
  return lines;
}

}  // namespace taper::detail
