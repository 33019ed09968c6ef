// The interface between Taper and a kind of device. A back end supplies an allocator, kernels, lowering
// passes and a way to run a plan. Code outside the back ends never asks what kind of device it has: it asks
// backend_of(device) to do the work, or reads one of its capabilities.
//
// The CPU's back end is in backends/cpu, and serves the meta device too. The others come from the optional
// library libtaper_gpu, which is opened when a GPU is first named. See docs/adding-a-back-end.md.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/context.h"
#include "base/function_ref.h"
#include "core/dispatch/dispatch_state.h"
#include "core/tensor.h"
#include "core/value.h"

namespace taper::detail {

class DeviceLinks;
class GraphLowering;
struct Op;
namespace cpu {
struct Taps;
}

struct Capabilities {
  // The host can read and write the device's memory through ordinary pointers.
  bool host_memory = false;
  // There are kernels for complex numbers.
  bool complex_kernels = false;
  // Lowering packs constant weights. A program can then release the originals, and can use the optimized
  // graph that a .taper file caches.
  bool packs_weights = false;
  // Matmuls can round float32 operands to bfloat16 themselves, so that bfloat16 inference needs no casts.
  bool rounds_inside_matmuls = false;
  AutocastGroup autocast_group = AutocastGroup::accelerators;
};

// A block of a device's memory, which either `buffer` or `owner` keeps alive.
struct Allocation {
  std::byte* data = nullptr;
  Buffer buffer = {};
  std::shared_ptr<void> owner = {};
};

// What pooling or resizing computes from the pixels in a window.
enum class Filter : uint8_t { weighted_sum, maximum, index_of_maximum };

// One run of a plan, as its back end sees it.
struct PlanRun {
  Device device;
  // The size of the arena, which holds all the intermediate values.
  int64_t arena_bytes;
  // Host memory that the caller keeps from run to run, and shares among its plans.
  Buffer& host_arena;
  // Anything that the back end wants to keep with the plan. It starts as null.
  std::shared_ptr<void>& backend_data;
  // Points the calls at that arena, at the run's inputs and at newly allocated outputs.
  FunctionRef<void(std::byte* arena)> bind;
  // After bind(): the addresses of the arena, the inputs and the outputs. Two runs with equal addresses
  // launch the same work. It is empty if the run also does work on the host, and so cannot be replayed.
  FunctionRef<std::vector<std::byte*>()> addresses;
  // After bind(): runs the calls in order.
  FunctionRef<void()> run_calls;
};

// A back end lives as long as the process, and any thread may call it.
class Backend {
 public:
  // Devices and memory.

  // Opens the device with that index, or with -1 this thread's current one, and returns its index. It raises
  // an Error if there is no such device.
  virtual int open(Device::Type type, int index) = 0;
  virtual Allocation allocate(Device device, int64_t bytes) = 0;
  // One of the two devices is this back end's. Host memory is not touched after the call returns.
  virtual void copy(std::byte* to, Device to_device, const std::byte* from, Device from_device,
                    int64_t bytes) = 0;
  // Waits for the work that this thread has queued, so that any thread or stream may read the results.
  virtual void synchronize(Device device) = 0;

  // Kernels.

  // Runs a call that involves one of this back end's devices, after autocast, autograd and the modes have
  // seen it. `run_rules` runs the rules in the operator's block: its ref if `use_ref` is set, or else its
  // view rule or CPU kernel.
  virtual void dispatch(const Op& op, std::span<const Value> arguments, Values& results,
                        FunctionRef<void(bool use_ref)> run_rules, bool use_ref) = 0;
  // For a call that the CPU has a kernel for: whether this device should run the operator's ref instead.
  virtual bool prefers_ref(const Op& op, std::span<const Value> arguments, Device device) = 0;
  // Fills `results`, which are already allocated on one of this back end's devices. Plans call this.
  virtual void run_kernel(const Context& context, const Op& op, std::span<const Value> arguments,
                          const TensorList& results) = 0;
  // Pools or resizes `in`, given the taps of each spatial dimension. It returns false to leave the work to
  // the operator's own loops, which need host memory.
  virtual bool run_filter(Filter filter, const Tensor& in, const std::vector<cpu::Taps>& taps,
                          const Tensor& out) = 0;
  // Runs a kernel that needs its arguments in host memory. The results, and any writes to the arguments, end
  // up on `device`.
  virtual TensorList run_on_host(const Op& op, std::span<const Value> arguments, Device device,
                                 FunctionRef<TensorList(const Values&)> kernel) = 0;

  // Graphs.

  // The passes that adapt an optimized graph to this back end. Null stands for the CPU's passes, which
  // lowering_for() in compiler/lowering.h supplies: a reference from here would link the compiler into every
  // static executable, even one that only calls operators.
  virtual const GraphLowering* lowering() const = 0;
  virtual void run_plan(const PlanRun& run) = 0;

  // Distributed training.

  // Null if the devices have neither streams nor direct links to one another.
  virtual DeviceLinks* links() = 0;

  const Capabilities capabilities;

 protected:
  constexpr explicit Backend(Capabilities capabilities) : capabilities(capabilities) {}
  ~Backend() = default;
};

// The typed operator functions run the CPU's kernels directly. These say whether an argument makes the call
// go through Backend::dispatch() instead.
inline bool needs_backend_dispatch(Device device) { return device.is_gpu_or_fake_(); }
inline bool needs_backend_dispatch(const std::optional<Device>& device) {
  return device && needs_backend_dispatch(*device);
}
inline bool needs_backend_dispatch(const Tensor& t) {
  return t.defined() && storage_of(t) && needs_backend_dispatch(storage_of(t)->device);
}
bool needs_backend_dispatch(const TensorList& tensors);

// Defined in backends/cpu.
Backend& cpu_backend();
// Opens the library that supplies the back end, if that has not been done. It returns null if the build has
// no such library.
Backend* find_backend(Device::Type type);
// The same, but a missing library is an Error.
Backend& require_backend(Device device);

inline Backend& backend_of(Device device) {
  return needs_backend_dispatch(device) ? require_backend(device) : cpu_backend();
}
inline bool has_host_memory(Device device) { return backend_of(device).capabilities.host_memory; }

// The back end that dispatches a call: that of the arguments' device, or else of dispatch_state().device.
Backend& backend_for_call(std::span<const Value> arguments);

// Which device some values are on.
struct CommonDevice {
  // A wrapped number is on no device. A tensor without data counts as on the device that it stands for.
  static CommonDevice of_tensors(std::span<const Value> values);
  // Also counts the Device values, such as a factory's `device` argument.
  static CommonDevice of_arguments(std::span<const Value> values);
  void add(Device other);

  // Empty if there are none. Among several, it is the first that is not the CPU: operands on the CPU, such as
  // scalars and indices, follow the others.
  std::optional<Device> device;
  bool is_mixed = false;
};
// The device that the tensors among `values` are on, or the CPU if there are none.
inline Device device_of(std::span<const Value> values) {
  return CommonDevice::of_tensors(values).device.value_or(Device());
}

// Tells this copy of the core library from any other in the process.
const void* core_library_id();

}  // namespace taper::detail

// The entry point of libtaper_gpu. It returns null unless `core` is the core_library_id() of the library that
// libtaper_gpu is linked to, as a statically linked program's is not.
extern "C" [[gnu::visibility("default")]] taper::detail::Backend* taper_gpu_backend(const void* core);
