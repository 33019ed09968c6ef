// The public functions of <taper/gpu.h> for devices, memory, streams and events.
#include "backends/gpu/device.h"
#include "backends/gpu/fallback.h"
#include "backends/gpu/faults.h"

namespace taper::gpu {

using namespace detail::gpu;
using detail::check;
using detail::EagerScope;

int device_count(Device::Type type) {
  Platform& platform = platform_of(type);
  try {
    return std::min(platform.count(), Device::kMax_);
  } catch (const Error& error) {
    detail::rethrow_if_interrupted(error);
    return 0;
  }
}

void set_device(Device device) { set_current_device(device); }

DeviceProperties get_device_properties(Device device) {
  return gpu_of(device).driver().properties();  // NOLINT(cppcoreguidelines-slicing)
}

void synchronize(Device device) {
  const EagerScope eagerly;
  gpu_of(device).synchronize_all();
  raise_faults();
}

int64_t memory_allocated(Device device) { return gpu_of(device).allocator().usage().allocated; }
int64_t max_memory_allocated(Device device) { return gpu_of(device).allocator().usage().peak; }
int64_t memory_reserved(Device device) { return gpu_of(device).allocator().usage().reserved; }
void reset_peak_memory_stats(Device device) { gpu_of(device).allocator().reset_peak(); }
void empty_cache(Device device) { gpu_of(device).allocator().empty_cache(); }

Stream::Stream(Device device) : queue_(gpu_of(device).new_queue()) {}
Device Stream::device() const { return queue_->gpu.device(); }
int Stream::id() const { return queue_->id; }

bool Stream::query() const { return gpu_of(device()).driver().is_idle(queue_->stream); }

void Stream::synchronize() const {
  const EagerScope eagerly;
  gpu_of(device()).driver().synchronize(queue_->stream);
  raise_faults();
}

void Stream::wait_event(const Event& event) const {
  if (!event.marker_) return;
  Gpu& gpu = gpu_of(device());
  // A stream can only wait for an event of its own device.
  if (&event.marker_->gpu == &gpu)
    gpu.driver().wait_in_stream(queue_->stream, event.marker_->event);
  else
    event.synchronize();
}

void Stream::wait_stream(const Stream& stream) const {
  Event end;
  end.record(stream);
  wait_event(end);
}

Stream default_stream(Device device) { return Stream(gpu_of(device).default_queue()); }
Stream current_stream(Device device) { return Stream(gpu_of(device).current_queue()); }

void set_stream(const Stream& stream) {
  const EagerScope eagerly;  // Postponed calls belong on the old stream.
  Gpu& gpu = gpu_of(stream.device());
  // Faults are read on the current stream, which must therefore come after the kernels that may write them.
  if (std::ranges::count(expected_faults(), stream.device()) > 0)
    stream.wait_stream(current_stream(stream.device()));
  gpu.current_queue() = stream.queue_;
}

void record_stream(const Tensor& tensor, const Stream& stream) {
  const EagerScope eagerly;
  check(tensor.device() == stream.device(), "the tensor is on {}, but the stream on {}", tensor.device(),
        stream.device());
  gpu_of(stream.device()).allocator().share(detail::storage_of(tensor)->data, stream.queue_->stream);
}

void Event::record(const Stream& stream) {
  const EagerScope eagerly;
  gpu_of(stream.device());  // Raises an error in the child of a fork().
  marker_ = std::make_shared<Marker>(*stream.queue_);
}

bool Event::query() const {
  return !marker_ || gpu_of(marker_->gpu.device()).driver().is_reached(marker_->event);
}

void Event::synchronize() const {
  if (marker_) gpu_of(marker_->gpu.device()).driver().wait_on_host(marker_->event);
}

double Event::elapsed_time(const Event& end) const {
  check(marker_ && end.marker_ && &marker_->gpu == &end.marker_->gpu,
        "both events must have been recorded, on one device");
  synchronize();
  end.synchronize();
  return static_cast<double>(marker_->gpu.driver().nanoseconds(marker_->event, end.marker_->event)) / 1e6;
}

Statistics get_statistics() {
  return {counters.kernels_compiled, counters.kernels_read,  counters.launches,
          counters.graphs_captured,  counters.graph_replays, fallback_counts()};
}

}  // namespace taper::gpu
