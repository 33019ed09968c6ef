// Measuring where time and memory go, as in torch.profiler. All times are in microseconds.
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

// A node of an exported model whose work an event does. A fused kernel has several.
struct Origin {
  std::string op, module;
  // The innermost stack frame outside PyTorch, as "file(line): function".
  std::string source;
  // The node's fraction of the event's time. If the event has matmuls or convolutions, they share all of it.
  double share = 0;
};

// The facts that repeated events have in common.
struct Description {
  // What the event stands for.
  Kind kind = Kind::op;
  // The name of the operator or range, and the operator's overload.
  std::string name = {}, overload_name = {};
  // The pointwise operators that were fused into a kernel, such as "mul tanh".
  std::string fused = {};
  // The exported nodes whose work the event does.
  std::vector<Origin> origins = {};
  // The source lines that led to the event, innermost first.
  std::vector<std::string> stack = {};
  // With `record_shapes`: the shape of each argument, or of each tensor of a list.
  std::vector<Shape> input_shapes = {}, output_shapes = {};
  // With `record_shapes`: the dtype of each argument, or of each tensor of a list.
  std::vector<std::string> input_dtypes = {};
};

// One event of a profile, or one row of key_averages().
struct Event {
  // Returns the name of the operator or range.
  const std::string& name() const { return description->name; }

  // The event's kind, name, shapes and stack.
  std::shared_ptr<const Description> description;
  // The number of events that a row of key_averages() adds up.
  int64_t count = 1;
  // The time from the start of the profile to the start of the event.
  double start = 0;
  // The thread that ran the event. For work on a GPU it is the stream.
  int64_t thread = 0;
  // Indices into events(), or -1. `parent` is the enclosing event. For backward work, `forward` is the event
  // whose gradient it computes.
  int64_t parent = -1, forward = -1;
  // Marks a range that ended after the range around it. Such a range has no parent and no self time.
  bool is_async = false;
  // The event's CPU time, with and without the time of the events inside it.
  double cpu_time_total = 0, self_cpu_time_total = 0;
  // The time on a GPU. Only an event of kind `device` has self time there. The event that launched the work
  // counts it in its total.
  double device_time_total = 0, self_device_time_total = 0;
  // With `profile_memory`: the bytes allocated minus the bytes released, with and without the events inside.
  int64_t cpu_memory_usage = 0, self_cpu_memory_usage = 0;
  // With `with_flops`: the floating-point operations, and the bytes moved. `least_time` is what the work
  // would take at the machine's peak rates, and `counted_time` is what it took. Of nested operators, only the
  // outermost has these figures.
  double flops = 0, bytes = 0, least_time = 0, counted_time = 0;
};

// An allocation or a release of a tensor's memory, or of a value's place in a plan's arena.
struct Allocation {
  // The time since the start of the profile.
  double time = 0;
  // The size, which is negative for a release.
  int64_t bytes = 0;
  // The bytes that are alive afterwards, of those allocated during the profile.
  int64_t total = 0;
  // The innermost event at the time, as an index into events().
  int64_t event = -1;
  // The thread that allocated or released the memory, and the memory's address.
  int64_t thread = 0, address = 0;
};

// Tells key_averages() which events with one name belong in separate rows.
struct Grouping {
  // Separates events by their input shapes.
  bool group_by_input_shape = false;
  // Separates events by this many frames of their stacks.
  int64_t group_by_stack_n = 0;
  // Separates events by their operator's overload.
  bool group_by_overload_name = false;
};

// Options of EventList::table().
struct TableOptions {
  // The name of a numeric field of Event, or "cpu_time" for the mean time. The largest value comes first.
  std::string sort_by = {};
  // The maximum number of rows. A negative number means all.
  int64_t row_limit = 100;
  // The maximum widths of the columns for source lines, names and shapes.
  int64_t max_src_column_width = 75, max_name_column_width = 55, max_shapes_column_width = 80;
  // A line to print above the table.
  std::string header = {};
  // Leaves out the events that are inside other events.
  bool top_level_events_only = false;
  // "s", "ms" or "us". By default each time is printed in the unit that suits it.
  std::string time_unit = {};
};

// A list of events, or of the rows that key_averages() made from them.
struct EventList : std::vector<Event> {
  // Adds up the events that have the same name, into one row each.
  EventList key_averages(const Grouping& grouping = {}) const;
  // Adds up all events into one row.
  Event total_average() const;
  // Formats the list as a table.
  std::string table(const TableOptions& options = {}) const;

  // A sentence that says which events the profile dropped. It is empty if none were.
  std::string dropped = {};
};

// What a profile does in one step of a schedule.
enum class Action : uint8_t { none, warmup, record, record_and_save };

// Which steps of a long run a profile records.
struct Schedule {
  // After `skip_first` steps, the profile runs cycles of `wait` idle steps, `warmup` discarded steps and
  // `active` recorded steps. It stops after `repeat` cycles, or never if `repeat` is 0.
  int64_t wait = 0, warmup = 0, active = 1, repeat = 0, skip_first = 0;
  // Leaves out the `wait` steps of the first cycle.
  bool skip_first_wait = false;
};

// Returns the function from a step's number to its action, for Options::schedule.
std::function<Action(int64_t)> schedule(const Schedule& cycle);

class Profile;

// Options of a Profile.
struct Options {
  // Chooses the action of each step. By default every step is recorded.
  std::function<Action(int64_t)> schedule = {};
  // Is called at the end of each recorded cycle.
  std::function<void(Profile&)> on_trace_ready = {};
  // These add the shapes and dtypes of arguments, the allocations, the stacks, and the FLOPs and bytes.
  bool record_shapes = false, profile_memory = false, with_stack = false, with_flops = false;
  // Keeps the events of earlier cycles.
  bool acc_events = false;
  // The maximum number of events to keep. Later events are counted and dropped.
  int64_t max_events = 1'000'000;
};

// A recording of the work on all threads of the process. Only one profile can record at a time. Its results
// can be read after stop(), and inside `on_trace_ready`. Destroying a profile stops it without calling
// `on_trace_ready`.
class Profile {
 public:
  // Makes a profile that has not started. A profile can be moved, but not copied.
  explicit Profile(Options options = {});
  Profile(Profile&& other) noexcept;
  Profile& operator=(Profile&& other) noexcept;
  ~Profile();

  // Starts recording, or starts the schedule.
  void start();
  // Moves on to the schedule's next step.
  void step();
  // Stops recording.
  void stop();
  // Returns the number of the present step.
  int64_t step_num() const { return step_; }

  // Returns the events, which are valid until the next cycle begins. Each thread's events are in the order in
  // which they began.
  const EventList& events() const;
  // Returns the allocations and releases, which are valid until the next cycle begins.
  const std::vector<Allocation>& allocations() const;
  // Adds up the events that have the same name, into one row each.
  EventList key_averages(const Grouping& grouping = {}) const { return events().key_averages(grouping); }
  // Returns how many events of each Kind were dropped, in the order of that enumeration.
  std::vector<int64_t> dropped_events() const;

  // Adds a string to the top level of the trace.
  void add_metadata(const std::string& key, const std::string& value);
  // Adds a JSON value to the top level of the trace.
  void add_metadata_json(const std::string& key, const std::string& value);
  // Writes the latest cycle as a trace for Perfetto. A path that ends in .gz is compressed.
  void export_chrome_trace(const std::string& path) const;
  // Writes the profile as one web page that needs no other file.
  void export_html(const std::string& path) const;

  // For Taper's own use.
  detail::profiling::Session& session_() const { return *state_; }

 private:
  Options options_;
  int64_t step_ = 0;
  std::unique_ptr<detail::profiling::Session> state_;
};

// Returns a profile that has already started.
[[nodiscard]] Profile profile(Options options = {});

}  // namespace profiler
}  // namespace taper
