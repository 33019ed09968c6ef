// Stopping long work from Python, waiting without the GIL, and outliving the interpreter.

#include <csignal>
#include <exception>

#include "base/cancel.h"
#include "base/mutex.h"
#include "base/platform/threads.h"
#include "bindings.h"
#include "core/dispatch/replay.h"

namespace taper::python {
namespace {

// Taking the GIL from a busy thread takes 5 ms, so it is done seldom unless the user asked.
constexpr int64_t kSignalMilliseconds = 100, kTestMilliseconds = 10;

constinit thread_local bool has_cancel_tests = false;

// A handler may use Taper. Where that would wait for this very thread, or be recorded as part of its work,
// only Python's own handler of Ctrl-C acts at once.
void handle_signals() {
  if (!holds_a_mutex() && !dispatch_state().mode && !dispatch_state().replay &&
      !dispatch_state().shapes_only) {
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
// taking the GIL back. The thread sleeps there until the process ends, as it does in later Pythons.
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
  int64_t next = has_cancel_tests ? 0 : platform::coarse_milliseconds() + kSignalMilliseconds;
  const CancelGuard guard([&next] {
    if (platform::coarse_milliseconds() < next) return false;
    bool stops = false;
    if (has_cancel_tests || platform::is_main_thread()) {
      const nb::gil_scoped_acquire locked;
      handle_signals();
      stops = has_cancel_tests && call_python(support("is_cancelled")).ptr() == Py_True;
    }
    next = platform::coarse_milliseconds() + (has_cancel_tests ? kTestMilliseconds : kSignalMilliseconds);
    return stops;
  });
  const nb::gil_scoped_release unlocked;
  body();
}

void bind_interrupts(nb::module_& module) {
  park_threads_that_python_ends();
  module.def("_set_has_cancel_tests", [](bool any) { has_cancel_tests = any; });
  while_blocked = [](FunctionRef<void()> wait) {
    maybe_unlocked(Py_IsInitialized() && PyGILState_Check(), wait);
  };
}

}  // namespace taper::python
