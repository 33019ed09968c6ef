// What a Program is: a loaded model, its optimized graph, and one copy of its state.
#pragma once

#include <taper/program.h>

#include "base/mutex.h"
#include "compiler/executor.h"
#include "graph/exported.h"

namespace taper::detail {

// Reads an archive, and leaves the check for missing operators to its caller.
Exported read_exported(const std::string& path, const LoadOptions& options);
// `name` stands for the archive in errors.
Program load_bytes(const Bytes& bytes, const std::string& name, const LoadOptions& options);

class Instance {
 public:
  Instance(Exported model, const std::string& path, const LoadOptions& options);
  // Shares all but the state, which it copies.
  Instance(const Instance& other);
  Instance& operator=(const Instance&) = delete;
  ~Instance();

  // One value for each of the signature's inputs, constants included.
  // `substitutes` is empty, or has for each weight the tensor that takes its place in this call, if any.
  Values run(Values leaves, const TensorList& substitutes = {});
  void reset();
  Device device() const;
  void move_to(Device device);
  // Returns a warning the first time that there is one.
  std::string set_training(bool training);
  bool is_training() const { return is_training_; }
  // A list for run(), from tensors by name.
  TensorList substitutes_for(const TensorDict& tensors, bool tie_weights) const;
  void save(const std::string& path) const;
  // The user's handle to a weight. It is the same one each time, and shares the weight's gradient.
  Tensor handle(size_t index) const;

  // The leaves for tensors that stand for the inputs which are not constants.
  Values leaves_for(const TensorList& inputs) const;
  Values leaves_for(const TensorDict& inputs) const;
  // The archive's example.
  Values sample_leaves() const;

  bool is_optimized() const;
  const std::string& path() const;
  const Exported& model() const;
  // The present value of each of model().weights.
  const TensorList& weights() const;
  // The model with those values and the present mode. It shows the same memory, as external storages, or
  // copies on the CPU.
  Exported snapshot() const;
  PlanSummary plan() const;

  std::atomic<int> threads;  // 0 for the process's number.

 private:
  struct Shared;

  void copy_state(const TensorList& from);
  void track(bool state_only);
  TensorList weights_on_cpu() const;
  Values run_on_shapes(Values inputs, const TensorList& substitutes, std::optional<DType> precision) const;

  std::shared_ptr<Shared> shared_;
  TensorList weights_;
  TensorList stand_ins_;  // On the meta device, what the user sees of the weights. Otherwise empty.
  mutable TensorList handles_;
  std::atomic<bool> is_training_;
  mutable Mutex state_mutex_;  // Held while the state is in use.
};

}  // namespace taper::detail
