#include "profiler/monitor/window.h"

#include <algorithm>

#include "formats/containers/json_writer.h"

namespace taper::monitor {

using namespace detail;

void Window::merge(const Window& later) {
  time = later.time;
  elapsed = later.elapsed;
  seconds += later.seconds;
  samples += later.samples;
  for (const Figure& added : later.figures) {
    const auto own = std::ranges::find(figures, added.name, &Figure::name);
    if (own == figures.end()) {
      figures.push_back(added);
      continue;
    }
    own->seconds += added.seconds;
    if (own->seconds > 0) own->mean += (added.mean - own->mean) * added.seconds / own->seconds;
    own->max = std::max(own->max, added.max);
  }
}

const Window::Figure* Window::find(std::string_view name) const {
  const auto found = std::ranges::find(figures, name, &Figure::name);
  return found == figures.end() ? nullptr : &*found;
}

std::string Window::json_members() const {
  JsonObject json;
  json.add("version", kLogVersion)
      .encoded("time", show_fixed(time, 3))
      .encoded("elapsed", show_fixed(elapsed, 3));
  json.encoded("seconds", show_fixed(seconds, 3)).add("samples", samples);
  for (const Figure& figure : figures) {
    const int decimals = figure.name.find("bytes") == std::string::npos ? 1 : 0;
    json.add(figure.name, JsonObject()
                              .encoded("mean", show_fixed(figure.mean, decimals))
                              .encoded("max", show_fixed(std::max(figure.mean, figure.max), decimals)));
  }
  return json.members();
}

Window Window::from_json(std::string_view line) {
  constexpr size_t kMostFigures = 1024;
  const JsonDocument document(line);
  const Json root = document.root();
  check(root["version"].integer() == kLogVersion,
        "the log has format version {}, and this Taper reads version {}. A newer one may read it",
        root["version"].integer(), kLogVersion);
  const auto amount = [](const Json& json) {
    check(json.real() >= 0 && json.real() < 1e30, "'{}' is not an amount", json.name());
    return json.real();
  };
  Window window{amount(root["time"]), amount(root["elapsed"]), amount(root["seconds"]),
                amount(root["samples"])};
  for (const Json& member : root.members()) {
    if (member.is_object())
      window.figures.push_back(
          {std::string(member.name()), amount(member["mean"]), amount(member["max"]), window.seconds});
  }
  check(window.figures.size() <= kMostFigures, "it has more than {} figures", kMostFigures);
  return window;
}

}  // namespace taper::monitor
