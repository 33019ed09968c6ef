// Runs a graph by plans, which it makes on first meeting a set of sizes and keeps in a bounded cache.
#pragma once

#include "base/mutex.h"
#include "compiler/plan/plan.h"

namespace taper::detail {

class Executor {
 public:
  explicit Executor(const Interpreter& interpreter) : interpreter_(interpreter) {}

  // Any number of threads may call it at once. Each has an arena of its own.
  Values run(std::span<const Value> inputs, const OutputReadyCallback* early = nullptr);

 private:
  struct Workspace {
    Interpreter::Frame frame;
    Buffer arena = {};
  };

  size_t run_plan(size_t first, Workspace& workspace, const OutputReadyCallback* early);

  const Interpreter& interpreter_;
  Mutex mutex_;  // Held only to take one of these out, or to put it back.
  std::vector<std::unique_ptr<Workspace>> workspaces_;
  std::vector<std::unique_ptr<Plan>> plans_;  // The latest to be used is last.
  int64_t plan_bytes_ = 0;
};

// What a run at the examples' sizes does, step by step.
struct PlanSummary {
  struct Entry {
    std::string op, formula, result, module;
    bool planned;  // Or else it is interpreted.
  };
  std::vector<Entry> entries;
  int64_t arena_bytes = 0;
};
PlanSummary summarize_plans(const Interpreter& interpreter);

}  // namespace taper::detail
