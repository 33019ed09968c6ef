// Where time and memory go. Times are in microseconds.
//
//   taper::profiler::Profile profile = taper::profiler::profile({.with_flops = true});
//   model({x});
//   profile.stop();
//   std::puts(profile.key_averages().table({.sort_by = "self_cpu_time_total"}).c_str());
#pragma once

#include <taper/events.h>
#include <taper/shape.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace taper {

namespace detail::profiling {
class Session;
}

namespace profiler {

// A node of an exported model, whose work an event does.
struct Origin {
  std::string op, module;
  std::string source;  // The innermost frame outside PyTorch, as "file(line): function".
  double share = 0;    // Of the event's time. Products bear all of it, where there are any.
};

// What events that are alike have in common.
struct Description {
  Kind kind = Kind::op;
  std::string name = {}, overload_name = {};
  std::string fused = {};  // The steps of a kernel's formula, such as "mul tanh".
  std::vector<Origin> origins = {};
  std::vector<std::string> stack = {};  // Innermost first.
  // With record_shapes. Each has an entry for each argument, or for each tensor of a list.
  std::vector<Shape> input_shapes = {}, output_shapes = {};
  std::vector<std::string> input_dtypes = {};
};

// One event, or a row of key_averages().
struct Event {
  const std::string& name() const { return description->name; }

  std::shared_ptr<const Description> description;
  int64_t count = 1;
  double start = 0;    // Since the profile's.
  int64_t thread = 0;  // Or a device's stream.
  // Indices into events(), or -1. Backward work has the forward event whose gradient it computes.
  int64_t parent = -1, forward = -1;
  // A range that ended after the one around it. It stands outside the tree, and has no self time.
  bool is_async = false;
  double cpu_time_total = 0, self_cpu_time_total = 0;
  // Only a device's event has self time there. The event that launched it counts it in its total.
  double device_time_total = 0, self_device_time_total = 0;
  // With profile_memory: bytes allocated less bytes released.
  int64_t cpu_memory_usage = 0, self_cpu_memory_usage = 0;
  // With with_flops. Only the outermost of nested operators has these. `least_time` is what the work would
  // take at the machine's limits, and `counted_time` what it took.
  double flops = 0, bytes = 0, least_time = 0, counted_time = 0;
};

// Of a tensor's memory, or of a value's place in a plan's arena.
struct Allocation {
  double time = 0;
  int64_t bytes = 0;   // Negative for a release.
  int64_t total = 0;   // Alive after it, of what was allocated during the profile.
  int64_t event = -1;  // The innermost, as an index into events().
  int64_t thread = 0, address = 0;
};

struct Grouping {
  bool group_by_input_shape = false;
  int64_t group_by_stack_n = 0;
  bool group_by_overload_name = false;
};

struct TableOptions {
  // The name of a number of Event, or "cpu_time" for the mean. The largest comes first.
  std::string sort_by = {};
  int64_t row_limit = 100;  // Negative for all.
  int64_t max_src_column_width = 75, max_name_column_width = 55, max_shapes_column_width = 80;
  std::string header = {};
  bool top_level_events_only = false;
  std::string time_unit = {};  // "s", "ms" or "us". By default each time has the one that suits it.
};

struct EventList : std::vector<Event> {
  EventList key_averages(const Grouping& grouping = {}) const;
  Event total_average() const;
  std::string table(const TableOptions& options = {}) const;

  std::string dropped = {};  // A sentence on what the profile lacks, or nothing.
};

enum class Action : uint8_t { none, warmup, record, record_and_save };

// After `skip_first` steps, cycles of `wait`, `warmup` and `active` steps: `repeat` of them, or for ever.
struct Schedule {
  int64_t wait = 0, warmup = 0, active = 1, repeat = 0, skip_first = 0;
  bool skip_first_wait = false;
};
std::function<Action(int64_t)> schedule(const Schedule& cycle);

class Profile;

struct Options {
  std::function<Action(int64_t)> schedule = {};  // By default every step is recorded.
  std::function<void(Profile&)> on_trace_ready = {};
  bool record_shapes = false, profile_memory = false, with_stack = false, with_flops = false;
  bool acc_events = false;         // Keeps the events of earlier cycles.
  int64_t max_events = 1'000'000;  // Later ones are counted and dropped.
};

// It sees all threads of the process, so one records at a time. Results can be read when it has stopped, and
// in on_trace_ready. Destroying it stops it, without that call.
class Profile {
 public:
  explicit Profile(Options options = {});
  Profile(Profile&& other) noexcept;
  Profile& operator=(Profile&& other) noexcept;
  ~Profile();

  void start();
  void step();
  void stop();
  int64_t step_num() const { return step_; }

  // Each thread's events are in the order in which they began. These two last until the next cycle begins.
  const EventList& events() const;
  const std::vector<Allocation>& allocations() const;
  EventList key_averages(const Grouping& grouping = {}) const { return events().key_averages(grouping); }
  // By kind, in the order of Kind.
  std::vector<int64_t> dropped_events() const;

  // An entry at the top of the trace.
  void add_metadata(const std::string& key, const std::string& value);
  void add_metadata_json(const std::string& key, const std::string& value);
  // Of the latest cycle. A name that ends in .gz is compressed.
  void export_chrome_trace(const std::string& path) const;
  // One page that needs no other file.
  void export_html(const std::string& path) const;

  detail::profiling::Session& session_() const { return *state_; }

 private:
  Options options_;
  int64_t step_ = 0;
  std::unique_ptr<detail::profiling::Session> state_;
};

// One that has started.
[[nodiscard]] Profile profile(Options options = {});

}  // namespace profiler
}  // namespace taper
