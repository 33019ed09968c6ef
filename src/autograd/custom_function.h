// A custom autograd function in the form that function transforms need: its forward is apart from what it
// tells its context. The forward runs once, below all transforms, and each transform sets up a context of its
// own, for its own tensors.
#pragma once

#include <taper/autograd.h>

#include <optional>
#include <string>
#include <utility>

namespace taper::func {
enum class Randomness : uint8_t;
}

namespace taper::detail {

struct CustomFunction {
  // A rule gets the tensors that were saved for it, and the gradients or the tangents.
  using Rule = std::function<TensorList(const TensorList& saved, const TensorList& vectors)>;

  struct Context {
    TensorList saved = {};
    TensorList saved_for_forward = {};
    TensorList dirty = {};
    TensorList non_differentiable = {};
    bool materializes_grads = true;
    Rule backward = {};
    Rule jvp = {};  // Empty if there is none.
  };

  // How vmap runs the function.
  enum class Batching : uint8_t {
    refused,
    by_rule,    // By `vmap`.
    generated,  // By mapping its forward and its rules.
    loop,       // Once for each example.
  };
  // The outputs for a whole batch, and the dimension that is the batch in each.
  using Mapped = std::pair<TensorList, std::vector<std::optional<int64_t>>>;

  std::string name;
  TensorFunction forward;
  std::function<Context(const TensorList& inputs, const TensorList& outputs)> setup;
  Batching batching = Batching::refused;
  // The inputs for which `is_batch` is set have the batch as their first dimension.
  std::function<Mapped(int64_t size, func::Randomness, const std::vector<bool>& is_batch,
                       const TensorList& inputs)>
      vmap = {};
};

// A forward that also fills the context, as that of an autograd::Function does.
using ForwardWithContext = std::function<std::pair<TensorList, CustomFunction::Context>(const TensorList&)>;
ForwardWithContext with_context(const autograd::Function& function);

// These two run the function and record it on the tape of its inputs, whatever transforms there are.
TensorList record_function(const autograd::Function& function, const TensorList& inputs);
TensorList record_custom(const CustomFunction& function, const TensorList& inputs);

// The position of that very handle in the list.
std::optional<size_t> position_in(const TensorList& list, const Tensor& t);

}  // namespace taper::detail
