// Lets Ctrl-C and taper.cancel_when() stop long work, releases the GIL while a thread is blocked, and keeps
// daemon threads from crashing the process when the interpreter shuts down.

#include <csignal>
#include <exception>

#include "base/cancel.h"
#include "base/mutex.h"
#include "base/platform/threads.h"
#include "bindings.h"
#include "core/dispatch/replay.h"

namespace taper::python {
namespace {

// How often long work checks for signals, and how often it runs the tests of cancel_when(). A check needs the
// GIL, and taking the GIL from a busy thread takes 5 ms, so checks are rare unless the user has asked for
// them.
constexpr int64_t kSignalMilliseconds = 100;
constexpr int64_t kTestMilliseconds = 10;

// Whether this thread is inside a `with taper.cancel_when(...)` block.
constinit thread_local bool has_cancel_tests = false;

// Runs Python's pending signal handlers. A handler may call Taper, which is unsafe if this thread holds one
// of Taper's mutexes, or if the handler's calls would be recorded as part of the interrupted work. In those
// cases only the default action of Ctrl-C is taken at once, and other handlers run later.
void handle_signals() {
  const bool is_recording = dispatch_state().mode || dispatch_state().replay || dispatch_state().shapes_only;
  if (!holds_a_mutex() && !is_recording) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    return;
  }
  const nb::handle signals = PyDict_GetItemString(PyImport_GetModuleDict(), "_signal");
  if (signals && signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler")) &&
      PyOS_InterruptOccurred() != 0) {
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw nb::python_error();
  }
}

// Before Python 3.14, a daemon thread that asks for the GIL during shutdown is ended by pthread_exit, which
// unwinds its stack. That calls std::terminate at the first `noexcept` frame, such as the destructor that was
// taking the GIL back. The terminate handler makes the thread sleep until the process ends, as it does in
// later Pythons.
void park_threads_that_python_ends() {
  static std::terminate_handler previous = nullptr;
  previous = std::set_terminate([] {
    const bool is_ended_by_python =
        !Py_IsInitialized() && !platform::is_main_thread() && !std::current_exception();
    if (is_ended_by_python) platform::sleep_forever();
    if (previous) previous();
    std::abort();
  });
}

}  // namespace

void interruptibly(FunctionRef<void()> body) {
  int64_t next_check = has_cancel_tests ? 0 : platform::coarse_milliseconds() + kSignalMilliseconds;
  const CancelGuard guard([&next_check] {
    if (platform::coarse_milliseconds() < next_check) return false;
    bool is_cancelled_now = false;
    if (has_cancel_tests || platform::is_main_thread()) {
      const nb::gil_scoped_acquire locked;
      handle_signals();
      is_cancelled_now = has_cancel_tests && call_python(support("is_cancelled")).ptr() == Py_True;
    }
    next_check =
        platform::coarse_milliseconds() + (has_cancel_tests ? kTestMilliseconds : kSignalMilliseconds);
    return is_cancelled_now;
  });
  const nb::gil_scoped_release unlocked;
  body();
}

void bind_interrupts(nb::module_& module) {
  park_threads_that_python_ends();
  module.def("_set_has_cancel_tests", [](bool any) { has_cancel_tests = any; });
  // A thread that waits for one of Taper's locks releases the GIL, which the lock's holder may need.
  while_blocked = [](FunctionRef<void()> wait) {
    maybe_unlocked(Py_IsInitialized() && PyGILState_Check(), wait);
  };
}

}  // namespace taper::python
