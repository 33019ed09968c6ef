// Symbolic sizes. Two dynamic sizes may be equal in the example by chance, such as a batch of 8 and a length
// of
// 8. So a pass that relies on two sizes being equal asks here, instead of comparing shapes.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "graph/graph.h"

namespace taper::detail {

// A true answer holds in every run. A false one means only that the nodes learned so far do not prove it.
class Sizes {
 public:
  // Infers the sizes of the node's results. Call it on the nodes in their order.
  void learn(const Node& node);

  // Whether the size is always the example's.
  bool is_fixed(const Tensor& t, int64_t dim) const;
  bool are_equal(const Tensor& a, int64_t a_dim, const Tensor& b, int64_t b_dim) const;
  // Given that `operand` is broadcast to `result`: whether that repeats no element, because it already has
  // the whole shape. The last `ignored` dimensions are not compared.
  bool spans(const Tensor& operand, const Tensor& result, int64_t ignored = 0) const;
  // Given that the first `count` sizes of `a` and `b` have equal products: whether they are equal one by one.
  bool have_equal_leading_sizes(const Tensor& a, const Tensor& b, int64_t count) const;
  // Given that `result` is a reshape of `source`: whether they have the same shape.
  bool is_noop_reshape(const Tensor& source, const Tensor& result) const {
    return source.dim() == result.dim() && have_equal_leading_sizes(source, result, result.dim());
  }

 private:
  // A size, as an integer times some unknowns. For example, batch * length * 12. The default is the size 1.
  struct Monomial {
    bool operator==(const Monomial&) const = default;

    int64_t factor = 1;
    Shape unknowns = {};  // Their ids, sorted.
  };
  using Dims = std::vector<Monomial>;

  // Returns the unknown that stands for a number of the graph, or for one size of a tensor.
  static Monomial unknown(Symbol symbol, int64_t dim = 0);
  static Monomial multiply(const Monomial& a, const Monomial& b);
  // Returns nothing unless the division is exact.
  static std::optional<Monomial> divide(Monomial a, const Monomial& b);

  Monomial value_of(Size size) const;
  Monomial size_of(const Tensor& t, int64_t dim) const;
  Dims sizes_of(const Tensor& t) const;

  // Those that return Dims return an empty list if they have no rule for the node.
  std::optional<Monomial> infer_number(const Node& node) const;
  Dims infer_sizes(const Node& node) const;
  Dims infer_broadcast(const Node& node, int64_t ignored) const;
  Dims infer_reshape(const Tensor& input, const SizeList& shape, const Tensor& result) const;
  Dims infer_view(const Node& node) const;
  Dims infer_from_input(const Node& node) const;
  void learn_row_statistics(const Node& node, Dims sizes);

  std::unordered_map<Symbol, Dims> known_;  // A number's list has one entry.
};

}  // namespace taper::detail
