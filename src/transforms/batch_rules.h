// The rules of vmap. A rule makes the calls for a whole batch that stand for one call on an example.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "transforms/vmap.h"

namespace taper::detail {

// A call that has an example among its arguments. vmap is switched off while a rule runs, so a rule may read
// an example's rank and dtype, but passes only what inner(), batch() and aligned() give to operators.
struct BatchCall {
  bool is_batched(const Tensor& t) const { return vmap.owns(t); }
  Tensor inner(const Tensor& t) const { return vmap.inner_of(t); }
  Tensor batch(const Tensor& t) const { return vmap.batch_of(t); }
  Tensor aligned(const Tensor& t, int64_t rank) const { return vmap.aligned(t, rank); }
  Size size() const { return vmap.size(); }
  const Tensor& first() const { return arguments[0].get<Tensor>(); }
  // The sizes of one example.
  SizeList sizes(const Tensor& t) const {
    return sizes_of(inner(t)).slice(is_batched(t) ? 1 : 0, inner(t).dim());
  }
  // The arguments, with convert(tensor) in place of each tensor.
  Values converted(FunctionRef<Tensor(const Tensor&)> convert) const;
  // The arguments, with batch() of each tensor.
  Values batches() const;
  // Calls the operator, and returns its tensors.
  TensorList run(const Values& given) const;

  const Vmap& vmap;
  const Op& op;
  std::span<const Value> arguments;
};

// The results, each with the batch as its first dimension. Nothing means that the rule does not cover these
// arguments, and leaves them to the ref or to a loop.
using Batches = std::optional<TensorList>;
using BatchRule = std::function<Batches(const BatchCall&)>;

class BatchRules {
 public:
  // Gives the operators of these names one rule.
  void add(std::string_view names, const BatchRule& rule) {
    for_ops(names, [&](const Op& op) { rules_[&op] = rule; });
  }
  // Adds a rule that also takes the operator's `Args`, and returns one tensor. An undefined one means
  // nothing.
  template <class Operator, class Rule>
  void add(Rule rule) {
    rules_[&Operator::op] = [rule](const BatchCall& b) {
      Tensor result;
      b.op.unbox(b.arguments.data(), [&](const AnyArgs& args) {
        result = rule(b, static_cast<const typename Operator::Args&>(args));
      });
      return result.defined() ? Batches(TensorList{result}) : std::nullopt;
    };
  }
  const BatchRule* find(const Op& op) const {
    const auto found = rules_.find(&op);
    return found == rules_.end() ? nullptr : &found->second;
  }

 private:
  std::unordered_map<const Op*, BatchRule> rules_;
};

// Null if the operator has no rule.
const BatchRule* find_batch_rule(const Op& op);
// Whether the operator's ref has the same derivatives as its gradient rules.
bool has_equivalent_ref(const Op& op);

// What the files of rules share.

void add_indexing_rules(BatchRules& rules);
void add_layer_rules(BatchRules& rules);

// The dimension of a batch that is dimension `dim` of the example `t`.
inline int64_t batch_dim(const Tensor& t, int64_t dim) { return wrap_dim(dim, t.dim()) + 1; }
// The rule for an operator that works along the dimensions that its arguments name, and on each index of the
// others alone.
Batches along_dims(const BatchCall& b);
// Returns make(batch), with the examples' dimensions in this order in memory. `make` returns a contiguous
// tensor of its argument's shape.
Tensor in_memory_order(const Tensor& batch, const Shape& order, FunctionRef<Tensor(const Tensor&)> make);

}  // namespace taper::detail
