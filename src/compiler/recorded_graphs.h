// The cache of the graphs that taper.compile has recorded.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "compiler/compiled.h"

namespace taper::detail {

// A graph, with the arguments of one call.
struct RecordedGraph {
  Graph graph;
  Device device;
  Values inputs;
  // The positions, in rising order, of the inputs that are wrapped numbers. The graph takes each as a tensor
  // of no dimensions.
  std::vector<size_t> numbers;
};

// A number is compiled as a constant, which patterns can match, until a call brings another value. The graph
// is then compiled again with that number as an input.
class RecordedGraphs {
 public:
  // Unless `compiles_all` is set, a stream of graphs that never repeat stops being compiled.
  explicit RecordedGraphs(bool compiles_all);

  // Any number of threads may call this at once.
  Values run(RecordedGraph recorded);
  int64_t compilations() const { return compilations_; }
  // Whether the gradient of one of the graphs has been computed with create_graph.
  bool has_higher_derivatives() const { return has_higher_derivatives_; }

 private:
  struct Version {
    std::vector<double> numbers;   // The values at the time of compiling.
    std::vector<bool> is_varying;  // For each number, whether it is an input of `compiled`.
    std::shared_ptr<Compiled> compiled;
  };

  struct Entry {
    std::string key;
    std::shared_ptr<const Version> version;
  };

  // Returns the version that suits the call. It takes the recorded graph if it must make a new one.
  std::shared_ptr<const Version> find(RecordedGraph& recorded);

  bool compiles_all_;
  std::atomic<int64_t> compilations_{0};
  std::atomic<bool> has_higher_derivatives_{false};
  Mutex mutex_;               // It guards the members below.
  std::list<Entry> entries_;  // The most recently used is first.
  int64_t credit_;            // Each call earns one, and each compilation spends several.
};

}  // namespace taper::detail
