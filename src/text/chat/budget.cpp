#include "text/chat/budget.h"

#include <algorithm>
#include <utility>

#include "base/cancel.h"

namespace taper::text::jinja {
namespace {

constexpr int64_t kStepsBetweenChecks = 1 << 16;

// Every operation on a value is charged, so the budget goes with the thread and not with each call.
thread_local Budget* current_budget = nullptr;

}  // namespace

Budget::Budget(const RenderLimits& limits) : limits(limits), outer(std::exchange(current_budget, this)) {}
Budget::~Budget() { current_budget = outer; }

void spend(size_t steps) {
  Budget* const budget = current_budget;
  if (!budget) return;
  budget->steps += static_cast<int64_t>(std::min<size_t>(steps, budget->limits.steps + 1));
  if (budget->steps <= budget->next_check) return;
  check(budget->steps <= budget->limits.steps, "it takes more than {} steps", budget->limits.steps);
  budget->next_check = std::min(budget->steps + kStepsBetweenChecks, budget->limits.steps);
  stop_if_cancelled();
}

void check_text_size(size_t bytes) {
  if (const Budget* budget = current_budget)
    check(bytes <= budget->limits.text_bytes, "a text is longer than {} bytes", budget->limits.text_bytes);
}

MemoryCharge::~MemoryCharge() {
  if (budget_) budget_->memory_bytes -= bytes_;
}

void MemoryCharge::add(size_t bytes) {
  if (!budget_) budget_ = current_budget;
  if (!budget_) return;
  const size_t limit = budget_->limits.memory_bytes;
  check(bytes <= limit - budget_->memory_bytes, "it takes more than {} bytes of memory", limit);
  budget_->memory_bytes += bytes;
  bytes_ += bytes;
}

}  // namespace taper::text::jinja
