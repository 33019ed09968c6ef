#include "graph/graph.h"

#include <algorithm>
#include <utility>

namespace taper::detail {
namespace {

// A meta tensor with the same dtype, shape and strides, and with no symbol.
Tensor without_data(const Tensor& t) {
  Tensor result = make_view(Geometry(t));
  result.impl_().storage = nullptr;
  result.impl_().wrapped_number = is_wrapped(t);
  return result;
}

// Null if the table does not replace the symbol.
const Value* find_replacement(const Values& table, Symbol symbol) {
  if (symbol == kNoSymbol || symbol >= std::ssize(table) || table[symbol].is_none()) return nullptr;
  return &table[symbol];
}

Tensor substitute_tensor(const Tensor& t, const Values& table) {
  const Value* found = find_replacement(table, symbol_of(t));
  if (!found) return t;
  return found->is<Scalar>() ? wrap(found->get<Scalar>()) : found->get<Tensor>();
}

}  // namespace

bool has_schema_results(const Node& node) {
  const Values& results = node.outputs;
  const auto is_tuple_of = [&](size_t count) {
    const auto is_optional_tensor = [](const Value& v) { return v.is<Tensor>() || v.is_none(); };
    return results.size() == count && std::ranges::all_of(results, is_optional_tensor);
  };
  switch (node.op->returns) {
    case Returns::nothing:
      return results.empty();
    case Returns::tensor:
      return results.size() == 1 && results[0].is<Tensor>();
    case Returns::two:
      return is_tuple_of(2);
    case Returns::three:
      return is_tuple_of(3);
    case Returns::four:
      return is_tuple_of(4);
    case Returns::five:
      return is_tuple_of(5);
    case Returns::tensors:
      return results.size() == 1 && results[0].is<TensorList>();
    case Returns::tensor_and_list:
      return results.size() == 2 && results[0].is<Tensor>() && results[1].is<TensorList>();
    case Returns::scalar:
      return results.size() == 1 && results[0].is<Scalar>();
  }
  return false;
}

bool has_expected_blocks(const Node& node) {
  const int64_t input_count = std::ssize(node.inputs);
  const bool is_scan = node.control == Control::scan;
  if (node.control == Control::none || std::ssize(node.blocks) != (is_scan ? 1 : 2)) return false;
  if (node.control == Control::cond) return input_count > 0 && node.carried == 0 && node.scanned == 0;
  if (node.carried < 0 || node.carried > input_count || node.scanned > input_count - node.carried)
    return false;
  if (is_scan ? node.scanned <= 0 : node.scanned != 0) return false;
  const Graph& body = node.blocks.back();
  return std::ssize(body.outputs) >= node.carried && !node.blocks[0].outputs.empty();
}

void check_node(const Node& node) {
  if (!node.op) return check(has_expected_blocks(node), "a loop's body does not match its operands");
  check(has_schema_results(node) && node.control == Control::none && node.blocks.empty(),
        "the results that the file declares are not those of {}", node.op->schema);
}

Tensor Graph::add_tensor(const Tensor& example, uint64_t dynamic_dims) {
  Tensor value = without_data(example);
  value.impl_().symbol = static_cast<Symbol>(symbol_count());
  value.impl_().dynamic_dims = dynamic_dims;
  value.impl_().home = {};
  pinned.push_back(false);
  return value;
}

Scalar Graph::add_number(const Scalar& example) {
  pinned.push_back(false);
  return example.with_id_(static_cast<Symbol>(symbol_count() - 1));
}

SourceInfos source_info_of(const Node& node, std::shared_ptr<const std::string> stack) {
  const std::string_view op = node.op ? node.op->name.substr(0, node.op->name.find('.')) : "control flow";
  const bool has_result = !node.outputs.empty() && node.outputs[0].is<Tensor>();
  const int64_t elements = has_result ? node.result().numel() : 0;
  const bool is_matmul = node.op && (node.op->rules->flops || node.op->has(Tag::autocast_low));
  return single_source({node.module, std::string(op), std::move(stack), elements, is_matmul});
}

bool is_random(const Node& node) {
  if (!node.op || !node.op->has(Tag::random)) return false;
  const auto argument_is = [&](const char* parameter, double value) {
    const int i = node.op->find(parameter);
    return i >= 0 && node.inputs[i].is<Scalar>() &&
           node.inputs[i].get<Scalar>().example_().to<double>() == value;
  };
  if (argument_is("dropout_p", 0)) return false;  // Attention.
  if (node.op->find("train") < 0) return true;
  // Dropout, or a recurrent network, which applies dropout only between its layers.
  return !argument_is("train", 0) && !argument_is("p", 0) && !argument_is("dropout", 0) &&
         !argument_is("num_layers", 1);
}

void on_behalf_of(const Node& node, FunctionRef<void()> body) {
  const auto naming_operator = [&] {
    if (!node.op) return body();
    call_as(node.origin ? *node.origin : *node.op, body);
  };
  if (node.module.empty()) return naming_operator();
  with_error_context(node.module, naming_operator);
}

Symbol symbol_of(const Value& value) {
  if (value.is<Tensor>()) return symbol_of(value.get<Tensor>());
  return value.is<Scalar>() ? value.get<Scalar>().id_() : kNoSymbol;
}

void for_symbols(const Value& value, FunctionRef<void(Symbol)> body) {
  const auto visit = [&](Symbol symbol) {
    if (symbol != kNoSymbol) body(symbol);
  };
  for_tensors(value, [&](const Tensor& t) { visit(symbol_of(t)); });
  if (value.is<Scalar>()) visit(value.get<Scalar>().id_());
  if (!value.is<SizeList>()) return;
  for (const Size size : value.get<SizeList>()) visit(size.id_());
}

void for_symbols(const Values& values, FunctionRef<void(Symbol)> body) {
  for (const Value& value : values) for_symbols(value, body);
}

bool is_constant(const Value& value) {
  bool constant = true;
  for_symbols(value, [&](Symbol) { constant = false; });
  return constant;
}

bool varies(const Value& value) {
  bool found = !value.is<Tensor>() && !value.is<TensorList>() && !is_constant(value);
  for_tensors(value, [&](const Tensor& t) { found = found || t.impl_().dynamic_dims != 0; });
  return found;
}

Value substitute(const Value& value, const Values& table) {
  if (value.is<Tensor>()) return substitute_tensor(value.get<Tensor>(), table);
  if (value.is<Scalar>()) {
    const Value* found = find_replacement(table, value.get<Scalar>().id_());
    return found ? found->get<Scalar>() : value.get<Scalar>();
  }
  Value result = value;
  for_tensors(result, [&](Tensor& t) { t = substitute_tensor(t, table); });
  if (!result.is<SizeList>()) return result;
  for (Size& size : result.get<SizeList>()) {
    if (const Value* found = find_replacement(table, size.id_())) size = found->as<Size>();
  }
  return result;
}

void substitute_all(Values& values, const Values& table) {
  for (Value& value : values) {
    if (!is_constant(value)) value = substitute(value, table);
  }
}

void set_device_arguments(Graph& graph, Device device) {
  for (Node& node : graph.nodes) {
    for (Value& input : node.inputs) {
      if (input.is<Device>() && !input.get<Device>().is_meta()) input = device;
    }
    for (Graph& block : node.blocks) set_device_arguments(block, device);
  }
}

Value example_of(const Value& value) {
  if (value.is<Scalar>()) return value.get<Scalar>().example_();
  if (value.is<SizeList>()) return examples(value.get<SizeList>());
  Value result = value;
  for_tensors(result, [](Tensor& t) { t = without_data(t); });
  return result;
}

Values examples_of(std::span<const Value> values) {
  Values examples;
  examples.reserve(values.size());
  for (const Value& value : values) examples.push_back(example_of(value));
  return examples;
}

}  // namespace taper::detail
