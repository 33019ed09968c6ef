#include "backends/gpu/timing.h"

#include <deque>

#include "core/dispatch/profiler_hooks.h"
#include "profiler/hooks.h"

namespace taper::detail::gpu {
namespace {

// When this many events are pending they are all reported, so that a long profile holds few of the driver's
// events.
constexpr size_t kMaxPending = 4096;

// Work that has been queued, but whose times have not been read yet.
struct Pending {
  std::string name;
  Mark launcher;
  int stream;
  std::unique_ptr<Marker> start;
  std::unique_ptr<Marker> end;
};

constinit Mutex pending_mutex;
auto& pending_work = *new std::deque<Pending>;

// Relates a device's clock to the host's. An event on an idle stream is reached at once, so it marks a known
// time on both.
struct Anchor {
  explicit Anchor(Gpu& gpu) : queue(gpu.new_queue()) {
    gpu.driver().synchronize(queue->stream);
    marker.emplace(*queue);
    gpu.driver().wait_on_host(marker->event);
    time = profiling::now();
  }

  std::shared_ptr<Queue> queue;
  std::optional<Marker> marker;
  int64_t time;
};

std::deque<Pending> take_pending() {
  const std::lock_guard lock(pending_mutex);
  return std::exchange(pending_work, {});
}

void report_pending() noexcept {
  quietly([] {
    const std::deque<Pending> all = take_pending();
    for (const Pending& work : all) work.end->gpu.driver().wait_on_host(work.end->event);
    std::map<Gpu*, Anchor> anchors;
    for (const auto& [name, launcher, stream, start, end] : all) {
      Gpu& gpu = start->gpu;
      const Anchor& anchor = anchors.try_emplace(&gpu, gpu).first->second;
      const int64_t began = anchor.time - gpu.driver().nanoseconds(start->event, anchor.marker->event);
      profiling::add_device_event(launcher, name, gpu.device().index(), stream, began,
                                  began + gpu.driver().nanoseconds(start->event, end->event));
    }
  });
}

}  // namespace

TimedWork::TimedWork(Gpu& gpu, std::string_view name) : name_(name) {
  if (profiler_hooks() && !is_capturing()) start_ = std::make_unique<Marker>(*gpu.current_queue());
}

TimedWork::~TimedWork() {
  if (!start_) return;
  try {
    const Queue& queue = *start_->gpu.current_queue();
    Pending work{std::string(name_), profiling::innermost_event(), queue.id, std::move(start_),
                 std::make_unique<Marker>(queue)};
    profiling::finish_device_events = report_pending;
    const std::lock_guard lock(pending_mutex);
    pending_work.push_back(std::move(work));
    if (pending_work.size() < kMaxPending) return;
  } catch (const std::exception&) {  // The profile goes without this event.
    return;
  }
  report_pending();
}

}  // namespace taper::detail::gpu
