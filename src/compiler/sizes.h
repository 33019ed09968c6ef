// Symbolic sizes. Two sizes that vary may be equal in the example by chance, so a pass that relies on their
// being equal asks here.
#pragma once

#include <unordered_map>

#include "graph/graph.h"

namespace taper::detail {

// Each answer holds for every run. It is false where the nodes learned so far do not prove it.
class Sizes {
 public:
  // Takes the nodes in their order.
  void learn(const Node& node);

  bool is_fixed(const Tensor& t, int64_t dim) const;
  bool are_equal(const Tensor& a, int64_t a_dim, const Tensor& b, int64_t b_dim) const;
  // Whether broadcasting `operand` to `result` repeats nothing, apart from the last `ignored` dimensions.
  bool spans(const Tensor& operand, const Tensor& result, int64_t ignored = 0) const;
  // Whether the first `count` sizes of both are equal, given that their products are.
  bool are_grouped_alike(const Tensor& a, const Tensor& b, int64_t count) const;
  // Whether they have one shape, given that they have equally many elements.
  bool is_idle_reshape(const Tensor& source, const Tensor& result) const {
    return source.dim() == result.dim() && are_grouped_alike(source, result, result.dim());
  }

 private:
  // A whole number times some unknown sizes.
  struct Monomial {
    bool operator==(const Monomial&) const = default;

    int64_t factor = 1;
    Shape unknowns = {};  // Sorted.
  };
  using Dims = std::vector<Monomial>;

  static Monomial unknown(Symbol symbol, int64_t dim = 0);
  static Monomial multiply(const Monomial& a, const Monomial& b);
  static std::optional<Monomial> divide(Monomial a, const Monomial& b);

  Monomial value_of(Size size) const;
  Monomial size_of(const Tensor& t, int64_t dim) const;
  Dims sizes_of(const Tensor& t) const;

  std::optional<Monomial> infer_number(const Node& node) const;
  Dims infer_sizes(const Node& node) const;
  Dims infer_broadcast(const Node& node, int64_t ignored) const;
  Dims infer_reshape(const Node& node) const;
  void learn_row_values(const Node& node, Dims sizes);

  std::unordered_map<Symbol, Dims> known_;  // A number has one entry.
};

}  // namespace taper::detail
