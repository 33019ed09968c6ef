#include "profiler/monitor/chart.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>

#include "base/file.h"
#include "base/platform/files.h"
#include "base/text.h"

namespace taper::monitor {
namespace {

using namespace detail;

constexpr size_t kMaxPoints = 800;

// The layout, in pixels.
constexpr double kPlotLeft = 70;
constexpr double kPlotRight = 880;
constexpr double kPlotHeight = 110;
constexpr double kTitleHeight = 40;
constexpr double kLegendHeight = 22;
constexpr double kPanelHeight = 170;

const char* colour_of_series(size_t index) {
  constexpr std::array kColours{"#1f66c1", "#d9730d", "#17753a", "#b3261e",
                                "#7a44b5", "#0e8a94", "#8a6d1b", "#5d6778"};
  return kColours[index % kColours.size()];
}

struct Series {
  std::string metric;
  std::string label;
};

struct Panel {
  std::string title;
  std::vector<Series> series;
};

// XML allows no control characters, no broken UTF-8, and neither U+FFFE nor U+FFFF.
std::string xml_text(std::string_view text) {
  std::string escaped;
  for (const char c : to_valid_utf8(text)) {
    if (c == '<') {
      escaped += "&lt;";
    } else if (c == '>') {
      escaped += "&gt;";
    } else if (c == '&') {
      escaped += "&amp;";
    } else if (static_cast<unsigned char>(c) < ' ') {
      const std::string quoted = json_string({&c, 1});  // Such as "\n" or "\u001B".
      escaped += quoted.substr(1, quoted.size() - 2);
    } else {
      escaped += c;
    }
  }
  for (const char* forbidden : {"\uFFFE", "\uFFFF"}) escaped = replace_all(escaped, forbidden, "\uFFFD");
  return escaped;
}

// The smallest distance between an axis's ticks that is at least `min`, and is 1, 2 or 5 times a power of
// ten.
double tick_distance(double min) {
  const double decade = std::pow(10, std::floor(std::log10(min)));
  for (const double factor : {1, 2, 5}) {
    if (min <= factor * decade) return factor * decade;
  }
  return 10 * decade;
}

// Such as "1.5 M".
std::string with_si_prefix(double value) {
  constexpr std::array kPrefixes{"", " k", " M", " G", " T", " P"};
  size_t power = 0;
  for (; value >= 1000 && power + 1 < kPrefixes.size(); ++power) value /= 1000;
  return show_digits(value, 4) + kPrefixes[power];
}

std::string pixels(double position) { return show_fixed(position, 1); }

struct TimeUnit {
  const char* name;
  double seconds;
};

TimeUnit time_unit_for(double seconds) {
  if (seconds > 4 * 3600) return {"h", 3600};
  if (seconds > 5 * 60) return {"min", 60};
  return {"s", 1};
}

// Draws one panel, whose upper edge is at `top`. There must be at least one point.
class PanelPainter {
 public:
  PanelPainter(const Panel& panel, const std::vector<Window>& points, double top)
      : panel_(panel), points_(points), top_(top), bottom_(top + kLegendHeight + kPlotHeight) {
    double highest = 1;
    for (const Window& point : points) {
      duration_ = std::max(duration_, point.elapsed);
      for (const Series& series : panel.series) {
        if (const Metric* metric = point.find(series.metric)) highest = std::max(highest, metric->max);
      }
    }
    value_tick_ = tick_distance(highest / 4);
    max_value_ = std::ceil(highest / value_tick_) * value_tick_;
  }

  std::string svg() const {
    std::string svg = legend() + value_axis() + time_axis();
    for (size_t i = 0; i < panel_.series.size(); ++i) {
      svg += curve(i, &Metric::max, R"(stroke-dasharray="3 3" opacity=".7")");
      svg += curve(i, &Metric::mean, R"(stroke-width="2")");
    }
    return svg + "\n";
  }

 private:
  std::string x_of(double seconds) const {
    return pixels(kPlotLeft + std::max(seconds, 0.0) / duration_ * (kPlotRight - kPlotLeft));
  }
  std::string y_of(double value) const { return pixels(bottom_ - value / max_value_ * kPlotHeight); }

  std::string legend() const {
    std::string svg = format(R"(<text x="{}" y="{}"><tspan font-weight="bold">{}</tspan>)", pixels(kPlotLeft),
                             pixels(top_ + 12), panel_.title);
    if (panel_.series.size() > 1) {
      for (size_t i = 0; i < panel_.series.size(); ++i)
        svg += format(R"(<tspan dx="14" fill="{}">{}</tspan>)", colour_of_series(i),
                      xml_text(panel_.series[i].label));
    }
    return svg + "</text>\n";
  }

  // A grid line and a label for each tick.
  std::string value_axis() const {
    std::string svg;
    const int64_t ticks = std::llround(max_value_ / value_tick_);
    for (int i = 0; i <= ticks; ++i) {
      const double value = i * value_tick_;
      svg += format(R"(<path d="M{0},{1}H{2}" stroke="#dde1e8"/>)"
                    R"(<text x="{0}" y="{1}" dx="-6" dy="4" text-anchor="end">{3}</text>)",
                    pixels(kPlotLeft), y_of(value), pixels(kPlotRight), with_si_prefix(value));
    }
    return svg;
  }

  std::string time_axis() const {
    const TimeUnit unit = time_unit_for(duration_);
    const double tick = tick_distance(duration_ / unit.seconds / 8);
    std::string svg;
    for (int i = 0; i * tick * unit.seconds <= duration_; ++i) {
      svg += format(R"(<text x="{}" y="{}" text-anchor="middle">{} {}</text>)", x_of(i * tick * unit.seconds),
                    pixels(bottom_ + 16), show_digits(i * tick, 4), unit.name);
    }
    return svg;
  }

  // A level step for each point. The curve has a gap where a point lacks the metric.
  std::string curve(size_t series, double Metric::* value, const char* style) const {
    std::string path;
    bool is_after_gap = true;
    for (const Window& point : points_) {
      const Metric* metric = point.find(panel_.series[series].metric);
      if (metric) {
        path += format("{}{},{}H{}", is_after_gap ? "M" : "L", x_of(point.elapsed - point.seconds),
                       y_of(metric->*value), x_of(point.elapsed));
      }
      is_after_gap = metric == nullptr;
    }
    return "\n" +
           format(R"(<path d="{}" fill="none" stroke="{}" {}/>)", path, colour_of_series(series), style);
  }

  const Panel& panel_;
  const std::vector<Window>& points_;
  double top_;
  double bottom_;
  double duration_ = 1e-3;  // The end of the time axis, in seconds.
  double value_tick_ = 0;
  double max_value_ = 0;  // The top of the value axis.
};

std::vector<Panel> panels_for(const std::vector<Window>& points) {
  if (points.empty()) return {};
  std::vector<Panel> panels{{"CPU, in percent of a core", {{"cpu_percent", ""}}},
                            {"Memory, in bytes", {{"rss_bytes", "resident"}, {"pss_bytes", "proportional"}}},
                            {"I/O, in bytes a second",
                             {{"read_bytes_per_second", "read"},
                              {"write_bytes_per_second", "written"},
                              {"disk_read_bytes_per_second", "read from disk"},
                              {"disk_write_bytes_per_second", "written to disk"}}}};
  // The GPUs have a series each, for every metric that appears anywhere in the log.
  Window whole_run;
  for (const Window& point : points) whole_run.merge(point);
  Panel gpu_load{"GPU, in percent", {}};
  Panel gpu_memory{"GPU memory, in bytes", {}};
  for (const Metric& metric : whole_run.metrics) {
    if (!metric.name.starts_with("gpu")) continue;
    Panel& panel = metric.name.ends_with("percent") ? gpu_load : gpu_memory;
    panel.series.push_back({metric.name, metric.name.substr(0, metric.name.find('_'))});
  }
  if (!gpu_load.series.empty()) panels.push_back(gpu_load);
  if (!gpu_memory.series.empty()) panels.push_back(gpu_memory);
  return panels;
}

// A log that went to standard error has the command's own lines among the monitor's.
bool is_monitor_line(std::string_view line) {
  const bool has_metrics = line.starts_with('{') && line.find(R"("rss_bytes")") != std::string_view::npos;
  return has_metrics || line.starts_with(R"({"version")");
}

Chart read_log(const std::string& path) {
  const Bytes bytes = read_file(path);
  std::string_view rest = without_byte_order_mark(bytes.text());
  Chart chart;
  bool has_windows = false;
  for (int64_t number = 1; !rest.empty(); ++number) {
    const bool has_line_break = rest.find('\n') != std::string_view::npos;
    const std::string_view line = take_until(rest, '\n');
    if (!is_monitor_line(line)) continue;
    try {
      chart.add(Window::from_json(line));
      has_windows = true;
    } catch (const Error& error) {
      const bool is_still_being_written = !has_line_break && !line.ends_with("}}");
      check(is_still_being_written, "line {}: {}", number, error.what());
    }
  }
  check(has_windows, "this is not a log from `taper monitor`, or it has no line yet");
  return chart;
}

}  // namespace

void Chart::halve_points() {
  for (size_t i = 0; i < points_.size() / 2; ++i) {
    Window merged = points_[2 * i];
    merged.merge(points_[2 * i + 1]);
    points_[i] = std::move(merged);
  }
  points_.resize(points_.size() / 2);
  windows_per_point_ *= 2;
}

void Chart::add(const Window& window) {
  if (windows_in_last_point_ > 0) {
    points_.back().merge(window);
  } else {
    if (points_.size() == kMaxPoints) halve_points();
    points_.push_back(window);
  }
  windows_in_last_point_ = (windows_in_last_point_ + 1) % windows_per_point_;
}

std::string Chart::svg(std::string_view title) const {
  const std::vector<Panel> panels = panels_for(points_);
  const auto top_of = [](size_t panel) { return kTitleHeight + kPanelHeight * static_cast<double>(panel); };
  std::string svg =
      format(R"(<svg xmlns="http://www.w3.org/2000/svg" width="910" height="{0}" viewBox="0 0 910 {0}" )"
             R"(font-family="sans-serif" font-size="12" fill="#1c2330">)"
             R"(<title>{1}</title><rect width="100%" height="100%" fill="#fff"/>)"
             "\n"
             R"(<text x="{2}" y="24" font-size="15">{1}</text>)"
             R"(<text x="{3}" y="{0}" dy="-4" text-anchor="end" fill="#5d6778">)"
             "Solid: the mean. Dashed: the maximum.</text>\n",
             pixels(top_of(panels.size())), xml_text(title), pixels(kPlotLeft), pixels(kPlotRight));
  for (size_t i = 0; i < panels.size(); ++i) svg += PanelPainter(panels[i], points_, top_of(i)).svg();
  return svg + "</svg>\n";
}

void chart_log(const std::string& log, const std::string& chart) {
  check_does_not_replace(chart, log);
  write_file_atomically(chart, with_error_context(log, [&] { return read_log(log); }).svg(log));
}

void check_does_not_replace(const std::string& output, const std::string& other) {
  if (output.empty() || other.empty()) return;
  // A device such as /dev/stderr, or a pipe, may be used twice.
  std::error_code ignored;
  if (std::filesystem::is_character_file(output, ignored) || std::filesystem::is_fifo(output, ignored))
    return;
  const bool is_same = with_error_context(output, [&] { return platform::is_same_file(output, other); });
  check(!is_same, "{}: this output would replace {}. Choose another name", output, other);
}

}  // namespace taper::monitor
