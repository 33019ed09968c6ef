// Running custom autograd functions under the thread's transforms.
#pragma once

#include "autograd/custom_function.h"

namespace taper::detail {

TensorList apply_custom(const CustomFunction& function, const TensorList& inputs);

// For a function whose forward fills the context itself. The tensors that it saves beside its inputs and
// outputs are treated as further outputs, so that each transform gets its own wrappers for them.
TensorList apply_with_context(const std::string& name, const ForwardWithContext& forward,
                              CustomFunction::Batching batching, const TensorList& inputs);

}  // namespace taper::detail
