// From what a caller gives to the leaves of a signature.
#pragma once

#include <taper/io.h>

#include "graph/exported.h"

namespace taper::detail {

// The leaves for tensors that stand for the inputs which are not constants. An omitted one is None.
Values leaves_for(const Signature& signature, const TensorList& inputs);
Values leaves_for(const Signature& signature, const TensorDict& inputs);

// The archive's example.
Values sample_leaves(const Exported& model);

// Fills in the inputs that were omitted, and widens integers to the exported dtype. An input that the model
// writes is left as it is, as the caller would not see a write to a copy.
void complete_inputs(const Signature& signature, const std::vector<bool>& is_written, Values& leaves);

// The copies on a program's GPU of inputs that were given on the CPU.
class StagedInputs {
 public:
  StagedInputs(Values& inputs, Device device);

  // Copies back those that the program wrote.
  void send_back() const;

 private:
  struct Staged {
    Tensor original, copy;
    uint64_t stamp;
  };
  std::vector<Staged> staged_;
};

}  // namespace taper::detail
