// Named passes, and the runner that every change to a graph goes through. The runner gives tools one place to
// watch the optimizer, and lets the tests verify the graph after each pass. See docs/adding-a-pass.md.
#pragma once

#include <functional>
#include <initializer_list>
#include <span>
#include <string_view>

#include "base/function_ref.h"
#include "base/scoped.h"

namespace taper::detail {

struct Graph;

struct Pass {
  std::string_view name;  // A string literal. By convention it is the name of the function.
  std::function<void(Graph&)> run;
};

// Runs the passes in order. Before each pass it checks whether the caller has cancelled. After each pass it
// tells this thread's PassObserver, and verifies the graph if the environment sets TAPER_VERIFY_GRAPHS=1.
void run_passes(Graph& graph, std::span<const Pass> passes);
void run_passes(Graph& graph, std::initializer_list<Pass> passes);
// The same for one pass, which is usually a lambda that supplies the pass's other arguments.
void run_pass(Graph& graph, std::string_view name, FunctionRef<void(Graph&)> run);

// For a pass that builds a new graph, `result`, instead of changing `source`. Call it once for each graph
// that the pass has built.
void report_built_graph(std::string_view name, const Graph& source, const Graph& result);

// While it lives, it is told of every pass that runs on this thread.
class PassObserver {
 public:
  PassObserver();
  virtual ~PassObserver() = default;

  virtual void before_pass(std::string_view name, const Graph& graph) = 0;
  virtual void after_pass(std::string_view name, const Graph& graph) = 0;

 private:
  Scoped<PassObserver*> registration_;
};

}  // namespace taper::detail
