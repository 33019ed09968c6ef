// A tensor that a backward node saves for the backward pass.
#pragma once

#include "autograd/tape.h"

namespace taper::detail {

// The data and the history are kept apart. A saved output's history is the very node that saves it, so
// keeping the tensor whole would make a cycle of references.
class SavedTensor {
 public:
  SavedTensor() = default;
  explicit SavedTensor(const Tensor& input) : SavedTensor(input, edge_of(input)) {}
  SavedTensor(const Tensor& t, Edge edge);
  // Saves output `index` of the node that will unpack it.
  static SavedTensor output(const Tensor& t, size_t index);

  // Returns the tensor, with its history if gradients are being recorded. `node` is the node that saved it.
  // It raises an Error if the tensor has been written since.
  Tensor unpack(const std::shared_ptr<BackwardNode>& node) const;

 private:
  Tensor data_;
  uint64_t version_ = 0;           // The storage's count of writes when the tensor was saved.
  std::function<Tensor()> fetch_;  // Takes the place of `data_` under a SavedTensorPacker.
  Edge edge_;
  bool is_output_ = false;
};

// Raises the Error for a second backward pass through a node that has freed its saved tensors.
void check_not_released(bool released, const BackwardNode& node);

}  // namespace taper::detail
