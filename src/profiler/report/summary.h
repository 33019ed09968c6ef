// A profile averaged to one run, with its time by operator, module, source line and kernel. `taper profile`
// prints a summary, the HTML page shows one, and two profiles are compared by their summaries.
#pragma once

#include "formats/containers/json_writer.h"
#include "profiler/timeline.h"

namespace taper::detail::profiling {

inline constexpr int kSummaryVersion = 1;

// One row of a table. Times are in microseconds, and all figures are for one run.
struct SummaryRow {
  std::string name;
  std::string fused_ops = {};  // The model's operators that a kernel computes, such as "linear gelu".
  // The next three members are set only in the table of kernels.
  std::vector<std::string> modules = {};
  std::string source = {};
  std::string shapes = {};
  double calls = 0;
  double self_time = 0;
  double total_time = 0;
  double flops = 0;
  double bytes = 0;
  double least_time = 0;    // The roofline's lower bound on `counted_time`.
  double counted_time = 0;  // The time of the calls whose FLOPs and bytes were counted.

  std::string label() const { return fused_ops.empty() ? name : name + " [" + fused_ops + "]"; }
};

struct Advice {
  std::string text;
  double saving;  // An upper bound on the time saved in a run.
};

// The allocations of one kind of event that were alive at the peak of memory use.
struct LiveAllocations {
  std::string name;
  std::string module;
  std::string shapes;
  int64_t count = 0;
  int64_t bytes = 0;
};

struct Summary {
  std::string title;
  int64_t runs = 1;
  double wall_time = 0;
  double self_time = 0;  // The sum over all events.
  bool on_gpu = false;   // If so, the rows have the time of the GPU work that they launched.
  // Modules are in the order in which they first ran. The other tables have the slowest row first.
  std::vector<SummaryRow> operators;
  std::vector<SummaryRow> modules;
  std::vector<SummaryRow> sources;
  std::vector<SummaryRow> kernels;
  std::vector<Advice> advice;
  int64_t peak_bytes = 0;
  double peak_time = 0;
  std::vector<LiveAllocations> alive_at_peak;
  std::optional<Roofline> roofline;
  std::string dropped;  // A warning, if events were dropped.
};

// A run is one step of the schedule, or the whole profile if it has no schedule.
Summary summarize(const Timeline& timeline, const std::string& title);
// Returns the few changes that are likeliest to help, with the best first.
std::vector<Advice> advise(const Timeline& timeline, const Summary& summary);

JsonObject to_json(const Summary& summary);
// Reads the JSON of a summary, or of a trace that contains one. Only the members that compare() needs are
// set.
Summary read_summary(std::string_view json);

struct Comparison {
  struct Change {
    std::string name;
    // Self times.
    double before = 0;
    double after = 0;
  };
  std::string before_title;
  std::string after_title;
  Change whole;  // The wall time of a run.
  // Both lists have the largest change first.
  std::vector<Change> operators;
  std::vector<Change> modules;
};
Comparison compare(const Summary& before, const Summary& after);
JsonObject to_json(const Comparison& comparison);

// Formats tables for a terminal, each with at most `rows` rows.
std::string to_text(const Summary& summary, size_t rows);
std::string to_text(const Comparison& comparison, size_t rows);

}  // namespace taper::detail::profiling
