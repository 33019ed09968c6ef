// A write through a view becomes a new value of the whole storage, made by the inverses of the views in
// between, and every view that is read later is taken again from that. Writes to inputs and to state stay
// as they are, in their order. Plans turn the copies that this makes back into writes in place.
#include <taper/ops.h>

#include "compiler/passes/passes.h"
#include "compiler/rewriter.h"
#include "core/promotion.h"
#include "graph/capture.h"
#include "op_args.h"

namespace taper::detail {
namespace {

// An in-place operator that has a plain form.
bool is_update(const Node& node) {
  const Op& op = *node.op;
  return op.functional && op.parameters[0].written && !op.has(Tag::random | Tag::changes_shape) &&
         node.outputs.size() == 1 && op.parameters.size() == op.functional->parameters.size();
}

// Whether the result is a view in every run. A reshape is one only if its input is contiguous.
bool is_view(const Node& node, bool of_base) {
  if (node.outputs.size() != 1 || !node.outputs[0].is<Tensor>() || !node.inputs[0].is<Tensor>()) return false;
  const auto& source = node.inputs[0].get<Tensor>();
  if (node.op != &op_reshape::op && node.op != &op_contiguous::op) return node.op->rules->view != nullptr;
  return node.op == &op_reshape::op && source.is_contiguous() && (of_base || has_static_shape(source));
}

// The groups of aliases that can be rewritten.
std::vector<bool> find_eligible(const Graph& graph, const Aliases& aliases) {
  struct Path {
    bool invertible = true;
    int parts = 0;  // Views that leave some elements out.
    int length = 0;
  };
  std::vector<Path> paths(graph.symbol_count());
  std::vector<bool> eligible(graph.symbol_count());
  for (const Node& node : graph.nodes) {
    const bool plain = node.op && !node.autocast;
    const Symbol source = node.inputs.empty() ? kNoSymbol : symbol_of(node.inputs[0]);
    const bool updates = plain && source != kNoSymbol && is_update(node);
    const bool views = plain && source != kNoSymbol && !updates && is_view(node, paths[source].length == 0);
    // Each inverse of a part copies what it is part of, and a plan removes only the outermost copy.
    const bool rewritable = updates && paths[source].invertible && paths[source].parts <= 1;
    const auto refuse = [&](Symbol symbol) { eligible[aliases.group(symbol)] = false; };
    if (!node.op && writes(node)) for_symbols(node.inputs, refuse);
    if (node.op && !rewritable) for_written(node, [&](const Value& target) { for_symbols(target, refuse); });
    for (const Value& output : node.outputs) {
      for_tensors(output, [&](const Tensor& t) {
        const Symbol symbol = symbol_of(t);
        if (aliases.group(symbol) == symbol) {
          eligible[symbol] = aliases.is_written(t) && !aliases.reaches_input(t) &&
                             !aliases.has_strides_read(t) && is_dense(t);
        } else if (views) {
          const Path& before = paths[source];
          paths[symbol] = {before.invertible && node.op->rules->inverse,
                           before.parts + (t.numel() < node.inputs[0].get<Tensor>().numel() ? 1 : 0),
                           before.length + 1};
        } else if (updates) {
          paths[symbol] = paths[source];
        } else {
          refuse(symbol);
        }
      });
    }
    // A write to a view of a constant has no base in the graph.
    if (node.op && source == kNoSymbol && may_alias(*node.op)) for_symbols(node.outputs, refuse);
  }
  return eligible;
}

class Functionalizer {
 public:
  explicit Functionalizer(Graph& graph)
      : graph_(graph),
        aliases_(graph),
        eligible_(find_eligible(graph, aliases_)),
        known_(graph.symbol_count()) {}

  // Leaves the graph's nodes alone if some update cannot be rewritten.
  void run() {
    if (std::ranges::count(eligible_, true) == 0) return;
    for (const Node& node : graph_.nodes) {
      const Symbol source = node.inputs.empty() ? kNoSymbol : symbol_of(node.inputs[0]);
      const bool derives = node.op && may_alias(*node.op) && is_tracked(source);
      if (derives && is_update(node)) {
        update(node);
      } else if (derives) {
        known_[symbol_of(node.result())] = {node.result(), &node, same_as(source)};
      } else {
        nodes_.push_back(with_present_inputs(node));
        for (const Value& output : node.outputs)
          for_tensors(output, [&](const Tensor& t) { known_[symbol_of(t)] = {t, nullptr, kNoSymbol, t}; });
      }
    }
    Values outputs = graph_.outputs;
    refresh(outputs);
    graph_.outputs = std::move(outputs);
    graph_.nodes = std::move(nodes_);
  }

 private:
  // A base has no parent. The result of an update has one but no view: it is that same tensor.
  struct Known {
    Tensor declared;
    const Node* view = nullptr;
    Symbol parent = kNoSymbol;
    Tensor present = {}, taken_from = {};
  };

  bool is_tracked(Symbol symbol) const {
    return symbol != kNoSymbol && symbol < std::ssize(eligible_) && eligible_[aliases_.group(symbol)];
  }
  Symbol same_as(Symbol symbol) const {
    const Known& known = known_[symbol];
    return known.parent != kNoSymbol && !known.view ? known.parent : symbol;
  }

  Tensor present(Symbol symbol) {
    Known& known = known_[same_as(symbol)];
    if (!known.view) return known.present;
    const Tensor parent = present(known.parent);
    if (known.present.defined() && is_same(parent, known.taken_from)) return known.present;
    Node view = with_present_inputs(*known.view);
    view.outputs = {known.present = graph_.add_tensor(known.declared, known.declared.impl_().dynamic_dims)};
    nodes_.push_back(std::move(view));
    known.taken_from = parent;
    return known.present;
  }

  void refresh(Values& values) {
    for (Value& value : values)
      for_tensors(value, [&](Tensor& t) { t = is_tracked(symbol_of(t)) ? present(symbol_of(t)) : t; });
  }

  Node with_present_inputs(Node node) {
    refresh(node.inputs);
    return node;
  }

  void update(const Node& node) {
    Symbol symbol = same_as(symbol_of(node.inputs[0]));
    known_[symbol_of(node.result())] = {node.result(), nullptr, symbol};
    const Values arguments = with_present_inputs(node).inputs;
    const size_t first = nodes_.size();
    Tensor value = record([&] {
      Values results;
      call(*node.op->functional, arguments, results);
      const auto& result = results[0].get<Tensor>();
      check(result.shape() == node.result().shape() && can_cast(result.dtype(), node.result().dtype()),
            "the update is not valid");
      return result.dtype() == node.result().dtype() ? result : _to_copy(result, node.result().dtype());
    });
    for (; known_[symbol].view; symbol = known_[symbol].parent) {
      value.impl_().dynamic_dims = known_[symbol].declared.impl_().dynamic_dims;
      const Node view = with_present_inputs(*known_[symbol].view);
      view.op->unbox(view.inputs.data(), [&](const AnyArgs& args) {
        value = record([&] { return view.op->rules->inverse(args, value); });
      });
    }
    // The new base lies as the old one did, so that each view of it is still a view.
    Known& base = known_[symbol];
    value.impl_().strides = base.declared.strides();
    value.impl_().dynamic_dims = base.declared.impl_().dynamic_dims;
    graph_.pinned[symbol_of(value)] = true;
    base.present = value;
    for (Node& added : std::span(nodes_).subspan(first)) {
      inherit(added, node);
      added.places = node.places;
    }
  }

  Tensor record(FunctionRef<Tensor()> body) {
    const Capture capture(graph_, nodes_, Capture::Depth::whole);
    return body();
  }

  Graph& graph_;
  Aliases aliases_;
  std::vector<bool> eligible_;
  std::vector<Known> known_;
  std::vector<Node> nodes_;
};

}  // namespace

void functionalize(Graph& graph) {
  try {
    Functionalizer(graph).run();
  } catch (const Error& error) {  // A run raises it again, if it is real.
    rethrow_if_interrupted(error);
  } catch (const Undecided&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace taper::detail
