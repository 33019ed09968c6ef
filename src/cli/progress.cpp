#include "cli/progress.h"

#include <algorithm>
#include <cstdio>

#include "base/check.h"
#include "base/platform/process.h"

namespace taper::cli {

ProgressLine::ProgressLine() : is_terminal_(detail::platform::is_stderr_terminal()) {}

void ProgressLine::show_fraction(double done) {
  // Work that ends sooner than this would only make the line flicker.
  constexpr auto kDelay = std::chrono::milliseconds(500);
  if (!is_terminal_ || std::chrono::steady_clock::now() - start_ < kDelay) return;
  show(std::to_string(static_cast<int>(100 * std::min(done, 1.0))) + "%");
}

void ProgressLine::show_step(std::string_view step, size_t done, size_t total) {
  show(total > 1 ? detail::format("{}: {} of {}", step, done, total) : std::string(step));
}

void ProgressLine::show(const std::string& text) {
  if (!is_terminal_ || text == shown_) return;
  shown_ = text;
  std::fprintf(stderr, "\r\033[K%s", text.c_str());  // Goes to the start of the line, and erases the line.
}

}  // namespace taper::cli
