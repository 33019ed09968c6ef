// Turning what a caller gives into the leaves of a signature. The leaves are the model's arguments with all
// nesting flattened, and with constants included.
#pragma once

#include <taper/io.h>

#include "graph/exported.h"

namespace taper::detail {

class ProgramSession;

// Returns the completed leaves, given a tensor for each input that is not a constant.
Values leaves_for(const ProgramSession& session, const TensorList& inputs);
Values leaves_for(const ProgramSession& session, const TensorDict& inputs);

// Returns the example inputs that the archive holds.
Values sample_leaves(const ProgramSession& session);

// Fills in the inputs that are None and have a default, and widens integers to the exported dtype. An input
// that the model writes is not widened, as the caller would not see a write to a copy.
Values completed_leaves(const ProgramSession& session, Values leaves);

// Leaves only the inputs that the graph takes, which are those that are not constants.
void remove_constant_inputs(const Signature& signature, Values& leaves);

// Replaces the inputs that are on the CPU by copies on the program's device.
class StagedInputs {
 public:
  StagedInputs(Values& inputs, Device device);

  // Copies each input that the program wrote back to the caller's tensor.
  void send_back() const;

 private:
  struct Staged {
    Tensor original;
    Tensor copy;
    uint64_t stamp;  // The copy's version before the run.
  };
  std::vector<Staged> staged_;
};

}  // namespace taper::detail
