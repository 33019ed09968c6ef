#include "profiler/monitor/window.h"

#include <algorithm>

#include "base/check.h"
#include "formats/containers/json.h"

namespace taper::monitor {
namespace {

using namespace detail;

constexpr int kLogVersion = 1;

double read_amount(const Json& json) {
  const double value = json.real();
  check(value >= 0 && value < 1e30, "'{}' is not an amount", json.name());
  return value;
}

}  // namespace

void Window::merge(const Window& later) {
  time = later.time;
  elapsed = later.elapsed;
  seconds += later.seconds;
  samples += later.samples;
  for (const Metric& added : later.metrics) {
    const auto own = std::ranges::find(metrics, added.name, &Metric::name);
    if (own == metrics.end()) {
      metrics.push_back(added);
      continue;
    }
    own->seconds += added.seconds;
    if (own->seconds > 0) own->mean += (added.mean - own->mean) * added.seconds / own->seconds;
    own->max = std::max(own->max, added.max);
  }
}

const Metric* Window::find(std::string_view name) const {
  const auto found = std::ranges::find(metrics, name, &Metric::name);
  return found == metrics.end() ? nullptr : &*found;
}

JsonObject Window::to_json() const {
  JsonObject json;
  json.add("version", kLogVersion)
      .encoded("time", json_fixed(time, 3))
      .encoded("elapsed", json_fixed(elapsed, 3))
      .encoded("seconds", json_fixed(seconds, 3))
      .add("samples", samples);
  for (const Metric& metric : metrics) {
    const int decimals = metric.name.find("bytes") == std::string::npos ? 1 : 0;
    JsonObject values;
    values.encoded("mean", json_fixed(metric.mean, decimals))
        .encoded("max", json_fixed(std::max(metric.mean, metric.max), decimals));
    json.add(metric.name, values);
  }
  return json;
}

Window Window::from_json(std::string_view line) {
  constexpr size_t kMaxMetrics = 1024;
  const JsonDocument document(line);
  const Json root = document.root();
  const int64_t version = root["version"].integer();
  check(version == kLogVersion,
        "the log has format version {}, and this Taper reads version {}. A newer one may read it", version,
        kLogVersion);
  Window window;
  window.time = read_amount(root["time"]);
  window.elapsed = read_amount(root["elapsed"]);
  window.seconds = read_amount(root["seconds"]);
  window.samples = read_amount(root["samples"]);
  for (const Json& member : root.members()) {
    if (!member.is_object()) continue;
    window.metrics.push_back({std::string(member.name()), read_amount(member["mean"]),
                              read_amount(member["max"]), window.seconds});
  }
  check(window.metrics.size() <= kMaxMetrics, "it has more than {} figures", kMaxMetrics);
  return window;
}

}  // namespace taper::monitor
