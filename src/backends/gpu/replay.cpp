// A graph holds addresses. The allocator gives a loop the same few in each round, so a plan keeps a graph for
// each set of them that it has met often enough, and copies nothing in or out.
#include "backends/gpu/replay.h"

#include <list>

#include "backends/gpu/faults.h"
#include "base/scoped.h"
#include "core/dispatch/profiler_hooks.h"

namespace taper::detail::gpu {
namespace {

constexpr size_t kMostRecordings = 8;

struct Recording {
  Recording(Gpu& gpu, std::vector<std::byte*> addresses)
      : queue(gpu.current_queue()), addresses(std::move(addresses)) {}
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording() {
    if (!graph) return;
    quietly([&] {  // The device may have failed, or be a parent process's.
      Driver& driver = gpu_of(queue->gpu.device()).driver();
      driver.synchronize(queue->stream);
      driver.destroy_graph(graph);
    });
  }

  std::shared_ptr<Queue> queue;
  std::vector<std::byte*> addresses;
  Handle graph = nullptr;
  bool may_fail = false;
  std::vector<std::shared_ptr<void>> held;
};

struct Recordings {
  std::shared_ptr<const Settings> settings;  // They decide which kernels run.
  int64_t runs = 0;
  bool needs_host = false;
  std::list<Recording> all = {};  // The latest to be used is first.
};

// Nothing runs meanwhile, so after a failure the calls can still be made.
void capture(Gpu& gpu, Recording& recording, FunctionRef<void()> calls) {
  const std::shared_ptr<Queue> own = gpu.new_queue();  // Other threads may be using the current one.
  Rehearsal taping{.capturing = own->stream};
  const Scoped active(rehearsal(), &taping);
  const Scoped none_yet(expected_faults(), {});
  gpu.driver().begin_capture(own->stream);
  try {
    calls();
  } catch (...) {
    if (Handle unfinished = gpu.driver().end_capture(own->stream)) gpu.driver().destroy_graph(unfinished);
    throw;
  }
  recording.graph = gpu.driver().end_capture(own->stream);
  recording.may_fail = !expected_faults().empty();
  recording.held = std::move(taping.held);
}

}  // namespace

void run_or_replay(Gpu& gpu, std::shared_ptr<void>& recordings, std::vector<std::byte*> addresses,
                   FunctionRef<void()> calls) {
  const std::shared_ptr<const Settings> now = settings();
  // A profile is to show each kernel.
  if (addresses.empty() || !now->graph_warmup || profiler_hooks() || rehearsal()) return calls();
  if (!recordings || static_cast<Recordings*>(recordings.get())->settings != now)
    recordings = std::make_shared<Recordings>(Recordings{now});
  Recordings& kept = *static_cast<Recordings*>(recordings.get());
  if (kept.needs_host) return calls();

  addresses.push_back(fault_address(gpu.device()));
  const auto found = std::ranges::find_if(kept.all, [&](const Recording& recording) {
    return recording.addresses == addresses && recording.queue == gpu.current_queue();
  });
  const bool is_known = found != kept.all.end();
  is_known ? kept.all.splice(kept.all.begin(), kept.all, found)
           : void(kept.all.emplace_front(gpu, std::move(addresses)));
  if (kept.all.size() > kMostRecordings) kept.all.pop_back();
  Recording& recording = kept.all.front();

  if (!recording.graph && is_known && kept.runs >= *now->graph_warmup) {
    try {
      capture(gpu, recording, calls);
    } catch (const Error& error) {  // If it is real, the calls raise it again.
      if (error.kind() == Error::Kind::cancelled) throw;
    }
    kept.needs_host = !recording.graph;
    counters.graphs_captured += recording.graph ? 1 : 0;
  }
  if (recording.graph) {
    if (recording.may_fail) expect_fault(gpu.device());
    gpu.driver().launch_graph(recording.queue->stream, recording.graph);
    ++counters.graph_replays;
    return;
  }
  Rehearsal watched;
  (Scoped(rehearsal(), &watched), calls());
  ++kept.runs;
  kept.needs_host = kept.needs_host || watched.needs_host;
}

}  // namespace taper::detail::gpu
