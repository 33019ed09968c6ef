// Writes the top level of a .pt2 file's JSON, which says what the graph's inputs and outputs mean.
#include "formats/containers/json.h"
#include "formats/pt2/json_writers.h"

namespace taper::detail {
namespace {

// The schema of PyTorch 2.13. Every release since 2.6 has the same major version.
constexpr int kSchemaMajor = 8;
constexpr int kSchemaMinor = 20;
constexpr int kAtenOpset = 10;

std::string write_key(const Value& key) {
  return key.is<std::string>() ? json_string(key.get<std::string>()) : json_integer(key.as<int64_t>());
}

// Writes a pytree's structure, and adds the fields of its named tuples to `named_tuples`.
std::string write_tree(const Tree& tree, std::map<std::string, Values>& named_tuples) {
  std::string type = json_null();
  std::string context = json_null();
  if (!tree.python_type.empty()) {
    type = json_string(tree.python_type);
    context = json_string(tree.python_context);
    if (tree.kind == Tree::Kind::named_tuple) named_tuples[tree.python_context] = tree.keys;
  } else if (tree.kind == Tree::Kind::dict) {
    type = json_string("builtins.dict");
    context = json_string(json_array(tree.keys, write_key));
  } else if (tree.kind != Tree::Kind::leaf) {
    type = json_string(tree.kind == Tree::Kind::list ? "builtins.list" : "builtins.tuple");
    context = json_string(json_null());
  }
  const auto write_child = [&](const Tree& child) { return write_tree(child, named_tuples); };
  return JsonObject()
      .encoded("type", type)
      .encoded("context", context)
      .encoded("children_spec", json_array(tree.children, write_child))
      .text();
}

// The first entry is the model itself, with the nesting of its arguments and results.
void write_calls(const Exported& model, const Signature& signature, const WrittenGraph& graph,
                 JsonObject& module) {
  std::map<std::string, Values> named_tuples;
  const auto spec = [&](const Tree& tree) {
    return json_list({json_integer(1), write_tree(tree, named_tuples)});
  };
  const bool has_names = std::ranges::count(signature.argument_names, "") == 0;
  JsonObject call;
  call.encoded("inputs", json_list({}))
      .encoded("outputs", json_list({}))
      .add("in_spec", spec(signature.arguments))
      .add("out_spec", spec(signature.results))
      .encoded("forward_arg_names",
               has_names ? json_array(signature.argument_names, json_string) : json_null());

  std::vector<std::string> entries{JsonObject().add("fqn", "").add("signature", call).text()};
  std::set<std::string> listed{""};
  const auto list = [&](const std::string& path) {
    if (listed.insert(path).second)
      entries.push_back(JsonObject().add("fqn", path).encoded("signature", json_null()).text());
  };
  for (const ModuleRecord& record : model.modules) list(record.path);
  for (const std::string& path : graph.modules) list(path);

  JsonObject fields;
  for (const auto& [name, keys] : named_tuples)
    fields.add(name, JsonObject().encoded("field_names", json_array(keys, write_key)));
  module.encoded("module_call_graph", json_list(entries))
      .add("metadata", JsonObject())
      .add("treespec_namedtuple_fields", fields);
}

std::string write_weight_spec(const Weight& weight, const std::string& argument) {
  using enum Weight::Kind;
  const JsonDocument parsed(argument);
  JsonObject spec;
  spec.add("arg", JsonObject().add("name", parsed.root()["as_tensor"]["name"].string()));
  if (weight.kind == parameter) return tagged("parameter", spec.add("parameter_name", weight.name).text());
  if (weight.kind == constant)
    return tagged("tensor_constant", spec.add("tensor_constant_name", weight.name).text());
  return tagged("buffer",
                spec.add("buffer_name", weight.name).add("persistent", weight.kind == buffer).text());
}

JsonObject write_specs(const Exported& model, const Signature& signature, const WrittenGraph& graph) {
  std::vector<std::string> inputs;
  for (const Weight& weight : model.weights)
    inputs.push_back(write_weight_spec(weight, graph.inputs[inputs.size()]));
  for (const Signature::Input& input : signature.inputs) {
    const std::string& argument = graph.inputs[inputs.size()];
    inputs.push_back(
        input.is_constant
            ? tagged("constant_input", JsonObject().add("name", input.name).encoded("value", argument).text())
            : tagged("user_input", tagged("arg", argument)));
  }
  const auto write_output = [](const std::string& argument) {
    return tagged("user_output", tagged("arg", argument));
  };
  return JsonObject()
      .encoded("input_specs", json_list(inputs))
      .encoded("output_specs", json_array(graph.outputs, write_output));
}

// Returns the names in each `Symbol('s0', ...)` of a formula.
std::set<std::string> symbols_in(std::string_view formula) {
  constexpr std::string_view kStart = "Symbol('";
  std::set<std::string> names;
  for (size_t at = formula.find(kStart); at != std::string_view::npos; at = formula.find(kStart)) {
    formula.remove_prefix(at + kStart.size());
    names.emplace(formula.substr(0, formula.find('\'')));
  }
  return names;
}

// Only the inputs' ranges are written. The graph's own assertions check the sizes that depend on data.
JsonObject write_ranges(const Signature& signature, std::set<std::string> symbols) {
  std::set<int> variables;
  for (const Signature::Input& input : signature.inputs) {
    for (const std::optional<Expression>& size : input.sizes) {
      if (size) variables.insert(size->variables().begin(), size->variables().end());
    }
  }
  JsonObject ranges;
  const auto add = [&](const std::string& key, std::optional<int64_t> low, std::optional<int64_t> high) {
    ranges.add(key, JsonObject()
                        .encoded("min_val", low ? json_integer(*low) : json_null())
                        .encoded("max_val", high ? json_integer(*high) : json_null()));
  };
  for (const Signature::Range& range : signature.ranges()) {
    if (!std::ranges::all_of(range.key.variables(), [&](int v) { return variables.contains(v); })) continue;
    add(range.key.text(), range.low, range.high);
    symbols.erase(range.key.text());
  }
  for (const std::string& symbol : symbols) add(symbol, 0, std::nullopt);
  return ranges;
}

}  // namespace

std::string write_program(const Exported& model, const Graph& graph, const Signature& signature) {
  std::vector<std::pair<Value, NamedValue>> inputs;
  auto next = graph.inputs.begin();
  for (const Weight& weight : model.weights) {
    const char* prefix = weight.kind == Weight::Kind::parameter ? "p_" : "b_";
    if (weight.kind == Weight::Kind::constant) prefix = "c_";
    inputs.emplace_back(*next++, NamedValue{prefix + weight.name, {}, weight.is_trainable()});
  }
  std::set<std::string> symbols;
  for (const Signature::Input& input : signature.inputs) {
    NamedValue named{input.name};
    for (const std::optional<Expression>& size : input.sizes) {
      named.formulas.push_back(size ? size->text() : "");
      symbols.merge(symbols_in(named.formulas.back()));
    }
    inputs.emplace_back(input.is_constant ? input.example : *next++, std::move(named));
  }
  std::vector<NamedValue> outputs;
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    NamedValue& named = outputs.emplace_back(NamedValue{signature.output_names[i]});
    if (i < signature.output_sizes.size()) named.formulas = signature.output_sizes[i];
    for (std::string& formula : named.formulas) {
      if (!std::ranges::includes(symbols, symbols_in(formula))) formula.clear();
    }
  }
  const WrittenGraph written = write_graph(model, graph, inputs, outputs);

  JsonObject module;
  module.encoded("graph", written.json).add("signature", write_specs(model, signature, written));
  write_calls(model, signature, written, module);
  return JsonObject()
      .add("graph_module", module)
      .add("opset_version", JsonObject().add("aten", kAtenOpset))
      .add("range_constraints", write_ranges(signature, std::move(symbols)))
      .add("schema_version", JsonObject().add("major", kSchemaMajor).add("minor", kSchemaMinor))
      .add("verifiers", std::vector<std::string>{"TRAINING"})
      .add("torch_version", model.torch_version)
      .encoded("guards_code",
               json_array(signature.guards(), [](const Expression& e) { return json_string(e.text()); }))
      .text();
}

}  // namespace taper::detail
