#include "graph/graph.h"

namespace taper::detail {
namespace {

Tensor without_data(const Tensor& t) {
  Tensor result = make_view(Geometry(t));
  result.impl_().storage = nullptr;
  result.impl_().wrapped_number = is_wrapped(t);
  return result;
}

const Value* entry(const Values& table, Symbol symbol) {
  return symbol == kNoSymbol || symbol >= std::ssize(table) || table[symbol].is_none() ? nullptr
                                                                                       : &table[symbol];
}

Tensor substitute_tensor(const Tensor& t, const Values& table) {
  const Value* found = entry(table, symbol_of(t));
  return !found ? t : found->is<Scalar>() ? wrap(found->get<Scalar>()) : found->get<Tensor>();
}

// Passes take a node's results to be what its schema says.
bool has_its_results(const Node& node) {
  // In the order of Returns. An optional tensor may be None.
  constexpr std::array<std::string_view, 9> kKinds{"", "T", "tt", "ttt", "tttt", "ttttt", "L", "TL", "S"};
  return std::ranges::equal(kKinds[static_cast<size_t>(node.op->returns)], node.outputs,
                            [](char kind, const Value& v) {
                              return kind == 'L'   ? v.is<TensorList>()
                                     : kind == 'S' ? v.is<Scalar>()
                                                   : v.is<Tensor>() || (kind == 't' && v.is_none());
                            });
}

bool has_its_blocks(const Node& node) {
  const auto count = std::ssize(node.inputs);
  if (node.control == Control::none || std::ssize(node.blocks) != (node.control == Control::scan ? 1 : 2))
    return false;
  if (node.control == Control::cond) return count > 0 && node.carried == 0 && node.scanned == 0;
  return node.carried >= 0 && node.carried <= count && node.scanned <= count - node.carried &&
         (node.control == Control::scan ? node.scanned > 0 : node.scanned == 0) &&
         std::ssize(node.blocks.back().outputs) >= node.carried && !node.blocks[0].outputs.empty();
}

}  // namespace

void check_node(const Node& node) {
  if (!node.op) return check(has_its_blocks(node), "a loop's body does not match its operands");
  check(has_its_results(node) && node.control == Control::none && node.blocks.empty(),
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

SourceInfos place_of(const Node& node, std::shared_ptr<const std::string> stack) {
  const std::string_view op = node.op ? node.op->name.substr(0, node.op->name.find('.')) : "control flow";
  const bool has_result = !node.outputs.empty() && node.outputs[0].is<Tensor>();
  return only({node.module, std::string(op), std::move(stack), has_result ? node.result().numel() : 0,
               node.op && (node.op->rules->flops || node.op->has(Tag::autocast_low))});
}

bool is_random(const Node& node) {
  if (!node.op || !node.op->has(Tag::random)) return false;
  const auto is = [&](const char* parameter, double value) {
    const int i = node.op->find(parameter);
    return i >= 0 && node.inputs[i].is<Scalar>() &&
           node.inputs[i].get<Scalar>().example_().to<double>() == value;
  };
  const bool is_dropout = node.op->find("train") >= 0;
  return !is("dropout_p", 0) &&
         !(is_dropout && (is("train", 0) || is("p", 0) || is("dropout", 0) || is("num_layers", 1)));
}

void on_behalf_of(const Node& node, FunctionRef<void()> body) {
  const auto named = [&] { node.op ? call_as(node.origin ? *node.origin : *node.op, body) : body(); };
  node.module.empty() ? named() : about(node.module, named);
}

Symbol symbol_of(const Value& value) {
  return value.is<Tensor>()   ? symbol_of(value.get<Tensor>())
         : value.is<Scalar>() ? value.get<Scalar>().id_()
                              : kNoSymbol;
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
    const Value* found = entry(table, value.get<Scalar>().id_());
    return found ? found->get<Scalar>() : value.get<Scalar>();
  }
  Value result = value;
  for_tensors(result, [&](Tensor& t) { t = substitute_tensor(t, table); });
  if (!result.is<SizeList>()) return result;
  for (Size& size : result.get<SizeList>()) {
    if (const Value* found = entry(table, size.id_())) size = found->as<Size>();
  }
  return result;
}

void substitute_all(Values& values, const Values& table) {
  for (Value& value : values) {
    if (!is_constant(value)) value = substitute(value, table);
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
