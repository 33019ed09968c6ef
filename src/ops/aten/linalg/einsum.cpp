// einsum, as a chain of matmuls from left to right.
#include <cctype>

#include "ops/support/define.h"

namespace taper::detail {
namespace {

// One label for each dimension. A label is a letter's character code, or a negative number for a dimension
// that the ellipsis covers. The last of those is -1, so that ellipses of different ranks align as in
// broadcasting.
using Labels = Shape;

struct EinsumOperand {
  Tensor tensor;
  Labels labels;
};

int64_t position_of(const Labels& labels, int64_t label) {
  return std::ranges::find(labels, label) - labels.begin();
}
bool contains(const Labels& labels, int64_t label) { return position_of(labels, label) < labels.size(); }

template <class Predicate>
Labels filtered(const Labels& labels, Predicate keep) {
  Labels result;
  for (const int64_t label : labels) {
    if (keep(label)) result.push_back(label);
  }
  return result;
}

int64_t count_letters(std::string_view text) {
  return std::ranges::count_if(text, [](unsigned char c) { return std::isalpha(c) != 0; });
}

// Parses one term of an equation, in which an ellipsis stands for `ellipsis_rank` dimensions.
Labels parse_labels(std::string_view text, int64_t ellipsis_rank) {
  Labels labels;
  bool seen_ellipsis = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 3) == "..." && !seen_ellipsis) {
      seen_ellipsis = true;
      for (int64_t label = -ellipsis_rank; label < 0; ++label) labels.push_back(label);
      i += 2;
    } else if (text[i] != ' ') {
      check(count_letters(text.substr(i, 1)) == 1, "'{}' may hold only letters and one ellipsis", text);
      labels.push_back(text[i]);
    }
  }
  return labels;
}

// Makes an operand's labels distinct. A repeated label, as in "ii", means the diagonal of those dimensions.
EinsumOperand take_diagonals(EinsumOperand x) {
  for (int64_t d = 0; d < x.labels.size(); ++d) {
    const int64_t first = position_of(x.labels, x.labels[d]);
    if (first == d) continue;
    check(x.tensor.size(first) == x.tensor.size(d), "a repeated label has two sizes in shape {}",
          x.tensor.shape());
    x.tensor = x.tensor.diagonal(0, first, d).movedim(-1, first);
    x.labels.erase(d);
    --d;
  }
  return x;
}

// Sums over the labels that are not in `wanted`, and puts the others in the order of `wanted`.
Tensor reduce_to_labels(const EinsumOperand& x, const Labels& wanted) {
  const Labels unwanted = filtered(x.labels, [&](int64_t label) { return !contains(wanted, label); });
  Shape order;
  for (const int64_t label : wanted + unwanted) order.push_back(position_of(x.labels, label));
  Tensor moved = x.tensor.permute(order);
  if (unwanted.empty()) return moved;
  return sum(moved, row_major_order(order.size()).slice(wanted.size(), order.size()), false, moved.dtype());
}

// Multiplies two operands as [batch, rows, inner] times [batch, inner, columns]. `needed` has the labels that
// the output or a later operand uses. All other labels are summed over.
EinsumOperand contract(const EinsumOperand& a, const EinsumOperand& b, const Labels& needed) {
  const Labels batch =
      filtered(a.labels, [&](int64_t label) { return contains(b.labels, label) && contains(needed, label); });
  const Labels inner = filtered(
      a.labels, [&](int64_t label) { return contains(b.labels, label) && !contains(needed, label); });
  const Labels rows = filtered(
      a.labels, [&](int64_t label) { return !contains(b.labels, label) && contains(needed, label); });
  const Labels columns = filtered(
      b.labels, [&](int64_t label) { return !contains(a.labels, label) && contains(needed, label); });
  const Tensor left = reduce_to_labels(a, batch + rows + inner);
  const Tensor right = reduce_to_labels(b, batch + inner + columns);
  const int64_t n = batch.size();
  if (inner.empty()) {
    // With nothing to sum over, a broadcast multiplication does the job.
    Tensor wide = right;
    for (int64_t i = 0; i < rows.size(); ++i) wide = wide.unsqueeze(n);
    return {broadcast_along(left, 0, columns.size() + 1) * wide, batch + rows + columns};
  }
  SizeList left_sizes = sizes_of(left);
  SizeList right_sizes = sizes_of(right);
  // A contracted dimension of size 1 broadcasts. The choice is made symbolically, so that the sizes may vary.
  for (int64_t i = 0; i < inner.size(); ++i) {
    Size& left_size = left_sizes[n + rows.size() + i];
    Size& right_size = right_sizes[n + i];
    const Scalar left_is_one = scalar_op(Arithmetic::eq, left_size, 1);
    left_size = as_size(scalar_op(Arithmetic::if_else, left_is_one, right_size, left_size));
    right_size = left_size;
  }
  const SizeList row_sizes = left_sizes.slice(n, n + rows.size());
  const SizeList column_sizes = right_sizes.slice(n + inner.size(), right_sizes.size());
  const Size depth = product(right_sizes.slice(n, n + inner.size()));
  const Tensor result = matmul(
      left.expand(left_sizes).reshape(left_sizes.slice(0, n) + SizeList{product(row_sizes), depth}),
      right.expand(right_sizes).reshape(right_sizes.slice(0, n) + SizeList{depth, product(column_sizes)}));
  return {result.view(sizes_of(result).slice(0, n) + row_sizes + column_sizes), batch + rows + columns};
}

}  // namespace

TAPER_OP(einsum, "aten::einsum(str equation, Tensor[] tensors, *, int[]? path=None) -> Tensor"){
  .tags = Tag::may_alias,
  .ref =
      [](const Args& a) {
        const size_t arrow = a.equation.find("->");
        std::string_view inputs = a.equation.substr(0, arrow);
        check(std::ranges::count(inputs, ',') + 1 == std::ssize(a.tensors),
              "'{}' does not describe {} tensors", a.equation, a.tensors.size());
        std::vector<EinsumOperand> operands;
        Labels all;
        int64_t ellipsis_rank = 0;
        for (const Tensor& t : a.tensors) {
          const std::string_view text = inputs.substr(0, inputs.find(','));
          inputs.remove_prefix(std::min(text.size() + 1, inputs.size()));
          const Labels labels = parse_labels(text, t.dim() - count_letters(text));
          check(labels.size() == t.dim(), "'{}' does not describe shape {}", text, t.shape());
          ellipsis_rank = std::max(ellipsis_rank, t.dim() - count_letters(text));
          all = all + labels;
          operands.push_back(take_diagonals({t, labels}));
        }
        Labels output;
        if (arrow == std::string_view::npos) {
          // The implicit output is the ellipsis, and then the letters that appear once, in alphabetical
          // order.
          output = parse_labels("...", ellipsis_rank) + filtered(all, [&](int64_t label) {
                     return label > 0 && std::ranges::count(all, label) == 1;
                   });
          std::ranges::sort(output);
        } else {
          output = parse_labels(a.equation.substr(arrow + 2), ellipsis_rank);
          for (const int64_t label : output)
            check(contains(all, label) && std::ranges::count(output, label) == 1,
                  "the result of '{}' has a repeated or unknown label", a.equation);
        }
        EinsumOperand result = operands[0];
        for (size_t i = 1; i < operands.size(); ++i) {
          Labels needed = output;
          for (size_t j = i + 1; j < operands.size(); ++j) needed = needed + operands[j].labels;
          result = contract(result, operands[i], needed);
        }
        return reduce_to_labels(result, output);
      },
};

}  // namespace taper::detail
