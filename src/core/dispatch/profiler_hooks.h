// Where a profiler sees the library's work. It is no Mode, as a mode would turn plans and fusion off. While
// none records, each of these places costs one load, and a program that never profiles links none of it.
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
  // What a thread is inside of.
  struct Nest {
    Mark innermost = {};
    const Op* op = nullptr;
    bool is_muted = false, is_counted = false;
  };

  // These three run the work that they are shown.
  virtual void call(const Op& op, FunctionRef<void()> run) = 0;
  virtual void call(const Op& op, std::span<const Value> arguments, const Values& results,
                    FunctionRef<void()> run) = 0;
  virtual void plan(std::span<const Call> calls, FunctionRef<void(const Call&)> run) = 0;
  // It returns what leave() must be given.
  virtual Nest enter(profiler::Kind kind, std::string_view name, int64_t step) noexcept = 0;
  virtual void leave(const Nest& outer) noexcept = 0;
  virtual void made_step(int64_t sequence) noexcept = 0;
  // A release has negative bytes.
  virtual void allocated(const void* data, int64_t bytes) noexcept = 0;

 protected:
  ~ProfilerHooks() = default;
};

// Null unless a profile is being recorded. A watcher lives as long as the process.
extern constinit std::atomic<ProfilerHooks*> active_profiler_hooks;
inline ProfilerHooks* profiler_hooks() { return active_profiler_hooks.load(std::memory_order_relaxed); }
// Every call is boxed while this is set, so that the profiler can see its arguments.
extern constinit std::atomic<bool> profiler_reads_arguments;

// An event for as long as it lives. A compilation hides the operators inside it. A backward step gives its
// sequence number.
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
