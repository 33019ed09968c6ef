// The part of Signature that deals with guards: it finds the input that a guard's variable refers to, and
// traces the conditions as operator calls.
#include <taper/ops.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/text.h"
#include "graph/signature.h"

namespace taper::detail {
namespace {

using Path = std::span<const NameStep>;

// The index, if the step is a subscript such as [0].
std::optional<size_t> index_in(const NameStep& step) {
  return step.kind == NameStep::Kind::index ? parse_decimal<size_t>(step.text) : std::nullopt;
}

// The position of the child that `step` selects. A dataclass is stored as a dict, so an attribute is a key
// too.
std::optional<size_t> find_child(const Tree& tree, const NameStep& step) {
  const bool is_index = step.kind == NameStep::Kind::index;
  if (is_index && tree.kind != Tree::Kind::dict) return index_in(step);
  for (size_t i = 0; i < tree.keys.size(); ++i) {
    const Value& key = tree.keys[i];
    // The subscript [0] selects the key 0, and not the key '0'.
    if (key.is<std::string>() == is_index) continue;
    const std::string key_text = is_index ? to_string(key) : key.get<std::string>();
    if (key_text == step.text) return i;
  }
  return std::nullopt;
}

// The position, among the tree's leaves, of the leaf at the end of the path.
std::optional<size_t> find_leaf(const Tree& tree, Path path) {
  if (path.empty()) return tree.kind == Tree::Kind::leaf ? std::optional<size_t>(0) : std::nullopt;
  const std::optional<size_t> child = find_child(tree, path[0]);
  if (!child || *child >= tree.children.size()) return std::nullopt;
  std::optional<size_t> found = find_leaf(tree.children[*child], path.subspan(1));
  for (size_t i = 0; found && i < *child; ++i) *found += tree.children[i].leaves();
  return found;
}

}  // namespace

// The path starts with the name of a parameter of forward(). PyTorch has several ways to spell such a path,
// which are tried in turn.
size_t Signature::find_input(Path path) const {
  check(!path.empty(), "it names no input");
  Tree by_name{Tree::Kind::dict, {}, {}};
  for (const Tree& part : arguments.children)
    by_name.children.insert(by_name.children.end(), part.children.begin(), part.children.end());
  for (const std::string& name : argument_names) by_name.keys.emplace_back(std::string_view(name));
  // L['x'], or L['batch']['ids'].
  if (const std::optional<size_t> found = find_leaf(by_name, path)) return *found;

  const std::string& first = path[0].text;
  const std::optional<size_t> position = path.size() > 1 ? index_in(path[1]) : std::nullopt;
  // L['flat_args'][2] counts the leaves.
  if (first == "flat_args" && path.size() == 2 && position.value_or(SIZE_MAX) < inputs.size())
    return *position;
  if (path.size() > 1 && std::ranges::count(argument_names, first) == 0) {
    // L['kwargs']['mask'] is the argument `mask`, and L['rest'][1] for *rest is the argument `rest_1`.
    VariableName spread(path.begin() + 1, path.end());
    if (position) spread[0] = {NameStep::Kind::key, format("{}_{}", first, *position)};
    if (const std::optional<size_t> found = find_leaf(by_name, spread)) return *found;
    // L['args'][0] is the first positional argument, if a decorator wraps forward().
    const std::optional<size_t> found =
        first == "args" ? find_leaf(arguments.children[0], path.subspan(1)) : std::nullopt;
    if (found) return *found;
  }

  // A library's container class may record no keys. But the export names each input after its path.
  std::string input_name = first;
  for (const NameStep& step : path.subspan(1)) input_name += "_" + step.text;
  const auto named = std::ranges::find(inputs, input_name, &Input::name);
  check(named != inputs.end(), "it names no input");
  return named - inputs.begin();
}

// `name` is L, then the path to an input, and then one of .size()[d], .shape[d], .stride()[d] and
// .storage_offset(). With none of those it is the value of a number.
int Signature::add_input_variable(const VariableName& name) {
  using enum NameStep::Kind;
  Variable variable{Property::value};
  Path path = Path(name).subspan(1);
  constexpr size_t kNoIndex = SIZE_MAX;
  const size_t last_index = path.size() > 2 ? index_in(path.back()).value_or(kNoIndex) : kNoIndex;
  const bool ends_in_index = last_index != kNoIndex;
  const size_t dim = ends_in_index ? last_index : 0;
  const size_t property_steps = ends_in_index ? 2 : 1;
  const NameStep& method = name[name.size() - property_steps];
  if (ends_in_index && (method == NameStep{call, "size"} || method == NameStep{attribute, "shape"}))
    variable.property = Property::size;
  else if (ends_in_index && method == NameStep{call, "stride"})
    variable.property = Property::stride;
  else if (method == NameStep{call, "storage_offset"})
    variable.property = Property::offset;
  if (variable.property != Property::value) path = path.first(path.size() - property_steps);

  variable.input = find_input(path);
  const Value& example = inputs[variable.input].example;
  const bool has_dim = variable.property == Property::size || variable.property == Property::stride;
  bool is_readable = variable.property == Property::value ? example.is<Scalar>() : example.is<Tensor>();
  if (is_readable && has_dim) is_readable = std::cmp_less(dim, example.get<Tensor>().dim());
  check(is_readable, "it reads something of input '{}' other than a size", inputs[variable.input].name);
  variable.dim = has_dim ? static_cast<int64_t>(dim) : 0;
  return add_variable(to_string(name), variable);
}

std::vector<Scalar> Signature::trace_conditions(std::span<const Value> leaves) const {
  // For each variable, the size or the number among the inputs that gives its value, if there is one.
  std::vector<std::optional<Variable>> sources(variables_.begin(), variables_.end());
  for (std::optional<Variable>& source : sources) {
    if (source->property != Property::size && source->property != Property::value) source.reset();
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (int64_t d = 0; d < std::ssize(inputs[i].sizes); ++d) {
      const std::optional<Expression>& size = inputs[i].sizes[d];
      if (size && size->is_variable()) sources[size->variables()[0]] = Variable{Property::size, i, d};
    }
  }
  const auto trace = [&](const Expression& expression) -> std::optional<Scalar> {
    std::vector<Scalar> values(sources.size());
    for (const int v : expression.variables()) {
      if (!sources[v]) return std::nullopt;
      const Value& leaf = leaves[sources[v]->input];
      values[v] =
          leaf.is<Tensor>() ? Scalar(size_of(leaf.get<Tensor>(), sources[v]->dim)) : leaf.get<Scalar>();
    }
    return expression.trace(values);
  };
  std::vector<Scalar> conditions;
  for (const Expression& guard : guards_) {
    if (const std::optional<Scalar> holds = trace(guard)) conditions.push_back(*holds);
  }
  for (const Range& range : ranges_) {
    if (!range.has_minimum() && !range.high) continue;
    const std::optional<Scalar> value = trace(range.key);
    if (!value) continue;
    if (range.has_minimum())
      conditions.push_back(arithmetic(static_cast<int64_t>(Arithmetic::ge), *value, range.low.value_or(0)));
    if (range.high)
      conditions.push_back(arithmetic(static_cast<int64_t>(Arithmetic::le), *value, *range.high));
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
