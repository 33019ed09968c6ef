// Rotary embedding is x * cos + cat(a, b) * sin, where a and b are the halves of x, swapped and one negated,
// or its even and odd features. Each half of the result is a formula of its own, which a plan has written in
// place, so nothing is copied.
#include <taper/ops.h>

#include "compiler/patterns/patterns.h"
#include "op_args.h"

namespace taper::detail {
namespace {

Replacement match_sum(const Matcher& m, const TensorList& straight, const Tensor& turned,
                      const Tensor& sine) {
  const Tensor interleaved = m.reshaped_from(turned);
  const bool in_pairs = interleaved.defined();
  const Node* join = m.producer(in_pairs ? interleaved : turned, op_cat::op);
  if (!join || turned.dim() == 0 || !m.has_one_reader(turned)) return {};
  TensorList halves = join->inputs[0].get<TensorList>();
  const int64_t rank = turned.dim();
  const int64_t half = turned.size(-1) / 2;
  const Shape piece = turned.shape().slice(0, rank - 1) + (in_pairs ? Shape{half, 1} : Shape{half});
  if (halves.size() != 2 || halves[0].shape() != piece || halves[1].shape() != piece ||
      wrap_dim(join->input("dim").as<int64_t>(), piece.size()) != piece.size() - 1)
    return {};
  const Sizes& sizes = m.sizes();
  for (const Tensor& t : {straight[0], straight[1], sine, turned}) {
    if (t.dim() == 0 || t.dtype() != DType::float32 || t.size(-1) != 2 * half || !sizes.is_fixed(t, -1))
      return {};
  }
  for (Tensor& t : halves) {
    if (!sizes.is_fixed(t, rank - 1) || !sizes.is_fixed(t, -1)) return {};
    if (!in_pairs) continue;
    // The dimension that a stack adds would stand between a negation and its formula.
    const Tensor stacked = std::exchange(t, m.reshaped_from(t));
    if (!t.defined() || t.shape() != piece.slice(0, rank) || !sizes.is_fixed(t, -1) ||
        !sizes.are_grouped_alike(t, stacked, rank - 1) ||
        !sizes.are_grouped_alike(interleaved, turned, rank - 1))
      return {};
  }
  // The result lies in memory as x does.
  const Tensor& x = straight[straight[0].shape() == turned.shape() ? 0 : 1];
  Shape order = x.dim() == rank && order_of(x).back() == rank - 1 ? order_of(x) : row_major_order(rank);

  return [=] {
    TensorList parts;
    for (int64_t i = 0; i < 2; ++i) {
      const auto part = [&](const Tensor& t) {
        return in_pairs ? t.slice(-1, i, 2 * half, 2) : t.slice(-1, i * half, (i + 1) * half);
      };
      parts.push_back((part(straight[0]) * part(straight[1]) + halves[i] * part(sine)).permute(order));
    }
    const Tensor joined = in_pairs ? stack(parts, -1).flatten(-2) : cat(parts, -1);
    return joined.movedim(row_major_order(rank), order);
  };
}

}  // namespace

Replacement match_rotation(const Matcher& m, const Node& node) {
  const std::optional<Pointwise> sum =
      node.result().dtype() == DType::float32 ? as_pointwise(node) : std::nullopt;
  if (!sum || sum->step != PointwiseOp::add || sum->p != 1) return {};
  const std::array products{m.step_of(sum->operands[0], PointwiseOp::mul),
                            m.step_of(sum->operands[1], PointwiseOp::mul)};
  for (int i = 0; i < 4 && products[0] && products[1]; ++i) {
    const TensorList& turned = products[i / 2]->operands;
    if (Replacement found = match_sum(m, products[1 - i / 2]->operands, turned[i % 2], turned[1 - i % 2]))
      return found;
  }
  return {};
}

}  // namespace taper::detail
