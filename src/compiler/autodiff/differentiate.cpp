// The graph is run on its own values under autograd, and backward from there, while a capture takes down
// every call. So there is one set of gradient rules, and sizes that vary stay symbolic.
#include "compiler/autodiff/differentiate.h"

#include <taper/autograd.h>

#include <unordered_map>

#include "autograd/saved.h"
#include "compiler/passes/passes.h"
#include "compiler/rewriter.h"
#include "core/dispatch/autocast.h"
#include "graph/aliases.h"
#include "graph/capture.h"
#include "graph/pass.h"
#include "op_args.h"

namespace taper::detail {
namespace {

Values bare_values(Values values) {
  for (Value& value : values)
    for_tensors(value, [](Tensor& t) { t = symbol_of(t) == kNoSymbol ? t : bare(t); });
  return values;
}

bool has_floats(const Values& values) {
  bool found = false;
  for (const Value& value : values)
    for_tensors(value, [&](const Tensor& t) { found = found || !is_integral(t.dtype()); });
  return found;
}

// Decomposing a global pool leaves an as_strided that changes only the strides of dimensions of size 1.
bool keeps_its_elements(const Node& node) {
  if (node.op != &op_as_strided::op || !node.input("storage_offset").is_none() ||
      !is_constant(node.input("stride")))
    return false;
  const auto& input = node.inputs[0].get<Tensor>();
  const Shape strides = node.input("stride").as<Shape>();
  return input.shape() == node.result().shape() && input.is_contiguous() && input.impl_().dynamic_dims <= 1 &&
         node.result().impl_().dynamic_dims == input.impl_().dynamic_dims && input.dim() > 2 &&
         input.numel() == input.size(0) * input.size(1) && strides.slice(0, 2) == Shape{input.size(1), 1};
}

std::vector<bool> find_inner(const TensorList& roots) {
  std::vector<const Backward*> steps;
  std::unordered_map<const Backward*, int> readers;
  const auto reach = [&](const Edge& edge) {
    if (edge.node && readers[edge.node.get()]++ == 0) steps.push_back(edge.node.get());
  };
  for (const Tensor& root : roots) reach(edge_of(root));
  for (size_t i = 0; i < steps.size(); ++i) std::ranges::for_each(steps[i]->inputs, reach);
  std::vector<bool> is_inner;
  for (const Tensor& root : roots) is_inner.push_back(readers[edge_of(root).node.get()] > 1);
  return is_inner;
}

class Differentiator {
 public:
  explicit Differentiator(const Graph& source)
      : source_(source),
        aliases_(source),
        table_(source.symbol_count()),
        last_write_(source.symbol_count(), -1) {
    for (int64_t i = 0; const Node& node : source.nodes) {
      const auto note = [&](const Value& target) {
        for_symbols(target, [&](Symbol symbol) { last_write_[aliases_.group(symbol)] = i; });
      };
      if (node.op) for_written(node, note);
      if (!node.op && writes(node)) std::ranges::for_each(node.inputs, note);
      ++i;
    }
  }

  Joint run(const std::vector<bool>& tracked) && {
    Joint joint{Graph{.inputs = source_.inputs, .nodes = {}, .pinned = source_.pinned},
                source_.inputs.size(),
                source_.outputs.size(),
                {}};
    Graph& graph = joint.graph;
    const Capture capture(graph, graph.nodes, Capture::Depth::whole);
    TensorList leaves;
    for (size_t i = 0; i < tracked.size(); ++i) {
      if (tracked[i])
        table_[symbol_of(graph.inputs[i])] =
            leaves.emplace_back(bare(graph.inputs[i].get<Tensor>()).requires_grad_());
    }
    for (size_t i = 0; i < source_.nodes.size(); ++i) replay(static_cast<int64_t>(i), graph);

    Values outputs = source_.outputs;
    substitute_all(outputs, table_);
    TensorList roots;
    autograd::Options options{.allow_unused = true};
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i].is<Tensor>() || !is_tracked(outputs[i].get<Tensor>())) continue;
      const Tensor& root = roots.emplace_back(outputs[i].get<Tensor>());
      options.grad_outputs.push_back(
          graph.add_tensor(allocate({root.shape(), root.dtype()}, true), root.impl_().dynamic_dims));
      graph.inputs.emplace_back(options.grad_outputs.back());
      joint.tangents.push_back(i);
    }
    joint.is_inner = find_inner(roots);
    for (const Tensor& grad :
         roots.empty() ? TensorList(leaves.size()) : autograd::grad(roots, leaves, options))
      outputs.emplace_back(grad);
    graph.outputs = bare_values(outputs);
    graph.visible_outputs = joint.outputs;
    finish(graph);
    return joint;
  }

 private:
  void replay(int64_t index, Graph& graph) {
    const Node& node = source_.nodes[index];
    const Scoped here(current_sources, &node.places);
    Values arguments = bare_values(node.inputs);
    substitute_all(arguments, table_);
    if (!is_tracked(arguments) || !has_floats(node.outputs) || (node.op && node.op->has(Tag::no_gradient))) {
      if (is_tracked(arguments) && writes(node)) throw_undecided();
      graph.nodes.push_back(node);
      graph.nodes.back().inputs = bare_values(arguments);
      return;
    }
    if (!node.op || node.op->custom || node.op->parameters[0].written) throw_undecided();
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      // Batch norm's gradient does not read the statistics that it updates.
      const bool is_statistic = node.op->parameters[i].name.starts_with("running_") &&
                                node.op->find("training") >= 0 && is_constant(node.input("training")) &&
                                node.input("training").as<bool>();
      for_symbols(node.inputs[i], [&](Symbol symbol) {
        if (last_write_[aliases_.group(symbol)] > index && !is_statistic) throw_undecided();
      });
      if (node.op->parameters[i].written && !is_statistic) throw_undecided();
    }
    const size_t first = graph.nodes.size();
    Values results;
    {
      const Autocast autocast(autocast_type, node.autocast ? node.autocast : autocast_type);
      if (node.op == &op_view::op || keeps_its_elements(node))
        call(op_reshape::op, std::span(arguments).first(2), results);
      else
        call(*node.op, arguments, results);
    }
    for (Node& added : std::span(graph.nodes).subspan(first)) {
      inherit(added, node);
      if (may_alias(*added.op)) continue;
      for (const Value& output : added.outputs)
        for_tensors(output, [&](const Tensor& t) { graph.pinned[symbol_of(t)] = is_dense(t); });
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) adopt(node.outputs[i], results[i], graph);
  }

  // A result learns from the value that it stands for which of its sizes are fixed, and how it must lie.
  void adopt(const Value& declared, const Value& result, Graph& graph) {
    if (declared.is<TensorList>()) {
      const auto& names = declared.get<TensorList>();
      const auto& tensors = result.get<TensorList>();
      if (names.size() != tensors.size()) throw_undecided();  // A run reports it.
      for (size_t i = 0; i < names.size(); ++i) adopt(names[i], tensors[i], graph);
    }
    if (symbol_of(declared) == kNoSymbol) return;
    table_[symbol_of(declared)] = result;
    if (!result.is<Tensor>() || symbol_of(result) < source_.symbol_count()) return;
    const auto& t = result.get<Tensor>();
    const auto& model = declared.get<Tensor>();
    if (t.shape() != model.shape() || t.dtype() != model.dtype()) throw_undecided();
    t.impl_().dynamic_dims = model.impl_().dynamic_dims;
    if (const Edge edge = edge_of(t); edge.node)
      edge.node->outputs[edge.index].impl_().dynamic_dims = t.impl_().dynamic_dims;
    exact_.resize(graph.symbol_count());
    if (!exact_[symbol_of(t)].is_none() && !source_.pinned[symbol_of(model)]) return;
    const Tensor exact = bare(model);
    exact.impl_().symbol = symbol_of(t);
    exact_[symbol_of(t)] = exact;
    graph.pinned[symbol_of(t)] = source_.pinned[symbol_of(model)];
  }

  void finish(Graph& graph) const {
    for (Node& node : graph.nodes) {
      node.inputs = bare_values(std::move(node.inputs));
      substitute_all(node.inputs, exact_);
      substitute_all(node.outputs, exact_);
    }
    substitute_all(graph.outputs, exact_);
  }

  const Graph& source_;
  Aliases aliases_;
  Values table_;                     // What stands for each value of the source that is, or may be, tracked.
  Values exact_;                     // By new symbol.
  std::vector<int64_t> last_write_;  // By group of aliases.
};

}  // namespace

std::optional<Joint> differentiate(Graph graph, const std::vector<bool>& tracked) {
  const Scoped no_mode(Mode::current, nullptr);
  const Scoped nowhere(current_sources, nullptr);
  const Scoped no_packer(packer, nullptr);
  simplify_for_gradients(graph);
  try {
    const Scoped recording(grad_enabled, true);
    Joint joint = Differentiator(graph).run(tracked);
    report_built_graph("differentiate", graph, joint.graph);
    return joint;
  } catch (const Undecided&) {
    return std::nullopt;
  } catch (const Error& error) {  // A run raises it again, if it is real.
    rethrow_if_interrupted(error);
    return std::nullopt;
  }
}

void prune_gradients(Graph& graph, const std::vector<bool>& given, const std::vector<bool>& wanted) {
  enum Kind : uint8_t { independent, zero, live };
  std::vector<Kind> kinds(graph.symbol_count());
  for (size_t i = 0; i < given.size(); ++i)
    kinds[symbol_of(graph.inputs[graph.inputs.size() - given.size() + i])] = given[i] ? live : zero;
  const auto kind_of = [&](const Value& value) {
    Kind kind = independent;
    for_symbols(value, [&](Symbol symbol) { kind = std::max(kind, kinds[symbol]); });
    return kind;
  };
  Values replacements(graph.symbol_count());
  Sizes sizes;
  for (Node& node : graph.nodes) {
    substitute_all(node.inputs, replacements);
    sizes.learn(node);
    Kind kind = independent;
    for (const Value& input : node.inputs) kind = std::max(kind, kind_of(input));
    for (const Value& output : node.outputs)
      for_tensors(output, [&](const Tensor& t) { kinds[symbol_of(t)] = kind; });
    if (kind != live || node.op != &op_add_Tensor::op || !is_constant(node.inputs[2]) ||
        node.inputs[2].as<double>() != 1)
      continue;
    for (int i = 0; i < 2; ++i) {
      const auto& kept = node.inputs[i].get<Tensor>();
      if (kind_of(node.inputs[1 - i]) == zero && sizes.spans(kept, node.result()) &&
          kept.dtype() == node.result().dtype())
        replacements[symbol_of(node.result())] = kept;
    }
  }
  graph.outputs.erase(graph.outputs.begin(), graph.outputs.end() - std::ssize(wanted));
  graph.visible_outputs = 0;
  substitute_all(graph.outputs, replacements);
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!wanted[i] || kind_of(graph.outputs[i]) == zero) graph.outputs[i] = Value();
  }
  remove_dead_code(graph);
}

}  // namespace taper::detail
