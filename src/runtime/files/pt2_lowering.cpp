#include "runtime/files/pt2_lowering.h"

#include <taper/ops.h>

#include "compiler/rewriter.h"
#include "graph/node_builder.h"
#include "graph/pass.h"
#include "runtime/editing.h"
#include "runtime/weight_editing.h"

namespace taper::detail {
namespace {

bool is_rounded_up_division(const Node& node) {
  const auto call = match<nodes::arithmetic>(node);
  return call && call->function.value() == static_cast<int64_t>(Arithmetic::ceildiv);
}

bool is_unknown_to_pytorch(const Node& node) {
  return node.op && node.op->name.starts_with("taper::") &&
         (!calls<nodes::arithmetic>(node) || is_rounded_up_division(node));
}

// Returns the node's results by way of other operators.
Values decomposed(const Node& node) {
  Values results;
  if (!is_rounded_up_division(node)) {
    call_ref(*node.op, node.inputs, results);
    return results;
  }
  const auto apply_to = [](Arithmetic function, const Scalar& a, const Scalar& b = 0) {
    return arithmetic(static_cast<int64_t>(function), a, b);
  };
  const auto call = arguments_of<nodes::arithmetic>(node);
  return {
    apply_to(Arithmetic::neg, apply_to(Arithmetic::floordiv, apply_to(Arithmetic::neg, call.a), call.b))};
}

// PyTorch has the operators of 8-bit weights only after an import of its own.
bool is_quantized(const Node& node) {
  return node.op && !node.op->name.starts_with("aten::") &&
         node.op->name.find("quantize") != std::string_view::npos;
}

void decompose_own_operators(Graph& graph) {
  check(std::ranges::none_of(graph.nodes, is_quantized),
        "the program was quantized, and so has no .pt2 form. Save it as .taper");
  for (bool has_changed = true; has_changed && std::ranges::any_of(graph.nodes, is_unknown_to_pytorch);) {
    has_changed = false;
    Rewriter rewriter(graph);
    rewriter.run([&](Node& node) {
      const bool can_decompose =
          is_unknown_to_pytorch(node) && (node.op->rules->has_ref || is_rounded_up_division(node));
      const bool is_replaced = can_decompose && rewriter.replace(node, [&] { return decomposed(node); });
      has_changed = has_changed || is_replaced;
      return is_replaced;
    });
  }
  for (Node& node : graph.nodes) {
    for (Graph& block : node.blocks) decompose_own_operators(block);
    check(!is_unknown_to_pytorch(node),
          "the program has no .pt2 form, as PyTorch does not have {}. Save it as .taper",
          node.op ? node.op->name : "");
  }
}

// Only for these operators does PyTorch take a number where the schema has a tensor.
bool takes_numbers_as_tensors(const Op& op) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"add", "sub", "subtract", "mul", "multiply", "div", "divide",
                                       "true_divide", "floor_divide", "copy", "to"});
  std::string_view name = op.name.substr(op.name.find("::") + 2);
  name = name.substr(0, name.find('.'));
  if (name.ends_with('_')) name.remove_suffix(1);
  return std::ranges::count(kNames, name) > 0;
}

// Returns the dtype of a tensor of rank 0 that promotes with the node's other arguments as the number does.
DType dtype_for_number(const Node& node, const Tensor& number) {
  DType dtype = number.dtype();
  if (dtype == DType::float64) dtype = DType::float32;
  if (dtype == DType::complex128) dtype = DType::complex64;
  for (const Value& input : node.inputs) {
    for_tensors(input, [&](const Tensor& t) {
      const bool is_double = t.dtype() == DType::float64 || t.dtype() == DType::complex128;
      if (is_double && !is_wrapped(t)) dtype = number.dtype();
    });
  }
  return dtype;
}

void make_tensors_of_numbers(Graph& graph) {
  std::map<Symbol, Value> numbers;
  const auto note_numbers = [&](const Values& values) {
    for (const Value& value : values) {
      if (value.is<Scalar>()) numbers[symbol_of(value)] = value;
    }
  };
  note_numbers(graph.inputs);
  for (Node& node : std::exchange(graph.nodes, {})) {
    for (Graph& block : node.blocks) make_tensors_of_numbers(block);
    const auto convert = [&](Tensor& t) {
      if (!is_wrapped(t)) return;
      const DType dtype = dtype_for_number(node, t);
      const Scalar number = symbol_of(t) == kNoSymbol ? t.item() : numbers.at(symbol_of(t)).get<Scalar>();
      t = append_node(graph, make_node(nodes::scalar_tensor{.s = number, .dtype = dtype}), 0, node.module);
    };
    if (node.op && !takes_numbers_as_tensors(*node.op)) {
      for (Value& input : node.inputs) for_tensors(input, convert);
    }
    note_numbers(node.outputs);
    graph.nodes.push_back(std::move(node));
  }
}

void lift_constants(Exported& model) {
  std::map<std::string, size_t> lifted;  // The index of each constant's weight.
  int64_t count = 0;
  const auto new_name = [&] {
    std::string name;
    do {
      name = format("lifted_tensor_{}", count++);
    } while (std::ranges::count(model.weights, name, &Weight::name) > 0);
    return name;
  };
  for (Graph* graph : graphs_of(model)) {
    const auto lift = [&](Tensor& t) {
      if (symbol_of(t) != kNoSymbol || is_wrapped(t)) return;
      const auto [entry, is_new] = lifted.try_emplace(view_key(t));
      if (is_new) entry->second = add_weight(model, {new_name(), Weight::Kind::constant, t.cpu()});
      t = graph->inputs[entry->second].get<Tensor>();
    };
    for (Node& node : graph->nodes) {
      for (Value& input : node.inputs) for_tensors(input, lift);
    }
    for (Value& output : graph->outputs) for_tensors(output, lift);
  }
}

}  // namespace

void lower_for_pt2(Exported& model) {
  for (Graph* graph : graphs_of(model)) {
    run_pass(*graph, "decompose_own_operators", &decompose_own_operators);
    run_pass(*graph, "make_tensors_of_numbers", &make_tensors_of_numbers);
  }
  lift_constants(model);
}

}  // namespace taper::detail
