// What an interactive command needs of its terminal. Only the command has this part, since signals belong to
// the host of a library.
#pragma once

#include <cstdint>

namespace taper::detail::platform {

bool is_stdin_terminal();

// While this object lives, the chosen signals are counted, and do not end the process. Only one may live.
class StopSignals {
 public:
  // `interrupt` is Ctrl-C. `all` is also the system's request to end, which is SIGTERM.
  enum class Which : uint8_t { interrupt, all };

  explicit StopSignals(Which which);
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  int count() const;

 private:
  using Handler = void (*)(int);

  Which which_;
  Handler earlier_interrupt_ = nullptr;
  Handler earlier_terminate_ = nullptr;
};

}  // namespace taper::detail::platform
