// Divides a kernel's items among threads.
//
// Each thread gets an equal part. But cores differ in speed, and have other work to do. So a thread takes a
// long part a piece at a time from its front, and a thread that has finished takes pieces from its back.
#include "base/context.h"

#include <algorithm>
#include <atomic>
#include <exception>

#include "base/cancel.h"
#include "base/memory.h"
#include "base/scaling_model.h"
#include "base/thread_pool.h"

namespace taper::detail {
namespace {

// A piece is at least about 10 microseconds of work, so that taking it from another thread is worth the cost.
constexpr int64_t kMinGrainsInPiece = 4;
// A piece is this fraction of what is left of its part, so the pieces shrink towards the end.
constexpr int64_t kPiecesInRest = 3;
// Work that can be cancelled checks for that after about 20 milliseconds.
constexpr int64_t kMaxCostBetweenCancelChecks = Context::kGrain << 13;

// How many whole grains the items make. An item is never divided, so it counts as one grain at most.
int64_t count_grains(int64_t count, int64_t cost) {
  const int64_t counted = std::clamp<int64_t>(cost, 1, Context::kGrain);
  return count / Context::kGrain * counted + count % Context::kGrain * counted / Context::kGrain;
}

// Returns the most items that may run without a check for cancelling.
int64_t max_items_unchecked(int64_t count, int64_t cost) {
  return cancel_guard() ? std::max<int64_t>(1, kMaxCostBetweenCancelChecks / cost) : count;
}

// How many steps have been taken from each end of a part. A step is a fixed number of items.
struct alignas(8) TakenSteps {
  uint32_t front;
  uint32_t back;
};

struct alignas(64) PartState {
  TakenSteps taken;
};

// The items of one job, and which of them have been given out.
class SharedItems {
 public:
  SharedItems(int64_t count, int64_t cost, int threads)
      : count_(count),
        max_items_(max_items_unchecked(count, cost)),
        step_(std::max(kMinGrainsInPiece * Context::kGrain / cost, (count >> 30) + 1)),
        has_pieces_(count / threads >= 4 * step_ || count > max_items_),
        states_(has_pieces_ ? threads : 0) {
    if (has_pieces_) std::fill_n(states_.data(), threads, PartState{});
  }

  // Whether a part is long enough to be taken in pieces.
  bool has_pieces() const { return has_pieces_; }
  bool checks_cancel() const { return count_ > max_items_; }

  ItemRange whole_part(int64_t part, int64_t parts) const {
    const auto begin = [&](int64_t i) { return count_ / parts * i + std::min(i, count_ % parts); };
    return {begin(part), begin(part + 1)};
  }

  std::optional<ItemRange> take_piece(int part, int parts, bool from_front) const {
    const ItemRange whole = whole_part(part, parts);
    const int64_t steps = ceil_div(whole.size(), step_);
    const std::atomic_ref shared(states_[part].taken);
    TakenSteps taken = shared.load(std::memory_order_relaxed);
    while (true) {
      const int64_t rest = steps - taken.front - taken.back;
      if (rest == 0) return std::nullopt;
      const int64_t wanted = parts == 1 ? rest : rest / kPiecesInRest;
      const auto piece = static_cast<uint32_t>(std::max<int64_t>(1, std::min(wanted, max_items_ / step_)));
      const TakenSteps after{taken.front + (from_front ? piece : 0), taken.back + (from_front ? 0 : piece)};
      if (!shared.compare_exchange_weak(taken, after, std::memory_order_relaxed)) continue;
      const int64_t begin = whole.begin + (from_front ? taken.front : steps - after.back) * step_;
      return ItemRange{begin, std::min(begin + piece * step_, whole.end)};
    }
  }

 private:
  int64_t count_;
  int64_t max_items_;
  int64_t step_;
  bool has_pieces_;
  Scratch<PartState> states_;
};

// Calls `body` with a single range.
void run_range(FunctionRef<void(NextRange)> body, ItemRange range) {
  std::optional<ItemRange> rest = range;
  body([&] { return std::exchange(rest, std::nullopt); });
}

}  // namespace

int Context::threads_for(int64_t count, int64_t cost) const {
  return static_cast<int>(std::clamp<int64_t>(count_grains(count, cost), 1, threads_));
}

void Context::share(int64_t count, int64_t cost, FunctionRef<void(NextRange)> body) const {
  if (count <= 0) return;
  cost = std::max<int64_t>(cost, 1);
  const int threads = threads_for(count, cost);
  if (threads == 1 && count <= max_items_unchecked(count, cost)) return run_range(body, {0, count});

  const SharedItems items(count, cost, threads);
  // The model runs the parts in turn, so the first would take all the others.
  const bool may_steal = !ScalingModel::current();
  std::atomic<bool> has_failed = false;
  const auto run_part = [&](int part, int parts) {
    if (!items.has_pieces()) return run_range(body, items.whole_part(part, parts));
    int parts_emptied = 0;
    body([&]() -> std::optional<ItemRange> {
      if (items.checks_cancel()) stop_if_cancelled();
      for (; parts_emptied < (may_steal ? parts : 1) && !has_failed; ++parts_emptied) {
        if (auto piece = items.take_piece((part + parts_emptied) % parts, parts, parts_emptied == 0))
          return piece;
      }
      return std::nullopt;
    });
  };

  std::exception_ptr first_error;
  run_job(threads, std::max(threads_, get_num_threads()), [&](int part, int parts) {
    try {
      run_part(part, parts);
    } catch (...) {
      if (!has_failed.exchange(true)) first_error = std::current_exception();
    }
  });
  if (first_error) std::rethrow_exception(first_error);
}

void Context::parallel_for(int64_t count, int64_t cost, FunctionRef<void(int64_t, int64_t)> body) const {
  if (count <= 0) return;
  if (count_grains(count, cost) < 2) return body(0, count);
  share(count, cost, [&](NextRange next) {
    while (const std::optional<ItemRange> range = next()) body(range->begin, range->end);
  });
}

}  // namespace taper::detail
