// Modes: objects that intercept every operator call of a thread. Graph capture, planning, FLOP counting, ONNX
// export and taper.compile are modes.
#pragma once

#include <span>
#include <utility>

#include "base/scoped.h"
#include "core/dispatch/dispatch_state.h"
#include "core/value.h"

namespace taper::detail {

struct Op;

// A mode is active from its construction to its destruction. Modes nest, and the newest sees a call first.
class Mode {
 public:
  // Where a mode stands in relation to autograd.
  enum class ModeOrder : uint8_t {
    // Sees a call after autograd, and passes it on unchanged. Under an observer a meta tensor is really on
    // the meta device, whereas under other modes it stands for a value of a graph.
    observer,
    below_autograd,
    // Sees a call before autograd, and may postpone it until flush().
    deferring,
  };

  explicit Mode(ModeOrder order = ModeOrder::below_autograd)
      : outer_(std::exchange(dispatch_state().mode, this)), order_(order) {}
  Mode(const Mode&) = delete;
  Mode& operator=(const Mode&) = delete;
  virtual ~Mode() { dispatch_state().mode = outer_; }

  // Whether all of this thread's modes, if it has any, are observers.
  static bool only_observers() {
    const Mode* mode = dispatch_state().mode;
    while (mode && mode->order_ == ModeOrder::observer) mode = mode->outer_;
    return !mode;
  }

 protected:
  // Receives each call. This mode is off meanwhile, so call() passes the operator on to the next mode.
  virtual void handle(const Op& op, std::span<const Value> arguments, Values& results) = 0;
  // Runs the calls that a deferring mode has postponed.
  virtual void flush() {}
  // Runs the operator's ref, or the functional operator of an in-place or `out` variant. This mode sees the
  // calls that they make.
  void decompose(const Op& op, std::span<const Value> arguments, Values& results);
  // Runs the operator's kernel or ref, whichever would run without modes. This mode sees the calls inside.
  void look_inside(const Op& op, std::span<const Value> arguments, Values& results);

 private:
  friend void call(const Op& op, std::span<const Value> arguments, Values& results);
  friend class EagerScope;
  Mode* outer_;
  ModeOrder order_;
};

// Code that needs tensors' data or autograd history right away holds one of these. If a deferring mode is
// active, its postponed calls run now, and the mode is off for this object's lifetime.
class EagerScope {
 public:
  EagerScope() {
    const Mode* mode = dispatch_state().mode;
    if (mode && mode->order_ == Mode::ModeOrder::deferring) suspend();
  }
  EagerScope(const EagerScope&) = delete;
  EagerScope& operator=(const EagerScope&) = delete;
  ~EagerScope() {
    if (suspended_) dispatch_state().mode = suspended_;
  }

 private:
  void suspend();

  Mode* suspended_ = nullptr;
};

}  // namespace taper::detail
