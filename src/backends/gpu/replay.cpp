// A captured graph has its addresses built in. The allocator gives each iteration of a loop the same few
// addresses, so a plan keeps a graph for each set of addresses that it has seen before, and copies nothing.
#include "backends/gpu/replay.h"

#include <list>

#include "backends/gpu/faults.h"
#include "base/scoped.h"
#include "core/dispatch/profiler_hooks.h"

namespace taper::detail::gpu {
namespace {

constexpr size_t kMaxRecordings = 8;

// The graph, once captured, for one stream and one set of addresses.
struct Recording {
  Recording(Gpu& gpu, std::vector<std::byte*> addresses)
      : queue(gpu.current_queue()), addresses(std::move(addresses)) {}
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording() {
    if (!graph) return;
    quietly([&] {  // The device may have failed, or may belong to the parent of a fork().
      Driver& driver = gpu_of(queue->gpu.device()).driver();
      driver.synchronize(queue->stream);
      driver.destroy_graph(graph);
    });
  }

  std::shared_ptr<Queue> queue;
  std::vector<std::byte*> addresses;
  Handle graph = nullptr;
  bool may_fail = false;                    // Some kernel in the graph can write a fault.
  std::vector<std::shared_ptr<void>> held;  // The temporary memory that the graph uses.
};

// What this back end keeps with a plan.
struct Recordings {
  std::shared_ptr<const Settings> settings;  // The graphs are dropped when these change.
  int64_t runs = 0;
  bool needs_host = false;        // The plan can never be captured.
  std::list<Recording> all = {};  // The most recently used is first.
};

// No kernel runs during a capture, so if the capture fails the calls can still be run.
void capture(Gpu& gpu, Recording& recording, FunctionRef<void()> calls) {
  const std::shared_ptr<Queue> own = gpu.new_queue();  // Other threads may be using the current one.
  CaptureState capturing{.capturing = own->stream};
  const Scoped active(capture_state(), &capturing);
  const Scoped no_faults(expected_faults(), {});
  gpu.driver().begin_capture(own->stream);
  try {
    calls();
  } catch (...) {
    if (Handle unfinished = gpu.driver().end_capture(own->stream)) gpu.driver().destroy_graph(unfinished);
    throw;
  }
  recording.graph = gpu.driver().end_capture(own->stream);
  recording.may_fail = !expected_faults().empty();
  recording.held = std::move(capturing.held);
}

}  // namespace

void run_or_replay(Gpu& gpu, std::shared_ptr<void>& recordings, std::vector<std::byte*> addresses,
                   FunctionRef<void()> calls) {
  const std::shared_ptr<const Settings> now = settings();
  // A profile should show each kernel, and a plan inside another is part of the outer plan's graph.
  if (addresses.empty() || !now->graph_warmup || profiler_hooks() || capture_state()) return calls();
  if (!recordings || static_cast<Recordings*>(recordings.get())->settings != now)
    recordings = std::make_shared<Recordings>(Recordings{now});
  Recordings& kept = *static_cast<Recordings*>(recordings.get());
  if (kept.needs_host) return calls();

  addresses.push_back(fault_address(gpu.device()));
  const auto found = std::ranges::find_if(kept.all, [&](const Recording& recording) {
    return recording.addresses == addresses && recording.queue == gpu.current_queue();
  });
  const bool is_known = found != kept.all.end();
  if (is_known)
    kept.all.splice(kept.all.begin(), kept.all, found);
  else
    kept.all.emplace_front(gpu, std::move(addresses));
  if (kept.all.size() > kMaxRecordings) kept.all.pop_back();
  Recording& recording = kept.all.front();

  if (!recording.graph && is_known && kept.runs >= *now->graph_warmup) {
    try {
      capture(gpu, recording, calls);
    } catch (const Error& error) {  // If the error is not due to the capture, the calls raise it again below.
      if (error.kind() == Error::Kind::cancelled) throw;
    }
    kept.needs_host = !recording.graph;
    if (recording.graph) ++counters.graphs_captured;
  }
  if (recording.graph) {
    if (recording.may_fail) expect_fault(gpu.device());
    gpu.driver().launch_graph(recording.queue->stream, recording.graph);
    ++counters.graph_replays;
    return;
  }
  CaptureState watched;
  {
    const Scoped active(capture_state(), &watched);
    calls();
  }
  ++kept.runs;
  kept.needs_host = kept.needs_host || watched.needs_host;
}

}  // namespace taper::detail::gpu
