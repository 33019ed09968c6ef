// Reads the nodes of a .pt2 file's JSON into a Graph.
#include <unordered_map>

#include "base/optional_parts.h"
#include "core/dispatch/bind.h"
#include "formats/pt2/amendments.h"
#include "formats/pt2/json_readers.h"
#include "formats/pt2/metadata.h"
#include "formats/pt2/modes.h"
#include "formats/pt2/module_records.h"
#include "formats/pt2/print_calls.h"
#include "op_args.h"
#include "transforms/exported.h"

namespace taper::detail {
namespace {

// Turns "torch.ops.aten.add.Tensor" into "aten::add.Tensor".
std::string operator_name(std::string_view target) {
  if (!target.starts_with("torch.ops.")) return std::string(target);
  target.remove_prefix(std::string_view("torch.ops.").size());
  if (target.ends_with(".default")) target.remove_suffix(std::string_view(".default").size());
  const size_t dot = std::min(target.find('.'), target.size());
  return format("{}::{}", target.substr(0, dot), target.substr(std::min(dot + 1, target.size())));
}

// Whether the node returns its first argument itself, as an in-place operator or a `to` that changes nothing
// does.
bool returns_its_argument(const Node& node) {
  if (!node.op || node.outputs.size() != 1 || !node.outputs[0].is<Tensor>() || !node.inputs[0].is<Tensor>())
    return false;
  if (node.op->parameters[0].written) return true;
  const int copy = node.op->find("copy");
  return node.op->name.starts_with("aten::to.") && copy >= 0 && !node.inputs[copy].as<bool>() &&
         node.input("memory_format").is_none() &&
         node.result().dtype() == node.inputs[0].get<Tensor>().dtype();
}

// The settings of the autocast and no_grad blocks that a node stands in.
struct BlockSettings {
  std::optional<DType> autocast;  // float32 in a block that turns it off.
  bool with_grad = true;
  int depth = 0;

  BlockSettings deeper() const { return {autocast, with_grad, depth + 1}; }
};

// Reads one graph of the JSON, which is one scope of names. A block that is not control flow, such as an
// autocast block, is inlined: a second reader adds its nodes to the same Graph.
class GraphReader {
 public:
  GraphReader(const Json& json, Graph& graph, Exported& out, ModeEvidence& evidence,
              ModuleRecordReader& modules, const BlockSettings& around)
      : json_(json), graph_(graph), out_(out), evidence_(evidence), modules_(modules), around_(around) {
    check_limit(Limit::nesting, around.depth, "graphs are nested more than {} deep");
    for (const char* table : {"tensor_values", "sym_int_values", "sym_bool_values", "sym_float_values"}) {
      const std::optional<Json> found = json.find(table);
      for (const Json& entry : found ? found->members() : std::vector<Json>())
        recorded_.emplace(entry.name(), entry);
    }
  }

  // Reads the inputs, nodes and outputs. `examples` has a tensor for each input that is a weight.
  void read_whole(const TensorList& examples) {
    const std::vector<Json> inputs = json_["inputs"].items();
    check(around_.depth > 0 || examples.size() == inputs.size(),
          "the signature does not match the graph's inputs");
    for (size_t i = 0; i < inputs.size(); ++i) {
      Value input = declare(inputs[i], true);
      if (i < examples.size() && examples[i].defined()) {
        const auto& declared = input.get<Tensor>();
        check(declared.shape() == examples[i].shape() && declared.dtype() == examples[i].dtype(),
              "a weight is {} of shape {}, but the graph expects {} of shape {}", examples[i].dtype(),
              examples[i].shape(), declared.dtype(), declared.shape());
        declared.impl_().strides = examples[i].strides();
      }
      graph_.inputs.push_back(std::move(input));
    }
    graph_.outputs = read_body();
  }

 private:
  Values read_body() {
    for (const Json& node : json_["nodes"].items()) {
      const std::string target = operator_name(node["target"].string());
      with_error_context(target, [&] { read_node(node, target); });
    }
    Values outputs;
    for (const Json& output : json_["outputs"].items()) outputs.push_back(value(output));
    return outputs;
  }

  // With `pin`, a run must give the tensor the memory order that the archive records.
  Tensor declare_tensor(const Json& argument, bool pin) {
    const std::string_view name = argument["name"].string();
    const auto meta = recorded_.find(name);
    if (meta == recorded_.end()) {  // An effect token has no description.
      Tensor token = graph_.add_tensor(allocate({{0}, DType::float32}, true), 1);
      scope_[name] = token;
      return token;
    }
    const Tensor example = allocate(read_spec(meta->second), true);
    uint64_t dynamic = 0;  // It has a bit for each symbolic size.
    uint64_t bit = 1;
    for (const Json& size : meta->second["sizes"].items()) {
      if (size.find("as_expr")) dynamic |= bit;
      bit <<= 1;
    }
    Tensor result = graph_.add_tensor(example, dynamic);
    graph_.pinned[symbol_of(result)] = pin && read_examples(meta->second["strides"]).has_value();
    scope_[name] = result;
    return result;
  }

  // Defines a value of the graph for an input or a node's result.
  Value declare(const Json& argument, bool pin) {
    const Json choice = argument.choice();
    if (choice.name() == "as_tensor") return declare_tensor(choice, pin);
    if (choice.name() == "as_tensors") {
      TensorList list;
      for (const Json& item : choice.items()) list.push_back(declare_tensor(item, pin));
      return list;
    }
    const std::optional<Json> name =
        choice.name().starts_with("as_sym_") ? choice.find("as_name") : std::nullopt;
    if (!name) {
      const Value literal = value(argument);
      return is_constant(literal) ? literal : Value();  // A value is defined only once.
    }
    const auto meta = recorded_.find(name->string());
    // A number that depends on data has no example, so it is given one of its type.
    Scalar example = 1.0;
    if (choice.name() == "as_sym_int") example = kUnknownSize;
    if (choice.name() == "as_sym_bool") example = true;
    if (meta != recorded_.end()) example = read_example(meta->second).value_or(example);
    Value number = graph_.add_number(example);
    scope_[name->string()] = number;
    return number;
  }

  const Value& lookup(const Json& name) const {
    const auto found = scope_.find(name.string());
    check(found != scope_.end(), "'{}' is used before it is defined", name.string());
    return found->second;
  }

  // Reads an argument: a literal, a value that is already defined, or a list of either.
  Value value(const Json& argument) const {
    const Json choice = argument.choice();
    const std::string_view tag = choice.name();
    if (tag == "as_name") return lookup(choice);
    if (tag == "as_tensor") return lookup(choice["name"]);
    if (tag == "as_optional_tensor" || tag == "as_sym_int" || tag == "as_sym_bool" || tag == "as_sym_float")
      return element(choice);
    if (tag == "as_tensors" || tag == "as_optional_tensors") {
      TensorList list;
      for (const Json& item : choice.items())
        list.push_back(tag == "as_tensors" ? lookup(item["name"]).get<Tensor>() : element(item).as<Tensor>());
      return list;
    }
    if (tag == "as_sym_ints" || tag == "as_sym_bools") {
      SizeList list;
      for (const Json& item : choice.items()) list.push_back(element(item).as<Size>());
      return list;
    }
    if (tag != "as_sym_floats") return read_literal(choice);
    Floats list;
    for (const Json& item : choice.items()) {
      check(is_constant(element(item)), "a list of floats that depend on the inputs is not supported");
      list.push_back(element(item).as<double>());
    }
    return list;
  }

  // Reads an operand of arithmetic on sizes. A true division may have an integer of over 64 bits, which is
  // read as a float, as the division would convert it anyway.
  Value operand(Arithmetic function, const Json& argument) const {
    const Json choice = argument.choice();
    const bool is_huge = choice.name() == "as_int" && !choice.is_integer();
    return is_huge && function == Arithmetic::truediv ? Value(choice.real()) : value(argument);
  }

  // Reads what the optional and symbolic unions hold: a name, a tensor or a literal.
  Value element(const Json& item) const {
    const Json choice = item.choice();
    if (choice.name() == "as_name") return lookup(choice);
    if (choice.name() == "as_tensor") return lookup(choice["name"]);
    return read_literal(choice);
  }

  // Reads the operands of control flow, with each list replaced by its elements.
  Values flattened(std::span<const Json> inputs) const {
    Values result;
    for (const Json& input : inputs) {
      // A list with any tensor in it is tagged "as_tensors", though some of its names may be sizes.
      if (const std::optional<Json> list = input["arg"].find("as_tensors")) {
        for (const Json& item : list->items()) result.push_back(lookup(item["name"]));
        continue;
      }
      const Value v = value(input["arg"]);
      if (v.is<TensorList>())
        result.insert(result.end(), v.get<TensorList>().begin(), v.get<TensorList>().end());
      else if (v.is<SizeList>())
        result.insert(result.end(), v.get<SizeList>().begin(), v.get<SizeList>().end());
      else
        result.push_back(v);
    }
    return result;
  }

  // Declares the node's results, adds what its metadata and the blocks around it say, and appends it to the
  // graph.
  void add(Node node, const Json& json, std::span<const Json> outputs) {
    const bool has_own_memory =
        node.op && !node.op->has(Tag::may_alias) &&
        std::ranges::none_of(node.op->parameters, [](const Parameter& p) { return p.aliased; });
    if (node.op && node.op->returns == Returns::nothing)  // Whatever the file calls its result, that is None.
    {
      name_all(outputs, Values(outputs.size()));
      outputs = {};
    }
    for (const Json& output : outputs) {
      Value declared = declare(output, has_own_memory);
      if (!node.op && declared.is<TensorList>())
        node.outputs.insert(node.outputs.end(), declared.get<TensorList>().begin(),
                            declared.get<TensorList>().end());
      else
        node.outputs.push_back(std::move(declared));
    }
    check_node(node);
    const std::string_view function = metadata_of(json, "torch_fn");
    if (node.op == &op_detach_::op) node.op = &op_detach::op;  // Later nodes read its result.
    // run_decompositions() makes an alias of a detach, which would let gradients through.
    if (node.op == &op_alias::op && function.ends_with(".detach")) node.op = &op_detach::op;
    node.is_exact = around_.autocast == DType::float32;
    node.autocast = node.is_exact ? std::nullopt : around_.autocast;
    modules_.locate(node, metadata_of(json, "nn_module_stack"));
    locator_.locate(node, json);
    evidence_.note_node(node,
                        {function, metadata_of(json, "stack_trace"), metadata_of(json, "nn_module_stack")});
    if (!around_.with_grad) hide_from_autograd(node, outputs);
    graph_.nodes.push_back(std::move(node));
  }

  // Gives a node in a no_grad block detached arguments. It then reads and writes their elements, but passes
  // no gradient and leaves their autograd histories as they are.
  void hide_from_autograd(Node& node, std::span<const Json> outputs) {
    const bool keeps_identity = returns_its_argument(node);
    if (keeps_identity) name_all(outputs, {node.inputs[0]});
    if (node.op && node.op->has(Tag::changes_shape)) return;  // Reshaping a detached alias would do nothing.
    for (Value& input : node.inputs) {
      for_tensors(input, [&](Tensor& t) {
        if (symbol_of(t) == kNoSymbol || is_wrapped(t) || is_integral(t.dtype()) ||
            without_history_.contains(symbol_of(t)))
          return;
        Node detaching{&op_detach::op, {t}, {graph_.add_tensor(t, t.impl_().dynamic_dims)}};
        detaching.module = node.module;
        detaching.call = node.call;
        t = detaching.result();
        graph_.nodes.push_back(std::move(detaching));
      });
    }
    for_symbols(node.outputs, [&](Symbol symbol) { without_history_.insert(symbol); });
  }

  // Records an operator that Taper lacks. Its results are still declared, so that reading can go on to find
  // all missing operators.
  void add_missing(const std::string& name, std::span<const Json> outputs) {
    out_.operators.insert(name);
    out_.missing_operators.insert(name);
    for (const Json& output : outputs) declare(output, false);
  }

  void read_call(const Json& json, const std::string& name, std::span<const Json> inputs,
                 std::span<const Json> outputs) {
    if (name == "aten::_print" || name == "higher_order::print") return read_print(json, name, inputs);
    const Op* op = name.starts_with("taper::") ? nullptr : find_op(name);
    if (op) out_.operators.insert(name);
    if constexpr (kHasTraining) op = op ? op : find_transform_marker(name);
    if (!op) return read_gpu_call(json, name, inputs, outputs);
    std::vector<Argument> arguments;
    for (const Json& input : inputs) arguments.push_back({input["name"].string(), value(input["arg"])});
    add({op, bind_arguments(*op, arguments)}, json, outputs);
  }

  void read_print(const Json& json, const std::string& name, std::span<const Json> inputs) {
    check(!inputs.empty(), "it needs a text");
    const std::string text = value(inputs[0]["arg"]).get<std::string>();
    if (name == "aten::_print") return add(print_node(text + "\n"), json, {});
    std::vector<Argument> arguments;
    for (const Json& input : inputs.subspan(1))
      arguments.push_back({input["name"].string(), value(input["arg"])});
    for (Node& node : print_nodes(text, arguments)) add(std::move(node), json, {});
  }

  // run_decompositions() on a GPU leaves operators that are specific to that device. Each is read as the
  // common operator that gives its first result. The other results serve only its backward pass.
  void read_gpu_call(const Json& json, const std::string& name, std::span<const Json> inputs,
                     std::span<const Json> outputs) {
    const bool is_flash = name == "aten::_scaled_dot_product_flash_attention";
    const bool is_attention = is_flash || name == "aten::_scaled_dot_product_efficient_attention" ||
                              name == "aten::_scaled_dot_product_cudnn_attention";
    if ((!is_attention && name != "aten::_fused_rms_norm") || outputs.empty())
      return add_missing(name, outputs);
    const Op& op = is_attention ? op_scaled_dot_product_attention::op : op_rms_norm::op;
    std::vector<Argument> arguments;
    for (const Json& input : inputs) {
      const std::string_view own = input["name"].string();
      const std::string_view common = own == "attn_bias" ? "attn_mask" : own;
      if (op.find(common) >= 0) arguments.push_back({common, value(input["arg"])});
    }
    if (is_attention) arguments.push_back({"enable_gqa", true});
    Node node{&op, bind_arguments(op, arguments)};
    // Flash attention aligns its causal mask with the last key, and the common operator with the first. The
    // two agree only where there are as many queries as keys.
    if (is_flash && node.input("is_causal").as<bool>() && length_of(inputs[0]) != length_of(inputs[1]))
      return add_missing(name, outputs);
    out_.operators.emplace(op.name);
    add(std::move(node), json, outputs.first(1));
  }

  // Returns the sequence length of an argument of attention, as the text of a number or an expression.
  std::string length_of(const Json& input) const {
    const std::vector<Json> sizes =
        json_["tensor_values"][input["arg"]["as_tensor"]["name"].string()]["sizes"].items();
    check(sizes.size() >= 2, "attention needs two dimensions or more");
    const Json size = sizes[sizes.size() - 2].choice();
    return size.is_object() ? std::string(size["expr_str"].string()) : std::to_string(size.integer());
  }

  // Reads a block's nodes into this graph, with `operands` as the block's inputs.
  void read_inline(const Json& block, std::span<const Json> operands, std::span<const Json> outputs,
                   const BlockSettings& around) {
    const Json json = block["arg"]["as_graph"]["graph"];
    GraphReader inner(json, graph_, out_, evidence_, modules_, around.deeper());
    inner.name_all(json["inputs"].items(), flattened(operands));
    name_all(outputs, inner.read_body());
  }

  // The inputs are the device's type, the dtype, whether it is enabled, the cache's flag, the block and
  // operands.
  void read_autocast(std::span<const Json> inputs, std::span<const Json> outputs) {
    const std::string device = value(inputs[0]["arg"]).get<std::string>();
    const std::vector<Json> tensors = inputs[4]["arg"]["as_graph"]["graph"]["tensor_values"].members();
    const bool applies = std::ranges::any_of(
        tensors, [&](const Json& meta) { return meta["device"]["type"].string() == device; });
    const Value dtype = value(inputs[1]["arg"]);
    const DType by_default = device == "cpu" ? DType::bfloat16 : DType::float16;
    const DType inherited =
        around_.autocast == DType::float32 ? by_default : around_.autocast.value_or(by_default);
    const DType low = dtype.is_none() ? inherited : dtype.get<DType>();
    const bool is_on = value(inputs[2]["arg"]).as<bool>() && is_half(low);
    // A block for another device does nothing. But one that turns autocast off still guards its nodes from
    // the caller's autocast, as the program may come to run on that device.
    BlockSettings around = around_;
    if (applies || (!is_on && !around_.autocast)) around.autocast = is_on ? low : DType::float32;
    read_inline(inputs[4], inputs.subspan(5), outputs, around);
  }

  // Gives existing values the names that `arguments` declare.
  void name_all(std::span<const Json> arguments, const Values& values) {
    size_t next = 0;
    const auto name = [&](const std::optional<Json>& label) {
      if (!label) return;
      check(next < values.size(), "a block's inputs or results do not match its call");
      scope_[label->string()] = values[next];
    };
    for (const Json& argument : arguments) {
      const Json choice = argument.choice();
      for (const Json& item : choice.name() == "as_tensors" ? choice.items() : std::vector{choice}) {
        if (item.is_object()) name(item.find(item.name().starts_with("as_tensor") ? "name" : "as_name"));
        ++next;
      }
    }
  }

  void read_control(const Json& json, Node node, std::span<const Json> blocks,
                    std::span<const Json> outputs) {
    for (const Json& block : blocks) {
      Graph& graph = node.blocks.emplace_back();
      // A block has symbols of its own. Under no_grad, the node's operands are what is detached.
      const Scoped own_symbols(evidence_.with_lost_gradient, std::vector<Symbol>());
      const BlockSettings around{around_.autocast, true, around_.depth + 1};
      GraphReader(block["arg"]["as_graph"]["graph"], graph, out_, evidence_, modules_, around).read_whole({});
    }
    add(std::move(node), json, outputs);
  }

  // Reads a call of Python's arithmetic on sizes, such as operator.add.
  void read_arithmetic(const Json& json, Arithmetic function, std::span<const Json> inputs,
                       std::span<const Json> outputs) {
    if (function == Arithmetic::round && inputs.size() == 2) function = Arithmetic::round_decimal;
    std::vector<Argument> arguments{{"", static_cast<int64_t>(function)}};
    for (const Json& input : inputs) arguments.push_back({"", operand(function, input["arg"])});
    check(std::ssize(inputs) == operand_count(function), "it needs {} arguments", operand_count(function));
    add({&op_arithmetic::op, bind_arguments(op_arithmetic::op, arguments)}, json, outputs);
  }

  void read_node(const Json& json, const std::string& target) {
    const std::vector<Json> inputs = json["inputs"].items();
    const std::vector<Json> outputs = json["outputs"].items();
    if (target.starts_with("higher_order::") && target != "higher_order::print")
      return read_higher_order(json, target, inputs, outputs);
    const bool is_python = target.find("::") == std::string::npos;
    if (const auto function = find_arithmetic(is_python ? target.substr(target.rfind('.') + 1) : ""))
      return read_arithmetic(json, *function, inputs, outputs);
    read_call(json, target, inputs, outputs);
  }

  // A higher-order operator takes graphs or other operators among its arguments.
  void read_higher_order(const Json& json, const std::string& target, std::span<const Json> inputs,
                         std::span<const Json> outputs) {
    const auto is = [&](std::string_view name, size_t min_inputs) {
      const bool matches = target == format("higher_order::{}", name);
      check(!matches || inputs.size() >= min_inputs, "it needs {} arguments", min_inputs);
      return matches;
    };
    // Returns how many operands the list at that position stands for.
    const auto count = [&](size_t i) { return std::ssize(flattened(inputs.subspan(i, 1))); };
    if (is("wrap_with_set_grad_enabled", 2)) {
      BlockSettings around = around_;
      around.with_grad = value(inputs[0]["arg"]).as<bool>();
      read_inline(inputs[1], inputs.subspan(2), outputs, around);
    } else if (is("wrap_with_autocast", 5)) {
      read_autocast(inputs, outputs);
    } else if (is("invoke_subgraph", 2)) {
      read_inline(inputs[0], inputs.subspan(2), outputs, around_);
    } else if (is("hints_wrapper", 2)) {
      read_inline(inputs[0], inputs.subspan(1, 1), outputs, around_);
    } else if (is("cond", 4)) {
      Values operands = flattened(inputs.subspan(3));
      operands.insert(operands.begin(), value(inputs[0]["arg"]));
      read_control(json, {.inputs = operands, .control = Control::cond}, inputs.subspan(1, 2), outputs);
    } else if (is("while_loop", 4)) {
      read_control(
          json,
          {.inputs = flattened(inputs.subspan(2, 2)), .control = Control::while_loop, .carried = count(2)},
          inputs.first(2), outputs);
    } else if (is("scan", 4)) {
      // PyTorch 2.6 puts a dimension and a direction before the extra operands.
      const bool is_old = inputs.size() == 6;
      check(!is_old || value(inputs[3]["arg"]).as<int64_t>() == 0,
            "a scan along another dimension than 0 is not supported");
      read_control(json,
                   {.inputs = flattened(std::array{inputs[1], inputs[2], inputs[is_old ? 5 : 3]}),
                    .control = Control::scan,
                    .carried = count(1),
                    .scanned = count(2),
                    .reversed = is_old && value(inputs[4]["arg"]).as<bool>()},
                   inputs.first(1), outputs);
    } else if (is("map_impl", 3)) {
      read_control(json,
                   {.inputs = flattened(inputs.subspan(1, 2)), .control = Control::scan, .scanned = count(1)},
                   inputs.first(1), outputs);
    } else if (is("with_effects", 2) && !outputs.empty()) {  // Nodes run in order anyway, so a token is None.
      name_all(std::span(outputs).first(1), {Value()});
      read_call(json, operator_name(inputs[1]["arg"]["as_operator"].string()), inputs.subspan(2),
                std::span(outputs).subspan(1));
    } else {  // What auto_functionalized wraps is a custom operator.
      const std::optional<Json> wrapped =
          inputs.empty() ? std::nullopt : inputs[0]["arg"].find("as_operator");
      const std::string name = wrapped ? operator_name(wrapped->string()) : target;
      add_missing(find_op(name) ? name + " as run_decompositions() wraps it" : name, outputs);
    }
  }

  Json json_;
  Graph& graph_;
  NodeLocator locator_;
  Exported& out_;
  ModeEvidence& evidence_;
  ModuleRecordReader& modules_;
  BlockSettings around_;
  std::set<Symbol> without_history_;                     // Results under no_grad, which need no detach.
  std::unordered_map<std::string_view, Json> recorded_;  // The archive's description of each value, by name.
  std::unordered_map<std::string_view, Value> scope_;    // The values that are defined so far, by name.
};

}  // namespace

void read_graph(const Json& module, const TensorList& inputs, ModeEvidence& evidence, Exported& out) {
  try {
    ModuleRecordReader modules(module, out);
    GraphReader(module["graph"], out.graph, out, evidence, modules, {}).read_whole(inputs);
    if constexpr (kHasTraining) {
      if (out.missing_operators.empty()) lower_transforms(out.graph, out.operators);
    }
    if (clear_empty_tensors(out.graph)) out.operators.emplace(op_zero_::op.name);
    check_conjugates(out.graph);
    allow_few_boxes(out.graph);
  } catch (const Undecided&) {
    fail("a flag that must be a constant depends on the inputs");
  }
}

}  // namespace taper::detail
