// Splits a joint graph into a forward and a backward half.
//
// The backward half needs values from the forward pass. Each can either be saved, which costs its bytes, or
// be computed again, which costs as many bytes as could be moved in that time. The cheapest choice is a
// minimum cut in a network with a vertex for each node and each value. The nodes on the sink's side run in
// the backward half.
//
// A memory budget is met by scaling down the cost of computing, until the cut saves few enough bytes.
#include <taper/ops.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "compiler/autodiff/differentiate.h"
#include "compiler/autodiff/min_cut.h"
#include "compiler/passes/passes.h"
#include "core/fused/pointwise_op.h"
#include "graph/aliases.h"
#include "graph/capture.h"
#include "graph/node_builder.h"
#include "graph/pass.h"

namespace taper::detail {
namespace {

// A core does about this many operations of a matmul while it moves one byte to or from memory.
constexpr double kFlopsPerByte = 4;
// The cost of running an operator, for each byte of its results or, if they are larger, its arguments.
constexpr double kCostPerByte = 1.5;
// A pointwise operator is usually fused into its reader, so it costs only its arithmetic.
constexpr double kPointwiseCostPerByte = 0.4;
constexpr double kTranscendentalCostPerByte = 1.2;
// The last node is made this much more costly than the first. Identical layers then switch to recomputation
// one by one instead of all at once, so that a budget can be met closely.
constexpr double kCostSlope = 0.2;
// The search for a budget covers weights from 2^-24 to 1, and stops at this precision in the exponent.
constexpr double kMinWeightExponent = -24;
constexpr double kExponentTolerance = 0.002;

double bytes_held(const Values& values) {
  double total = 0;
  for (const Value& value : values)
    for_tensors(value, [&](const Tensor& t) { total += static_cast<double>(nbytes(t)); });
  return total;
}

// Whether the node's result is always computed again and never saved. A view would keep its whole base alive.
// A matmul takes in the dequantization of its operands, so those results never exist.
bool is_free(const Node& node) {
  const AnyRules& rules = *node.op->rules;
  return (may_alias(*node.op) && (rules.view || rules.is_direct)) ||
         calls<nodes::dequantize_bytes, nodes::dequantize_int4, nodes::fake_quantize_groups>(node);
}

// In bytes.
double recompute_cost(const Node& node) {
  if (is_free(node)) return 0;
  const AnyRules& rules = *node.op->rules;
  double cost = kCostPerByte * std::max(bytes_held(node.inputs), bytes_held(node.outputs));
  try {
    node.op->unbox(examples_of(node.inputs).data(), [&](const AnyArgs& args) {
      if (rules.map) {
        const bool is_costly = is_transcendental(rules.map(args).step);
        cost = bytes_held(node.outputs) * (is_costly ? kTranscendentalCostPerByte : kPointwiseCostPerByte);
      }
      if (rules.flops) cost += static_cast<double>(rules.flops(args)) / kFlopsPerByte;
    });
  } catch (const Error& error) {  // If the error is real, a run raises it again.
    rethrow_if_interrupted(error);
  }
  return cost;
}

class Partitioner {
 public:
  explicit Partitioner(const Joint& joint) : joint_(joint), graph_(joint.graph) {
    const NoGrad no_grad;
    run_passes(graph_, {{"decompose", decompose},
                        {"remove_dead_code", remove_dead_code},
                        {"fold_constants", fold_constants},
                        {"trace_sizes", trace_sizes},
                        {"choose_layouts", choose_layouts},
                        {"merge_common_subexpressions", merge_common_subexpressions},
                        {"remove_dead_code", remove_dead_code}});
    index_values();
    find_costs();
  }

  // For each node, whether it runs in the backward half. A forward node for which that is true is recomputed.
  // The costs of recomputing are multiplied by `compute_weight`.
  std::vector<bool> cut(double compute_weight) const {
    const size_t node_count = graph_.nodes.size();
    // The source and the sink come first, then the nodes, and then the values.
    const auto node_vertex = [](size_t index) { return 2 + index; };
    const auto value_vertex = [&](Symbol symbol) { return node_vertex(node_count) + symbol; };
    constexpr double kUnbounded = FlowNetwork::kUnbounded;
    FlowNetwork network(node_vertex(node_count) + values_.size());
    for (size_t i = 0; i < node_count; ++i) {
      const Node& node = graph_.nodes[i];
      // Cutting the arc from the source means recomputing the node. A backward node must be on the sink's
      // side.
      if (is_backward_[i])
        network.connect(node_vertex(i), FlowNetwork::kSink, kUnbounded);
      else
        network.connect(FlowNetwork::kSource, node_vertex(i), std::ceil(costs_[i] * compute_weight));
      // A node in the backward half needs all its arguments there.
      for_symbols(node.inputs,
                  [&](Symbol symbol) { network.connect(value_vertex(symbol), node_vertex(i), kUnbounded); });
      // Cutting the arc to a result means saving it.
      const bool is_never_saved = costs_[i] == 0 && (may_alias(*node.op) || is_free(node));
      for_symbols(node.outputs, [&](Symbol symbol) {
        network.connect(node_vertex(i), value_vertex(symbol),
                        is_never_saved ? kUnbounded : bytes_held({values_[symbol]}));
      });
    }
    for_symbols(gradients(), [&](Symbol symbol) {
      network.connect(value_vertex(symbol), FlowNetwork::kSink, kUnbounded);
    });
    const std::vector<bool> is_on_sink_side = network.min_cut();
    std::vector<bool> in_backward(node_count);
    for (size_t i = 0; i < node_count; ++i) in_backward[i] = is_on_sink_side[node_vertex(i)];
    return in_backward;
  }

  // The values that the backward half reads and does not compute, apart from the tangents.
  Values saved(const std::vector<bool>& in_backward) const {
    std::vector<bool> seen(values_.size());
    Values found;
    const auto need = [&](Symbol symbol) {
      const bool is_recomputed = producers_[symbol] >= 0 && in_backward[producers_[symbol]];
      if (!seen[symbol] && !depends_on_tangent_[symbol] && !is_recomputed) found.push_back(values_[symbol]);
      seen[symbol] = true;
    };
    for (size_t i = 0; i < in_backward.size(); ++i) {
      if (in_backward[i]) for_symbols(graph_.nodes[i].inputs, need);
    }
    for_symbols(gradients(), need);
    return found;
  }

  // The graph's inputs are not counted.
  double saved_bytes(const std::vector<bool>& in_backward) const {
    Values values = saved(in_backward);
    std::erase_if(values, [&](const Value& value) { return producers_[symbol_of(value)] < 0; });
    return bytes_held(values);
  }

  Halves split(const std::vector<bool>& in_backward) const {
    const Values saved_values = saved(in_backward);
    Halves halves{forward_half(saved_values), backward_half(saved_values, in_backward),
                  static_cast<int64_t>(saved_bytes(in_backward))};
    report_built_graph("partition (forward)", graph_, halves.forward);
    report_built_graph("partition (backward)", graph_, halves.backward);
    return halves;
  }

 private:
  Graph backward_half(const Values& saved_values, const std::vector<bool>& in_backward) const {
    Graph backward{.inputs = saved_values,
                   .outputs = gradients(),
                   .nodes = {},
                   .pinned = graph_.pinned,
                   .visible_outputs = 0};
    for (const Value& tangent : tangents()) backward.inputs.push_back(tangent);
    // Each value is recomputed just before it is first needed, so that it lives as briefly as it can.
    std::vector<bool> is_pending = in_backward;
    const auto recompute = [&](const Values& needed) {
      std::vector<int64_t> found;
      const auto need = [&](Symbol symbol) {
        if (const int64_t i = producers_[symbol]; i >= 0 && is_pending[i]) {
          is_pending[i] = false;
          found.push_back(i);
        }
      };
      for_symbols(needed, need);
      for (size_t i = 0; i < found.size(); ++i) for_symbols(graph_.nodes[found[i]].inputs, need);
      std::ranges::sort(found);
      for (const int64_t i : found) backward.nodes.push_back(graph_.nodes[i]);
    };
    for (size_t i = 0; i < in_backward.size(); ++i) {
      if (!is_backward_[i]) continue;
      recompute(graph_.nodes[i].inputs);
      backward.nodes.push_back(graph_.nodes[i]);
      is_pending[i] = false;
    }
    recompute(backward.outputs);
    return backward;
  }

  std::span<const Value> tangents() const { return std::span(graph_.inputs).subspan(joint_.inputs); }

  Values gradients() const {
    return {graph_.outputs.begin() + static_cast<ptrdiff_t>(joint_.outputs), graph_.outputs.end()};
  }

  // Finds each value's producer, and which nodes depend on a tangent and so belong to the backward pass.
  void index_values() {
    values_.resize(graph_.symbol_count());
    producers_.resize(values_.size(), -1);
    depends_on_tangent_.resize(values_.size());
    const auto declare = [&](const Value& value) {
      if (value.is<Scalar>() && !is_constant(value)) values_[symbol_of(value)] = value;
      for_tensors(value, [&](const Tensor& t) { values_[symbol_of(t)] = t; });
    };
    std::ranges::for_each(graph_.inputs, declare);
    for (const Value& tangent : tangents()) depends_on_tangent_[symbol_of(tangent)] = true;
    for (int64_t i = 0; i < std::ssize(graph_.nodes); ++i) {
      const Node& node = graph_.nodes[i];
      bool is_backward = false;
      for_symbols(node.inputs,
                  [&](Symbol symbol) { is_backward = is_backward || depends_on_tangent_[symbol]; });
      for_symbols(node.outputs, [&](Symbol symbol) {
        producers_[symbol] = i;
        depends_on_tangent_[symbol] = is_backward;
      });
      std::ranges::for_each(node.outputs, declare);
      is_backward_.push_back(is_backward);
    }
  }

  // A node that the forward outputs do not need runs only once in either half, so it costs nothing to move.
  void find_costs() {
    const Aliases aliases(graph_);
    const auto is_written = [&](const Value& value) { return aliases.is_written(value); };
    std::vector<bool> is_needed_by_outputs(values_.size());
    const auto need = [&](Symbol symbol) { is_needed_by_outputs[symbol] = true; };
    for (size_t i = 0; i < joint_.outputs; ++i) for_symbols(graph_.outputs[i], need);
    costs_.resize(graph_.nodes.size());
    for (size_t i = costs_.size(); i-- > 0;) {
      const Node& node = graph_.nodes[i];
      bool runs_forward = false;
      for_symbols(node.outputs,
                  [&](Symbol symbol) { runs_forward = runs_forward || is_needed_by_outputs[symbol]; });
      if (runs_forward) for_symbols(node.inputs, need);
      const bool is_pure = node.op && !node.op->has(Tag::random | Tag::effect | Tag::data_dependent) &&
                           std::ranges::none_of(node.inputs, is_written) &&
                           std::ranges::none_of(node.outputs, is_written);
      // A number costs nothing to save, while computing a size again would keep a whole tensor alive.
      if (!is_pure || node.op->returns == Returns::scalar) {
        costs_[i] = FlowNetwork::kUnbounded;
      } else if (runs_forward) {
        const double slope = kCostSlope * static_cast<double>(i) / static_cast<double>(costs_.size());
        costs_[i] = recompute_cost(node) * (1 + slope);
      }
    }
  }

  Graph forward_half(const Values& saved_values) const {
    Graph graph{
      .inputs = {graph_.inputs.begin(), graph_.inputs.begin() + static_cast<ptrdiff_t>(joint_.inputs)},
      .outputs = {graph_.outputs.begin(), graph_.outputs.begin() + static_cast<ptrdiff_t>(joint_.outputs)},
      .nodes = {},
      .pinned = graph_.pinned,
      .visible_outputs = joint_.outputs};
    for (size_t i = 0; i < is_backward_.size(); ++i) {
      if (!is_backward_[i]) graph.nodes.push_back(graph_.nodes[i]);
    }
    // The caller may write to an output, so a saved value that shares memory with an output is copied.
    const Aliases aliases(graph);
    const Capture capture(graph, graph.nodes, Capture::Depth::whole);
    for (const Value& value : saved_values) {
      const bool is_returned = aliases.reaches_output(value) && !aliases.reaches_input(value);
      graph.outputs.push_back(is_returned ? Value(value.get<Tensor>().clone()) : value);
    }
    return graph;
  }

  const Joint& joint_;
  Graph graph_;
  // These are indexed by symbol.
  Values values_;
  std::vector<int64_t> producers_;  // The index of the node that defines the value, or -1 for an input.
  std::vector<bool> depends_on_tangent_;
  // These are indexed by node.
  std::vector<bool> is_backward_;  // It depends on a tangent, and so cannot run in the forward half.
  std::vector<double> costs_;      // The cost of recomputing it.
};

}  // namespace

Halves partition(const Joint& joint, double budget) {
  const Partitioner partitioner(joint);
  std::vector<bool> in_backward = partitioner.cut(1);
  if (budget >= 1) return partitioner.split(in_backward);
  const double allowed = budget * partitioner.saved_bytes(in_backward);
  // Bisect for the largest weight whose cut fits. If none fits, the lowest weight saves as little as can be.
  double low = kMinWeightExponent;
  double high = 0;
  in_backward = partitioner.cut(std::exp2(low));
  while (high - low > kExponentTolerance) {
    const double middle = (low + high) / 2;
    std::vector<bool> tried = partitioner.cut(std::exp2(middle));
    if (partitioner.saved_bytes(tried) <= allowed) {
      low = middle;
      in_backward = std::move(tried);
    } else {
      high = middle;
    }
  }
  return partitioner.split(in_backward);
}

}  // namespace taper::detail
