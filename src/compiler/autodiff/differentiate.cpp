// The graph is replayed on its own symbolic values with autograd on, and then run backward from its outputs,
// while a Capture records every call. So compiled and eager training share one set of gradient rules, and
// sizes that vary stay symbolic.
#include "compiler/autodiff/differentiate.h"

#include <taper/autograd.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "autograd/saved.h"
#include "compiler/passes/passes.h"
#include "compiler/rewriter.h"
#include "core/dispatch/autocast.h"
#include "graph/aliases.h"
#include "graph/capture.h"
#include "graph/node_builder.h"
#include "graph/pass.h"

namespace taper::detail {
namespace {

// The same values of the graph, with no autograd history. Constants stay as they are.
Values without_history(Values values) {
  for (Value& value : values) {
    for_tensors(value, [](Tensor& t) {
      if (symbol_of(t) != kNoSymbol) t = bare(t);
    });
  }
  return values;
}

bool has_floats(const Values& values) {
  bool found = false;
  for (const Value& value : values)
    for_tensors(value, [&](const Tensor& t) { found = found || !is_integral(t.dtype()); });
  return found;
}

// PyTorch decomposes a global pool into a mean, and an as_strided that changes only the strides of dimensions
// of size 1. Such a node can be differentiated as a reshape, which is much cheaper.
bool is_reshape_in_disguise(const Node& node) {
  const auto view = match<nodes::as_strided>(node);
  if (!view || view->storage_offset || !is_constant(view->stride)) return false;
  const Tensor& input = view->self;
  const Shape strides = values(view->stride);
  const uint64_t dynamic_dims = input.impl_().dynamic_dims;
  const bool only_batch_varies = dynamic_dims <= 1 && node.result().impl_().dynamic_dims == dynamic_dims;
  const bool is_pooled = input.dim() > 2 && input.numel() == input.size(0) * input.size(1);
  return only_batch_varies && is_pooled && input.is_contiguous() && input.shape() == node.result().shape() &&
         strides.slice(0, 2) == Shape{input.size(1), 1};
}

// For each root, whether another root is computed from it. See Joint::is_inner.
std::vector<bool> find_inner_outputs(const TensorList& roots) {
  std::vector<const BackwardNode*> steps;
  std::unordered_map<const BackwardNode*, int> readers;
  const auto reach = [&](const Edge& edge) {
    if (!edge.node) return;
    int& count = readers[edge.node.get()];
    if (count == 0) steps.push_back(edge.node.get());
    ++count;
  };
  for (const Tensor& root : roots) reach(edge_of(root));
  for (size_t i = 0; i < steps.size(); ++i) std::ranges::for_each(steps[i]->inputs, reach);
  std::vector<bool> is_inner;
  for (const Tensor& root : roots) is_inner.push_back(readers[edge_of(root).node.get()] > 1);
  return is_inner;
}

// Builds the joint graph. It throws Undecided where the source cannot be differentiated ahead of a run.
class Differentiator {
 public:
  explicit Differentiator(const Graph& source)
      : source_(source),
        aliases_(source),
        replayed_(source.symbol_count()),
        last_write_(source.symbol_count(), -1) {
    for (int64_t i = 0; i < std::ssize(source.nodes); ++i) {
      const Node& node = source.nodes[i];
      const auto record_write = [&](const Value& target) {
        for_symbols(target, [&](Symbol symbol) { last_write_[aliases_.group(symbol)] = i; });
      };
      if (node.op) for_written(node, record_write);
      if (!node.op && writes(node)) std::ranges::for_each(node.inputs, record_write);
    }
  }

  Joint run(const std::vector<bool>& tracked) && {
    // The joint graph keeps the source's symbols, so that nodes without gradients can be copied as they are.
    Joint joint{Graph{.inputs = source_.inputs, .nodes = {}, .pinned = source_.pinned},
                source_.inputs.size(),
                source_.outputs.size(),
                {}};
    Graph& graph = joint.graph;
    const Capture capture(graph, graph.nodes, Capture::Depth::whole);
    TensorList leaves;
    for (size_t i = 0; i < tracked.size(); ++i) {
      if (!tracked[i]) continue;
      const Tensor leaf = bare(graph.inputs[i].get<Tensor>()).requires_grad_();
      leaves.push_back(leaf);
      replayed_[symbol_of(leaf)] = leaf;
    }
    for (size_t i = 0; i < source_.nodes.size(); ++i) replay(static_cast<int64_t>(i), graph);

    Values outputs = source_.outputs;
    substitute_all(outputs, replayed_);
    TensorList roots;
    autograd::Options options{.allow_unused = true};
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i].is<Tensor>() || !is_tracked(outputs[i].get<Tensor>())) continue;
      const auto& root = outputs[i].get<Tensor>();
      const Tensor tangent =
          graph.add_tensor(allocate({root.shape(), root.dtype()}, true), root.impl_().dynamic_dims);
      roots.push_back(root);
      options.grad_outputs.push_back(tangent);
      graph.inputs.emplace_back(tangent);
      joint.tangents.push_back(i);
    }
    joint.is_inner = find_inner_outputs(roots);
    const TensorList grads =
        roots.empty() ? TensorList(leaves.size()) : autograd::grad(roots, leaves, options);
    outputs.insert(outputs.end(), grads.begin(), grads.end());
    graph.outputs = without_history(outputs);
    graph.visible_outputs = joint.outputs;
    finish(graph);
    return joint;
  }

 private:
  // Adds the work of one node of the source to the joint graph.
  void replay(int64_t index, Graph& graph) {
    const Node& node = source_.nodes[index];
    const DispatchGuard here(dispatch_state().with_sources(&node.sources));
    Values arguments = without_history(node.inputs);
    substitute_all(arguments, replayed_);
    const bool needs_gradient =
        is_tracked(arguments) && has_floats(node.outputs) && !(node.op && node.op->has(Tag::no_gradient));
    if (!needs_gradient) {
      if (is_tracked(arguments) && writes(node)) throw_undecided();
      graph.nodes.push_back(node);
      graph.nodes.back().inputs = without_history(arguments);
      return;
    }
    if (!can_differentiate(index)) throw_undecided();
    const size_t first = graph.nodes.size();
    Values results;
    {
      const DispatchGuard autocast(dispatch_state().with_autocast_type(
          node.autocast ? node.autocast : dispatch_state().autocast_type));
      if (calls<nodes::view>(node) || is_reshape_in_disguise(node)) {
        // Both operators have these two arguments.
        const Tensor& self = arguments[node.op->find("self")].get<Tensor>();
        const SizeList& size = arguments[node.op->find("size")].get<SizeList>();
        results.emplace_back(call_with(nodes::reshape{.self = self, .shape = size}));
      } else {
        call(*node.op, arguments, results);
      }
    }
    for (Node& added : std::span(graph.nodes).subspan(first)) {
      inherit(added, node);
      if (may_alias(*added.op)) continue;
      // Like the nodes of an export, each new tensor is pinned until choose_layouts frees it.
      for (const Value& output : added.outputs)
        for_tensors(output, [&](const Tensor& t) { graph.pinned[symbol_of(t)] = is_dense(t); });
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) bind_result(node.outputs[i], results[i], graph);
  }

  // The backward pass runs after the whole graph, so the node's arguments must not be written from now on.
  bool can_differentiate(int64_t index) const {
    const Node& node = source_.nodes[index];
    if (!node.op || node.op->custom || node.op->parameters[0].written) return false;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Parameter& parameter = node.op->parameters[i];
      // In training, batch norm's gradient does not read the running statistics that it updates.
      const bool is_running_statistic =
          parameter.name.starts_with("running_") && node.op->find("training") >= 0 &&
          is_constant(node.input("training")) && node.input("training").as<bool>();
      if (is_running_statistic) continue;
      bool is_written = parameter.written;
      for_symbols(node.inputs[i], [&](Symbol symbol) {
        is_written = is_written || last_write_[aliases_.group(symbol)] > index;
      });
      if (is_written) return false;
    }
    return true;
  }

  // Has `result` stand for the source's value `declared`. The source knows better than a Capture which sizes
  // are fixed and how the tensor must lie in memory, so a new result takes those facts from `declared`.
  void bind_result(const Value& declared, const Value& result, Graph& graph) {
    if (declared.is<TensorList>()) {
      const auto& declared_tensors = declared.get<TensorList>();
      const auto& tensors = result.get<TensorList>();
      if (declared_tensors.size() != tensors.size()) throw_undecided();  // A run reports it.
      for (size_t i = 0; i < declared_tensors.size(); ++i)
        bind_result(declared_tensors[i], tensors[i], graph);
    }
    if (symbol_of(declared) == kNoSymbol) return;
    replayed_[symbol_of(declared)] = result;
    if (!result.is<Tensor>() || symbol_of(result) < source_.symbol_count()) return;
    const auto& t = result.get<Tensor>();
    const auto& original = declared.get<Tensor>();
    if (t.shape() != original.shape() || t.dtype() != original.dtype()) throw_undecided();
    t.impl_().dynamic_dims = original.impl_().dynamic_dims;
    if (const Edge edge = edge_of(t); edge.node)
      edge.node->outputs[edge.index].impl_().dynamic_dims = t.impl_().dynamic_dims;
    declarations_.resize(graph.symbol_count());
    // One result may stand for several values of the source, of which a pinned one takes precedence.
    if (!declarations_[symbol_of(t)].is_none() && !source_.pinned[symbol_of(original)]) return;
    const Tensor declaration = bare(original);
    declaration.impl_().symbol = symbol_of(t);
    declarations_[symbol_of(t)] = declaration;
    graph.pinned[symbol_of(t)] = source_.pinned[symbol_of(original)];
  }

  // Drops the autograd history, and gives each new value the strides and the fixed sizes that the source had.
  void finish(Graph& graph) const {
    for (Node& node : graph.nodes) {
      node.inputs = without_history(std::move(node.inputs));
      substitute_all(node.inputs, declarations_);
      substitute_all(node.outputs, declarations_);
    }
    substitute_all(graph.outputs, declarations_);
  }

  const Graph& source_;
  Aliases aliases_;
  Values replayed_;      // By symbol of the source: the value, with autograd history, that stands for it.
  Values declarations_;  // By new symbol: the same value, with the strides that the source declares.
  std::vector<int64_t> last_write_;  // By group of aliases: the index of the last node that writes it, or -1.
};

}  // namespace

std::optional<Joint> differentiate(Graph graph, const std::vector<bool>& tracked) {
  const DispatchGuard guard(dispatch_state().for_internal_work());
  simplify_for_gradients(graph);
  try {
    const DispatchGuard recording(dispatch_state().with_grad(true));
    Joint joint = Differentiator(graph).run(tracked);
    report_built_graph("differentiate", graph, joint.graph);
    return joint;
  } catch (const Undecided&) {
    return std::nullopt;
  } catch (const Error& error) {  // If the error is real, a run raises it again.
    rethrow_if_interrupted(error);
    return std::nullopt;
  }
}

}  // namespace taper::detail
