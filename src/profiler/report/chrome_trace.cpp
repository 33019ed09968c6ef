// Writes a profile in Chrome's Trace Event format, with the categories and argument names of PyTorch's
// Kineto.
#include <zlib.h>

#include <chrono>

#include "base/platform/process.h"
#include "profiler/exports.h"

namespace taper::detail::profiling {
namespace {

using profiler::Event;

// Writes text to a file, compressed with gzip if the file's name ends in .gz.
class TraceOutput {
 public:
  explicit TraceOutput(AtomicFile& file) : file_(file), compresses_(file.path().ends_with(".gz")) {
    constexpr int kGzipWindow = 15 + 16;  // The largest window. Adding 16 asks zlib for a gzip header.
    if (compresses_ && deflateInit2(&stream_, 3, Z_DEFLATED, kGzipWindow, 8, Z_DEFAULT_STRATEGY) != Z_OK)
      throw std::bad_alloc();
  }
  TraceOutput(const TraceOutput&) = delete;
  TraceOutput& operator=(const TraceOutput&) = delete;
  ~TraceOutput() {
    if (compresses_) deflateEnd(&stream_);
  }

  void write(std::string_view text, bool is_last = false) {
    if (!compresses_) return file_.write(text);
    stream_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(text.data()));
    stream_.avail_in = static_cast<uInt>(text.size());
    std::array<char, 16384> block;
    do {
      stream_.next_out = reinterpret_cast<Bytef*>(block.data());
      stream_.avail_out = block.size();
      deflate(&stream_, is_last ? Z_FINISH : Z_NO_FLUSH);
      file_.write({block.data(), block.size() - stream_.avail_out});
    } while (stream_.avail_out == 0);
  }

 private:
  AtomicFile& file_;
  bool compresses_;
  z_stream stream_{};
};

std::string_view category_of(Kind kind) {
  switch (kind) {
    case Kind::range:
      return "user_annotation";
    case Kind::python:
      return "python_function";
    case Kind::device:
      return "kernel";
    default:
      return "cpu_op";
  }
}

// Returns the trace arguments that are the same for all events with this description.
JsonObject common_arguments(const EventInfo& info) {
  JsonObject json;
  json.add("Kind", name_of(info.kind));
  if (!info.overload_name.empty()) json.add("Overload name", info.overload_name);
  if (!info.input_shapes.empty())
    json.encoded("Input Dims", json_array(info.input_shapes, json_integers<Shape>))
        .add("Input type", info.input_dtypes);
  if (!info.output_shapes.empty())
    json.encoded("Output Dims", json_array(info.output_shapes, json_integers<Shape>));
  if (!info.fused.empty()) json.add("Fused", info.fused);
  for (const auto& [key, field] : {std::pair("Operators", &profiler::Origin::op),
                                   {"Modules", &profiler::Origin::module},
                                   {"Sources", &profiler::Origin::source}}) {
    std::vector<std::string> distinct;
    for (const profiler::Origin& origin : info.origins) {
      if (!(origin.*field).empty() && std::ranges::count(distinct, origin.*field) == 0)
        distinct.push_back(origin.*field);
    }
    if (!distinct.empty()) json.add(key, distinct);
  }
  if (!info.stack.empty()) json.add("Call stack", join(info.stack, ";"));
  return json;
}

class TraceWriter {
 public:
  // Only the events from the time `since` on are written.
  TraceWriter(const Timeline& timeline, double since, AtomicFile& file)
      : timeline_(timeline), events_(timeline.events), since_(since), out_(file) {
    // Times count from midnight UTC. The traces of several machines then line up, and the numbers stay small
    // enough for a double to keep their nanoseconds.
    constexpr int64_t kDay = 86'400'000'000'000;
    const int64_t today =
        std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
    const int64_t origin = today - (timeline.origin == 0 ? 0 : now() - timeline.origin);
    base_ = origin / kDay * kDay;
    offset_ = origin - base_;
  }

  void write(const Summary& summary, const std::map<std::string, std::string>& metadata) {
    JsonObject head;
    head.add("schemaVersion", 1)
        .encoded("deviceProperties", json_list({}))
        .add("displayTimeUnit", "ms")
        .add("baseTimeNanoseconds", base_);
    const RecordingOptions& options = timeline_.options;
    head.add("record_shapes", int{options.shapes})
        .add("profile_memory", int{options.memory})
        .add("with_stack", int{options.stacks})
        .add("with_flops", int{options.cost});
    for (const auto& [key, json] : metadata) head.encoded(key, json);
    out_.write(head.add("taper", to_json(summary)).text_up_to_array("traceEvents") + "\n");
    out_.write(name_entry("process_name", pid_, 0, "taper"));
    for (const auto& [thread, name] : timeline_.thread_names)
      add(name_entry("thread_name", pid_, thread, format("thread {} ({})", thread, name)));
    // The first backward event of each forward event that has one.
    std::unordered_map<int64_t, int64_t> gradients;
    for (int64_t i = std::ssize(events_); i-- > 0;) {
      if (is_linked(events_[i])) gradients[events_[i].forward] = i;
    }
    for (int64_t i = 0; i < std::ssize(events_); ++i) {
      if (events_[i].start >= since_ && events_[i].description->kind != Kind::allocation)
        add_event(i, gradients.contains(i));
    }
    for (const profiler::Allocation& allocation : timeline_.allocations) {
      if (allocation.time >= since_) add_allocation(allocation);
    }
    out_.write("\n]}\n", true);
  }

 private:
  // Whether to draw an arrow from the event's forward event. The operators inside a backward node would only
  // repeat the node's arrow.
  bool is_linked(const Event& event) const {
    return event.forward >= 0 && events_[event.forward].start >= since_ &&
           (event.parent < 0 || events_[event.parent].forward != event.forward);
  }

  static std::string in_microseconds(int64_t nanoseconds) {
    return std::to_string(nanoseconds / 1000) + "." + std::to_string(1000 + nanoseconds % 1000).substr(1);
  }
  std::string timestamp(double time) const {
    return in_microseconds(std::max<int64_t>(offset_ + std::llround(time * 1e3), 0));
  }

  std::string name_entry(const char* what, int64_t pid, int64_t thread, const std::string& name) const {
    return JsonObject()
        .add("ph", "M")
        .add("name", what)
        .encoded("ts", timestamp(since_))
        .add("pid", pid)
        .add("tid", thread)
        .add("args", JsonObject().add("name", name))
        .text();
  }

  JsonObject entry(const char* phase, std::string_view category, std::string_view name,
                   const Event& at) const {
    const EventInfo& info = info_of(at);
    JsonObject json;
    json.add("ph", phase).add("cat", category).add("name", name);
    return json.add("pid", info.kind == Kind::device ? info.device : pid_).add("tid", at.thread);
  }

  void add(const std::string& json) { out_.write(",\n" + json); }

  // Adds an arrow between two events, as a pair of flow events.
  void add_flow(const char* name, int64_t id, const Event& from, const Event& to) {
    add(entry("s", name, name, from).encoded("ts", timestamp(from.start)).add("id", id).text());
    add(entry("f", name, name, to).encoded("ts", timestamp(to.start)).add("id", id).add("bp", "e").text());
  }

  void add_event(int64_t index, bool has_gradient) {
    const Event& event = events_[index];
    const EventInfo& info = info_of(event);
    const bool on_device = info.kind == Kind::device;
    JsonObject own;
    own.add("External id", (on_device ? event.parent : index) + 1);
    if (is_linked(event) || has_gradient)
      own.add("Sequence number", is_linked(event) ? event.forward : index);
    if (is_linked(event)) own.add("Fwd thread id", events_[event.forward].thread);
    if (on_device) own.add("device", info.device).add("stream", event.thread).add("correlation", index + 1);
    if (event.counted_time > 0)
      own.add("FLOPs", event.flops)
          .add("Bytes", event.bytes)
          .add("Share of limit", event.least_time / event.counted_time);
    const auto [known, is_new] = arguments_.try_emplace(&info);
    if (is_new) known->second = common_arguments(info);
    const double length = on_device ? event.self_device_time_total : event.cpu_time_total;
    JsonObject json = entry(event.is_async ? "b" : "X", category_of(info.kind), info.name, event);
    json.encoded("ts", timestamp(event.start));
    if (event.is_async) {
      json.add("id", index + 1);
    } else {
      json.encoded("dur", in_microseconds(std::llround(length * 1e3)));
    }
    add(json.add("args", own.add_members(known->second)).text());
    if (event.is_async)
      add(entry("e", category_of(info.kind), info.name, event)
              .encoded("ts", timestamp(event.start + length))
              .add("id", index + 1)
              .text());
    if (is_linked(event)) add_flow("fwdbwd", index + 1, events_[event.forward], event);
    if (on_device) add_flow("ac2g", index + 1, events_[event.parent], event);
  }

  void add_allocation(const profiler::Allocation& allocation) {
    JsonObject arguments;
    arguments.add("Total Allocated", allocation.total)
        .add("Bytes", allocation.bytes)
        .add("Addr", allocation.address);
    add(entry("i", "cpu_instant_event", "[memory]", events_[allocation.event])
            .add("s", "t")
            .encoded("ts", timestamp(allocation.time))
            .add("args", arguments.add("Device Type", 0).add("Device Id", -1))
            .text());
  }

  const Timeline& timeline_;
  const profiler::EventList& events_;
  double since_;
  TraceOutput out_;
  int64_t base_;    // Midnight, in nanoseconds since 1970.
  int64_t offset_;  // The timeline's origin, in nanoseconds since midnight.
  int64_t pid_ = platform::process_id();
  std::unordered_map<const EventInfo*, JsonObject> arguments_;
};

}  // namespace

bool is_reserved_key(std::string_view key) {
  constexpr std::array<std::string_view, 10> kKeys{
    "schemaVersion", "deviceProperties", "displayTimeUnit", "baseTimeNanoseconds",
    "record_shapes", "profile_memory",   "with_stack",      "with_flops",
    "taper",         "traceEvents"};
  return std::ranges::count(kKeys, key) > 0;
}

void write_trace(Session& session, const Summary& summary, AtomicFile& file) {
  TraceWriter(*session.results(), session.cycle_start(), file).write(summary, session.metadata());
  file.commit();
}

void export_trace(Session& session, const std::string& path) {
  const Summary summary = summarize(*session.results(), path.substr(path.rfind('/') + 1));
  with_error_context(path, [&] {
    AtomicFile file(path);
    write_trace(session, summary, file);
  });
}

}  // namespace taper::detail::profiling
