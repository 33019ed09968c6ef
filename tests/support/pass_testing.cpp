#include "support/pass_testing.h"

#include <taper/ops.h>

#include <algorithm>
#include <optional>
#include <sstream>

#include "graph/interpreter.h"
#include "graph/verifier.h"

namespace taper::detail {
namespace {

// Drops the empty lines, and the first line's indentation from every line.
std::string without_indentation(std::string_view text) {
  std::istringstream lines{std::string(text)};
  std::string result;
  size_t indentation = std::string::npos;
  for (std::string line; std::getline(lines, line);) {
    const size_t start = line.find_first_not_of(' ');
    if (start == std::string::npos) continue;
    if (result.empty()) indentation = start;
    result += line.substr(std::min(start, indentation)) + "\n";
  }
  return result;
}

// The outputs of a run, and then the inputs as the run leaves them.
TensorList observable_results(const Graph& graph) {
  const Values inputs = arbitrary_inputs(graph);
  Values observed = Interpreter(graph).run(inputs);
  observed.insert(observed.end(), inputs.begin(), inputs.end());
  return as_tensors(observed);
}

testing::AssertionResult compute_the_same(const Graph& before, const Graph& after, double tolerance) {
  const TensorList expected = observable_results(before);
  const TensorList actual = observable_results(after);
  if (expected.size() != actual.size())
    return testing::AssertionFailure() << "the passes changed the number of inputs or outputs";
  for (size_t i = 0; i < expected.size(); ++i) {
    const bool is_close = expected[i].shape() == actual[i].shape() &&
                          allclose(actual[i].to(DType::float64), expected[i].to(DType::float64), tolerance,
                                   tolerance, /*equal_nan=*/true);
    if (is_close) continue;
    return testing::AssertionFailure() << "the passes changed result " << i << " from\n"
                                       << expected[i] << "\nto\n"
                                       << actual[i];
  }
  return testing::AssertionSuccess();
}

}  // namespace

testing::AssertionResult rewrites(const PassFunctions& passes, std::string_view before,
                                  std::string_view after, double tolerance) {
  const NoGrad no_grad;
  ParsedGraph parsed = parse_graph(before);
  parsed.names.show_layouts = parsed.names.show_layouts || after.find(" pinned") != std::string_view::npos;
  if (const std::optional<std::string> fault = find_fault(parsed.graph))
    return testing::AssertionFailure() << "the graph is invalid before any pass: " << *fault;

  Graph graph = parsed.graph;
  for (size_t i = 0; i < passes.size(); ++i) {
    passes[i](graph);
    if (const std::optional<std::string> fault = find_fault(graph))
      return testing::AssertionFailure() << "the graph is invalid after pass " << i << ": " << *fault;
  }
  const testing::AssertionResult same_text = is_same_text(print_graph(graph, parsed.names), after);
  return same_text ? compute_the_same(parsed.graph, graph, tolerance) : same_text;
}

testing::AssertionResult leaves_unchanged(const PassFunctions& passes, std::string_view text) {
  const ParsedGraph parsed = parse_graph(text);
  return rewrites(passes, text, print_graph(parsed.graph, parsed.names));
}

testing::AssertionResult is_same_text(std::string_view actual, std::string_view expected) {
  const std::string wanted = without_indentation(expected);
  if (actual == wanted) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the graph is\n\n" << actual << "\nbut should be\n\n" << wanted;
}

Values arbitrary_inputs(const Graph& graph) {
  constexpr uint64_t kFirstSeed = 1000;  // Above the seeds of a parsed graph's constants.
  Values inputs;
  for (const Value& input : graph.inputs) {
    if (input.is<Tensor>())
      inputs.emplace_back(arbitrary_tensor(input.get<Tensor>(), kFirstSeed + inputs.size()));
    else
      inputs.push_back(example_of(input));
  }
  return inputs;
}

}  // namespace taper::detail
