// Recognizes rotary position embedding: x * cos + rotated * sin. `rotated` concatenates the two halves of x,
// swapped and with one negated, or else it interleaves the odd and even features in that way.
//
// The replacement computes each half of the result by itself, and concatenates last. Each half then becomes
// one fused program, which a plan has write straight into the result, so nothing is copied.
#include <taper/ops.h>

#include "compiler/patterns/patterns.h"

namespace taper::detail {
namespace {

struct RotatedHalves {
  TensorList halves;  // Each has the shape of the whole, with half its features.
  bool is_interleaved;
};

// Matches cat([a, b], -1), or stack([a, b], -1).flatten(-2).
std::optional<RotatedHalves> match_halves(const Matcher& m, const Tensor& rotated) {
  const Tensor stacked = m.reshaped_from(rotated);
  const bool is_interleaved = stacked.defined();
  const auto cat = m.made_by<nodes::cat>(is_interleaved ? stacked : rotated);
  if (!cat || rotated.dim() == 0 || !m.has_one_reader(rotated)) return std::nullopt;
  const int64_t rank = rotated.dim();
  Shape half_shape = rotated.shape();
  half_shape.back() /= 2;
  const Shape piece_shape = is_interleaved ? half_shape + Shape{1} : half_shape;
  if (cat->tensors.size() != 2 || wrap_dim(cat->dim.value(), piece_shape.size()) != piece_shape.size() - 1)
    return std::nullopt;

  const Sizes& sizes = m.sizes();
  RotatedHalves found{.halves = {}, .is_interleaved = is_interleaved};
  for (const Tensor& piece : cat->tensors) {
    if (piece.shape() != piece_shape || !sizes.is_fixed(piece, rank - 1) || !sizes.is_fixed(piece, -1))
      return std::nullopt;
    if (!is_interleaved) {
      found.halves.push_back(piece);
      continue;
    }
    // This looks through the unsqueeze of `stack`, which would keep the negation before it from being fused.
    const Tensor half = m.reshaped_from(piece);
    if (!half.defined() || half.shape() != half_shape || !sizes.is_fixed(half, -1) ||
        !sizes.have_equal_leading_sizes(half, piece, rank - 1) ||
        !sizes.have_equal_leading_sizes(stacked, rotated, rank - 1))
      return std::nullopt;
    found.halves.push_back(half);
  }
  return found;
}

// `x_and_cosine` holds the operands of the other product, in either order.
Replacement match_rotated_sum(const Matcher& m, const TensorList& x_and_cosine, const Tensor& rotated,
                              const Tensor& sine) {
  const std::optional<RotatedHalves> found = match_halves(m, rotated);
  if (!found) return {};
  const int64_t rank = rotated.dim();
  const int64_t half = rotated.size(-1) / 2;
  for (const Tensor& t : {x_and_cosine[0], x_and_cosine[1], sine, rotated}) {
    if (t.dim() == 0 || t.dtype() != DType::float32 || t.size(-1) != 2 * half || !m.sizes().is_fixed(t, -1))
      return {};
  }
  // The result is to lie in memory as x does, so the halves are concatenated in that order.
  const Tensor& x = x_and_cosine[x_and_cosine[0].shape() == rotated.shape() ? 0 : 1];
  const Shape order = x.dim() == rank && order_of(x).back() == rank - 1 ? order_of(x) : row_major_order(rank);

  return [=, halves = found->halves, is_interleaved = found->is_interleaved] {
    TensorList results;
    for (int64_t i = 0; i < 2; ++i) {
      const auto half_of = [&](const Tensor& t) {
        return is_interleaved ? t.slice(-1, i, 2 * half, 2) : t.slice(-1, i * half, (i + 1) * half);
      };
      // Separate statements fix the order of the nodes, which compilers would otherwise choose differently.
      const Tensor first_factor = half_of(x_and_cosine[0]);
      const Tensor cosine_term = first_factor * half_of(x_and_cosine[1]);
      const Tensor sine_term = halves[i] * half_of(sine);
      results.push_back((cosine_term + sine_term).permute(order));
    }
    const Tensor whole = is_interleaved ? stack(results, -1).flatten(-2) : cat(results, -1);
    return whole.movedim(row_major_order(rank), order);
  };
}

}  // namespace

Replacement match_rotary_embedding(const Matcher& m, const Node& node) {
  const std::optional<PointwiseCall> sum = match_float32_pointwise(node);
  if (!sum || sum->op != PointwiseOp::add || sum->p != 1) return {};
  const std::optional<PointwiseCall> left = m.pointwise_of(sum->operands[0], PointwiseOp::mul);
  const std::optional<PointwiseCall> right = m.pointwise_of(sum->operands[1], PointwiseOp::mul);
  if (!left || !right) return {};
  // The rotated tensor may be either operand of either product.
  const std::array products{left->operands, right->operands};
  for (const int product : {0, 1}) {
    const TensorList& factors = products[product];
    for (const int side : {0, 1}) {
      if (Replacement found = match_rotated_sum(m, products[1 - product], factors[side], factors[1 - side]))
        return found;
    }
  }
  return {};
}

}  // namespace taper::detail
