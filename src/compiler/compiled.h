// A graph as a function that can be called with or without gradients. It is compiled on first use: for
// inference, or, if inputs require grad, as a forward and a backward half that together are one node of
// autograd.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "compiler/runner.h"

namespace taper::detail {

// How many bytes this thread's latest call of a compiled graph saved for the backward pass, at the examples'
// sizes. It is -1 if that call recorded a tape as it ran.
int64_t& latest_saved_bytes();

struct Training;

class Compiled {
 public:
  // Graphs that take the source's place when no gradient is needed.
  struct Inference {
    // The graph without autocast's casts. It is optimized with matmuls that round to bfloat16 themselves.
    std::optional<Graph> in_float32;
    // An earlier result of optimized_graph(), such as the one that a .taper file caches.
    std::optional<Graph> optimized;
  };

  // If `optimized` is false, the graph is interpreted as it stands. Its constants must be on the CPU,
  // whichever device it runs on.
  Compiled(Graph graph, bool optimized, Device device, Inference inference = {})
      : source_(std::move(graph)),
        optimized_(optimized),
        device_(device),
        for_inference_(std::move(inference)) {}

  // Any number of threads may call this at once.
  Values run(std::span<const Value> inputs, const OutputReadyCallback* on_ready = nullptr);
  // What runs the calls that need no gradients. The first request compiles it.
  const Runner& inference();
  // The graph optimized for inference, with its weights not yet packed. Nothing if it cannot be optimized.
  std::optional<Graph> optimized_graph() const;
  // Whether a gradient of the graph has been computed with create_graph.
  bool has_higher_derivatives();

 private:
  // Fills `cached` if it is empty.
  const Runner& runner(std::unique_ptr<Runner>& cached, bool optimized);
  // Null if the graph cannot be differentiated ahead of a run. `tracked` says which inputs require grad.
  std::shared_ptr<Training> training(const std::vector<bool>& tracked);

  Graph source_;
  bool optimized_;
  Device device_;
  Inference for_inference_;
  std::atomic<const Runner*> ready_inference_ =
      nullptr;   // Lets a warm call find `inference_` without the lock.
  Mutex mutex_;  // It guards the members below.
  std::unique_ptr<Runner> inference_;
  std::unique_ptr<Runner> unoptimized_;  // For calls that autograd records operator by operator.
  // By the inputs that require grad, and the memory budget.
  std::map<std::pair<std::vector<bool>, double>, std::shared_ptr<Training>> trainings_;
};

}  // namespace taper::detail
