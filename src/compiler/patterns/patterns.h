// Patterns, which are found by what they compute. By now every operator is a primitive, so libraries'
// many spellings have become few.
#pragma once

#include <functional>

#include "compiler/passes/pointwise.h"
#include "compiler/rewriter.h"
#include "op_args.h"

namespace taper::detail {

// Calls the operators that are to stand for a node. Empty where the pattern does not apply.
using Replacement = std::function<Tensor()>;

// A tensor times a constant, or divided by it.
struct Scaling {
  double factor() const { return divides ? 1 / number : number; }

  Tensor source;
  double number;
  bool divides;
};

// Looks back from the node being visited.
class Matcher {
 public:
  Matcher(Rewriter& rewriter, bool keeps_gradients)
      : rewriter_(rewriter), keeps_gradients_(keeps_gradients) {}

  // Whether the graph is still to be differentiated, so that equal values are not enough.
  bool keeps_gradients() const { return keeps_gradients_; }
  const Sizes& sizes() const { return rewriter_.sizes(); }

  const Node* producer(const Tensor& t) const { return rewriter_.producer(t); }
  const Node* producer(const Tensor& t, const Op& op) const { return rewriter_.producer(t, op); }
  const Node* last_join() const { return rewriter_.last(op_cat::op); }
  bool has_one_reader(const Tensor& t) const { return rewriter_.readers(t) == 1; }

  // How `t` is computed, if by a step, or by that step, with a float32 result.
  std::optional<Pointwise> step_of(const Tensor& t) const;
  std::optional<Pointwise> step_of(const Tensor& t, PointwiseOp step) const;
  // What `t` is a view of, if that has the same elements in the same order. Otherwise undefined.
  Tensor reshaped_from(const Tensor& t) const;
  // The same, if it also has the same shape.
  Tensor idly_reshaped_from(const Tensor& t) const;
  // How `t` is a constant multiple of another tensor, if it is.
  std::optional<Scaling> scaling_of(const Tensor& t) const;

 private:
  Rewriter& rewriter_;
  bool keeps_gradients_;
};

// Each takes a node with one result.
Replacement match_attention(const Matcher& m, const Node& node);
Replacement match_norm(const Matcher& m, const Node& node);
Replacement match_activation(const Matcher& m, const Node& node);
Replacement match_rotation(const Matcher& m, const Node& node);
// Simpler forms of reshapes, joins and row reductions.
Replacement match_simpler(const Matcher& m, const Node& node);

}  // namespace taper::detail
