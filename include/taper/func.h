// Function transforms, as in torch.func. Each takes a function of tensors, and they compose in any order:
//
//   const TensorList per_sample = func::vmap(func::grad(loss), {.in_dims = {None, 0}})({weight, samples});
//
// A transform works on the function's arguments. Tensors that the function captures are constants to it.
#pragma once

#include <taper/autograd.h>

#include <optional>

namespace taper::func {

// What a random operator does under vmap(): throw Error, draw once for all examples, or draw for each.
enum class Randomness : uint8_t { error, same, different };

// Options of vmap().
struct VmapOptions {
  // For each input, the dimension to map over, or nothing to give the input whole to each example. An empty
  // list means dimension 0 of all inputs.
  std::vector<std::optional<int64_t>> in_dims = {};
  // For each output, the dimension that the examples are stacked along, or nothing for an output that is the
  // same for all examples. An empty list means dimension 0 of all outputs.
  std::vector<std::optional<int64_t>> out_dims = {};
  // What a random operator does.
  Randomness randomness = Randomness::error;
  // Computes at most this many examples at a time, which bounds the memory.
  std::optional<int64_t> chunk_size = {};
};

// Turns a function of one example into a function of a batch. The function runs once, and each of its
// operators works on all examples together.
TensorFunction vmap(TensorFunction function, VmapOptions options = {});

// The outputs of a function, and a linear function that belongs to its derivative there.
struct Linearization {
  // What the function returned.
  TensorList outputs;
  // Multiplies vectors by the Jacobian. It may be called any number of times.
  TensorFunction product;
};

// Calls the function. The result's `product` takes a gradient for each output, and returns one for each
// input.
Linearization vjp(const TensorFunction& function, const TensorList& primals);

// Calls the function. The result's `product` takes a tangent for each input and returns one for each output,
// without calling the function again.
Linearization linearize(const TensorFunction& function, const TensorList& primals);

// Turns a function that returns one scalar into a function that returns its gradient for each input.
TensorFunction grad(TensorFunction function);

// Like grad(), but the scalar itself follows the gradients.
TensorFunction grad_and_value(TensorFunction function);

// The outputs of a function, and their derivatives along one direction.
struct Duals {
  // The outputs, and the tangent of each.
  TensorList primals, tangents;
};

// Forward-mode differentiation: calls the function, and finds how its outputs change as the inputs move
// along `tangents`. With `strict`, an output that does not depend on the inputs is an error.
Duals jvp(const TensorFunction& function, const TensorList& primals, const TensorList& tangents,
          bool strict = false);

// Turns a function into one that returns its Jacobian, by reverse mode. For n inputs, entry i * n + j is the
// derivative of output i by input j, and has the output's dimensions followed by the input's. At most
// `chunk_size` rows are computed at a time.
TensorFunction jacrev(TensorFunction function, std::optional<int64_t> chunk_size = {});

// Like jacrev(), but by forward mode, which is faster if the inputs have fewer elements than the outputs.
TensorFunction jacfwd(TensorFunction function, Randomness randomness = Randomness::error);

// Turns a function into one that returns its second derivatives. It is jacfwd(jacrev(function)).
TensorFunction hessian(TensorFunction function);

// Turns a function into one that computes the same with no in-place operator, apart from a final copy to each
// input that it changes. With `removes_views`, views become copies too.
TensorFunction functionalize(TensorFunction function, bool removes_views = false);

}  // namespace taper::func
