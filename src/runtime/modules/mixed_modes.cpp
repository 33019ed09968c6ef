#include "runtime/modules/mixed_modes.h"

#include "runtime/modes.h"
#include "runtime/modules/numbers.h"

namespace taper::detail {
namespace {

const char* name_of_mode(bool training) { return training ? "training" : "eval"; }

bool have_same_shapes(const Values& a, const Values& b) {
  return std::ranges::equal(a, b, [](const Value& x, const Value& y) {
    return x.get<Tensor>().shape() == y.get<Tensor>().shape() &&
           x.get<Tensor>().dtype() == y.get<Tensor>().dtype();
  });
}

// Builds the mixed graph by walking the calls of the root's mode. For a module in the other mode, it takes
// the nodes of the same call in the other graph.
class ModeMixer {
 public:
  ModeMixer(const Exported& model, const Modes& modes)
      : model_(model),
        modes_(modes),
        sources_{CallGraph(model, model.graph, model.calls),
                 CallGraph(model, model.training->graph, model.calls)},
        finders_{NumberFinder(sources_[0]), NumberFinder(sources_[1])} {}

  std::unique_ptr<CallGraph> mix() {
    const Graph& root = sources_[modes_.training].graph;
    Values unused(root.symbol_count());
    graph_.inputs = root.inputs;
    define_anew(graph_.inputs, root, graph_, unused);
    Values table = table_for(modes_.training);
    copy_call(modes_.training, -1, -1, table);
    graph_.outputs = root.outputs;
    substitute_all(graph_.outputs, table);
    return std::make_unique<CallGraph>(model_, std::move(graph_), calls_);
  }

 private:
  // Returns a table from the symbols of that mode's graph to the new values, with only the inputs filled in.
  Values table_for(bool training) const {
    const Graph& source = sources_[training].graph;
    Values table(source.symbol_count());
    for (size_t i = 0; i < source.inputs.size(); ++i) {
      if (!is_constant(source.inputs[i])) table[symbol_of(source.inputs[i])] = graph_.inputs[i];
    }
    return table;
  }

  void copy_node(Node node, bool training, int32_t call, Values& table) {
    substitute_all(node.inputs, table);
    define_anew(node.outputs, sources_[training].graph, graph_, table);
    node.call = call;
    node.module = call < 0 ? "" : calls_[call].path;
    graph_.nodes.push_back(std::move(node));
  }

  // Copies the inside of a call, or with -1 the whole graph. `copy` is the call in the mixed graph.
  void copy_call(bool training, int32_t call, int32_t copy, Values& table) {
    const CallGraph& source = sources_[training];
    if (!training) check_has_calls_of_training(call);
    const size_t end = call < 0 ? source.graph.nodes.size() : source.calls[call].end;
    for (size_t i = call < 0 ? 0 : source.calls[call].begin; i < end;) {
      int32_t inner = source.graph.nodes[i].call;
      if (inner == call) {
        copy_node(source.graph.nodes[i++], training, copy, table);
        continue;
      }
      while (source.calls[inner].caller != call) inner = source.calls[inner].caller;
      calls_.push_back({source.calls[inner].path, copy});
      const auto inner_copy = static_cast<int32_t>(calls_.size() - 1);
      if (modes_.of(source.calls[inner].path) == training)
        copy_call(training, inner, inner_copy, table);
      else
        copy_from_other_mode(training, inner, inner_copy, table);
      i = source.calls[inner].end;
    }
  }

  std::optional<size_t> same_call_in_other_mode(bool training, size_t call) const {
    const CallSpan& span = sources_[training].calls[call];
    const std::vector<size_t>& others = sources_[!training].calls_of(span.path);
    check(others.empty() || others.size() == sources_[training].calls_of(span.path).size(),
          "'{}' cannot be in {} mode alone, as the model calls it more often in one mode than in the other",
          span.path, name_of_mode(!training));
    return others.empty() ? std::nullopt : std::optional(others[span.occurrence]);
  }

  // A module such as stochastic depth leaves no node in eval mode. Its place in that graph is not known.
  void check_has_calls_of_training(int32_t call) const {
    const auto& [in_eval, in_training] = sources_;
    const std::string path = call < 0 ? "" : in_eval.calls[call].path;
    for (const CallSpan& span : in_training.calls) {
      if ((span.caller < 0 ? "" : in_training.calls[span.caller].path) != path) continue;
      check(!modes_.of(span.path) || !in_eval.calls_of(span.path).empty(),
            "'{}' cannot be in training mode alone, as the export has no trace of it in eval mode. Set the "
            "mode "
            "of the module that calls it",
            span.path);
    }
  }

  // Adds the nodes that compute `numbers` of that mode's graph, from `tensors` and the graph's inputs.
  void derive(bool training, const Values& numbers, Values tensors, const std::string& path, Values& table) {
    std::set<Symbol> known;
    for (const Value& input : sources_[training].user_inputs()) {
      tensors.push_back(input);
      known.insert(symbol_of(input));
    }
    std::vector<Node> nodes;
    for (const Value& number : numbers) {
      check(finders_[training].derive(number, tensors, known, nodes),
            "'{}' cannot be in a mode of its own, as it shares a size with other modules that its arguments "
            "and results do not have",
            path);
    }
    for (const Node& node : nodes) copy_node(node, training, -1, table);
  }

  void copy_from_other_mode(bool training, size_t call, int32_t copy, Values& table) {
    const std::string& path = sources_[training].calls[call].path;
    const Boundary own = sources_[training].boundary_of(call);
    Values results = own.arguments;
    substitute_all(results, table);
    if (const std::optional<size_t> counterpart = same_call_in_other_mode(training, call)) {
      const Boundary other = sources_[!training].boundary_of(*counterpart);
      check(have_same_shapes(own.arguments, other.arguments) && have_same_shapes(own.results, other.results),
            "'{}' cannot be in {} mode alone, as it takes or returns other tensors in that mode", path,
            name_of_mode(!training));
      Values other_table = table_for(!training);
      for (size_t i = 0; i < other.arguments.size(); ++i)
        other_table[symbol_of(other.arguments[i])] = results[i];
      derive(!training, other.numbers, other.arguments, path, other_table);
      copy_call(!training, static_cast<int32_t>(*counterpart), copy, other_table);
      results = other.results;
      substitute_all(results, other_table);
    } else {
      // In the other mode, the module returns its argument.
      check(have_same_shapes(own.arguments, own.results),
            "'{}' cannot be in {} mode alone, as the model does not call it in that mode", path,
            name_of_mode(!training));
    }
    for (size_t i = 0; i < results.size(); ++i) table[symbol_of(own.results[i])] = results[i];
    Values tensors = own.arguments;
    std::ranges::copy(own.results, std::back_inserter(tensors));
    derive(training, own.escaping_numbers, std::move(tensors), path, table);
  }

  const Exported& model_;
  const Modes& modes_;
  std::array<CallGraph, 2> sources_;  // Of eval mode, and of training mode.
  std::array<NumberFinder, 2> finders_;
  Graph graph_;
  std::vector<ModuleCall> calls_;
};

}  // namespace

std::unique_ptr<CallGraph> graph_in_modes(const Exported& model, const Modes& modes) {
  if (model.training && !modes.in_other_mode.empty()) return ModeMixer(model, modes).mix();
  if (model.training)
    return std::make_unique<CallGraph>(model, graph_in_mode(model, modes.training), model.calls);
  Graph graph = model.graph;
  std::vector<ModuleCall> calls = model.calls;
  locate_calls(graph, calls);
  switch_mode(graph, model, [&](const Node& node) { return modes.of(node.module) != model.is_training; });
  return std::make_unique<CallGraph>(model, std::move(graph), calls);
}

}  // namespace taper::detail
