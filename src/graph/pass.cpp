#include "graph/pass.h"

#include <cstdlib>

#include "base/cancel.h"
#include "graph/verifier.h"

namespace taper::detail {
namespace {

constinit thread_local PassObserver* pass_observer = nullptr;

bool is_verification_on() {
  static const bool is_on = [] {
    const char* value = std::getenv("TAPER_VERIFY_GRAPHS");
    return value != nullptr && std::string_view(value) == "1";
  }();
  return is_on;
}

// A damaged file can hold a graph that is invalid before any pass has run. That is no pass's fault, and the
// user should get the same error with verification as without it. So passes on such a graph are not verified.
bool should_verify_passes_on(const Graph& graph) { return is_verification_on() && !find_fault(graph); }

void finish_pass(std::string_view name, const Graph& graph, bool verify) {
  // The observer comes first, so that `taper inspect --passes` can show the graph that the verifier refuses.
  if (pass_observer) pass_observer->after_pass(name, graph);
  if (verify) verify_after_pass(name, graph);
}

void run_one_pass(Graph& graph, std::string_view name, FunctionRef<void(Graph&)> run, bool verify) {
  stop_if_cancelled();
  if (pass_observer) pass_observer->before_pass(name, graph);
  const Scoped unseen(dispatch_state().transform, nullptr);  // A graph may be built during a call under vmap.
  run(graph);
  finish_pass(name, graph, verify);
}

}  // namespace

void run_passes(Graph& graph, std::span<const Pass> passes) {
  const bool verify = should_verify_passes_on(graph);
  for (const Pass& pass : passes) run_one_pass(graph, pass.name, pass.run, verify);
}

void run_passes(Graph& graph, std::initializer_list<Pass> passes) {
  run_passes(graph, std::span(passes.begin(), passes.size()));
}

void run_pass(Graph& graph, std::string_view name, FunctionRef<void(Graph&)> run) {
  run_one_pass(graph, name, run, should_verify_passes_on(graph));
}

void report_built_graph(std::string_view name, const Graph& source, const Graph& result) {
  if (pass_observer) pass_observer->before_pass(name, source);
  finish_pass(name, result, should_verify_passes_on(source));
}

PassObserver::PassObserver() : registration_(pass_observer, this) {}

}  // namespace taper::detail
