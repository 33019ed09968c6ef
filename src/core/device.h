// What the core knows of GPUs. The optional library libtaper_gpu does the work, and is opened when a Device
// first names one. Until then each of these places costs one load.
#pragma once

#include <map>
#include <span>

#include "base/function_ref.h"
#include "core/tensor.h"
#include "core/value.h"

namespace taper::detail {

struct Op;
namespace cpu {
struct Taps;
}

// What a filter makes of the pixels that its taps name.
enum class Filter : uint8_t { weighted_sum, maximum, place_of_maximum };

class Accelerator {
 public:
  // The index of that device, or with -1 of the current one. It raises an error if there is none.
  virtual int open(Device::Type type, int index) = 0;
  virtual Bytes allocate(Device device, int64_t bytes) = 0;
  // One of the two may be the CPU, whose memory is not touched after the return.
  virtual void copy(std::byte* to, Device to_device, const std::byte* from, Device from_device,
                    int64_t bytes) = 0;
  virtual void synchronize(Device device) = 0;

  // Sees each call that runs. `plain` runs it as on the CPU, or by its ref.
  virtual void dispatch(const Op& op, std::span<const Value> arguments, Values& results,
                        FunctionRef<void(bool use_ref)> plain, bool use_ref) = 0;
  // Of a call that the CPU has a kernel for: whether the device does better with the operator's ref.
  virtual bool prefers_ref(const Op& op, std::span<const Value> arguments, Device device) = 0;
  // As call_kernel().
  virtual void fill(const Op& op, std::span<const Value> arguments, const TensorList& results) = 0;
  // For pooling and resizing, whose taps are found as they are for the CPU: one set for each last dimension.
  virtual void filter(Filter filter, const Tensor& in, const std::vector<cpu::Taps>& taps,
                      const Tensor& out) = 0;
  // Has `kernel` run on copies of the arguments on the CPU, and says so once. Its results and writes go back.
  virtual TensorList fall_back(const Op& op, std::span<const Value> arguments, Device device,
                               FunctionRef<TensorList(const Values&)> kernel) = 0;
  // Runs a plan's calls, or replays what they launched when its memory last lay at these addresses. With none
  // it is never replayed. The plan keeps `recordings` for this.
  virtual void run_plan(Device device, std::shared_ptr<void>& recordings, std::vector<std::byte*> addresses,
                        FunctionRef<void()> calls) = 0;

 protected:
  ~Accelerator() = default;
};

// Null until a GPU has been named. It lives as long as the process.
extern constinit std::atomic<Accelerator*> active_accelerator;
inline Accelerator* accelerator() { return active_accelerator.load(std::memory_order_acquire); }

// Where the operator, gradient rule or program that this thread is inside of runs. What it makes from numbers
// alone is made there, and what it reads of the CPU's is copied there.
extern constinit thread_local Device inner_device;

// Between any two devices.
void copy_bytes(std::byte* to, Device to_device, const std::byte* from, Device from_device, int64_t bytes);

// Copies whole storages to a device, each once, so that views of one stay views of one. It calls no operator.
class Mover {
 public:
  explicit Mover(Device device) : device_(device) {}

  // `t` itself if it is there, is a number, or has no data.
  Tensor operator()(const Tensor& t);

 private:
  Device device_;
  std::map<std::shared_ptr<Storage>, std::shared_ptr<Storage>> copies_;
};

// The same for only the memory that `t` spans. It keeps its strides.
Tensor moved(const Tensor& t, Device device);

}  // namespace taper::detail

// It returns null unless `core` is the address of active_accelerator in the library that it is linked to.
extern "C" [[gnu::visibility("default")]] taper::detail::Accelerator* taper_gpu_accelerator(const void* core);
