// The nodes of a .pt2 file's JSON, as a Graph.
#include <unordered_map>

#include "core/bind.h"
#include "formats/dtypes.h"
#include "formats/pt2.h"
#include "formats/pt2_metadata.h"
#include "op_args.h"

namespace taper::detail {
namespace {

// Stands for the example of a size that depends on data.
constexpr int64_t kUnknownSize = 2;

// A plain number, or the example value of a formula if it has one.
std::optional<Scalar> read_example(const Json& number) {
  const Json choice = number.choice();
  if (choice.name() != "as_expr") return read_literal(choice).get<Scalar>();
  const std::optional<Json> hint = choice.find("hint");
  return hint ? std::optional(read_literal(hint->choice()).get<Scalar>()) : std::nullopt;
}

// Nothing if any of them depends on data.
std::optional<Shape> read_examples(const Json& list) {
  Shape shape;
  for (const Json& item : list.items()) {
    const std::optional<Scalar> example = read_example(item);
    if (!example) return std::nullopt;
    shape.push_back(example->to<int64_t>());
  }
  return shape;
}

// "torch.ops.aten.add.Tensor" as "aten::add.Tensor".
std::string operator_name(std::string_view target) {
  if (!target.starts_with("torch.ops.")) return std::string(target);
  target.remove_prefix(std::string_view("torch.ops.").size());
  if (target.ends_with(".default")) target.remove_suffix(std::string_view(".default").size());
  const size_t dot = std::min(target.find('.'), target.size());
  return format("{}::{}", target.substr(0, dot), target.substr(std::min(dot + 1, target.size())));
}

// One scope of names. Blocks that only switch autocast or gradients are read into the graph around them.
class GraphReader {
 public:
  GraphReader(const Json& json, Graph& graph, Exported& out, std::optional<DType> autocast, int depth)
      : json_(json), graph_(graph), out_(out), autocast_(autocast), depth_(depth) {
    check_limit(Limit::nesting, depth, "graphs are nested more than {} deep");
    for (const char* table : {"tensor_values", "sym_int_values", "sym_bool_values", "sym_float_values"}) {
      const std::optional<Json> found = json.find(table);
      for (const Json& entry : found ? found->members() : std::vector<Json>())
        recorded_.emplace(entry.name(), entry);
    }
  }

  void read_whole(const TensorList& examples) {
    const std::vector<Json> inputs = json_["inputs"].items();
    check(depth_ > 0 || examples.size() == inputs.size(), "the signature does not match the graph's inputs");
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
      about(target, [&] { read_node(node, target); });
    }
    Values outputs;
    for (const Json& output : json_["outputs"].items()) outputs.push_back(value(output));
    return outputs;
  }

  Tensor declare_tensor(const Json& argument, bool pin) {
    const std::string_view name = argument["name"].string();
    const auto meta = recorded_.find(name);
    if (meta == recorded_.end())
      return (scope_[name] = graph_.add_tensor(allocate({{0}, DType::float32}, true), 1))
          .get<Tensor>();  // A token.
    const Tensor example = allocate(read_spec(meta->second), true);
    uint64_t dynamic = 0;
    uint64_t bit = 1;
    for (const Json& size : meta->second["sizes"].items())
      dynamic |= std::exchange(bit, bit << 1) * (size.find("as_expr") ? 1 : 0);
    Tensor result = graph_.add_tensor(example, dynamic);
    graph_.pinned[symbol_of(result)] = pin && read_examples(meta->second["strides"]).has_value();
    scope_[name] = result;
    return result;
  }

  // A new value for an input or a result.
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
    const Scalar unknown = choice.name() == "as_sym_int"    ? Scalar(kUnknownSize)
                           : choice.name() == "as_sym_bool" ? Scalar(true)
                                                            : Scalar(1.0);
    return scope_[name->string()] = graph_.add_number(
               meta == recorded_.end() ? unknown : read_example(meta->second).value_or(unknown));
  }

  const Value& lookup(const Json& name) const {
    const auto found = scope_.find(name.string());
    check(found != scope_.end(), "'{}' is used before it is defined", name.string());
    return found->second;
  }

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

  // A name, a tensor or a literal: what the optional and symbolic unions hold.
  Value element(const Json& item) const {
    const Json choice = item.choice();
    return choice.name() == "as_name"     ? lookup(choice)
           : choice.name() == "as_tensor" ? lookup(choice["name"])
                                          : read_literal(choice);
  }

  // Control flow passes lists of operands, which stand for their elements.
  Values flattened(std::span<const Json> inputs) const {
    Values result;
    for (const Json& input : inputs) {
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

  void add(Node node, const Json& json, std::span<const Json> outputs) {
    const bool fresh =
        node.op && !node.op->has(Tag::may_alias) &&
        std::ranges::none_of(node.op->parameters, [](const Parameter& p) { return p.aliased; });
    if (node.op && node.op->returns == Returns::nothing)  // Whatever the file calls its result, that is None.
      name_all(outputs, Values(outputs.size())), outputs = {};
    for (const Json& output : outputs) {
      Value declared = declare(output, fresh);
      if (!node.op && declared.is<TensorList>())
        node.outputs.insert(node.outputs.end(), declared.get<TensorList>().begin(),
                            declared.get<TensorList>().end());
      else
        node.outputs.push_back(std::move(declared));
    }
    check_node(node);
    if (node.op == &op_detach_::op) node.op = &op_detach::op;  // Later nodes read its result.
    node.is_exact = autocast_ == DType::float32;
    node.autocast = node.is_exact ? std::nullopt : autocast_;
    locator_.locate(node, json);
    graph_.nodes.push_back(std::move(node));
  }

  void add_missing(const std::string& name, std::span<const Json> outputs) {
    out_.operators.insert(name);
    out_.missing_operators.insert(name);
    for (const Json& output : outputs) declare(output, false);
  }

  void read_call(const Json& json, const std::string& name, std::span<const Json> inputs,
                 std::span<const Json> outputs) {
    const Op* op = name.starts_with("taper::") ? nullptr : find_op(name);
    if (!op) return read_gpu_call(json, name, inputs, outputs);
    out_.operators.insert(name);
    std::vector<Argument> arguments;
    for (const Json& input : inputs) arguments.push_back({input["name"].string(), value(input["arg"])});
    add({op, bind_arguments(*op, arguments)}, json, outputs);
  }

  // Decomposing a model on a GPU leaves that device's kernels. Their first result is a common operator's, and
  // the others serve only their own gradients.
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
    // Its causal mask ends at the last key, where the common one begins at the first.
    if (is_flash && node.input("is_causal").as<bool>() && length_of(inputs[0]) != length_of(inputs[1]))
      return add_missing(name, outputs);
    out_.operators.emplace(op.name);
    add(std::move(node), json, outputs.first(1));
  }

  // The last size but one of a tensor argument, as a number or a formula.
  std::string length_of(const Json& input) const {
    const std::vector<Json> sizes =
        json_["tensor_values"][input["arg"]["as_tensor"]["name"].string()]["sizes"].items();
    check(sizes.size() >= 2, "attention needs two dimensions or more");
    const Json size = sizes[sizes.size() - 2].choice();
    return size.is_object() ? std::string(size["expr_str"].string()) : std::to_string(size.integer());
  }

  void read_inline(const Json& block, std::span<const Json> operands, std::span<const Json> outputs,
                   std::optional<DType> autocast, bool with_grad = true) {
    const Json json = block["arg"]["as_graph"]["graph"];
    GraphReader inner(json, graph_, out_, autocast, depth_ + 1);
    Values values = flattened(operands);
    for (Value& operand : values) {
      if (with_grad || !operand.is<Tensor>() || is_integral(operand.get<Tensor>().dtype())) continue;
      const Tensor detached =
          graph_.add_tensor(operand.get<Tensor>(), operand.get<Tensor>().impl_().dynamic_dims);
      graph_.nodes.push_back({&op_detach::op, {std::exchange(operand, detached)}, {detached}});
    }
    inner.name_all(json["inputs"].items(), values);
    name_all(outputs, inner.read_body());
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
      GraphReader(block["arg"]["as_graph"]["graph"], graph, out_, autocast_, depth_ + 1).read_whole({});
    }
    add(std::move(node), json, outputs);
  }

  void read_node(const Json& json, const std::string& target) {
    const std::vector<Json> input_list = json["inputs"].items();
    const std::vector<Json> outputs = json["outputs"].items();
    const std::span<const Json> inputs(input_list);
    const auto is = [&](std::string_view name, size_t count) {
      const bool matches = target == format("higher_order::{}", name);
      check(!matches || inputs.size() >= count, "it needs {} arguments", count);
      return matches;
    };
    const auto count = [&](size_t i) { return std::ssize(flattened(inputs.subspan(i, 1))); };
    if (!target.starts_with("higher_order::")) {
      const bool is_python = target.find("::") == std::string::npos;
      const auto function = find_arithmetic(is_python ? target.substr(target.rfind('.') + 1) : "");
      if (!function) return read_call(json, target, inputs, outputs);
      std::vector<Argument> arguments{{"", static_cast<int64_t>(*function)}};
      for (const Json& input : inputs) arguments.push_back({"", value(input["arg"])});
      check(std::ssize(inputs) == operand_count(*function), "it needs {} arguments",
            operand_count(*function));
      add({&op_arithmetic::op, bind_arguments(op_arithmetic::op, arguments)}, json, outputs);
    } else if (is("wrap_with_set_grad_enabled", 2)) {
      read_inline(inputs[1], inputs.subspan(2), outputs, autocast_, value(inputs[0]["arg"]).as<bool>());
    } else if (is("wrap_with_autocast", 5)) {
      const Value dtype = value(inputs[1]["arg"]);
      const DType by_default =
          value(inputs[0]["arg"]).get<std::string>() == "cpu" ? DType::bfloat16 : DType::float16;
      const DType low = !dtype.is_none()              ? dtype.get<DType>()
                        : autocast_ == DType::float32 ? by_default
                                                      : autocast_.value_or(by_default);
      read_inline(inputs[4], inputs.subspan(5), outputs,
                  value(inputs[2]["arg"]).as<bool>() && is_half(low) ? low : DType::float32);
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
  std::optional<DType> autocast_;  // float32 in a block that turns it off.
  int depth_;
  std::unordered_map<std::string_view, Json> recorded_;
  std::unordered_map<std::string_view, Value> scope_;
};

// torchvision tells export that `nms` keeps at least two boxes, so the graph asserts that. Eager needs none.
// Any such test of the model's own was decided at export, so each one that is left belongs to an assertion.
void allow_few_boxes(Graph& graph) {
  std::vector<bool> is_from_nms(graph.symbol_count());
  for (Node& node : graph.nodes) {
    const auto reads_nms = [&](int i) {
      return symbol_of(node.inputs[i]) != kNoSymbol && is_from_nms[symbol_of(node.inputs[i])];
    };
    if (node.op == &op_nms::op || (node.op == &op_sym_size_int::op && reads_nms(0)))
      for_symbols(node.outputs, [&](Symbol symbol) { is_from_nms[symbol] = true; });
    if (node.op == &op_arithmetic::op &&
        node.inputs[0].as<int64_t>() == static_cast<int64_t>(Arithmetic::ge) && reads_nms(1) &&
        is_constant(node.inputs[2]) && node.inputs[2].as<double>() == 2)
      node.inputs[2] = Scalar(0);
  }
}

}  // namespace

DType read_dtype(const Json& code) {
  const auto* row = std::ranges::find(kDTypeNames, code.integer(), &DTypeNames::pt2);
  check(row != std::end(kDTypeNames), "dtype {} of the archive's numbering is not supported{}",
        code.integer(), code.integer() >= 29 && code.integer() <= 33 ? ": it is a float8 type" : "");
  return row->dtype;
}

Spec read_spec(const Json& meta) {
  check(meta["layout"].integer() == 7, "sparse and other non-strided tensors are not supported");
  Spec spec{{}, read_dtype(meta["dtype"]), read_examples(meta["strides"]).value_or(Shape())};
  for (const Json& size : meta["sizes"].items())
    spec.shape.push_back(read_example(size).value_or(kUnknownSize).to<int64_t>());
  return spec;
}

Value read_literal(const Json& choice) {
  const std::string_view tag = choice.name();
  if (tag == "as_none") return {};
  if (tag == "as_int") return choice.integer();
  if (tag == "as_float") return choice.real();
  if (tag == "as_complex") return Scalar(Complex(choice["real"].real(), choice["imag"].real()));
  if (tag == "as_bool") return choice.boolean();
  if (tag == "as_string") return choice.string();
  if (tag == "as_scalar_type") return read_dtype(choice);
  if (tag == "as_device") return Device();  // Whatever was on a GPU runs here.
  if (tag == "as_layout") {
    check(choice.integer() == 7, "sparse and other non-strided tensors are not supported");
    return Layout::strided;
  }
  if (tag == "as_memory_format") {
    using enum MemoryFormat;
    check(choice.integer() >= 1 && choice.integer() <= 4, "memory format {} is not known", choice.integer());
    return std::array{contiguous_format, channels_last, channels_last_3d,
                      preserve_format}[choice.integer() - 1];
  }
  if (tag == "as_floats") {
    Floats list;
    for (const Json& item : choice.items()) list.push_back(item.real());
    return list;
  }
  check(tag == "as_ints" || tag == "as_bools" || (choice.is_list() && choice.items().empty()),
        "arguments of kind '{}' are not supported", tag);
  Shape list;
  for (const Json& item : choice.items())
    list.push_back(tag == "as_ints" ? item.integer() : item.boolean() ? 1 : 0);
  return list;
}

void read_graph(const Json& graph, const TensorList& inputs, Exported& out) {
  try {
    GraphReader(graph, out.graph, out, std::nullopt, 0).read_whole(inputs);
    allow_few_boxes(out.graph);
  } catch (const Undecided&) {
    fail("a flag that must be a constant depends on the inputs");
  }
}

}  // namespace taper::detail
