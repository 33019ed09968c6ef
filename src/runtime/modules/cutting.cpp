#include "runtime/modules/cutting.h"

#include "runtime/modules/numbers.h"

namespace taper::detail {
namespace {

class GraphCutter {
 public:
  GraphCutter(const CallGraph& source, const Changes& changes)
      : source_(source), changes_(changes), finder_(source) {}

  CutGraph cut(int32_t scope) && {
    Graph& graph = cut_.graph;
    graph.pinned = source_.graph.pinned;
    graph.inputs = source_.graph.inputs;
    graph.outputs = source_.graph.outputs;
    if (scope >= 0) enter(source_.boundary_of(scope));
    for_symbols(graph.inputs, [&](Symbol symbol) { known_.insert(symbol); });

    const size_t end = scope < 0 ? source_.graph.nodes.size() : source_.calls[scope].end;
    for (size_t i = scope < 0 ? 0 : source_.calls[scope].begin; i < end;) {
      const Node& node = source_.graph.nodes[i];
      int32_t live = -1;
      for (int32_t call = node.call; call != scope; call = source_.calls[call].caller) {
        if (changes_.live.contains(source_.calls[call].path)) live = call;
      }
      if (live < 0) {
        for_symbols(node.outputs, [&](Symbol symbol) { known_.insert(symbol); });
        graph.nodes.push_back(node);
        ++i;
      } else {
        add_live_call(live);
        i = source_.calls[live].end;
      }
    }
    return std::move(cut_);
  }

 private:
  // An argument that is a weight gets a value of its own, as the caller may pass another tensor.
  void enter(const Boundary& boundary) {
    Graph& graph = cut_.graph;
    graph.inputs.resize(source_.model.weights.size());
    for (const Value& argument : boundary.arguments) {
      if (const std::optional<size_t> weight = source_.weight_of(argument))
        graph.inputs[*weight] = graph.add_tensor(argument.get<Tensor>(), 0);
      graph.inputs.push_back(argument);
    }
    graph.outputs = boundary.results;
    for (size_t i = 0; i < boundary.numbers.size(); ++i) {
      if (finder_.derive(boundary.numbers[i], boundary.arguments, known_, graph.nodes)) continue;
      graph.inputs.push_back(boundary.numbers[i]);
      known_.insert(symbol_of(boundary.numbers[i]));
      cut_.outer_numbers.push_back(i);
    }
  }

  void add_live_call(int32_t call) {
    const std::string& path = source_.calls[call].path;
    check(changes_.live.at(path).module != nullptr,
          "'{}' was removed, but the exported graph calls it. Put nn.Identity() in its place", path);
    const Boundary boundary = source_.boundary_of(call);
    Node node{.inputs = boundary.arguments, .outputs = boundary.results, .module = path, .call = call};
    std::ranges::copy(boundary.numbers, std::back_inserter(node.inputs));
    cut_.graph.nodes.push_back(std::move(node));

    Values tensors = boundary.results;
    std::ranges::copy(boundary.arguments, std::back_inserter(tensors));
    for (const Value& number : boundary.escaping_numbers) {
      check(finder_.derive(number, tensors, known_, cut_.graph.nodes),
            "'{}' cannot be replaced or hooked, as the exported graph goes on to use a size from inside it. "
            "Change a module around it",
            path);
    }
  }

  const CallGraph& source_;
  const Changes& changes_;
  NumberFinder finder_;
  std::set<Symbol> known_;  // The values that the cut graph has defined so far.
  CutGraph cut_;
};

}  // namespace

CutGraph cut_graph(const CallGraph& source, int32_t scope, const Changes& changes) {
  return GraphCutter(source, changes).cut(scope);
}

std::optional<TensorList> match_tensors(const Values& expected, TensorList given) {
  if (given.size() < expected.size()) return std::nullopt;
  TensorList matched;
  TensorList rest = given;
  for (size_t i = 0; expected.size() > 1 && i < expected.size(); ++i) {
    const auto fits = [&](const Tensor& t) { return conforms_to(t, expected[i].get<Tensor>()); };
    const auto found = std::ranges::find_if(rest, fits);
    if (found == rest.end()) break;
    matched.push_back(*found);
    rest.erase(found);
  }
  if (matched.size() == expected.size()) return matched;
  given.resize(expected.size());
  return given;
}

Values results_of_live_call(const ModuleTree& tree, const Graph& graph, const Node& call,
                            TensorList returned) {
  const size_t count = returned.size();
  if (count > 1 && call.outputs.size() == 1 && tree.modules[*tree.find(call.module)].is_leaf_layer()) {
    for (const Node& node : graph.nodes) {
      for_symbols(node.inputs, [&](Symbol symbol) {
        check(symbol != symbol_of(call.outputs[0]), "'{}' returned {} tensors, where the model takes one",
              call.module, count);
      });
    }
    return {std::move(returned)};
  }
  const std::optional<TensorList> results = match_tensors(call.outputs, std::move(returned));
  check(results.has_value(), "'{}' returned {} tensors, where the model takes {}", call.module, count,
        call.outputs.size());
  return {results->begin(), results->end()};
}

void with_advice_on_sizes(FunctionRef<void()> body) {
  try {
    body();
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    fail(
        "{}. The exported graph is fixed to the sizes and dtypes that it had there, and a changed module, "
        "weight "
        "or argument no longer fits them. Replace that module too, or change the model in PyTorch and export "
        "it again",
        error.what());
  }
}

}  // namespace taper::detail
