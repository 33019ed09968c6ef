// Guards: the inputs that they speak of, and their conditions as operators.
#include <taper/ops.h>

#include <charconv>

#include "graph/signature.h"

namespace taper::detail {
namespace {

using Path = std::span<const NameStep>;

std::optional<size_t> index_in(const NameStep& step) {
  size_t index = 0;
  const char* const last = step.text.data() + step.text.size();
  const auto [end, error] = std::from_chars(step.text.data(), last, index);
  return step.kind == NameStep::Kind::index && error == std::errc() && end == last ? std::optional(index)
                                                                                   : std::nullopt;
}

// A dataclass is a dict here, so an attribute is a key too.
std::optional<size_t> find_child(const Tree& tree, const NameStep& step) {
  const bool is_index = step.kind == NameStep::Kind::index;
  if (is_index && tree.kind != Tree::Kind::dict) return index_in(step);
  for (size_t i = 0; i < tree.keys.size(); ++i) {
    const Value& key = tree.keys[i];
    const bool is_text = key.is<std::string>();
    if (is_text != is_index && (is_text ? key.get<std::string>() : to_string(key)) == step.text) return i;
  }
  return std::nullopt;
}

// The number of leaves before the one at the end of the path.
std::optional<size_t> find_leaf(const Tree& tree, Path path) {
  if (path.empty()) return tree.kind == Tree::Kind::leaf ? std::optional<size_t>(0) : std::nullopt;
  const std::optional<size_t> child = find_child(tree, path[0]);
  if (!child || *child >= tree.children.size()) return std::nullopt;
  std::optional<size_t> found = find_leaf(tree.children[*child], path.subspan(1));
  for (size_t i = 0; found && i < *child; ++i) *found += tree.children[i].leaves();
  return found;
}

}  // namespace

// The path starts at an argument as forward() named it, which may be its *args or its **kwargs.
size_t Signature::find_input(Path path) const {
  check(!path.empty(), "it names no input");
  Tree all{Tree::Kind::dict, {}, {}};
  for (const Tree& part : arguments.children)
    all.children.insert(all.children.end(), part.children.begin(), part.children.end());
  for (const std::string& name : argument_names) all.keys.emplace_back(std::string_view(name));
  if (const std::optional<size_t> found = find_leaf(all, path)) return *found;

  const std::string& first = path[0].text;
  const std::optional<size_t> position = path.size() > 1 ? index_in(path[1]) : std::nullopt;
  if (first == "flat_args" && path.size() == 2 && position.value_or(SIZE_MAX) < inputs.size())
    return *position;
  if (path.size() > 1 && std::ranges::count(argument_names, first) == 0) {
    VariableName spread(path.begin() + 1, path.end());
    if (position) spread[0] = {NameStep::Kind::key, format("{}_{}", first, *position)};
    if (const std::optional<size_t> found = find_leaf(all, spread)) return *found;
    // A decorator's own arguments.
    const std::optional<size_t> found =
        first == "args" ? find_leaf(arguments.children[0], path.subspan(1)) : std::nullopt;
    if (found) return *found;
  }

  // A library's class may record no keys. The export names an input after its path.
  std::string joined = first;
  for (const NameStep& step : path.subspan(1)) joined += "_" + step.text;
  const auto named = std::ranges::find(inputs, joined, &Input::name);
  check(named != inputs.end(), "it names no input");
  return named - inputs.begin();
}

int Signature::add_input_variable(const VariableName& name) {
  using enum NameStep::Kind;
  Variable variable{Property::value};
  Path path = Path(name).subspan(1);
  const std::optional<size_t> dim = path.size() > 2 ? index_in(path.back()) : std::nullopt;
  const NameStep& method = name[name.size() - (dim ? 2 : 1)];
  if (dim && (method == NameStep{call, "size"} || method == NameStep{attribute, "shape"}))
    variable.property = Property::size;
  else if (dim && method == NameStep{call, "stride"})
    variable.property = Property::stride;
  else if (method == NameStep{call, "storage_offset"})
    variable.property = Property::offset;
  if (variable.property != Property::value) path = path.first(path.size() - (dim ? 2 : 1));

  variable.input = find_input(path);
  const Value& example = inputs[variable.input].example;
  const bool has_dim = variable.property == Property::size || variable.property == Property::stride;
  check(
      variable.property == Property::value
          ? example.is<Scalar>()
          : example.is<Tensor>() && (!has_dim || std::cmp_less(dim.value_or(0), example.get<Tensor>().dim())),
      "it reads something of input '{}' other than a size", inputs[variable.input].name);
  variable.dim = has_dim ? static_cast<int64_t>(dim.value_or(0)) : 0;
  return add_variable(to_string(name), variable);
}

std::vector<Scalar> Signature::trace_conditions(std::span<const Value> leaves) const {
  std::vector<std::optional<Variable>> places(variables_.begin(), variables_.end());
  for (std::optional<Variable>& place : places) {
    if (place->property != Property::size && place->property != Property::value) place.reset();
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (int64_t d = 0; d < std::ssize(inputs[i].sizes); ++d) {
      const std::optional<Expression>& size = inputs[i].sizes[d];
      if (size && size->is_variable()) places[size->variables()[0]] = Variable{Property::size, i, d};
    }
  }
  const auto trace = [&](const Expression& expression) -> std::optional<Scalar> {
    std::vector<Scalar> values(places.size());
    for (const int v : expression.variables()) {
      if (!places[v]) return std::nullopt;
      const Value& leaf = leaves[places[v]->input];
      values[v] =
          leaf.is<Tensor>() ? Scalar(size_of(leaf.get<Tensor>(), places[v]->dim)) : leaf.get<Scalar>();
    }
    return expression.trace(values);
  };
  std::vector<Scalar> conditions;
  for (const Expression& guard : guards_) {
    if (const std::optional<Scalar> holds = trace(guard)) conditions.push_back(*holds);
  }
  for (const auto& [key, low, high] : ranges_) {
    const bool has_low = low && *low > 2;  // As in check_inputs().
    const std::optional<Scalar> value = has_low || high ? trace(key) : std::nullopt;
    if (value && has_low)
      conditions.push_back(arithmetic(static_cast<int64_t>(Arithmetic::ge), *value, *low));
    if (value && high) conditions.push_back(arithmetic(static_cast<int64_t>(Arithmetic::le), *value, *high));
  }
  return conditions;
}

void Signature::add_guard(const std::string& text) {
  guards_.emplace_back(text, [&](const VariableName& name) {
    if (name[0].text == "L") return add_input_variable(name);
    const auto symbol = variable_index_.find(to_string(name));
    check(symbol != variable_index_.end(), "'{}' is not a size of any input", to_string(name));
    return symbol->second;
  });
}

}  // namespace taper::detail
