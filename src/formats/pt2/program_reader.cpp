// Reads the top level of a .pt2 file's JSON, which says what the graph's inputs and outputs mean: which are
// weights, how the user's are nested, and which conditions their sizes must meet.
#include "core/dispatch/bind.h"
#include "formats/pt2/json_readers.h"
#include "formats/pt2/modes.h"
#include "graph/aliases.h"
#include "op_args.h"

namespace taper::detail {
namespace {

Value read_key(const Json& key) { return key.is_string() ? Value(key.string()) : Value(key.integer()); }

// Returns the `count` keys of a pytree node, or nothing if its context does not give them. A dict's context
// is its keys, as JSON in a string. A library's own class usually has the keys too, alone or beside other
// things.
Values read_keys(const Json& context, size_t count) {
  Values keys;
  try {
    const std::optional<JsonDocument> text =
        context.is_string() ? std::optional<JsonDocument>(std::in_place, context.string()) : std::nullopt;
    const Json value = text ? text->root() : context;
    std::vector<Json> items = (value.is_object() ? value["dict_context"] : value).items();
    if (items.size() == 2 && items[0].is_list()) items = items[0].items();  // A dataclass.
    for (const Json& key : items) keys.push_back(read_key(key));
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    return {};
  }
  return keys.size() == count ? keys : Values();
}

// Reads a pytree's structure. A container whose keys are not known becomes a tuple.
Tree read_tree(const Json& json, const std::optional<Json>& named_tuples, int depth) {
  check_limit(Limit::nesting, depth, "the arguments or results are nested more than {} deep");
  Tree tree;
  const std::optional<Json> type = json.find("type");
  if (!type) return tree;
  for (const Json& child : json["children_spec"].items())
    tree.children.push_back(read_tree(child, named_tuples, depth + 1));
  const std::string_view name = type->string();
  tree.kind = name.ends_with("list") || name == "collections.deque" ? Tree::Kind::list : Tree::Kind::tuple;
  const std::optional<Json> context = json.find("context");
  if (!name.starts_with("builtins.") && context && context->is_string()) {
    tree.python_type = name;
    tree.python_context = context->string();
  }
  if (name == "builtins.tuple" || tree.kind == Tree::Kind::list || !context) return tree;
  const bool named = name == "collections.namedtuple";
  const std::optional<Json> fields =
      named && named_tuples ? named_tuples->find(context->string()) : std::nullopt;
  tree.keys = read_keys(fields ? (*fields)["field_names"] : *context, tree.children.size());
  if (tree.keys.size() == tree.children.size())
    tree.kind = named ? Tree::Kind::named_tuple : Tree::Kind::dict;
  return tree;
}

void read_trees(const Json& module, Signature& signature) {
  const std::vector<Json> calls = module["module_call_graph"].items();
  check(!calls.empty(), "the archive does not say how the model is called");
  const Json call = calls[0]["signature"];
  const auto tree = [&](const char* key) {
    const JsonDocument document(call[key].string());
    const std::vector<Json> parts = document.root().items();
    check(parts.size() == 2 && parts[0].integer() == 1, "'{}' is of an unknown version", key);
    return read_tree(parts[1], module.find("treespec_namedtuple_fields"), 0);
  };
  signature.arguments = tree("in_spec");
  signature.results = tree("out_spec");
  const std::vector<Tree>& parts = signature.arguments.children;
  check(parts.size() == 2 && parts[0].kind == Tree::Kind::tuple && parts[1].kind == Tree::Kind::dict,
        "'in_spec' is not a pair of arguments and keywords");
  const std::optional<Json> names = call.find("forward_arg_names");
  const std::vector<Json> recorded = names ? names->items() : std::vector<Json>();
  for (size_t i = 0; i < parts[0].children.size(); ++i)
    signature.argument_names.emplace_back(i < recorded.size() ? recorded[i].string() : "");
  for (const Value& key : parts[1].keys) signature.argument_names.push_back(key.get<std::string>());
}

// Returns the name in {"as_tensor": {"name": x}} or {"as_sym_int": {"as_name": x}}. A literal has no name.
std::string name_of(const Json& argument) {
  const Json choice = argument.choice();
  const std::optional<Json> name =
      choice.is_object() ? choice.find(choice.name() == "as_tensor" ? "name" : "as_name") : std::nullopt;
  return name ? std::string(name->string()) : "";
}

// Appends each leaf's path: the keys and indices that lead to it, joined by dots. A path of indices alone is
// given as an empty string.
void list_keys(const Tree& tree, const std::string& path, bool has_key, std::vector<std::string>& keys) {
  if (tree.kind == Tree::Kind::leaf) keys.push_back(has_key ? path : "");
  for (size_t i = 0; i < tree.children.size(); ++i) {
    const Value key = tree.keys.empty() ? Value(i) : tree.keys[i];
    const std::string step = key.is<std::string>() ? key.get<std::string>() : to_string(key);
    list_keys(tree.children[i], path.empty() ? step : path + "." + step, has_key || !tree.keys.empty(), keys);
  }
}

// An output is named by its key, or else as the graph names its value.
void name_outputs(Signature& signature) {
  std::vector<std::string> keys;
  list_keys(signature.results, "", false, keys);
  std::set<std::string> taken(keys.begin(), keys.end());
  std::set<std::string> used;
  for (size_t i = 0; i < keys.size(); ++i) {
    std::string& name = signature.output_names[i];
    const bool is_new_key = !keys[i].empty() && used.insert(keys[i]).second;
    if (is_new_key) {
      name = keys[i];
      continue;
    }
    if (name.empty()) name = "output";
    while (!taken.insert(name).second) name += format("_{}", i);
  }
}

class ProgramReader {
 public:
  ProgramReader(const Json& module, Exported& out)
      : module_(module), graph_json_(module["graph"]), out_(out), graph_(out.graph) {}

  void read(FindWeight find_weight, ModeEvidence& evidence) {
    const std::vector<Json> specs = module_["signature"]["input_specs"].items();
    TensorList weights;
    for (const Json& spec : specs) weights.push_back(read_weight(spec.choice(), find_weight));
    read_graph(module_, weights, evidence, out_);
    // The graph's inputs are put in Taper's order: the weights, and then the user's inputs.
    const Values declared = std::exchange(graph_.inputs, {});
    for (size_t i = 0; i < specs.size(); ++i) {
      if (!weights[i].defined()) continue;
      graph_.pinned[symbol_of(declared[i])] = false;  // A weight keeps the strides of its tensor.
      by_weight_name_[out_.weights[graph_.inputs.size()].name] = declared[i];
      graph_.inputs.push_back(declared[i]);
    }
    for (size_t i = 0; i < specs.size(); ++i) read_user_input(specs[i].choice(), declared[i]);
    read_outputs();
    read_trees(module_, out_.signature);
    check(out_.signature.arguments.leaves() == std::ssize(out_.signature.inputs) &&
              out_.signature.results.leaves() == std::ssize(graph_.outputs),
          "the signature does not match the graph's inputs and outputs");
    name_outputs(out_.signature);
  }

 private:
  // Returns an undefined tensor for an input that is not a weight.
  Tensor read_weight(const Json& spec, FindWeight find_weight) {
    const std::string kind(spec.name());
    if (kind == "user_input" || kind == "constant_input" || kind == "token") return {};
    check(kind == "parameter" || kind == "buffer" || kind == "tensor_constant",
          "an input of kind '{}' is not supported", kind);
    const std::string name(spec[kind + "_name"].string());
    Weight::Kind weight_kind = Weight::Kind::constant;
    if (kind == "parameter") weight_kind = Weight::Kind::parameter;
    if (kind == "buffer")
      weight_kind = spec["persistent"].boolean() ? Weight::Kind::buffer : Weight::Kind::transient_buffer;
    const std::optional<Json> meta = graph_json_["tensor_values"].find(spec["arg"]["name"].string());
    out_.weights.push_back({name, weight_kind, find_weight(name), meta && !read_requires_grad(*meta)});
    return out_.weights.back().tensor;
  }

  std::optional<Expression> read_size(const Json& size) {
    const std::optional<Json> formula = size.find("as_expr");
    if (!formula) return std::nullopt;
    const std::string_view text = (*formula)["expr_str"].string();
    return with_error_context(format("size '{}'", text), [&] { return out_.signature.parse_size(text); });
  }

  void read_user_input(const Json& spec, const Value& declared) {
    if (spec.name() == "constant_input")
      return out_.signature.inputs.push_back(
          {std::string(spec["name"].string()), read_literal(spec["value"].choice()), true});
    if (spec.name() != "user_input") return;
    Signature::Input input{name_of(spec["arg"]), declared, symbol_of(declared) == kNoSymbol};
    if (declared.is<Tensor>()) {
      for (const Json& size : graph_json_["tensor_values"][input.name]["sizes"].items())
        input.sizes.push_back(read_size(size));
      check(std::ssize(input.sizes) == declared.get<Tensor>().dim(),
            "the signature's input '{}' is not the graph's", input.name);
    } else if (!input.is_constant) {
      // A number of the kind "as_sym_int" is described in the table "sym_int_values".
      const std::string_view kind = spec["arg"].choice().name().substr(std::string_view("as_").size());
      input.sizes.push_back(read_size(graph_json_[format("{}_values", kind)][input.name]));
    }
    if (!input.is_constant) {
      by_input_name_[input.name] = declared;
      graph_.inputs.push_back(declared);
    }
    out_.signature.inputs.push_back(std::move(input));
  }

  // A functional graph returns the new values of what it mutates. They become writes at its end.
  void read_outputs() {
    const std::vector<Json> specs = module_["signature"]["output_specs"].items();
    const Aliases aliases(graph_);
    Values declared = std::exchange(graph_.outputs, {});
    check(specs.size() == declared.size(), "the signature does not match the graph's outputs");
    Values targets(specs.size());
    std::set<Symbol> overwritten;
    for (size_t i = 0; i < specs.size(); ++i) {
      const Json spec = specs[i].choice();
      if (!spec.name().ends_with("_mutation")) continue;
      const std::string_view kind = spec.name().substr(0, spec.name().rfind('_'));
      const auto& named = kind == "user_input" ? by_input_name_ : by_weight_name_;
      const auto target = named.find(std::string(spec[format("{}_name", kind)].string()));
      check(target != named.end(), "a mutation's target is not an input");
      targets[i] = target->second;
      overwritten.insert(aliases.group(symbol_of(targets[i])));
    }
    for (size_t i = 0; i < specs.size(); ++i) {
      // A result that is a view of a mutated input must be copied before that input is overwritten.
      if (declared[i].is<Tensor>() && overwritten.contains(aliases.group(symbol_of(declared[i]))))
        declared[i] = emit(op_clone::op, {{"", declared[i]}});
    }
    for (size_t i = 0; i < specs.size(); ++i) {
      const Json spec = specs[i].choice();
      // The model can only have written a parameter under no_grad.
      if (spec.name() == "parameter_mutation") targets[i] = emit(op_detach::op, {{"", targets[i]}});
      if (!targets[i].is_none()) emit(op_copy_::op, {{"", targets[i]}, {"", declared[i]}});
      if (!targets[i].is_none() || spec.name() == "token") continue;
      check(spec.name() == "user_output", "an output of kind '{}' is not supported", spec.name());
      const std::string name = name_of(spec["arg"]);
      const bool has_dynamic_sizes =
          declared[i].is<Tensor>() && declared[i].get<Tensor>().impl_().dynamic_dims != 0;
      out_.signature.output_names.push_back(name);
      out_.signature.output_sizes.push_back(has_dynamic_sizes ? size_formulas(name)
                                                              : std::vector<std::string>());
      graph_.outputs.push_back(declared[i]);
    }
  }

  // Returns SymPy's text for each size of a tensor, or an empty string where the size is fixed.
  std::vector<std::string> size_formulas(const std::string& tensor) const {
    std::vector<std::string> formulas;
    const std::optional<Json> recorded = graph_json_["tensor_values"].find(tensor);
    for (const Json& size : recorded ? (*recorded)["sizes"].items() : std::vector<Json>()) {
      const std::optional<Json> formula = size.find("as_expr");
      formulas.emplace_back(formula ? (*formula)["expr_str"].string() : "");
    }
    return formulas;
  }

  // Appends a node whose result has the shape and dtype of its first argument.
  Tensor emit(const Op& op, std::initializer_list<Argument> arguments) {
    const auto& like = arguments.begin()->value.get<Tensor>();
    graph_.nodes.push_back(
        {&op, bind_arguments(op, arguments), {graph_.add_tensor(like, like.impl_().dynamic_dims)}});
    return graph_.nodes.back().result();
  }

  Json module_;
  Json graph_json_;
  Exported& out_;
  Graph& graph_;
  // The graph's inputs, by the names that a mutation gives its target.
  std::map<std::string, Value> by_weight_name_;
  std::map<std::string, Value> by_input_name_;
};

void read_conditions(const Json& root, Exported& out) {
  for (const Json& range : root["range_constraints"].members()) {
    const auto limit = [&](const char* key) {
      const std::optional<Json> value = range.find(key);
      return value ? std::optional(value->integer()) : std::nullopt;
    };
    with_error_context(format("range '{}'", range.name()),
                       [&] { out.signature.add_range(range.name(), limit("min_val"), limit("max_val")); });
  }
  const std::optional<Json> guards = root.find("guards_code");
  for (const Json& guard : guards ? guards->items() : std::vector<Json>()) {
    with_error_context(format("inputs cannot be checked against the export's condition {}", guard.string()),
                       [&] { out.signature.add_guard(std::string(guard.string())); });
  }
}

}  // namespace

void read_program(const Json& root, FindWeight find_weight, Exported& out) {
  const int64_t major = root["schema_version"]["major"].integer();
  check(major == 8, "the archive has schema version {}, and Taper reads version 8. {}", major,
        major < 8 ? "Export it again with PyTorch 2.6 or later" : "A newer Taper may read it");
  if (const std::optional<Json> version = root.find("torch_version")) out.torch_version = version->string();
  ModeEvidence evidence;
  evidence.note_program(root);
  ProgramReader(root["graph_module"], out).read(find_weight, evidence);
  read_conditions(root, out);
  infer_modes(evidence, out);
  warn_of_training(out, out.is_training);
}

}  // namespace taper::detail
