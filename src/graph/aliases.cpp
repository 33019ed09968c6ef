#include "graph/aliases.h"

#include <algorithm>
#include <numeric>

namespace taper::detail {
namespace {

// Leaves out a number in a tensor's place, which has no storage to share.
void for_tensor_symbols(const Value& value, FunctionRef<void(Symbol)> body) {
  for_tensors(value, [&](const Tensor& t) {
    if (symbol_of(t) != kNoSymbol && !is_wrapped(t)) body(symbol_of(t));
  });
}

void mark(std::vector<bool>& flags, const Value& value) {
  for_tensor_symbols(value, [&](Symbol symbol) { flags[symbol] = true; });
}

}  // namespace

void for_written(const Node& node, FunctionRef<void(const Value&)> body) {
  const Op& op = *node.op;
  for (size_t i = 0; i < op.parameters.size(); ++i) {
    if (op.parameters[i].written) body(node.inputs[i]);
  }
  // Batch norm and instance norm write their running statistics, though their schemas do not say so.
  if (!op.has(Tag::updates_statistics)) return;
  const Value& training = node.input(op.find("training") >= 0 ? "training" : "use_input_stats");
  if (is_constant(training) && !training.as<bool>()) return;
  body(node.input("running_mean"));
  body(node.input("running_var"));
}

bool writes(const Node& node) {
  bool found = false;
  if (node.op) for_written(node, [&](const Value&) { found = true; });
  for (const Graph& block : node.blocks) found = found || std::ranges::any_of(block.nodes, writes);
  return found;
}

bool may_alias(const Op& op) { return op.has(Tag::may_alias) || op.parameters[0].aliased; }

Aliases::Aliases(const Graph& graph)
    : parent_(graph.symbol_count()),
      written_(parent_.size()),
      strides_read_(parent_.size()),
      input_(parent_.size()),
      output_(parent_.size()),
      returned_twice_(parent_.size()) {
  std::iota(parent_.begin(), parent_.end(), 0);
  for (const Node& node : graph.nodes) {
    if (node.op)
      add_operator(node);
    else
      add_control_flow(node);
  }
  for (const Value& input : graph.inputs) mark(input_, input);
  for (const Value& output : graph.outputs) mark(output_, output);
  // So far each flag is on a symbol. Move it to the group, and flatten the forest so that group() is fast.
  for (Symbol symbol = 0; symbol < std::ssize(parent_); ++symbol) {
    parent_[symbol] = group(symbol);
    for (std::vector<bool>* flags : {&written_, &strides_read_, &input_, &output_}) {
      if ((*flags)[symbol]) (*flags)[parent_[symbol]] = true;
    }
  }
  writes_inputs_ = std::ranges::any_of(graph.inputs, [&](const Value& input) { return is_written(input); });
  find_returned_twice(graph);
}

void Aliases::add_operator(const Node& node) {
  if (may_alias(*node.op)) merge_groups(node.outputs, node.inputs[0]);
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const Parameter& parameter = node.op->parameters[i];
    const bool is_out_argument = parameter.aliased && parameter.keyword_only;
    if (is_out_argument) merge_groups(node.outputs, node.inputs[i]);
  }
  for_written(node, [&](const Value& target) { mark(written_, target); });
  if (node.op->has(Tag::reads_strides)) mark(strides_read_, node.inputs[0]);
}

void Aliases::find_returned_twice(const Graph& graph) {
  std::vector<Symbol> first_output(parent_.size(), kNoSymbol);
  for (size_t i = 0; i < std::min(graph.visible_outputs, graph.outputs.size()); ++i) {
    for_tensor_symbols(graph.outputs[i], [&](Symbol symbol) {
      Symbol& first = first_output[group(symbol)];
      if (first == kNoSymbol) first = symbol;
      if (first != symbol) returned_twice_[group(symbol)] = true;
    });
  }
}

// This is conservative: what a block does to any of its inputs counts as done to all inputs of the node.
void Aliases::add_control_flow(const Node& node) {
  for (const Graph& block : node.blocks) {
    const Aliases inner(block);
    const auto some_input = [&](bool (Aliases::*question)(const Value&) const) {
      return std::ranges::any_of(block.inputs, [&](const Value& v) { return (inner.*question)(v); });
    };
    const bool written = some_input(&Aliases::is_written);
    const bool strides_read = some_input(&Aliases::has_strides_read);
    const bool returned = some_input(&Aliases::reaches_output);
    for (int64_t i = 0; i < std::ssize(node.inputs); ++i) {
      if (written) mark(written_, node.inputs[i]);
      if (strides_read) mark(strides_read_, node.inputs[i]);
      // A loop that runs no iteration returns the carried values themselves.
      if (returned || i < node.carried) merge_groups(node.outputs, node.inputs[i]);
    }
  }
}

void Aliases::merge_groups(const Values& results, const Value& source) {
  for_tensor_symbols(source, [&](Symbol from) {
    for (const Value& result : results) {
      for_tensor_symbols(result, [&](Symbol to) {
        const auto [low, high] = std::minmax({group(from), group(to)});
        parent_[high] = low;
      });
    }
  });
}

Symbol Aliases::group(Symbol symbol) const {
  while (parent_[symbol] != symbol) symbol = parent_[symbol];
  return symbol;
}

bool Aliases::is_marked(const std::vector<bool>& flags, const Value& value) const {
  bool found = false;
  for_tensor_symbols(
      value, [&](Symbol symbol) { found = found || (symbol < std::ssize(parent_) && flags[group(symbol)]); });
  return found;
}

}  // namespace taper::detail
