// A profile boiled down to one run: time by operator, module, source line and kernel. It is what `taper
// profile` prints, what the page shows, and what two profiles are compared by.
#pragma once

#include "formats/containers/json_writer.h"
#include "profiler/timeline.h"

namespace taper::detail::profiling {

inline constexpr int kSummaryVersion = 1;

// Times are in microseconds, and all is for one run.
struct Row {
  std::string name;
  std::string fuses = {};  // The model's operators, such as "linear gelu".
  // Of a kernel.
  std::vector<std::string> modules = {};
  std::string source = {}, shapes = {};
  double calls = 0, self_time = 0, total_time = 0;
  double flops = 0, bytes = 0, least_time = 0, counted_time = 0;

  std::string label() const { return fuses.empty() ? name : name + " [" + fuses + "]"; }
};

struct Advice {
  std::string text;
  double saving;  // The most that it could save.
};

// What one kind of event had allocated when the most was alive.
struct Holding {
  std::string name, module, shapes;
  int64_t count = 0, bytes = 0;
};

struct Summary {
  std::string title;
  int64_t runs = 1;
  double wall_time = 0, self_time = 0;
  bool on_gpu = false;  // The rows then have the time of the work that they put there.
  // Modules are in the order in which they first ran, and the others have the slowest first.
  std::vector<Row> operators, modules, sources, kernels;
  std::vector<Advice> advice;
  int64_t peak_bytes = 0;
  double peak_time = 0;
  std::vector<Holding> alive_at_peak;
  std::optional<Ceilings> ceilings;
  std::string dropped;
};

// A run is a step of the schedule, or with no schedule the whole profile.
Summary summarize(const Timeline& timeline, const std::string& title);
// The few changes that are likeliest to help, best first.
std::vector<Advice> advise(const Timeline& timeline, const Summary& summary);

JsonObject to_json(const Summary& summary);
// From that, or from a trace that holds it. It has only what a comparison needs.
Summary read_summary(std::string_view json);

struct Comparison {
  struct Change {
    std::string name;
    double before = 0, after = 0;  // Self times.
  };
  std::string before_title, after_title;
  Change whole;
  std::vector<Change> operators, modules;  // The largest change first.
};
Comparison compare(const Summary& before, const Summary& after);
JsonObject to_json(const Comparison& comparison);

// Each table has at most so many rows.
std::string to_text(const Summary& summary, size_t rows);
std::string to_text(const Comparison& comparison, size_t rows);

}  // namespace taper::detail::profiling
