// The generator. A kernel is a body in the dialects' common C, and the declarations that this class writes
// around it. Sizes and numbers are arguments, so one compilation serves every shape.
#pragma once

#include "backends/gpu/device.h"

namespace taper::detail::gpu {

// Joins strings and integers.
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

// Positions, which a kernel counts through with one index, and each operand's strides over them.
struct Space {
  Space& with(std::string name, Shape strides) {
    operands.emplace_back(std::move(name), std::move(strides));
    return *this;
  }
  // A tensor that broadcasts to the shape.
  Space& with(std::string name, const Tensor& t) {
    return with(std::move(name), broadcast_strides(t, shape));
  }
  // With its dimensions in the order in which that operand lies in memory.
  Space sorted_by(size_t operand = 0) const;
  // The operand's smallest step, or the largest integer if it has none.
  int64_t finest_stride(size_t operand = 0) const;
  int64_t count() const { return product(shape); }

  Shape shape;
  std::vector<std::pair<std::string, Shape>> operands = {};
};

// In a body, T is the compute type, I an integer that holds any offset, and `block` the block's number. Each
// operation rounds, but MULTIPLY_ADD(a, b, c) rounds a * b + c once, and is one instruction.
class Kernel {
 public:
  // `work` is about how many elements it goes through. A large one is compiled for its ranks and unit
  // strides.
  Kernel(std::string_view name, Device device, DType compute, int64_t work);

  DType compute() const { return compute_; }
  Gpu& gpu() const { return gpu_; }

  // Defines name(offset), an element as a T or as that type. A single value on the CPU becomes an argument,
  // and a larger tensor there is copied.
  Kernel& reads(std::string_view name, const Tensor& t, std::optional<DType> as = {});
  // The same, with set_name(offset, value) and the pointer name_data.
  Kernel& writes(std::string_view name, const Tensor& t, std::optional<DType> as = {});
  // Constants of the type I, long, and T.
  Kernel& size(std::string_view name, int64_t value);
  Kernel& word(std::string_view name, int64_t value);
  Kernel& number(std::string_view name, const Scalar& value);
  // A macro. Each value makes another kernel.
  Kernel& define(std::string_view name, std::string_view value);
  Kernel& define(std::string_view name, int64_t value) { return define(name, std::to_string(value)); }
  // Text before the kernel, unless it is there already.
  Kernel& helper(std::string_view source);
  // For "row": the constant row_count, and ROW(index), which declares x_row, the offset of each operand x.
  Kernel& space(std::string_view name, const Space& space);
  // Defines name(a, b, c), which has the host raise that error with those integers.
  Kernel& may_fail(std::string_view name, Error::Kind kind, const char* pattern);
  // A name that is new in this kernel.
  std::string fresh_name() { return text("v", names_++); }

  void launch(std::string_view body, int64_t blocks);
  // A thread for each position, whose number is `index`. Each operand x has its offset in x_at.
  void for_each(const Space& space, std::string_view body);

 private:
  std::string argument(int64_t value);
  std::string index_argument(int64_t value);
  void bind(std::string_view name, const Tensor& t, DType as);

  std::string name_, helpers_, macros_, declarations_;
  Gpu& gpu_;
  DType compute_;
  bool is_large_, needs_long_ = false;
  int64_t names_ = 0;
  std::vector<std::byte*> buffers_;
  std::vector<int64_t> words_;
  TensorList uploaded_;
};

std::string_view type_name(DType compute);
// An expression in T, rounded to what that type holds.
std::string rounded(std::string_view value, DType dtype);

}  // namespace taper::detail::gpu
