#include "profiler/monitor/chart.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>

#include "base/file.h"
#include "base/platform/files.h"
#include "formats/containers/json.h"
#include "profiler/monitor/monitor.h"

namespace taper::monitor {
namespace {

using namespace detail;

constexpr size_t kMostPoints = 800;
constexpr double kLeft = 70, kRight = 880, kHead = 40, kPanel = 170, kPlot = 110;
constexpr std::array kColours{"#1f66c1", "#d9730d", "#17753a", "#b3261e",
                              "#7a44b5", "#0e8a94", "#8a6d1b", "#5d6778"};

struct Panel {
  std::string title;
  std::vector<std::pair<std::string, std::string>> lines;  // A figure's name, and its label.
};

// XML takes neither control characters nor broken UTF-8, and json_string() leaves none.
std::string xml_text(std::string_view text) {
  const std::string quoted = json_string(text);
  std::string escaped;
  for (size_t i = 1; i + 1 < quoted.size(); ++i) {
    if (quoted[i] == '\\' && (quoted[i + 1] == '"' || quoted[i + 1] == '\\')) ++i;
    escaped += quoted[i] == '<'   ? "&lt;"
               : quoted[i] == '>' ? "&gt;"
               : quoted[i] == '&' ? "&amp;"
                                  : quoted.substr(i, 1);
    if (escaped.ends_with("\xEF\xBF\xBE") || escaped.ends_with("\xEF\xBF\xBF")) escaped.back() = '\xBD';
  }
  return escaped;
}

// 1, 2 or 5 times a power of ten, and at least `rough`.
double round_step(double rough) {
  const double decade = std::pow(10, std::floor(std::log10(rough)));
  return decade * (rough <= decade ? 1 : rough <= 2 * decade ? 2 : rough <= 5 * decade ? 5 : 10);
}

std::string with_prefix(double value) {
  constexpr std::array kPrefixes{"", " k", " M", " G", " T", " P"};
  size_t power = 0;
  for (; value >= 1000 && power + 1 < kPrefixes.size(); ++power) value /= 1000;
  return show_digits(value, 4) + kPrefixes[power];
}

std::string at(double position) { return show_fixed(position, 1); }

std::string draw(const Panel& panel, const std::vector<Window>& points, double top) {
  double highest = 1;
  for (const Window& point : points) {
    for (const auto& [name, label] : panel.lines)
      highest = std::max(highest, point.find(name) ? point.find(name)->max : 0);
  }
  const double length = std::max(std::ranges::max(points, {}, &Window::elapsed).elapsed, 1e-3);
  const double up = round_step(highest / 4), ceiling = std::ceil(highest / up) * up,
               bottom = top + 22 + kPlot;
  const auto x = [&](double seconds) {
    return at(kLeft + std::max(seconds, 0.0) / length * (kRight - kLeft));
  };
  const auto y = [&](double value) { return at(bottom - value / ceiling * kPlot); };
  std::string svg = format(R"(<text x="{}" y="{}"><tspan font-weight="bold">{}</tspan>)", at(kLeft),
                           at(top + 12), panel.title);
  for (size_t i = 0; i < panel.lines.size() && panel.lines.size() > 1; ++i)
    svg += format(R"(<tspan dx="14" fill="{}">{}</tspan>)", kColours[i % kColours.size()],
                  xml_text(panel.lines[i].second));
  svg += "</text>\n";
  for (int i = 0; i * up <= ceiling * 1.001; ++i) {
    svg += format(
        R"(<path d="M{0},{1}H{2}" stroke="#dde1e8"/><text x="{0}" y="{1}" dx="-6" dy="4" text-anchor="end">{3}</text>)",
        at(kLeft), y(i * up), at(kRight), with_prefix(i * up));
  }
  const auto [unit, seconds] = length > 14400 ? std::pair("h", 3600.0)
                               : length > 300 ? std::pair("min", 60.0)
                                              : std::pair("s", 1.0);
  const double across = round_step(length / seconds / 8);
  for (int i = 0; i * across * seconds <= length; ++i) {
    svg += format(R"(<text x="{}" y="{}" text-anchor="middle">{} {}</text>)", x(i * across * seconds),
                  at(bottom + 16), show_digits(i * across, 4), unit);
  }
  for (size_t i = 0; i < panel.lines.size(); ++i) {
    for (const auto field : {&Window::Figure::max, &Window::Figure::mean}) {
      std::string path;
      bool is_broken = true;
      for (const Window& point : points) {
        const Window::Figure* figure = point.find(panel.lines[i].first);
        if (figure)
          path += format("{}{},{}H{}", is_broken ? "M" : "L", x(point.elapsed - point.seconds),
                         y(figure->*field), x(point.elapsed));
        is_broken = !figure;
      }
      svg += format(
          "\n"
          R"(<path d="{}" fill="none" stroke="{}" {}/>)",
          path, kColours[i % kColours.size()],
          field == &Window::Figure::max ? R"(stroke-dasharray="3 3" opacity=".7")" : R"(stroke-width="2")");
    }
  }
  return svg + "\n";
}

}  // namespace

void Chart::add(const Window& window) {
  if (in_last_ == 0 && points_.size() == kMostPoints) {
    for (size_t i = 0; i < kMostPoints / 2; ++i) {
      Window pair = points_[2 * i];
      pair.merge(points_[2 * i + 1]);
      points_[i] = std::move(pair);
    }
    points_.resize(kMostPoints / 2);
    each_ *= 2;
  }
  in_last_ == 0 ? points_.push_back(window) : points_.back().merge(window);
  in_last_ = (in_last_ + 1) % each_;
}

std::string Chart::svg(std::string_view title) const {
  std::vector<Panel> panels{{"CPU, in percent of a core", {{"cpu_percent", ""}}},
                            {"Memory, in bytes", {{"rss_bytes", "resident"}, {"pss_bytes", "proportional"}}},
                            {"I/O, in bytes a second",
                             {{"read_bytes_per_second", "read"},
                              {"write_bytes_per_second", "written"},
                              {"disk_read_bytes_per_second", "read from disk"},
                              {"disk_write_bytes_per_second", "written to disk"}}},
                            {"GPU, in percent", {}},
                            {"GPU memory, in bytes", {}}};
  Window all;
  for (const Window& point : points_) all.merge(point);
  for (const Window::Figure& figure : all.figures) {
    if (figure.name.starts_with("gpu"))
      panels[figure.name.ends_with("percent") ? 3 : 4].lines.emplace_back(
          figure.name, figure.name.substr(0, figure.name.find('_')));
  }
  std::erase_if(panels, [&](const Panel& panel) { return panel.lines.empty() || points_.empty(); });
  const double height = kHead + kPanel * static_cast<double>(panels.size());
  std::string svg = format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="910" height="{0}" viewBox="0 0 910 {0}" font-family="sans-serif" )"
      R"(font-size="12" fill="#1c2330"><title>{1}</title><rect width="100%" height="100%" fill="#fff"/>)"
      "\n"
      R"(<text x="{2}" y="24" font-size="15">{1}</text><text x="{3}" y="{0}" dy="-4" text-anchor="end" fill="#5d6778">)"
      "Solid: the mean. Dashed: the maximum.</text>\n",
      at(height), xml_text(title), at(kLeft), at(kRight));
  for (size_t i = 0; i < panels.size(); ++i)
    svg += draw(panels[i], points_, kHead + kPanel * static_cast<double>(i));
  return svg + "</svg>\n";
}

void check_apart(const std::string& output, const std::string& other) {
  if (output.empty() || other.empty()) return;
  std::error_code error;  // A device such as /dev/stderr may serve twice.
  check(std::filesystem::is_character_file(output, error) || std::filesystem::is_fifo(output, error) ||
            !about(output, [&] { return platform::is_same_file(output, other); }),
        "{}: this output would replace {}. Choose another name", output, other);
}

void chart_log(const std::string& log, const std::string& chart) {
  check_apart(chart, log);
  Chart drawing;
  about(log, [&] {
    const Bytes bytes = read_file(log, false);
    std::string_view rest = bytes.text();
    if (rest.starts_with("\xEF\xBB\xBF")) rest.remove_prefix(3);
    int64_t windows = 0;
    for (int64_t number = 1; !rest.empty(); ++number) {
      const std::string_view line = rest.substr(0, rest.find('\n'));
      const bool is_cut = line.size() == rest.size() && !line.ends_with("}}");  // It is still being written.
      rest.remove_prefix(std::min(line.size() + 1, rest.size()));
      // On standard error, the command's own lines stand among them.
      const bool has_figures = line.starts_with('{') && line.find(R"("rss_bytes")") != std::string_view::npos;
      if (!has_figures && !line.starts_with(R"({"version")")) continue;
      try {
        drawing.add(Window::from_json(line));
        ++windows;
      } catch (const Error& error) {
        check(is_cut, "line {}: {}", number, error.what());
      }
    }
    check(windows > 0, "this is not a log from `taper monitor`, or it has no line yet");
  });
  about(chart, [&] {
    AtomicFile file(chart);
    file.write(drawing.svg(log));
    file.commit();
  });
}

}  // namespace taper::monitor
