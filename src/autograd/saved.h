// A tensor that a step keeps for the backward pass.
#pragma once

#include "autograd/tape.h"

namespace taper::detail {

// It holds no tensor that has a history, as that could hold the step in its turn.
class Saved {
 public:
  Saved() = default;
  explicit Saved(const Tensor& input) : Saved(input, edge_of(input)) {}
  Saved(const Tensor& t, Edge edge);
  // Of the step's own output.
  static Saved output(const Tensor& t, size_t index);

  // With its history, if this thread is recording.
  Tensor unpack(const std::shared_ptr<Backward>& step) const;

 private:
  Tensor data_;
  uint64_t writes_ = 0;
  std::function<Tensor()> fetch_;
  Edge edge_;
  bool is_output_ = false;
};

// Refuses a second backward pass through a step that has freed what it saved.
void check_not_released(bool released, const Backward& step);

}  // namespace taper::detail
