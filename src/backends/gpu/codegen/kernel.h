// The kernel generator. The caller writes a kernel's body in the C that CUDA, HIP and OpenCL share (see
// prelude.h), and Kernel writes the parameters, loads, stores and index arithmetic around it. Sizes, strides
// and scalars are passed as arguments, so one compilation serves many shapes.
//
// The generated text is the key under which a compiled kernel is cached and stored. Any change to it, even to
// a name or to white space, makes the files that `taper compile` wrote miss. So kernel bodies are explained
// in C++ comments, and not in comments of their own.
#pragma once

#include "backends/gpu/device.h"

namespace taper::detail::gpu {

// Concatenates strings and integers.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::string joined;
  const auto add = [&]<class Part>(const Part& part) {
    if constexpr (std::is_integral_v<Part>)
      joined += std::to_string(part);
    else
      joined += part;
  };
  (add(parts), ...);
  return joined;
}

// An iteration space, like PyTorch's TensorIterator: a shape that a kernel walks with one linear index, and
// each operand's strides over that shape. An operand need not be a tensor. With suitable strides its offset
// is a coordinate, for example.
struct Space {
  struct Operand {
    std::string name;
    Shape strides;
  };

  // Adds an operand with these strides.
  Space& with(std::string name, Shape strides) {
    operands.push_back({std::move(name), std::move(strides)});
    return *this;
  }
  // Adds a tensor that broadcasts to the shape.
  Space& with(std::string name, const Tensor& t) {
    return with(std::move(name), broadcast_strides(t, shape));
  }
  // Returns the space with its dimensions permuted into that operand's memory order, so that neighbouring
  // threads access neighbouring elements of it.
  Space sorted_by(size_t operand = 0) const;
  // The operand's smallest nonzero stride over dimensions larger than 1, or INT64_MAX if there is none.
  int64_t smallest_stride(size_t operand = 0) const;
  int64_t count() const { return product(shape); }

  Shape shape;
  std::vector<Operand> operands = {};
};

// Builds and launches one kernel. Each method declares names that the body can use. Every body also has:
//
//   T                       the compute type
//   I                       the index type: int, or long if an offset or a size needs it
//   block                   the block's index in the grid
//   MULTIPLY_ADD(a, b, c)   a fused multiply-add. The compiler fuses nothing by itself
class Kernel {
 public:
  // `work` estimates how many elements the kernel processes. A kernel with much work is specialized for its
  // ranks and for strides of 0 and 1. Pass 0 never to specialize, and INT64_MAX always to.
  Kernel(std::string_view name, Device device, DType compute, int64_t work);

  DType compute() const { return compute_; }
  Gpu& gpu() const { return gpu_; }

  // Defines name(offset), which loads an element as a T, or as the type `as`. A CPU tensor with one element
  // is passed by value, and a larger one is copied to the device.
  Kernel& reads(std::string_view name, const Tensor& t, std::optional<DType> as = {});
  // Defines name(offset) as reads() does, and also set_name(offset, value) and the pointer name_data.
  Kernel& writes(std::string_view name, const Tensor& t, std::optional<DType> as = {});
  // These pass a scalar argument, as a constant of the type I, long and T respectively.
  Kernel& size(std::string_view name, int64_t value);
  Kernel& word(std::string_view name, int64_t value);
  Kernel& number(std::string_view name, const Scalar& value);
  // Defines a macro. The value is part of the source, so each value is compiled separately.
  Kernel& define(std::string_view name, std::string_view value);
  Kernel& define(std::string_view name, int64_t value) { return define(name, std::to_string(value)); }
  // Adds source, such as device functions, before the kernel. Adding the same text twice has no effect.
  Kernel& helper(std::string_view source);
  // Declares an iteration space. For the name "row" it defines the constant row_count, and the macro
  // ROW(index), which declares x_row, the offset at that index, for each operand x.
  Kernel& space(std::string_view name, const Space& space);
  // Defines name(a, b, c), which reports a fault (see faults.h). The host then raises an Error of that kind,
  // with the three integers formatted into `pattern`.
  Kernel& may_fail(std::string_view name, Error::Kind kind, const char* pattern);
  // Returns a variable name that is unique in this kernel.
  std::string fresh_name() { return text("v", name_count_++); }

  // Compiles the kernel unless it is cached, and queues it on the current stream, in blocks of kThreads
  // threads. A Kernel can be launched only once.
  void launch(std::string_view body, int64_t blocks);
  // Launches one thread for each position of the space. The body has the linear position in `index`, and the
  // offset of each operand x in x_at.
  void for_each(const Space& space, std::string_view body);

 private:
  // These append a scalar argument, and return the expression that reads it, as a long or as an I.
  std::string argument(int64_t value);
  std::string index_argument(int64_t value);
  // Appends a buffer argument, and defines its pointer and its load.
  void bind(std::string_view name, const Tensor& t, DType as);

  std::string name_;
  std::string helpers_;
  std::string macros_;
  std::string declarations_;  // The start of the kernel's body.
  Gpu& gpu_;
  DType compute_;
  bool is_specialized_;
  bool needs_long_ = false;  // Whether I must have 64 bits.
  int64_t name_count_ = 0;
  std::vector<std::byte*> buffers_;
  std::vector<int64_t> words_;  // The scalar arguments.
  TensorList
      keep_alive_;  // Holds the inputs, some of which are temporary copies, until the launch is queued.
};

// The name of a type in a kernel's source. A 16-bit float or a complex number is named as raw bits of its
// size.
std::string_view type_name(DType dtype);
// Wraps an expression of the compute type so that its value is rounded to one that `dtype` can hold.
std::string rounded(std::string_view value, DType dtype);

}  // namespace taper::detail::gpu
