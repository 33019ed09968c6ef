#include "compiler/plan/executor.h"

namespace taper::detail {
namespace {

// The cache drops its oldest plans while it holds more than both of these.
constexpr size_t kPlansAlwaysKept = 4;
constexpr int64_t kPlanBytes = int64_t{8} << 20;

std::string describe(const Value& value) {
  return value.is<Tensor>() ? format("{} {}", value.get<Tensor>().dtype(), value.get<Tensor>().shape())
                            : value.kind();
}

}  // namespace

Values Executor::run(std::span<const Value> inputs, const OutputReadyCallback* early) {
  if (dispatch_state().mode) return interpreter_.run(inputs);  // It must see each call.
  const NoGrad no_grad;
  std::unique_ptr<Workspace> workspace;
  if (const std::lock_guard lock(mutex_); !workspaces_.empty()) {
    workspace = std::move(workspaces_.back());
    workspaces_.pop_back();
  }
  if (!workspace)
    workspace = std::make_unique<Workspace>(Workspace{Interpreter::Frame(interpreter_.graph())});
  std::vector<size_t> taken;
  const auto take = [&](size_t output, Tensor t) {
    taken.push_back(output);
    early->take(output, std::move(t));
  };
  const std::optional<OutputReadyCallback> noted =
      early ? std::optional(OutputReadyCallback{early->is_wanted, take}) : std::nullopt;
  Values outputs = interpreter_.run(inputs, workspace->frame, [&](size_t first) {
    return run_plan(first, *workspace, early ? &*noted : nullptr);
  });
  for (const size_t output : taken) outputs[output] = Value();
  const std::lock_guard lock(mutex_);
  workspaces_.push_back(std::move(workspace));
  return outputs;
}

size_t Executor::run_plan(size_t first, Workspace& workspace, const OutputReadyCallback* early) {
  Values& slots = workspace.frame.slots;
  std::unique_ptr<Plan> plan;
  {
    const std::lock_guard lock(mutex_);
    const auto found =
        std::find_if(plans_.rbegin(), plans_.rend(), [&](const auto& p) { return p->suits(first, slots); });
    if (found != plans_.rend()) {
      plan = std::move(*found);
      plans_.erase(std::next(found).base());
      plan_bytes_ -= plan->bytes();
    }
  }
  if (!plan) plan = std::make_unique<Plan>(interpreter_, first, slots);
  if (early) plan->find_early_outputs(interpreter_.graph());
  plan->run(slots, workspace.arena, early);
  const size_t end = plan->end();
  const std::lock_guard lock(mutex_);
  plan_bytes_ += plan->bytes();
  plans_.push_back(std::move(plan));
  for (; plans_.size() > kPlansAlwaysKept && plan_bytes_ > kPlanBytes; plans_.erase(plans_.begin()))
    plan_bytes_ -= plans_.front()->bytes();
  return end;
}

PlanSummary summarize_plans(const Interpreter& interpreter) {
  const Graph& graph = interpreter.graph();
  Values examples(graph.symbol_count());
  const auto declare = [&](const Values& values) {
    for (const Value& value : values) {
      if (value.is<Scalar>() && !is_constant(value)) examples[symbol_of(value)] = example_of(value);
      for_tensors(value, [&](const Tensor& t) { examples[symbol_of(t)] = example_of(t); });
    }
  };
  declare(graph.inputs);
  for (const Node& node : graph.nodes) declare(node.outputs);
  PlanSummary summary;
  for (size_t first = 0; first < graph.nodes.size(); ++first) {
    const Plan plan(interpreter, first, examples, true);
    summary.arena_bytes = std::max(summary.arena_bytes, plan.arena_bytes());
    for (const Call& call : plan.calls()) {
      summary.entries.push_back({std::string(call.op->name), formula_of(*call.op, call.arguments),
                                 describe(call.results.empty() ? call.arguments[0] : call.results[0]),
                                 call.node->module, true});
    }
    first = plan.end();
    if (first == graph.nodes.size()) break;
    const Node& node = graph.nodes[first];
    summary.entries.push_back({std::string(node.op ? node.op->name : "control flow"), "",
                               node.outputs.empty() ? "" : describe(node.outputs[0]), node.module, false});
  }
  return summary;
}

}  // namespace taper::detail
