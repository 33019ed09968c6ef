#include "graph/signature.h"

#include <charconv>
#include <cmath>

namespace taper::detail {
namespace {

// Each leaf's path, with its keys joined by underscores.
void list_paths(const Tree& tree, const std::string& prefix, std::vector<std::string>& paths) {
  if (tree.kind == Tree::Kind::leaf) return paths.push_back(prefix);
  for (size_t i = 0; i < tree.children.size(); ++i) {
    const Value key = tree.keys.empty() ? Value(i) : tree.keys[i];
    list_paths(tree.children[i],
               prefix + "_" + (key.is<std::string>() ? key.get<std::string>() : to_string(key)), paths);
  }
}

std::optional<size_t> as_index(const std::string& text) {
  size_t index = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), index);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(index) : std::nullopt;
}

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
      if (count_unknown(condition) > 0 || condition.evaluate(values_).to<bool>()) continue;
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
      const auto at = [&](int64_t x) { return values_[v] = x, size.evaluate(values_); };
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
  return {text, [&](const VariableName& name) { return add_variable(join(name, "."), {Property::symbol}); }};
}

void Signature::add_range(std::string_view key, std::optional<int64_t> low, std::optional<int64_t> high) {
  ranges_.push_back({parse_size(key), low, high});
}

// A guard names an input as forward() did, where it may have been part of *args or **kwargs.
size_t Signature::find_input(VariableName path) const {
  check(!path.empty(), "it names no input");
  const size_t position = as_index(path[path.size() > 1 ? 1 : 0]).value_or(SIZE_MAX);
  if (path[0] == "flat_args" && position < inputs.size()) return position;
  std::vector<std::string> paths;
  size_t argument = 0;
  for (const Tree& part : arguments.children) {
    for (const Tree& tree : part.children) list_paths(tree, argument_names[argument++], paths);
  }
  for (int attempt = 0; attempt < 2 && !path.empty(); ++attempt) {
    const auto found = std::ranges::find(paths, join(path, "_"));
    if (found != paths.end()) return found - paths.begin();
    path.erase(path.begin());
    if (attempt == 0 && !path.empty() && position < argument_names.size()) path[0] = argument_names[position];
  }
  fail("it names no input");
}

void Signature::add_guard(const std::string& text) {
  const auto number = [&](const VariableName& name) {
    if (name[0] != "L") return add_variable(join(name, "."), {Property::symbol});
    const std::optional<size_t> dim = as_index(name.back());
    const std::string& method = name[name.size() - (dim ? 2 : 1)];
    const Property property = dim && (method == "size" || method == "shape") ? Property::size
                              : dim && method == "stride"                    ? Property::stride
                              : method == "storage_offset"                   ? Property::offset
                                                                             : Property::value;
    const size_t input = find_input({name.begin() + 1, name.end() - (property == Property::value    ? 0
                                                                     : property == Property::offset ? 1
                                                                                                    : 2)});
    const Value& example = inputs[input].example;
    check(property == Property::value
              ? example.is<Scalar>()
              : example.is<Tensor>() && (!dim || std::cmp_less(*dim, example.get<Tensor>().dim())),
          "it reads something of input '{}' other than a size", inputs[input].name);
    return add_variable(join(name, "."), {property, input, static_cast<int64_t>(dim.value_or(0))});
  };
  guards_.emplace_back(text, number);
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
