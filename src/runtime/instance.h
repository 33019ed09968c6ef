// What a Program is: a session, which owns its mode and its state. It shares with its clones the file's
// contents, which never change, the store of weights and the cache of executables.
#pragma once

#include <taper/program.h>

#include "compiler/plan/executor.h"
#include "runtime/executable_cache.h"
#include "runtime/loading.h"

namespace taper::detail {

class Instance {
 public:
  Instance(Exported model, const std::string& path, const LoadOptions& options);
  // Shares all but the state, which it copies.
  Instance(const Instance& other);
  Instance& operator=(const Instance&) = delete;
  ~Instance();

  // One value for each of the signature's inputs, constants included.
  // `substitutes` is empty, or has for each weight the tensor that takes its place in this call, if any.
  Values run(Values leaves, const TensorList& substitutes = {}) {
    return run(std::move(leaves), substitutes, is_training_);
  }
  // For a caller that also needs the signature of the mode, which another thread may switch.
  Values run(Values leaves, const TensorList& substitutes, bool training);
  void reset();
  Device device() const;
  void move_to(Device device);
  void set_training(bool training);
  bool is_training() const { return is_training_; }
  // A list for run(), from tensors by name.
  TensorList substitutes_for(const TensorDict& tensors, bool tie_weights) const;
  void save(const std::string& path) const;
  // The user's handle to a weight. It is the same one each time, and shares the weight's gradient.
  Tensor handle(size_t index) const;

  // The leaves for tensors that stand for the inputs which are not constants.
  Values leaves_for(const TensorList& inputs) const;
  Values leaves_for(const TensorDict& inputs) const;
  // Fills in omitted inputs and widens integers, as run() does.
  Values completed(Values leaves) const;
  // The archive's example.
  Values sample_leaves() const;

  bool is_optimized() const;
  const std::string& path() const;
  // Its weights may have no values. Ask weights() for those.
  const Exported& model() const;
  // Of the present mode.
  const Signature& signature() const;
  // The present value of each of model().weights.
  const TensorList& weights() const;
  // The model with those values and the present mode. It shows the same memory, as external storages, or
  // copies on the CPU.
  Exported snapshot() const;
  PlanSummary plan() const;

  std::atomic<int> threads;  // 0 for the process's number.

 private:
  struct Shared;

  std::shared_ptr<Executable> executable(const Variant& variant, const TensorList& substitutes,
                                         Executable::Options options) const;
  void copy_state(const TensorList& from);
  void track(bool state_only);
  TensorList weights_on_cpu() const;
  Values run_on_shapes(Values inputs, const TensorList& substitutes, const Variant& variant) const;

  std::shared_ptr<Shared> shared_;
  TensorList weights_;
  TensorList stand_ins_;  // On the meta device, what the user sees of the weights. Otherwise empty.
  mutable TensorList handles_;
  mutable Mutex handles_mutex_;
  mutable ExecutableCache::Kept executables_;
  std::atomic<bool> is_training_;
  mutable Mutex state_mutex_;  // Held while the state is in use.
};

}  // namespace taper::detail
