// Einstein summation, as a chain of matrix products from left to right.
#include <cctype>

#include "ops/support/define.h"

namespace taper::detail {
namespace {

// A label is a letter's code, or a negative number for a dimension under the ellipsis, -1 being the last.
using Labels = Shape;

struct Operand {
  Tensor tensor;
  Labels labels;
};

int64_t place_of(const Labels& labels, int64_t label) {
  return std::ranges::find(labels, label) - labels.begin();
}
bool contains(const Labels& labels, int64_t label) { return place_of(labels, label) < labels.size(); }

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

Labels parse_labels(std::string_view text, int64_t under_ellipsis) {
  Labels labels;
  bool seen_ellipsis = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 3) == "..." && !std::exchange(seen_ellipsis, true)) {
      for (int64_t label = -under_ellipsis; label < 0; ++label) labels.push_back(label);
      i += 2;
    } else if (text[i] != ' ') {
      check(count_letters(text.substr(i, 1)) == 1, "'{}' may hold only letters and one ellipsis", text);
      labels.push_back(text[i]);
    }
  }
  return labels;
}

// A label that an operand repeats takes its diagonal.
Operand without_repeats(Operand x) {
  for (int64_t d = 0; d < x.labels.size(); ++d) {
    const int64_t first = place_of(x.labels, x.labels[d]);
    if (first == d) continue;
    check(x.tensor.size(first) == x.tensor.size(d), "a repeated label has two sizes in shape {}",
          x.tensor.shape());
    x.tensor = x.tensor.diagonal(0, first, d).movedim(-1, first);
    x.labels.erase(d--);
  }
  return x;
}

// Sums away the labels that are not wanted, and orders the rest as they are.
Tensor arranged(const Operand& x, const Labels& wanted) {
  const Labels unwanted = filtered(x.labels, [&](int64_t label) { return !contains(wanted, label); });
  Shape order;
  for (const int64_t label : wanted + unwanted) order.push_back(place_of(x.labels, label));
  Tensor moved = x.tensor.permute(order);
  if (unwanted.empty()) return moved;
  return sum(moved, row_major_order(order.size()).slice(wanted.size(), order.size()), false, moved.dtype());
}

Operand contract(const Operand& a, const Operand& b, const Labels& needed) {
  const Labels batch =
      filtered(a.labels, [&](int64_t l) { return contains(b.labels, l) && contains(needed, l); });
  const Labels inner =
      filtered(a.labels, [&](int64_t l) { return contains(b.labels, l) && !contains(needed, l); });
  const Labels rows =
      filtered(a.labels, [&](int64_t l) { return !contains(b.labels, l) && contains(needed, l); });
  const Labels columns =
      filtered(b.labels, [&](int64_t l) { return !contains(a.labels, l) && contains(needed, l); });
  const Tensor left = arranged(a, batch + rows + inner);
  const Tensor right = arranged(b, batch + inner + columns);
  const int64_t n = batch.size();
  if (inner.empty()) {
    Tensor wide = right;
    for (int64_t i = 0; i < rows.size(); ++i) wide = wide.unsqueeze(n);
    return {along(left, 0, columns.size() + 1) * wide, batch + rows + columns};
  }
  SizeList l = sizes_of(left);
  SizeList r = sizes_of(right);
  for (int64_t i = 0; i < inner.size(); ++i) {  // A size of 1 broadcasts.
    Size& size = l[n + rows.size() + i];
    size = r[n + i] =
        as_size(calculate(Arithmetic::if_else, calculate(Arithmetic::eq, size, 1), r[n + i], size));
  }
  const SizeList row_sizes = l.slice(n, n + rows.size());
  const SizeList column_sizes = r.slice(n + inner.size(), r.size());
  const Size depth = product(r.slice(n, n + inner.size()));
  const Tensor result =
      matmul(left.expand(l).reshape(l.slice(0, n) + SizeList{product(row_sizes), depth}),
             right.expand(r).reshape(r.slice(0, n) + SizeList{depth, product(column_sizes)}));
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
        std::vector<Operand> operands;
        Labels all;
        int64_t widest = 0;
        for (const Tensor& t : a.tensors) {
          const std::string_view text = inputs.substr(0, inputs.find(','));
          inputs.remove_prefix(std::min(text.size() + 1, inputs.size()));
          const Labels labels = parse_labels(text, t.dim() - count_letters(text));
          check(labels.size() == t.dim(), "'{}' does not describe shape {}", text, t.shape());
          widest = std::max(widest, t.dim() - count_letters(text));
          all = all + labels;
          operands.push_back(without_repeats({t, labels}));
        }
        Labels output;
        if (arrow == std::string_view::npos) {
          output = parse_labels("...", widest) +
                   filtered(all, [&](int64_t l) { return l > 0 && std::ranges::count(all, l) == 1; });
          std::ranges::sort(output);
        } else {
          output = parse_labels(a.equation.substr(arrow + 2), widest);
          for (const int64_t l : output)
            check(contains(all, l) && std::ranges::count(output, l) == 1,
                  "the result of '{}' has a repeated or unknown label", a.equation);
        }
        Operand result = operands[0];
        for (size_t i = 1; i < operands.size(); ++i) {
          Labels needed = output;
          for (size_t j = i + 1; j < operands.size(); ++j) needed = needed + operands[j].labels;
          result = contract(result, operands[i], needed);
        }
        return arranged(result, output);
      },
};

}  // namespace taper::detail
