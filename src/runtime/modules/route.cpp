#include "runtime/modules/route.h"

#include "graph/aliases.h"

namespace taper::detail {

Route::Route(const ModuleTree& tree, const CallGraph& source, int32_t scope, const Changes& changes)
    : tree_(tree), cut_(cut_graph(source, scope, changes)) {
  const Graph& graph = cut_.graph;
  const size_t weight_count = tree.model.weights.size();
  inputs_.assign(graph.inputs.begin() + static_cast<ptrdiff_t>(weight_count), graph.inputs.end());
  definitions_.resize(graph.symbol_count());
  last_uses_.resize(graph.symbol_count());
  const auto define = [&](const Value& value) { definitions_[symbol_of(value)] = value; };
  for_definitions(graph.inputs, define);
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for_definitions(graph.nodes[i].outputs, define);
    for_symbols(graph.nodes[i].inputs, [&](Symbol symbol) { last_uses_[symbol] = i + 1; });
  }
  for_symbols(graph.outputs, [&](Symbol symbol) { last_uses_[symbol] = graph.nodes.size() + 1; });

  size_t begin = 0;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    if (!is_live_call(node)) continue;
    add_segments(begin, i, begin > 0);
    stages_.push_back({nullptr, &node, source.calls[node.call].occurrence, node.inputs, node.outputs});
    begin = i + 1;
  }
  add_segments(begin, graph.nodes.size(), begin > 0);

  std::set<Symbol> used_later;
  for_symbols(graph.outputs, [&](Symbol symbol) { used_later.insert(symbol); });
  for (auto stage = stages_.rbegin(); stage != stages_.rend(); ++stage) {
    const auto note_use = [&](Symbol symbol) {
      if (used_later.insert(symbol).second) stage->last_uses.push_back(symbol);
    };
    for_symbols(stage->outputs, note_use);
    for_symbols(stage->inputs, note_use);
  }
  for (size_t i = 0; i < weight_count; ++i) {
    is_weight_read_.push_back(last_uses_[symbol_of(graph.inputs[i])] > 0);
    if (used_later.contains(symbol_of(graph.inputs[i]))) passed_weights_.push_back(i);
  }
}

// Returns those nodes as a graph. Its first inputs are the weights whose indices it puts in `weights`.
Graph Route::subgraph(size_t begin, size_t end, std::vector<size_t>& weights) const {
  const Graph& whole = cut_.graph;
  Graph graph;
  graph.pinned = whole.pinned;
  graph.nodes.assign(whole.nodes.begin() + static_cast<ptrdiff_t>(begin),
                     whole.nodes.begin() + static_cast<ptrdiff_t>(end));
  std::set<Symbol> read;
  for (const Node& node : graph.nodes) for_symbols(node.inputs, [&](Symbol symbol) { read.insert(symbol); });
  for (const Node& node : graph.nodes) {
    for_definitions(node.outputs, [&](const Value& output) {
      read.erase(symbol_of(output));
      if (last_uses_[symbol_of(output)] > end) graph.outputs.push_back(output);
    });
  }
  weights.clear();
  for (size_t i = 0; i < tree_.model.weights.size(); ++i) {
    if (read.erase(symbol_of(whole.inputs[i])) == 0) continue;
    weights.push_back(i);
    graph.inputs.push_back(whole.inputs[i]);
  }
  for (const Symbol symbol : read) graph.inputs.push_back(definitions_[symbol]);
  return graph;
}

// A graph that writes to an input which requires grad cannot be differentiated ahead of a run. So the nodes
// that write to a live module's result, such as an in-place ReLU, are parted from those that follow.
void Route::add_segments(size_t begin, size_t end, bool follows_call) {
  if (begin == end) return;
  std::vector<size_t> weights;
  Graph graph = subgraph(begin, end, weights);
  size_t parting = end;
  if (follows_call) {
    const Aliases aliases(graph);
    std::set<Symbol> groups;
    for (size_t i = weights.size(); i < graph.inputs.size(); ++i)
      groups.insert(aliases.group(symbol_of(graph.inputs[i])));
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
      if (!graph.nodes[i].op) continue;
      for_written(graph.nodes[i], [&](const Value& target) {
        for_symbols(target, [&](Symbol symbol) {
          if (groups.contains(aliases.group(symbol))) parting = begin + i + 1;
        });
      });
    }
  }
  if (parting < end) graph = subgraph(begin, parting, weights);
  Stage stage{nullptr};
  stage.inputs.assign(graph.inputs.begin() + std::ssize(weights), graph.inputs.end());
  stage.outputs = graph.outputs;
  stage.segment = std::make_unique<Segment>(std::move(graph), std::move(weights));
  stages_.push_back(std::move(stage));
  add_segments(parting, end, false);
}

Values Route::inputs_for(const std::string& path, TensorList arguments, const Values& numbers) const {
  const Values expected(inputs_.begin(), inputs_.end() - std::ssize(cut_.outer_numbers));
  // The graph has one value for a tensor that was given twice, as in attention(x, x, x).
  for (size_t i = arguments.size(); i-- > 1 && arguments.size() > expected.size();) {
    if (is_same(arguments[i], arguments[i - 1]))
      arguments.erase(arguments.begin() + static_cast<ptrdiff_t>(i));
  }
  if (arguments.size() != expected.size()) {
    std::vector<std::string> examples;
    for (const Value& input : expected)
      examples.push_back(format("{} {}", input.get<Tensor>().dtype(), input.get<Tensor>().shape()));
    fail_type("'{}' takes the {} tensors that it read in the export ({}), but was given {}", path,
              expected.size(), join(examples), arguments.size());
  }
  const TensorList ordered = *match_tensors(expected, std::move(arguments));
  Values inputs(ordered.begin(), ordered.end());
  for (const size_t position : cut_.outer_numbers) {
    check(position < numbers.size(),
          "'{}' cannot be called by itself, as it uses a size that its arguments do not have. Hook it to get "
          "its "
          "result",
          path);
    inputs.push_back(numbers[position]);
  }
  return inputs;
}

bool Route::may_resize(size_t input, const Changes& changes) const {
  const Graph& graph = cut_.graph;
  std::set<Symbol> resized;
  for (size_t i = 0; i < changes.substitutes.size(); ++i) {
    const Tensor& substitute = changes.substitutes[i];
    if (substitute.defined() && substitute.shape() != tree_.model.weights[i].tensor.shape())
      resized.insert(symbol_of(graph.inputs[i]));
  }
  return std::ranges::all_of(graph.nodes, [&](const Node& node) {
    bool reads_input = false;
    bool is_new = is_live_call(node) && !changes.live.at(node.module).is_only_hooked;
    for_symbols(node.inputs, [&](Symbol symbol) {
      reads_input = reads_input || symbol == symbol_of(inputs_[input]);
      is_new = is_new || resized.contains(symbol);
    });
    return !reads_input || is_new || is_bookkeeping(node);
  });
}

Values Route::run(const RunContext& context, const Values& inputs,
                  FunctionRef<TensorList(const LiveCall&)> call) const {
  const Graph& graph = cut_.graph;
  Values slots(graph.symbol_count());
  for (const size_t i : passed_weights_) {
    slots[symbol_of(graph.inputs[i])] =
        has_substitute(context.substitutes, i) ? context.weight(i) : context.session.own_weights().handle(i);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!is_constant(inputs_[i])) slots[symbol_of(inputs_[i])] = inputs[i];
  }
  for (const Stage& stage : stages_) {
    Values given;
    for (const Value& input : stage.inputs) given.push_back(slots[symbol_of(input)]);
    Values results;
    if (stage.segment) {
      const DispatchGuard guard(dispatch_state().for_program());
      results = with_error_context(context.session.path(),
                                   [&] { return stage.segment->run(context, std::move(given)); });
    } else {
      LiveCall live{stage.call->module, stage.occurrence, {}, {}};
      for (Value& value : given) {
        if (value.is<Tensor>())
          live.arguments.push_back(value.get<Tensor>());
        else
          live.numbers.push_back(std::move(value));
      }
      results = results_of_live_call(tree_, graph, *stage.call, call(live));
    }
    for (size_t i = 0; i < results.size(); ++i) slots[symbol_of(stage.outputs[i])] = std::move(results[i]);
    for (const Symbol symbol : stage.last_uses) slots[symbol] = Value();
  }
  Values outputs;
  for (const Value& output : graph.outputs)
    outputs.push_back(symbol_of(output) == kNoSymbol ? output : slots[symbol_of(output)]);
  return outputs;
}

}  // namespace taper::detail
