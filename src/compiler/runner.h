// A graph that is ready to run on a device.
#pragma once

#include <memory>
#include <span>
#include <unordered_set>

#include "compiler/plan/executor.h"

namespace taper::detail {

// The storages of the constant tensors that the graph's nodes read, or that it returns.
std::unordered_set<const Storage*> constant_storages(const Graph& graph);

class Runner {
 public:
  // An `optimized` graph comes from optimize(), and is run by plans. Any other is interpreted. In both cases
  // the constructor has the device's back end prepare the constants.
  Runner(Graph graph, bool optimized, Device device);

  // The outputs never share memory with the graph's constants, so the caller may write to them.
  // See Executor::run() for the other arguments.
  Values run(std::span<const Value> inputs, const OutputReadyCallback* on_ready = nullptr,
             std::span<Value> donated = {}) const;
  const Interpreter& interpreter() const { return interpreter_; }

 private:
  Device device_;
  Interpreter interpreter_;
  std::unique_ptr<Executor> executor_;  // Null if the graph is interpreted.
  std::unordered_set<const Storage*> constants_;
};

}  // namespace taper::detail
