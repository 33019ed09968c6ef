// The hooks through which the profiler sees the library's work. The profiler is not a Mode, because a mode
// would turn plans and fusion off. While nothing is recorded each hook costs one load, and a program that
// never profiles does not link the profiler.
#pragma once

#include <taper/events.h>

#include <atomic>
#include <span>

#include "base/function_ref.h"
#include "core/value.h"

namespace taper::detail {

struct Op;
struct Call;
struct Storage;

class ProfilerHooks {
 public:
  // The events that a thread is inside of.
  struct Nest {
    Mark innermost = {};
    const Op* op = nullptr;   // The innermost operator.
    bool is_muted = false;    // Operators are not recorded, as during a compilation.
    bool is_counted = false;  // An enclosing operator has already counted this work's FLOPs.
  };

  // A typed call, a boxed call and a plan's calls. Each hook must call `run` to do the work.
  virtual void call(const Op& op, FunctionRef<void()> run) = 0;
  virtual void call(const Op& op, std::span<const Value> arguments, const Values& results,
                    FunctionRef<void()> run) = 0;
  virtual void plan(std::span<const Call> calls, FunctionRef<void(const Call&)> run) = 0;
  // Begins an event, and returns the value to pass to leave().
  virtual Nest enter(profiler::Kind kind, std::string_view name, int64_t step) noexcept = 0;
  virtual void leave(const Nest& outer) noexcept = 0;
  // Autograd has created the backward node with that sequence number.
  virtual void created_backward_node(int64_t sequence) noexcept = 0;
  // Host memory has been allocated, or freed if `bytes` is negative.
  virtual void allocated(const void* data, int64_t bytes) noexcept = 0;

 protected:
  ~ProfilerHooks() = default;
};

// Null unless a profile is being recorded. The hooks live as long as the process.
extern constinit std::atomic<ProfilerHooks*> active_profiler_hooks;
inline ProfilerHooks* profiler_hooks() { return active_profiler_hooks.load(std::memory_order_relaxed); }
// Every call is boxed while this is set, so that the profiler can see its arguments.
extern constinit std::atomic<bool> profiler_reads_arguments;

// Records its own lifetime as an event. A compilation's event hides the operators inside it. For a backward
// node, `step` is the node's sequence number.
class Span {
 public:
  Span(profiler::Kind kind, std::string_view name, int64_t step = -1) : hooks_(profiler_hooks()) {
    if (hooks_) [[unlikely]]
      outer_ = hooks_->enter(kind, name, step);
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (hooks_) [[unlikely]]
      hooks_->leave(outer_);
  }

 private:
  ProfilerHooks* hooks_;
  ProfilerHooks::Nest outer_;
};

}  // namespace taper::detail
