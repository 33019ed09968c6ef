// The one line on standard error in which a command shows how far its work has come.
#pragma once

#include <chrono>
#include <string>
#include <string_view>

namespace taper::cli {

// It shows nothing unless standard error is a terminal. The line is erased when this object is destroyed.
class ProgressLine {
 public:
  ProgressLine();
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() { clear(); }

  // Shows a percentage, unless the work has only just begun. `done` goes from 0 to 1.
  void show_fraction(double done);
  // Shows the name of a step, and how many of its items are done if it has several.
  void show_step(std::string_view step, size_t done = 0, size_t total = 1);
  // Call this before printing anything else.
  void clear() { show(""); }

 private:
  void show(const std::string& text);

  bool is_terminal_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::string shown_;
};

}  // namespace taper::cli
