// vmap. A wrapper has the shape of one example, and stands for a tensor whose first dimension is the batch.
#pragma once

#include <taper/func.h>

#include "transforms/transform.h"

namespace taper::detail {

class Vmap final : public Transform {
 public:
  Vmap(Size size, func::Randomness randomness) : size_(size), randomness_(randomness) {}

  void handle(const Op& op, std::span<const Value> arguments, Values& results) override;
  TensorList apply(const CustomFunction& function, const TensorList& inputs) override;
  Tensor after_end(const Link& wrapper) const override;
  bool draws_for_each() const override { return randomness_ == func::Randomness::different; }

  Size size() const { return size_; }
  // The wrapper for a tensor whose first dimension is the batch. An undefined tensor stays so.
  Tensor wrap_batch(const Tensor& batch, const Tensor& viewed = {});
  // The wrapper for a tensor that has the batch along `dim`.
  Tensor add_batch_dim(const Tensor& t, int64_t dim);
  // All examples of `t`, along `dim`.
  Tensor remove_batch_dim(const Tensor& t, int64_t dim) const;

  // These three call operators, so the transform must be switched off.

  // What a wrapper stands for. Any other tensor stays.
  Tensor inner_of(const Tensor& t) const;
  // All examples of `t`, along the first dimension. A tensor that is no wrapper is expanded.
  Tensor batch_of(const Tensor& t) const;
  // Like inner_of(), but a wrapper's tensor has sizes of 1 added, so that it broadcasts as an example of
  // `rank` dimensions would.
  Tensor aligned(const Tensor& t, int64_t rank) const;

 private:
  void read_number(const Op& op, std::span<const Value> arguments, Values& results);
  void draw(const Op& op, std::span<const Value> arguments, Values& results);
  void write(const Op& op, std::span<const Value> arguments, Values& results);
  void make_temporary(const Op& op, std::span<const Value> arguments, Values& results);
  bool try_rule(const Op& op, std::span<const Value> arguments, Values& results);
  void run_ref(const Op& op, std::span<const Value> arguments, Values& results);
  void loop(const Op& op, std::span<const Value> arguments, Values& results);
  void append_results(const Op& op, std::span<const Value> arguments, const TensorList& batches,
                      Values& results);
  Tensor view_or_copy(std::span<const Value> arguments);

  Size size_;
  func::Randomness randomness_;
};

// The size of the dimensions to map over. It raises an Error if they differ, or if there is none.
int64_t batch_size_of(const TensorList& inputs, const std::vector<std::optional<int64_t>>& in_dims);
// Does the work of func::vmap(). It reads `options.out_dims` only after the function has returned, so a front
// end may fill them in once it has seen the outputs.
TensorList map_over(const TensorFunction& function, const TensorList& inputs,
                    const func::VmapOptions& options);

}  // namespace taper::detail
