// Checkpointing by hand. The tape is recorded as usual, but each saved tensor is only a number: its place
// among those that a second run saves.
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

  size_t add(const Tensor& t) {
    outlines_.push_back(outline(t));
    return outlines_.size() - 1;
  }

  // Each is handed over once, so that memory is freed as the backward pass goes.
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
  struct Name : Leaf {
    std::string name() const override { return "a checkpoint"; }
  };

  void recompute() {
    const DispatchGuard recording(dispatch_state().with_grad(true));
    TensorList inputs;
    for (const Saved& saved : inputs_) inputs.push_back(saved.unpack(make_step<Name>()));
    std::vector<Saved> found;
    const SavedTensorPacker collect = [&](const Tensor& t) {
      found.emplace_back(t);
      return [t] { return t; };
    };
    const Replay replay(draws_);
    {
      const DispatchState as_before =
          dispatch_state().with_autocast_type(autocast_).with_autocast_blocks(blocks_);
      const DispatchGuard guard(as_before.with_packer(&collect));
      function_(inputs);
    }
    tensors_.clear();
    for (const Saved& saved : found) tensors_.push_back(saved.unpack(make_step<Name>()));
  }

  TensorFunction function_;
  RandomEngine draws_;
  std::optional<DType> autocast_ = dispatch_state().autocast_type;
  AutocastBlocks blocks_ = dispatch_state().autocast_blocks;
  std::vector<Saved> inputs_;
  TensorList outlines_, tensors_;
};

}  // namespace

TensorList checkpoint(const TensorFunction& function, const TensorList& inputs) {
  if (!dispatch_state().grad_enabled) return function(inputs);
  const Eagerly eagerly;
  const auto recomputation = std::make_shared<Recomputation>(function, inputs);
  const SavedTensorPacker forget = [&](const Tensor& t) {
    return [recomputation, index = recomputation->add(t)] { return recomputation->take(index); };
  };
  const DispatchGuard packing(dispatch_state().with_packer(&forget));
  return function(inputs);
}

}  // namespace taper
