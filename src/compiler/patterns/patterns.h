// The patterns that rewrite_patterns() looks for. They are found by what they compute. By then every operator
// has been decomposed into primitives, so the many ways in which libraries spell a layer have become few.
//
// A pattern is a function that looks back from one node. If it recognizes the computation that ends there, it
// returns a Replacement. It changes nothing itself, and the nodes that become unused are removed later.
#pragma once

#include <functional>
#include <optional>

#include "compiler/node_kinds.h"
#include "compiler/rewriter.h"
#include "graph/node_builder.h"

namespace taper::detail {

// Calls the operators that are to stand for the node, while the rewriter records them. It is empty if the
// pattern does not apply. It may throw Undecided to give up.
using Replacement = std::function<Tensor()>;

// A tensor that is multiplied or divided by a constant.
struct Scaling {
  double factor() const { return divides ? 1 / number : number; }

  Tensor source;
  double number;
  bool divides;
};

// Answers a pattern's questions about the nodes before the one being visited. Each method accepts an
// undefined tensor, and then finds nothing, so that questions can be chained.
class Matcher {
 public:
  Matcher(Rewriter& rewriter, bool keeps_gradients)
      : rewriter_(rewriter), keeps_gradients_(keeps_gradients) {}

  // Whether the graph is still to be differentiated, so that a replacement must also have the same gradients.
  bool keeps_gradients() const { return keeps_gradients_; }
  const Sizes& sizes() const { return rewriter_.sizes(); }

  const Node* producer(const Tensor& t) const { return rewriter_.producer(t); }
  // Returns the arguments of the node that makes `t`, if it calls that operator.
  template <class Call>
  std::optional<Call> made_by(const Tensor& t) const {
    return match<Call>(producer(t));
  }
  const Node* last_cat() const { return rewriter_.last(nodes::cat::kOp); }
  // `t` must be defined.
  bool has_one_reader(const Tensor& t) const { return rewriter_.readers(t) == 1; }

  // Returns the pointwise call that makes `t`, if `t` is float32. The second form accepts only that
  // operation.
  std::optional<PointwiseCall> pointwise_of(const Tensor& t) const;
  std::optional<PointwiseCall> pointwise_of(const Tensor& t, PointwiseOp op) const;
  // If `t` is a view or a reshape that keeps all elements in their order, returns its input.
  Tensor reshaped_from(const Tensor& t) const;
  // Like reshaped_from(), but only if the input also has the same shape.
  Tensor noop_reshaped_from(const Tensor& t) const;
  // If `t` is another tensor times a constant, or divided by one, returns the two.
  std::optional<Scaling> scaling_of(const Tensor& t) const;

 private:
  Rewriter& rewriter_;
  bool keeps_gradients_;
};

// Returns the pointwise call of a node whose result is float32.
std::optional<PointwiseCall> match_float32_pointwise(const Node& node);

// Each of these takes a node whose only result is a tensor.
Replacement match_attention(const Matcher& m, const Node& node);
Replacement match_norm(const Matcher& m, const Node& node);
Replacement match_activation(const Matcher& m, const Node& node);
Replacement match_rotary_embedding(const Matcher& m, const Node& node);
Replacement match_simplification(const Matcher& m, const Node& node);

}  // namespace taper::detail
