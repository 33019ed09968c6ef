// The mean and the maximum of each metric over a stretch of time. One window is one line of the log.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/containers/json_writer.h"

namespace taper::monitor {

struct Metric {
  std::string name;
  double mean = 0;
  double max = 0;
  double seconds = 0;  // How much of the window the metric is known for. This is the weight of its mean.
};

struct Window {
  // Extends this window with the one that follows it.
  void merge(const Window& later);
  // Returns null if the window has no such metric.
  const Metric* find(std::string_view name) const;

  detail::JsonObject to_json() const;
  static Window from_json(std::string_view line);

  double time = 0;     // The window's end, in seconds since 1970.
  double elapsed = 0;  // The window's end, in seconds since the command started.
  double seconds = 0;  // The window's length.
  double samples = 0;
  std::vector<Metric> metrics;
};

}  // namespace taper::monitor
