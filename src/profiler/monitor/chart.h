// A log as a picture: a panel for each kind of figure, over time.
#pragma once

#include "profiler/monitor/window.h"

namespace taper::monitor {

class Chart {
 public:
  // Neighbours are merged as they pile up, so a run of any length takes little memory.
  void add(const Window& window);
  std::string svg(std::string_view title) const;

 private:
  std::vector<Window> points_;
  int each_ = 1, in_last_ = 0;  // How many windows a point stands for.
};

// An Error if writing the first of the two would replace the second. Either may be empty, or not there yet.
void check_apart(const std::string& output, const std::string& other);

}  // namespace taper::monitor
