// Writes a Graph as the nodes of a .pt2 file's JSON.
//
// A Graph knows which sizes vary, but not by which formulas. So only the inputs and outputs get their true
// formulas, which is all that PyTorch needs to run the graph or to trace it again. Any other size that varies
// gets the formula of an argument's size that is equal in the example, or else a symbol of its own.
#include <cctype>

#include "formats/pt2/json_writers.h"
#include "formats/pt2/node_metadata_writer.h"
#include "graph/node_builder.h"

namespace taper::detail {
namespace {

constexpr int kPositional = 1;
constexpr int kKeyword = 2;

// Turns "aten::add.Tensor" into "torch.ops.aten.add.Tensor".
std::string target_of(const Op& op) {
  const size_t colons = op.name.find("::");
  const std::string_view rest = op.name.substr(colons + 2);
  return format("torch.ops.{}.{}{}", op.name.substr(0, colons), rest,
                rest.find('.') == std::string_view::npos ? ".default" : "");
}

// Returns "add" for "aten::add.Tensor".
std::string_view base_name(const Op& op) {
  const std::string_view rest = op.name.substr(op.name.find("::") + 2);
  return rest.substr(0, rest.find('.'));
}

// Returns nothing for a function that an archive cannot name.
std::optional<std::string_view> target_of(Arithmetic function) {
  using enum Arithmetic;
  static constexpr std::pair<Arithmetic, std::string_view> kTargets[] = {
    {neg, "_operator.neg"},         {pos, "_operator.pos"},
    {abs, "_operator.abs"},         {not_, "torch.sym_not"},
    {to_int, "math.trunc"},         {to_float, "torch.sym_float"},
    {floor, "math.floor"},          {ceil, "math.ceil"},
    {sqrt, "torch._sym_sqrt"},      {add, "_operator.add"},
    {sub, "_operator.sub"},         {mul, "_operator.mul"},
    {truediv, "_operator.truediv"}, {floordiv, "_operator.floordiv"},
    {mod, "_operator.mod"},         {pow, "_operator.pow"},
    {lshift, "_operator.lshift"},   {rshift, "_operator.rshift"},
    {and_, "_operator.and_"},       {or_, "_operator.or_"},
    {max, "torch.sym_max"},         {min, "torch.sym_min"},
    {eq, "_operator.eq"},           {ne, "_operator.ne"},
    {lt, "_operator.lt"},           {le, "_operator.le"},
    {gt, "_operator.gt"},           {ge, "_operator.ge"},
    {if_else, "torch.sym_ite"}};
  const auto* found = std::ranges::find(kTargets, function, [](const auto& entry) { return entry.first; });
  return found == std::end(kTargets) ? std::nullopt : std::optional(found->second);
}

std::string named_argument(std::string_view name, std::string argument, int kind = kPositional) {
  return JsonObject().add("name", name).encoded("arg", std::move(argument)).add("kind", kind).text();
}

std::string tensor_reference(const std::string& name) { return JsonObject().add("name", name).text(); }

// "int", "float" or "bool", as in the tag "as_sym_int" and the table "sym_int_values".
const char* number_kind(const Scalar& number) {
  if (number.is_bool()) return "bool";
  return number.is_integer() ? "int" : "float";
}

// What all the graphs of one program share.
struct SharedByGraphs {
  // Returns a name that no value or graph has yet. `wanted` is used as it is, if it can be.
  std::string new_name(std::string_view wanted) {
    std::string stem(wanted);
    std::ranges::replace_if(stem, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
    if (stem.empty() || std::isdigit(static_cast<unsigned char>(stem[0])) != 0) stem.insert(0, "_");
    std::string name = stem;
    for (int& count = suffixes[stem]; !names.insert(name).second;) name = format("{}_{}", stem, ++count);
    return name;
  }

  // PyTorch numbers its own symbols below 100, or a little above if many collide.
  std::string new_symbol() { return format("s{}", 10'000 + symbol_count++); }

  NodeMetadataWriter metadata;
  std::set<std::string> names = {};
  std::map<std::string, int> suffixes = {};
  int64_t symbol_count = 0;
};

// Writes one graph of the JSON, which is one scope of names.
class GraphWriter {
 public:
  explicit GraphWriter(SharedByGraphs& shared) : shared_(shared) {}

  // Chooses a value's name and formulas before it is defined. The first choice counts.
  void reserve(const Value& value, NamedValue named) {
    if (symbol_of(value) == kNoSymbol || values_.contains(symbol_of(value))) return;
    named.name = shared_.new_name(named.name);
    values_[symbol_of(value)] = {std::move(named), value};
  }

  // Returns the input as an argument. PyTorch confuses a block's inputs if one is named as a builtin of
  // Python.
  const std::string& add_input(const Value& value) {
    if (symbol_of(value) != kNoSymbol) define(value, "arg", nullptr, /*is_input=*/true);
    return inputs_.emplace_back(argument(value));
  }

  void add_nodes(std::span<const Node> nodes) {
    for (size_t i = 0; i < nodes.size();) {
      size_t end = i;
      while (end < nodes.size() && needs_autocast_block(nodes[end]) &&
             nodes[end].autocast == nodes[i].autocast)
        ++end;
      if (end > i)
        add_autocast_block(nodes.subspan(i, end - i));
      else
        add_node(nodes[end++]);
      i = end;
    }
  }

  // Returns a literal, a value that is already defined, or a list of either.
  std::string argument(const Value& value) const {
    if (const Symbol symbol = symbol_of(value); symbol != kNoSymbol) {
      const auto& [named, declared] = values_.at(symbol);
      if (declared.is<Tensor>()) return tagged("as_tensor", tensor_reference(named.name));
      return tagged(format("as_sym_{}", number_kind(declared.get<Scalar>())),
                    tagged("as_name", json_string(named.name)));
    }
    if (value.is<Tensor>()) {
      check(is_wrapped(value.get<Tensor>()), "an archive cannot hold a constant tensor inside control flow");
      return write_literal(value.get<Tensor>().item());
    }
    if (value.is<TensorList>()) return tensor_list(value.get<TensorList>());
    if (!value.is<SizeList>() || is_constant(value)) return write_literal(value);
    return tagged("as_sym_ints", json_array(value.get<SizeList>(), [&](Size size) {
                    if (size.id_() == kNoSymbol) return write_literal(size);
                    return tagged("as_name", json_string(values_.at(size.id_()).named.name));
                  }));
  }

  std::vector<std::string> arguments(const Values& values) const {
    std::vector<std::string> written;
    for (const Value& value : values) written.push_back(argument(value));
    return written;
  }

  std::string text(const Values& outputs, bool returns_bare_tensor = false) const {
    JsonObject graph;
    graph.encoded("inputs", json_list(inputs_))
        .encoded("outputs", json_list(arguments(outputs)))
        .encoded("nodes", json_list(nodes_));
    for (const auto& [name, table] : tables_) graph.add(name, table);
    return graph.add("is_single_tensor_return", returns_bare_tensor)
        .add("custom_obj_values", JsonObject())
        .text();
  }

 private:
  struct Known {
    NamedValue named;
    Value declared;
  };

  static bool needs_autocast_block(const Node& node) {
    const auto holds_tensors = [](const Value& output) { return !output.is<Scalar>(); };
    return node.op && (node.autocast || node.is_exact) && !node.outputs.empty() &&
           std::ranges::all_of(node.outputs, holds_tensors);
  }

  const std::string& name_of(const Value& value) const {
    check(symbol_of(value) != kNoSymbol, "an archive cannot hold a list that mixes tensors and constants");
    return values_.at(symbol_of(value)).named.name;
  }

  std::string tensor_list(const TensorList& tensors) const {
    if (std::ranges::all_of(tensors, &Tensor::defined))
      return tagged("as_tensors",
                    json_array(tensors, [&](const Tensor& t) { return tensor_reference(name_of(t)); }));
    return tagged("as_optional_tensors", json_array(tensors, [&](const Tensor& t) { return argument(t); }));
  }

  // Returns a formula for a size of one of the node's results, whose example is `size`.
  std::string formula_for(int64_t size, const Node* node) {
    std::set<std::string> candidates;
    const auto consider = [&](Symbol symbol) {
      const auto& [named, declared] = values_.at(symbol);
      const bool is_size = declared.is<Scalar>() && declared.get<Scalar>().is_integer();
      const Shape sizes = declared.is<Tensor>() ? declared.get<Tensor>().shape()
                          : is_size             ? Shape{declared.get<Scalar>().example_().to<int64_t>()}
                                                : Shape();
      for (int64_t d = 0; d < sizes.size(); ++d) {
        if (sizes[d] == size && !named.formulas[d].empty()) candidates.insert(named.formulas[d]);
      }
    };
    if (node && node->op && !node->op->has(Tag::data_dependent)) for_symbols(node->inputs, consider);
    return candidates.size() == 1 ? *candidates.begin() : size_symbol(shared_.new_symbol());
  }

  // Gives a value a name unless one was reserved, and describes it in the graph's tables.
  void define(const Value& value, std::string_view stem, const Node* node, bool is_input = false) {
    const bool is_reserved = values_.contains(symbol_of(value));
    if (!is_reserved) reserve(value, {std::string(stem)});
    NamedValue& named = values_.at(symbol_of(value)).named;
    // The sizes of the program's results are not guessed.
    const Node* source = is_reserved ? nullptr : node;
    if (value.is<Tensor>()) {
      const auto& t = value.get<Tensor>();
      named.formulas.resize(t.dim());
      for (int64_t d = 0; d < t.dim(); ++d) {
        if (is_dynamic_dim(t, d) && named.formulas[d].empty())
          named.formulas[d] = formula_for(t.size(d), source);
      }
      tables_["tensor_values"].encoded(named.name,
                                       write_tensor_meta(t, named.formulas, named.requires_grad, is_input));
      return;
    }
    const Scalar example = value.get<Scalar>().example_();
    named.formulas.resize(1);
    std::string& formula = named.formulas[0];
    if (formula.empty() && example.is_integer()) formula = formula_for(example.to<int64_t>(), source);
    tables_[format("sym_{}_values", number_kind(example))].encoded(
        named.name, formula.empty() ? write_literal(example) : write_symbolic(formula, example));
  }

  void emit(std::string_view target, const std::vector<std::string>& inputs, const Values& outputs,
            const Node& node, const JsonObject& metadata, bool is_higher_order = false) {
    const std::string stem(node.op && !is_higher_order ? base_name(*node.op) : "block");
    for (const Value& output : outputs) {
      if (output.is<Scalar>() && !is_constant(output)) define(output, stem, &node);
      for_tensors(output, [&](const Tensor& t) { define(t, stem, is_higher_order ? nullptr : &node); });
    }
    const bool is_its_result = !is_higher_order && outputs.size() == 1 && symbol_of(outputs[0]) != kNoSymbol;
    nodes_.push_back(
        JsonObject()
            .add("target", target)
            .encoded("inputs", json_list(inputs))
            .encoded("outputs", json_list(arguments(outputs)))
            .add("metadata", metadata)
            .encoded("is_hop_single_tensor_return", is_higher_order ? json_boolean(false) : json_null())
            .add("name", is_its_result ? name_of(outputs[0]) : shared_.new_name(stem))
            .text());
  }

  // Taper keeps flags and lists of flags as integers, if they were given so.
  std::string parameter_argument(const Op& op, const Parameter& parameter, const Value& value) const {
    if (parameter.type == Type::bool_ && value.is<Scalar>() && is_constant(value))
      return write_literal(value.as<bool>());
    const bool takes_flags =
        op.schema.find(format("bool[{}] {}", parameter.length, parameter.name)) != std::string_view::npos;
    if (!takes_flags) return argument(value);
    return tagged("as_bools",
                  json_array(value.as<Shape>(), [](int64_t flag) { return json_boolean(flag != 0); }));
  }

  // Arguments that equal their defaults are left out, so that releases of PyTorch that lack them read the
  // graph.
  void add_call(const Node& node) {
    const Op& op = *node.op;
    std::vector<std::string> inputs;
    bool has_later_positional = false;
    for (size_t i = op.parameters.size(); i-- > 0;) {
      const Parameter& parameter = op.parameters[i];
      std::string written = parameter_argument(op, parameter, node.inputs[i]);
      const bool is_default =
          parameter.default_value && written == parameter_argument(op, parameter, parameter.default_value());
      if (is_default && !has_later_positional) continue;
      has_later_positional = !parameter.keyword_only;
      inputs.push_back(named_argument(parameter.name, std::move(written),
                                      parameter.keyword_only ? kKeyword : kPositional));
    }
    std::ranges::reverse(inputs);
    emit(target_of(op), inputs, node.outputs, node, shared_.metadata.write(node));
  }

  void add_arithmetic(const Node& node, const nodes::arithmetic& call) {
    const auto function = static_cast<Arithmetic>(call.function.value());
    const std::optional<std::string_view> target = target_of(function);
    check(target.has_value(), "an archive cannot hold one of the functions that the model applies to sizes");
    std::vector<std::string> inputs{named_argument("a", argument(call.a)),
                                    named_argument("b", argument(call.b)),
                                    named_argument("c", argument(call.c))};
    inputs.resize(operand_count(function));
    emit(*target, inputs, node.outputs, node, shared_.metadata.write(node));
  }

  void add_node(const Node& node) {
    if (!node.op) return add_control_flow(node);
    with_error_context(node.op->name, [&] {
      if (const auto arithmetic = match<nodes::arithmetic>(node)) return add_arithmetic(node, *arithmetic);
      add_call(node);
    });
  }

  std::string block_argument(std::string graph) {
    return named_argument(
        "",
        tagged(
            "as_graph",
            JsonObject().add("name", shared_.new_name("submod")).encoded("graph", std::move(graph)).text()));
  }

  // The block takes each value that its nodes read from outside, and returns each tensor that they make.
  void add_autocast_block(std::span<const Node> nodes) {
    const std::optional<DType> dtype = nodes[0].autocast;
    const JsonObject metadata = shared_.metadata.write(nodes[0]);
    GraphWriter inner(shared_);
    std::vector<std::string> operands;
    Values results;
    for (const Node& node : nodes) {
      for_symbols(node.inputs, [&](Symbol symbol) {
        if (inner.values_.contains(symbol)) return;
        const auto& [named, declared] = values_.at(symbol);
        inner.reserve(declared, {"arg", named.formulas});
        inner.add_input(declared);
        operands.push_back(named_argument("", argument(declared)));
      });
      inner.add_node(node);
      for (const Value& output : node.outputs)
        for_tensors(output, [&](const Tensor& t) { results.emplace_back(t); });
    }
    for (const Value& result : results) reserve(result, inner.values_.at(symbol_of(result)).named);
    std::vector<std::string> inputs;
    for (const Value& setting : {Value(std::string_view("cpu")), Value(dtype.value_or(DType::bfloat16)),
                                 Value(dtype.has_value()), Value(false)})
      inputs.push_back(named_argument("", write_literal(setting)));
    inputs.push_back(block_argument(inner.text(results)));
    inputs.insert(inputs.end(), operands.begin(), operands.end());
    emit("torch.ops.higher_order.wrap_with_autocast", inputs, results, nodes[0], metadata, true);
  }

  // A list with any tensor in it is tagged "as_tensors", though some of its names may be sizes.
  std::string operand_list(std::span<const Value> operands) const {
    const auto is_number = [](const Value& value) { return value.is<Scalar>(); };
    if (!operands.empty() && std::ranges::all_of(operands, is_number)) {
      SizeList sizes;
      for (const Value& operand : operands) sizes.push_back(operand.as<Size>());
      return named_argument("", argument(sizes));
    }
    return named_argument("", tagged("as_tensors", json_array(operands, [&](const Value& operand) {
                                       return tensor_reference(name_of(operand));
                                     })));
  }

  void add_control_flow(const Node& node) {
    check(!node.reversed, "an archive cannot hold a scan that runs backwards, as PyTorch 2.6 exported it");
    const JsonObject metadata = shared_.metadata.write(node);
    std::span<const Value> operands = node.inputs;
    std::vector<std::string> inputs;
    const auto take = [&](int64_t count) {
      inputs.push_back(operand_list(operands.first(count)));
      operands = operands.subspan(count);
    };
    if (node.control == Control::cond) {
      inputs.push_back(named_argument("", argument(operands.front())));
      operands = operands.subspan(1);
    }
    for (const Graph& block : node.blocks) {
      GraphWriter inner(shared_);
      for (const Value& input : block.inputs) inner.add_input(input);
      inner.add_nodes(block.nodes);
      const bool is_loop_test = node.control == Control::while_loop && &block == node.blocks.data();
      inputs.push_back(block_argument(inner.text(block.outputs, is_loop_test)));
    }
    const bool is_map = node.control == Control::scan && node.carried == 0;
    if (node.control != Control::cond && !is_map) take(node.carried);
    if (node.control == Control::scan) take(node.scanned);
    take(std::ssize(operands));
    std::string_view name = is_map ? "map_impl" : "scan";
    if (node.control != Control::scan) name = node.control == Control::cond ? "cond" : "while_loop";
    emit(format("torch.ops.higher_order.{}", name), inputs, node.outputs, node, metadata, true);
  }

  SharedByGraphs& shared_;
  std::map<Symbol, Known> values_;
  std::vector<std::string> inputs_;
  std::vector<std::string> nodes_;
  std::map<std::string, JsonObject> tables_{
    {"tensor_values", {}}, {"sym_int_values", {}}, {"sym_bool_values", {}}, {"sym_float_values", {}}};
};

}  // namespace

WrittenGraph write_graph(const Exported& model, const Graph& graph,
                         const std::vector<std::pair<Value, NamedValue>>& inputs,
                         const std::vector<NamedValue>& outputs) {
  SharedByGraphs shared{NodeMetadataWriter(model)};
  GraphWriter writer(shared);
  // The user's inputs come last, and are the first to get the names that they ask for.
  for (size_t i = inputs.size(); i-- > 0;) {
    if (symbol_of(inputs[i].first) == kNoSymbol) shared.new_name(inputs[i].second.name);
    writer.reserve(inputs[i].first, inputs[i].second);
  }
  for (size_t i = 0; i < outputs.size(); ++i) writer.reserve(graph.outputs[i], outputs[i]);
  WrittenGraph written;
  for (const auto& [value, named] : inputs) written.inputs.push_back(writer.add_input(value));
  writer.add_nodes(graph.nodes);
  written.outputs = writer.arguments(graph.outputs);
  written.json = writer.text(graph.outputs);
  written.modules = shared.metadata.modules();
  return written;
}

}  // namespace taper::detail
