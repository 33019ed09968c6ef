// Draws the monitor's log as an SVG image, with one panel for each kind of metric and time along the x axis.
#pragma once

#include "profiler/monitor/window.h"

namespace taper::monitor {

class Chart {
 public:
  // Once there are many windows, neighbouring ones are merged. So a run of any length takes little memory.
  void add(const Window& window);
  std::string svg(std::string_view title) const;

 private:
  void halve_points();

  std::vector<Window> points_;
  int windows_per_point_ = 1;
  int windows_in_last_point_ = 0;  // This is 0 if the last point is full.
};

// Reads the log at the path `log`, and writes its chart to the path `chart`.
void chart_log(const std::string& log, const std::string& chart);

// Throws if writing `output` would replace the file `other`. Either path may be empty, or lead to no file
// yet.
void check_does_not_replace(const std::string& output, const std::string& other);

}  // namespace taper::monitor
