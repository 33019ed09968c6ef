// A graph as a function. It is optimized on first use: for inference, or, when inputs are tracked, as a
// forward and a backward half that take one step of the tape.
#pragma once

#include <map>
#include <unordered_set>

#include "base/mutex.h"
#include "compiler/plan/executor.h"

namespace taper::detail {

// How many bytes this thread's latest call of a compiled graph saved for the backward pass, at the examples'
// sizes. It is -1 if that call recorded a tape as it ran.
int64_t& latest_saved_bytes();

// A graph that is ready to run. Its outputs never share memory with its constants.
class Runner {
 public:
  // An `optimized` graph comes from optimize().
  Runner(Graph graph, bool optimized, Device device);

  Values run(std::span<const Value> inputs, const OutputReadyCallback* early = nullptr) const;
  const Interpreter& interpreter() const { return interpreter_; }

 private:
  Device device_;
  Interpreter interpreter_;
  std::unique_ptr<Executor> executor_;
  std::unordered_set<const Storage*> constants_;
};

struct Training;

class Compiled {
 public:
  // What may stand for the graph where no gradient is needed.
  struct Inference {
    std::optional<Graph> rounding;  // To be optimized with bfloat16 products.
    std::optional<Graph> ready;     // What optimized_graph() gave.
  };

  // Unless it is `optimized`, the graph is interpreted as it stands. Its constants are on the CPU, whatever
  // device it runs on.
  Compiled(Graph graph, bool optimized, Device device, Inference inference = {})
      : source_(std::move(graph)), optimized_(optimized), device_(device), stand_in_(std::move(inference)) {}

  // Any number of threads may call it at once.
  Values run(std::span<const Value> inputs, const OutputReadyCallback* early = nullptr);
  const Runner& inference();
  // For inference, with its weights not yet packed. Nothing if it cannot be optimized.
  std::optional<Graph> optimized_graph() const;

 private:
  const Runner& runner(std::unique_ptr<Runner>& kept, bool optimized);
  std::shared_ptr<Training> training(const std::vector<bool>& tracked);

  Graph source_;
  bool optimized_;
  Device device_;
  Inference stand_in_;
  Mutex mutex_;
  std::unique_ptr<Runner> inference_, plain_;
  // Null where the graph cannot be differentiated ahead of a run.
  std::map<std::pair<std::vector<bool>, double>, std::shared_ptr<Training>> trainings_;
};

}  // namespace taper::detail
