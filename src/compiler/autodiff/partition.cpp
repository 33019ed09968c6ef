// Splits a joint graph where saving values and computing them again cost least together. Both are counted in
// bytes moved, so the split is a minimum cut. A budget is met by making computation count for less.
#include <taper/ops.h>

#include <cmath>

#include "backends/cpu/kernels/pointwise/pointwise_ops.h"
#include "compiler/autodiff/differentiate.h"
#include "compiler/autodiff/min_cut.h"
#include "compiler/passes/passes.h"
#include "graph/aliases.h"
#include "graph/capture.h"
#include "graph/pass.h"

namespace taper::detail {
namespace {

// A core does about this many operations of a matrix product while it moves one byte to or from memory.
constexpr double kFlopsPerByte = 4;

double bytes_held(const Values& values) {
  double total = 0;
  for (const Value& value : values)
    for_tensors(value, [&](const Tensor& t) { total += static_cast<double>(nbytes(t)); });
  return total;
}

double cost_of(const Node& node) {
  const AnyRules& rules = *node.op->rules;
  if (may_alias(*node.op) && (rules.view || rules.is_direct)) return 0;
  double cost = 1.5 * std::max(bytes_held(node.inputs), bytes_held(node.outputs));
  try {
    node.op->unbox(examples_of(node.inputs).data(), [&](const AnyArgs& args) {
      // A pointwise step is mostly fused into its reader.
      if (rules.map) cost = bytes_held(node.outputs) * (is_transcendental(rules.map(args).step) ? 1.2 : 0.4);
      if (rules.flops) cost += static_cast<double>(rules.flops(args)) / kFlopsPerByte;
    });
  } catch (const Error& error) {  // A run reports it.
    rethrow_if_interrupted(error);
  }
  return cost;
}

class Splitter {
 public:
  explicit Splitter(const Joint& joint) : joint_(joint), graph_(joint.graph) {
    const NoGrad no_grad;
    run_passes(graph_, {{"decompose", decompose},
                        {"remove_dead_code", remove_dead_code},
                        {"fold_constants", fold_constants},
                        {"trace_sizes", trace_sizes},
                        {"choose_layouts", choose_layouts},
                        {"merge_common_subexpressions", merge_common_subexpressions},
                        {"remove_dead_code", remove_dead_code}});
    values_.resize(graph_.symbol_count());
    producers_.resize(values_.size(), -1);
    follows_tangent_.resize(values_.size());
    const auto declare = [&](const Value& value) {
      if (value.is<Scalar>() && !is_constant(value)) values_[symbol_of(value)] = value;
      for_tensors(value, [&](const Tensor& t) { values_[symbol_of(t)] = t; });
    };
    std::ranges::for_each(graph_.inputs, declare);
    for (size_t i = joint.inputs; i < graph_.inputs.size(); ++i)
      follows_tangent_[symbol_of(graph_.inputs[i])] = true;
    for (int64_t i = 0; const Node& node : graph_.nodes) {
      bool follows = false;
      for_symbols(node.inputs, [&](Symbol symbol) { follows = follows || follows_tangent_[symbol]; });
      for_symbols(node.outputs, [&](Symbol symbol) {
        producers_[symbol] = i;
        follows_tangent_[symbol] = follows;
      });
      std::ranges::for_each(node.outputs, declare);
      is_backward_.push_back(follows);
      ++i;
    }
    find_costs();
  }

  // By node: whether it runs in the backward half.
  std::vector<bool> cut(double weight) const {
    const size_t count = graph_.nodes.size();
    const auto vertex = [&](Symbol symbol) { return 2 + count + symbol; };
    Network network(2 + count + values_.size());
    for (size_t i = 0; i < count; ++i) {
      const Node& node = graph_.nodes[i];
      is_backward_[i] ? network.connect(2 + i, Network::kSink, Network::kUnbounded)
                      : network.connect(Network::kSource, 2 + i, std::ceil(costs_[i] * weight));
      for_symbols(node.inputs,
                  [&](Symbol symbol) { network.connect(vertex(symbol), 2 + i, Network::kUnbounded); });
      // Saving a view would keep all that it is a view of.
      const bool is_view = node.op && may_alias(*node.op) && costs_[i] == 0;
      for_symbols(node.outputs, [&](Symbol symbol) {
        network.connect(2 + i, vertex(symbol), is_view ? Network::kUnbounded : bytes_held({values_[symbol]}));
      });
    }
    for_symbols(gradients(),
                [&](Symbol symbol) { network.connect(vertex(symbol), Network::kSink, Network::kUnbounded); });
    const std::vector<bool> beyond = std::move(network).cut();
    return {beyond.begin() + 2, beyond.begin() + 2 + static_cast<ptrdiff_t>(count)};
  }

  // What the backward half reads and does not compute.
  Values saved(const std::vector<bool>& again) const {
    std::vector<bool> seen(values_.size());
    Values found;
    const auto need = [&](Symbol symbol) {
      if (!seen[symbol] && !follows_tangent_[symbol] &&
          (producers_[symbol] < 0 || !again[producers_[symbol]]))
        found.push_back(values_[symbol]);
      seen[symbol] = true;
    };
    for (size_t i = 0; i < again.size(); ++i) {
      if (again[i]) for_symbols(graph_.nodes[i].inputs, need);
    }
    for_symbols(gradients(), need);
    return found;
  }

  double saved_bytes(const std::vector<bool>& again) const {
    Values values = saved(again);
    std::erase_if(values, [&](const Value& value) { return producers_[symbol_of(value)] < 0; });
    return bytes_held(values);
  }

  Halves split(const std::vector<bool>& again) const {
    const Values kept = saved(again);
    Halves halves{forward(kept),
                  Graph{.inputs = kept, .outputs = gradients(), .nodes = {}, .visible_outputs = 0},
                  static_cast<int64_t>(saved_bytes(again))};
    Graph& backward = halves.backward;
    backward.pinned = graph_.pinned;
    backward.inputs.insert(backward.inputs.end(),
                           graph_.inputs.begin() + static_cast<ptrdiff_t>(joint_.inputs),
                           graph_.inputs.end());
    // A value is computed again just before it is first needed.
    std::vector<bool> waits = again;
    const auto bring_in = [&](const Values& needed) {
      std::vector<int64_t> found;
      const auto need = [&](Symbol symbol) {
        if (const int64_t i = producers_[symbol]; i >= 0 && waits[i]) {
          waits[i] = false;
          found.push_back(i);
        }
      };
      for_symbols(needed, need);
      for (size_t i = 0; i < found.size(); ++i) for_symbols(graph_.nodes[found[i]].inputs, need);
      std::ranges::sort(found);
      for (const int64_t i : found) backward.nodes.push_back(graph_.nodes[i]);
    };
    for (size_t i = 0; i < again.size(); ++i) {
      if (!is_backward_[i]) continue;
      bring_in(graph_.nodes[i].inputs);
      backward.nodes.push_back(graph_.nodes[i]);
      waits[i] = false;
    }
    bring_in(backward.outputs);
    report_built_graph("partition (forward)", graph_, halves.forward);
    report_built_graph("partition (backward)", graph_, backward);
    return halves;
  }

 private:
  Values gradients() const {
    return {graph_.outputs.begin() + static_cast<ptrdiff_t>(joint_.outputs), graph_.outputs.end()};
  }

  void find_costs() {
    const Aliases aliases(graph_);
    const auto is_written = [&](const Value& value) { return aliases.is_written(value); };
    std::vector<bool> for_outputs(values_.size());
    const auto need = [&](Symbol symbol) { for_outputs[symbol] = true; };
    for (size_t i = 0; i < joint_.outputs; ++i) for_symbols(graph_.outputs[i], need);
    costs_.resize(graph_.nodes.size());
    for (size_t i = costs_.size(); i-- > 0;) {
      const Node& node = graph_.nodes[i];
      bool runs_forward = false;
      for_symbols(node.outputs, [&](Symbol symbol) { runs_forward = runs_forward || for_outputs[symbol]; });
      if (runs_forward) for_symbols(node.inputs, need);
      if (!node.op || node.op->has(Tag::random | Tag::effect | Tag::data_dependent) ||
          node.op->returns == Returns::scalar || std::ranges::any_of(node.inputs, is_written) ||
          std::ranges::any_of(node.outputs, is_written)) {
        costs_[i] = Network::kUnbounded;
      } else if (runs_forward) {
        // The slope has equal layers give way one by one, so that a budget is met closely.
        costs_[i] = cost_of(node) * (1 + 0.2 * static_cast<double>(i) / static_cast<double>(costs_.size()));
      }
    }
  }

  Graph forward(const Values& kept) const {
    Graph graph{
      .inputs = {graph_.inputs.begin(), graph_.inputs.begin() + static_cast<ptrdiff_t>(joint_.inputs)},
      .outputs = {graph_.outputs.begin(), graph_.outputs.begin() + static_cast<ptrdiff_t>(joint_.outputs)},
      .nodes = {},
      .pinned = graph_.pinned,
      .visible_outputs = joint_.outputs};
    for (size_t i = 0; i < is_backward_.size(); ++i) {
      if (!is_backward_[i]) graph.nodes.push_back(graph_.nodes[i]);
    }
    // The caller may write to an output, which must not change what is saved.
    const Aliases aliases(graph);
    const Capture capture(graph, graph.nodes, Capture::Depth::whole);
    for (const Value& value : kept) {
      const bool is_shown = aliases.reaches_output(value) && !aliases.reaches_input(value);
      graph.outputs.push_back(is_shown ? Value(value.get<Tensor>().clone()) : value);
    }
    return graph;
  }

  const Joint& joint_;
  Graph graph_;
  Values values_;  // By symbol, as are the next two.
  std::vector<int64_t> producers_;
  std::vector<bool> follows_tangent_, is_backward_;
  std::vector<double> costs_;  // Of computing each node again.
};

}  // namespace

Halves partition(const Joint& joint, double budget) {
  const Splitter splitter(joint);
  std::vector<bool> again = splitter.cut(1);
  if (budget >= 1) return splitter.split(again);
  const double allowed = budget * splitter.saved_bytes(again);
  double low = -24;  // The weight's binary logarithm.
  again = splitter.cut(std::exp2(low));
  for (double high = 0; high - low > 0.002;) {
    const double middle = (low + high) / 2;
    std::vector<bool> tried = splitter.cut(std::exp2(middle));
    const bool fits = splitter.saved_bytes(tried) <= allowed;
    (fits ? low : high) = middle;
    if (fits) again = std::move(tried);
  }
  return splitter.split(again);
}

}  // namespace taper::detail
