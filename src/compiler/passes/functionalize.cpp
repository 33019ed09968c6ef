// Replaces in-place operators on intermediate values with operators that write nothing.
//
// A write through a view becomes a new value of the view's base, which is made by applying the inverse of
// each view in between. For example, `x[0].add_(1)` becomes `x2 = select_scatter(x, x[0] + 1, 0, 0)`. Any
// view that is read later is taken again from the new base. Writes to inputs and to state stay as they are,
// in their order. A plan turns the copies that this makes back into writes in place.
#include <taper/ops.h>

#include "compiler/passes/passes.h"
#include "compiler/rewriter.h"
#include "core/promotion.h"
#include "graph/capture.h"
#include "graph/node_builder.h"

namespace taper::detail {
namespace {

Symbol symbol_of_self(const Node& node) { return node.inputs.empty() ? kNoSymbol : symbol_of(self_of(node)); }

// Whether the node calls an in-place operator that has a functional variant with the same arguments.
bool is_in_place_update(const Node& node) {
  const Op& op = *node.op;
  return op.functional && op.parameters[0].written && !op.has(Tag::random | Tag::changes_shape) &&
         node.outputs.size() == 1 && op.parameters.size() == op.functional->parameters.size();
}

// Whether the result is a view in every run. A reshape is one only if its input is contiguous in every run,
// which is known of a base and of a view with a static shape.
bool is_always_view(const Node& node, bool input_is_base) {
  if (!has_one_tensor_result(node) || !self_of(node).is<Tensor>()) return false;
  if (calls<nodes::contiguous>(node)) return false;
  if (!calls<nodes::reshape>(node)) return node.op->rules->view != nullptr;
  const Tensor& input = self_tensor(node);
  return input.is_contiguous() && (input_is_base || has_static_shape(input));
}

// The views that lead from a base to a value.
struct ViewChain {
  // The inverse of a partial view copies the whole tensor, and a plan removes only the outermost such copy.
  bool is_worth_inverting() const { return is_invertible && partial_views <= 1; }

  bool is_invertible = true;
  int partial_views = 0;  // Those that leave some elements out.
  int length = 0;
};

// Finds the groups of aliases whose writes can all be rewritten. The result is indexed by the group's symbol.
std::vector<bool> find_eligible_groups(const Graph& graph, const Aliases& aliases) {
  std::vector<ViewChain> chains(graph.symbol_count());
  std::vector<bool> eligible(graph.symbol_count());
  const auto refuse = [&](Symbol symbol) { eligible[aliases.group(symbol)] = false; };
  for (const Node& node : graph.nodes) {
    const Symbol source = symbol_of_self(node);
    const bool may_rewrite = node.op && !node.autocast && source != kNoSymbol;
    const bool is_update = may_rewrite && is_in_place_update(node);
    const bool is_view = may_rewrite && !is_update && is_always_view(node, chains[source].length == 0);

    if (!node.op && writes(node)) for_symbols(node.inputs, refuse);
    if (node.op && !(is_update && chains[source].is_worth_inverting()))
      for_written(node, [&](const Value& target) { for_symbols(target, refuse); });

    const auto note_result = [&](const Tensor& t) {
      const Symbol symbol = symbol_of(t);
      const bool is_base = aliases.group(symbol) == symbol;
      if (is_base) {
        eligible[symbol] =
            aliases.is_written(t) && !aliases.reaches_input(t) && !aliases.has_strides_read(t) && is_dense(t);
      } else if (is_view) {
        ViewChain chain = chains[source];
        chain.is_invertible = chain.is_invertible && node.op->rules->inverse;
        if (t.numel() < self_tensor(node).numel()) ++chain.partial_views;
        ++chain.length;
        chains[symbol] = chain;
      } else if (is_update) {
        chains[symbol] = chains[source];
      } else {
        refuse(symbol);
      }
    };
    for (const Value& output : node.outputs) for_tensors(output, note_result);
    // A view of a constant has no base in the graph that a write could replace.
    if (node.op && source == kNoSymbol && may_alias(*node.op)) for_symbols(node.outputs, refuse);
  }
  return eligible;
}

class Functionalizer {
 public:
  explicit Functionalizer(Graph& graph)
      : graph_(graph),
        aliases_(graph),
        eligible_(find_eligible_groups(graph, aliases_)),
        states_(graph.symbol_count()) {}

  // If an update turns out to be invalid, this throws before it has changed the graph's nodes.
  void run() {
    if (std::ranges::count(eligible_, true) == 0) return;
    for (const Node& node : graph_.nodes) visit(node);
    Values outputs = graph_.outputs;
    bring_up_to_date(outputs);
    graph_.outputs = std::move(outputs);
    graph_.nodes = std::move(nodes_);
  }

 private:
  // What is known of a value of the old graph. A base has no parent. A view has a parent and a `view` node.
  // The result of an in-place operator has only a parent, as it is that same tensor.
  struct ValueState {
    Tensor declared;
    const Node* view = nullptr;
    Symbol parent = kNoSymbol;
    Tensor current = {};     // The value of the new graph that last stood for it.
    Tensor taken_from = {};  // For a view, the parent's `current` when this one's was made.
  };

  void visit(const Node& node) {
    const Symbol source = symbol_of_self(node);
    const bool is_tracked_alias = node.op && may_alias(*node.op) && is_eligible(source);
    if (is_tracked_alias && is_in_place_update(node)) {
      rewrite_update(node);
    } else if (is_tracked_alias) {
      // A view is emitted only when something reads it.
      states_[symbol_of(node.result())] = {
        .declared = node.result(), .view = &node, .parent = resolve(source)};
    } else {
      nodes_.push_back(with_current_inputs(node));
      for (const Value& output : node.outputs)
        for_tensors(output, [&](const Tensor& t) { states_[symbol_of(t)] = {.declared = t, .current = t}; });
    }
  }

  bool is_eligible(Symbol symbol) const {
    return symbol != kNoSymbol && symbol < std::ssize(eligible_) && eligible_[aliases_.group(symbol)];
  }

  // Maps the result of an in-place operator to the tensor that it wrote, and any other value to itself.
  Symbol resolve(Symbol symbol) const {
    const ValueState& state = states_[symbol];
    return state.parent != kNoSymbol && !state.view ? state.parent : symbol;
  }

  // Returns the value with all writes so far. A view is taken again if its parent has changed.
  Tensor current_value(Symbol symbol) {
    ValueState& state = states_[resolve(symbol)];
    if (!state.view) return state.current;
    const Tensor parent = current_value(state.parent);
    if (state.current.defined() && is_same(parent, state.taken_from)) return state.current;
    Node view = with_current_inputs(*state.view);
    state.current = graph_.add_tensor(state.declared, state.declared.impl_().dynamic_dims);
    state.taken_from = parent;
    view.outputs = {state.current};
    nodes_.push_back(std::move(view));
    return state.current;
  }

  void bring_up_to_date(Values& values) {
    for (Value& value : values) {
      for_tensors(value, [&](Tensor& t) {
        if (is_eligible(symbol_of(t))) t = current_value(symbol_of(t));
      });
    }
  }

  Node with_current_inputs(Node node) {
    bring_up_to_date(node.inputs);
    return node;
  }

  void rewrite_update(const Node& node) {
    Symbol target = resolve(symbol_of_self(node));
    states_[symbol_of(node.result())] = {.declared = node.result(), .parent = target};
    const Values arguments = with_current_inputs(node).inputs;
    const size_t first_added = nodes_.size();
    Tensor value = record([&] {
      Values results;
      call(*node.op->functional, arguments, results);
      const auto& result = results[0].get<Tensor>();
      const DType dtype = node.result().dtype();
      check(result.shape() == node.result().shape() && can_cast(result.dtype(), dtype),
            "the result does not fit the tensor that it is written to");
      return result.dtype() == dtype ? result : _to_copy(result, dtype);
    });

    // Climb from the written view to its base, making each parent's new value from its child's.
    for (; states_[target].view; target = states_[target].parent) {
      value.impl_().dynamic_dims = states_[target].declared.impl_().dynamic_dims;
      const Node view = with_current_inputs(*states_[target].view);
      view.op->unbox(view.inputs.data(), [&](const AnyArgs& args) {
        value = record([&] { return view.op->rules->inverse(args, value); });
      });
    }

    // The new base keeps the old one's strides, so that each view of it is still a view.
    ValueState& base = states_[target];
    value.impl_().strides = base.declared.strides();
    value.impl_().dynamic_dims = base.declared.impl_().dynamic_dims;
    graph_.pinned[symbol_of(value)] = true;
    base.current = value;
    for (Node& added : std::span(nodes_).subspan(first_added)) {
      inherit(added, node);
      added.sources = node.sources;
    }
  }

  // Adds the operators that `body` calls to the new graph.
  Tensor record(FunctionRef<Tensor()> body) {
    const Capture capture(graph_, nodes_, Capture::Depth::whole);
    return body();
  }

  Graph& graph_;
  Aliases aliases_;
  std::vector<bool> eligible_;
  std::vector<ValueState> states_;  // By symbol.
  std::vector<Node> nodes_;
};

}  // namespace

void functionalize(Graph& graph) {
  try {
    Functionalizer(graph).run();
  } catch (const Error& error) {  // If the error is real, the node raises it again when the graph runs.
    rethrow_if_interrupted(error);
  } catch (const Undecided&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace taper::detail
