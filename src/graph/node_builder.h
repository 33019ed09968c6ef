// Typed access to the arguments of a node. The generator writes a struct `nodes::NAME` for each operator,
// with one member for each argument of its schema and the schema's defaults. The compiler then checks names
// and types, and no pass needs to know an argument's position:
//
//   Node node = make_node(nodes::linear{.input = x, .weight = w});
//   if (std::optional<nodes::linear> linear = match<nodes::linear>(node)) {
//     linear->bias = b;
//     set_call(node, *linear);
//   }
//
// A struct holds copies, so it stays valid when the graph changes. An optional tensor that is None is
// undefined. A number may be a value of the graph: ask is_constant() before value(), which otherwise throws
// Undecided.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <utility>

#include "graph/graph.h"
#include "op_nodes.h"

namespace taper::detail {

// Whether the node calls one of those operators. A null node calls none.
template <class... Calls>
bool calls(const Node* node) {
  return node && ((node->op == &Calls::kOp) || ...);
}
template <class... Calls>
bool calls(const Node& node) {
  return ((node.op == &Calls::kOp) || ...);
}

// Returns the arguments of a node that is known to call that operator.
template <class Call>
Call arguments_of(const Node& node) {
  check(calls<Call>(node), "internal error: the node does not call {}", Call::kOp.name);
  return Call::unbox_(node.inputs.data());
}

// Returns the node's arguments if it calls that operator.
template <class Call>
std::optional<Call> match(const Node* node) {
  if (!calls<Call>(node)) return std::nullopt;
  return arguments_of<Call>(*node);
}
template <class Call>
std::optional<Call> match(const Node& node) {
  return match<Call>(&node);
}

// Gives a node another operator or other arguments. It keeps its results, its source info and its flags.
template <class Call>
void set_call(Node& node, const Call& arguments) {
  node.op = &Call::kOp;
  node.inputs = arguments.box_(BoxArguments());
}

// Returns a node that has no results yet.
template <class Call>
Node make_node(const Call& arguments) {
  Node node;
  set_call(node, arguments);
  return node;
}

// Calls the operator, as its C++ function would, and returns its first result. Unlike that function, it
// passes on numbers that are values of the graph, so that a capture records them.
template <class Call>
Tensor call_with(const Call& arguments) {
  Values results;
  call(Call::kOp, arguments.box_(BoxArguments()), results);
  return results[0].get<Tensor>();
}

// Returns the first argument of an operator's node, which ATen calls `self`. It is what a view is taken of
// and what an in-place operator writes, so a pass that treats all such operators alike needs no other.
inline const Value& self_of(const Node& node) { return node.inputs.front(); }
inline Value& self_of(Node& node) { return node.inputs.front(); }
inline const Tensor& self_tensor(const Node& node) { return self_of(node).get<Tensor>(); }

// Calls the node's operator on another `self`, with its other arguments as they are.
inline Tensor call_on(const Node& node, const Tensor& self) {
  Values arguments = node.inputs;
  arguments.front() = self;
  Values results;
  call(*node.op, arguments, results);
  return results[0].get<Tensor>();
}

// Whether all arguments but `self` are constants.
inline bool has_constant_options(const Node& node) {
  return std::ranges::all_of(std::span(node.inputs).subspan(1), is_constant);
}

template <class... Arguments>
bool are_constant(const Arguments&... arguments) {
  return (is_constant(arguments) && ...);
}

inline bool has_one_tensor_result(const Node& node) {
  return node.outputs.size() == 1 && node.outputs[0].is<Tensor>();
}

}  // namespace taper::detail
