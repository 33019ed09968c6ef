// Runs a graph by plans. It makes a plan when it first meets a set of input sizes, and keeps it in a bounded
// cache.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/caller_slots.h"
#include "base/mutex.h"
#include "compiler/plan/plan.h"

namespace taper::detail {

class Executor {
 public:
  // The interpreter runs the nodes that cannot be planned. It must outlive the executor.
  explicit Executor(const Interpreter& interpreter) : interpreter_(interpreter) {}

  // Any number of threads may call this at once. An output that has gone to `on_ready` is None in the result.
  // `donated` is empty, or is `inputs` again. It is then emptied, and the run frees each after its last use.
  Values run(std::span<const Value> inputs, const OutputReadyCallback* on_ready = nullptr,
             std::span<Value> donated = {});

 private:
  // The memory for one run. Concurrent runs each have their own.
  struct Workspace {
    Interpreter::Frame frame;
    Buffer arena = {};
    // The plans that its runs used last, one for each starting node. A run at the same sizes takes no lock.
    std::map<size_t, std::unique_ptr<Plan>> plans = {};
  };

  // Takes a suitable plan out of the cache, or makes one. No other thread can get that plan until it is put
  // back.
  std::unique_ptr<Plan> take_plan(size_t first, const Values& slots);
  void put_back(std::unique_ptr<Plan> plan);
  // Runs the plan that starts at node `first`, and returns the index of the node after it.
  size_t run_plan(size_t first, Workspace& workspace, const OutputReadyCallback* on_ready);

  const Interpreter& interpreter_;
  CallerSlots<Workspace> workspaces_;
  Mutex mutex_;                               // It guards the members below, and is never held during a run.
  std::vector<std::unique_ptr<Plan>> plans_;  // The most recently used is last.
  int64_t plan_bytes_ = 0;
};

// What a run at the example's sizes does, call by call.
struct PlanSummary {
  struct Entry {
    std::string op;
    std::string fused_ops;  // The pointwise ops that are fused into the call.
    std::string result;     // The dtype and the shape of the first result.
    std::string module;
    bool planned;       // False for a node that the interpreter runs.
    int64_t chain = 0;  // The number, from 1, of the chain that may run it band by band, or 0.
  };
  std::vector<Entry> entries;
  int64_t arena_bytes = 0;  // The largest that any of the plans needs.
};
PlanSummary summarize_plans(const Interpreter& interpreter);

}  // namespace taper::detail
