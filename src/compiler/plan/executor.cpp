#include "compiler/plan/executor.h"

#include <algorithm>
#include <mutex>
#include <utility>

namespace taper::detail {
namespace {

// The cache drops its least recently used plans while it exceeds both of these limits. Each workspace holds
// its latest plans besides.
constexpr size_t kPlansAlwaysKept = 3;
constexpr int64_t kMaxPlanBytes = int64_t{8} << 20;

std::string describe_result(const Value& value) {
  if (!value.is<Tensor>()) return value.kind();
  return format("{} {}", value.get<Tensor>().dtype(), value.get<Tensor>().shape());
}

}  // namespace

Values Executor::run(std::span<const Value> inputs, const OutputReadyCallback* on_ready,
                     std::span<Value> donated) {
  if (dispatch_state().mode) return interpreter_.run(inputs);  // A mode must see each operator call.
  const NoGrad no_grad;
  std::unique_ptr<Workspace> workspace = workspaces_.take();
  if (!workspace)
    workspace = std::make_unique<Workspace>(Workspace{Interpreter::Frame(interpreter_.graph())});
  std::vector<size_t> handed_over;
  const auto hand_over = [&](size_t output, Tensor t) {
    handed_over.push_back(output);
    on_ready->take(output, std::move(t));
  };
  std::optional<OutputReadyCallback> recording;
  if (on_ready) recording.emplace(OutputReadyCallback{on_ready->is_wanted, hand_over});
  Values outputs = interpreter_.run(inputs, workspace->frame, [&](size_t first) {
    std::ranges::fill(std::exchange(donated, {}), Value());  // The frame holds them by now.
    return run_plan(first, *workspace, recording ? &*recording : nullptr);
  });
  for (const size_t output : handed_over) outputs[output] = Value();
  // A run that throws does not get here. Its workspace, which may still hold values, is destroyed.
  workspaces_.put(std::move(workspace));
  return outputs;
}

std::unique_ptr<Plan> Executor::take_plan(size_t first, const Values& slots) {
  {
    const std::lock_guard lock(mutex_);
    const auto suits = [&](const std::unique_ptr<Plan>& plan) { return plan->suits(first, slots); };
    const auto found = std::find_if(plans_.rbegin(), plans_.rend(), suits);
    if (found != plans_.rend()) {
      std::unique_ptr<Plan> plan = std::move(*found);
      plans_.erase(std::next(found).base());
      plan_bytes_ -= plan->bytes();
      return plan;
    }
  }
  return std::make_unique<Plan>(interpreter_, first, slots);
}

void Executor::put_back(std::unique_ptr<Plan> plan) {
  const std::lock_guard lock(mutex_);
  plans_.push_back(std::move(plan));
  plan_bytes_ += plans_.back()->bytes();
  while (plans_.size() > kPlansAlwaysKept && plan_bytes_ > kMaxPlanBytes) {
    plan_bytes_ -= plans_.front()->bytes();
    plans_.erase(plans_.begin());
  }
}

size_t Executor::run_plan(size_t first, Workspace& workspace, const OutputReadyCallback* on_ready) {
  Values& slots = workspace.frame.slots;
  std::unique_ptr<Plan>& plan = workspace.plans[first];
  if (plan && !plan->suits(first, slots)) put_back(std::exchange(plan, nullptr));
  if (!plan) plan = take_plan(first, slots);
  if (on_ready) plan->find_early_outputs(interpreter_.graph());
  plan->run(slots, workspace.arena, on_ready);
  return plan->end();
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
  int64_t chains = 0;
  for (size_t first = 0; first < graph.nodes.size(); ++first) {
    const Plan plan(interpreter, first, examples, /*from_examples=*/true);
    summary.arena_bytes = std::max(summary.arena_bytes, plan.arena_bytes());
    const size_t first_entry = summary.entries.size();
    for (const Call& call : plan.calls()) {
      summary.entries.push_back({std::string(call.op->name), fused_op_names(*call.op, call.arguments),
                                 describe_result(call.results.empty() ? call.arguments[0] : call.results[0]),
                                 call.node->module, true});
    }
    for (const BandChain& chain : plan.chains()) {
      ++chains;
      for (size_t i = 0; i < chain.size(); ++i)
        summary.entries[first_entry + chain.first() + i].chain = chains;
    }
    first = plan.end();
    if (first == graph.nodes.size()) break;
    const Node& node = graph.nodes[first];
    summary.entries.push_back({std::string(node.op ? node.op->name : "control flow"), "",
                               node.outputs.empty() ? "" : describe_result(node.outputs[0]), node.module,
                               false});
  }
  return summary;
}

}  // namespace taper::detail
