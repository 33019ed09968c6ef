// Activation checkpointing. The function's calls are recorded on the tape as usual, but each saved tensor is
// replaced by its position in the order of saving. The backward pass runs the function again, and takes the
// tensors that the second run saves at those positions.
#include <taper/autograd.h>

#include "autograd/saved.h"
#include "core/dispatch/autocast.h"
#include "core/dispatch/replay.h"

namespace taper {
namespace {

using namespace detail;

class Recomputation {
 public:
  Recomputation(TensorFunction function, const TensorList& inputs)
      : function_(std::move(function)), draws_(default_engine()) {
    for (const Tensor& t : inputs) inputs_.emplace_back(t);
  }

  // Notes a tensor that the first run would have saved, and returns its position.
  size_t add(const Tensor& t) {
    outlines_.push_back(outline(t));
    return outlines_.size() - 1;
  }

  // Gives the tensor away, so that memory is freed as the backward pass proceeds.
  Tensor take(size_t index) {
    if (index >= tensors_.size() || !tensors_[index].defined()) recompute();
    const Tensor& expected = outlines_[index];
    check(index < tensors_.size() && tensors_[index].shape() == expected.shape() &&
              tensors_[index].dtype() == expected.dtype(),
          "a checkpointed function computed something else when it was run again. It must depend only on "
          "what stays the same until the backward pass");
    return std::move(tensors_[index]);
  }

 private:
  // SavedTensor::unpack() names a node in its error, and this one stands for the checkpoint.
  struct CheckpointName : AccumulateGrad {
    std::string name() const override { return "a checkpoint"; }
  };

  void recompute() {
    const DispatchGuard recording(dispatch_state().with_grad(true).with_transform(nullptr));
    TensorList inputs;
    for (const SavedTensor& saved : inputs_)
      inputs.push_back(saved.unpack(make_backward_node<CheckpointName>()));
    std::vector<SavedTensor> collected;
    const SavedTensorPacker collect = [&](const Tensor& t) {
      collected.emplace_back(t);
      return [t] { return t; };
    };
    // The second run has the random numbers and the autocast types of the first.
    const Replay replay(draws_);
    {
      const DispatchState as_before =
          dispatch_state().with_autocast_type(autocast_).with_autocast_blocks(blocks_);
      const DispatchGuard guard(as_before.with_packer(&collect));
      function_(inputs);
    }
    tensors_.clear();
    for (const SavedTensor& saved : collected)
      tensors_.push_back(saved.unpack(make_backward_node<CheckpointName>()));
  }

  TensorFunction function_;
  RandomEngine draws_;
  std::optional<DType> autocast_ = dispatch_state().autocast_type;
  AutocastBlocks blocks_ = dispatch_state().autocast_blocks;
  std::vector<SavedTensor> inputs_;
  TensorList outlines_;  // What the first run saved, without data.
  TensorList tensors_;   // What the latest rerun saved.
};

}  // namespace

TensorList checkpoint(const TensorFunction& function, const TensorList& inputs) {
  // A transform has ended by the time of the backward pass, so the function could not run again.
  if (!dispatch_state().grad_enabled || dispatch_state().transform) return function(inputs);
  const EagerScope eagerly;
  const auto recomputation = std::make_shared<Recomputation>(function, inputs);
  const SavedTensorPacker save_position = [&](const Tensor& t) {
    return [recomputation, index = recomputation->add(t)] { return recomputation->take(index); };
  };
  const DispatchGuard packing(dispatch_state().with_packer(&save_position));
  return function(inputs);
}

}  // namespace taper
