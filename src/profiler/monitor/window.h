// The mean and the maximum of each figure over a stretch of time, which is one line of the log.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace taper::monitor {

inline constexpr int kLogVersion = 1;

struct Window {
  struct Figure {
    std::string name;
    double mean = 0, max = 0;
    double seconds = 0;  // For which it is known.
  };

  // Takes in a later one.
  void merge(const Window& later);
  const Figure* find(std::string_view name) const;

  // Without the braces, so that more can be added.
  std::string json_members() const;
  static Window from_json(std::string_view line);

  double time = 0;  // Of its end, since 1970.
  double elapsed = 0, seconds = 0;
  double samples = 0;
  std::vector<Figure> figures = {};
};

}  // namespace taper::monitor
