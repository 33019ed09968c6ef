// The block in which an operator is defined. docs/adding-an-operator.md walks through one.
#pragma once

#include <taper/ops.h>

#include "base/optional_parts.h"
#include "op_args.h"
#include "ops/support/support.h"

// The generator reads the schema, and declares `Args` with one member for each of its arguments.
#define TAPER_OP(name, schema) constinit const Rules<op_##name::Result> op_##name::rules = Block<Args, Result>

namespace taper::detail {

// A lambda over `Args`, kept as a function over AnyArgs.
template <class Args, class R>
struct Rule {
  constexpr Rule() = default;
  template <class F>
  constexpr Rule(F /*unused*/)
      : function([](const AnyArgs& a) -> R { return F{}(static_cast<const Args&>(a)); }) {}
  R (*function)(const AnyArgs&) = nullptr;
};

template <class Args>
struct InverseRule {
  constexpr InverseRule() = default;
  template <class F>
  constexpr InverseRule(F /*unused*/)
      : function([](const AnyArgs& a, const Tensor& updated) {
          return F{}(static_cast<const Args&>(a), updated);
        }) {}
  Tensor (*function)(const AnyArgs&, const Tensor&) = nullptr;
};

template <class Args, class Out>
struct KernelRule {
  constexpr KernelRule() = default;
  template <class F>
  constexpr KernelRule(F /*unused*/)
      : function([](const Context& c, const AnyArgs& a, const Out& out) {
          F{}(c, static_cast<const Args&>(a), out);
        }) {}
  void (*function)(const Context&, const AnyArgs&, const Out&) = nullptr;
};

template <class Args>
struct GradientRule : Derivative {
  constexpr GradientRule() = default;
  // The lambda returns a tensor, or an array or list of them.
  template <class F>
  constexpr GradientRule(uint32_t of, uint32_t reads, F /*unused*/)
      : Derivative{of, reads, [](const AnyArgs& a, const Back& b) {
                     auto grads = F{}(static_cast<const Args&>(a), b);
                     if constexpr (std::is_same_v<decltype(grads), Tensor>)
                       return TensorList{std::move(grads)};
                     else
                       return TensorList(grads.begin(), grads.end());
                   }} {}
};

template <class Args>
struct GradientRules {
  using One = GradientRule<Args>;

  constexpr GradientRules() = default;
  constexpr GradientRules(One first, One second, One third = {}) : rules{first, second, third} {}
  template <class F>
  constexpr GradientRules(uint32_t of, uint32_t reads, F function) : rules{One(of, reads, function)} {}

  std::array<Derivative, 3> rules = {};
};

// A block gives one of meta, map, view and direct, or a ref, or both. In-place and `out` forms
// need none: see variants.txt.
template <class Args, class Result>
struct Block {
  Tag tags = Tag::none;
  // Whether the kernel takes this call. If not, the ref does.
  Rule<Args, bool> accepts = {};
  // Checks the arguments, and gives the results' shapes and types without reading data.
  Rule<Args, typename Rules<Result>::Specs> meta = {};
  // Fills results that were allocated from `meta`. Not called if they have no elements.
  KernelRule<Args, typename Rules<Result>::Out> cpu = {};
  // Names the pointwise step.
  Rule<Args, Map> map = {};
  // Gives the result as a view of an argument.
  Rule<Args, Geometry> view = {};
  // Does everything itself: for operators that write an argument, return a number or size their result by
  // data.
  Rule<Args, Result> direct = {};
  // Of a view: what `self` becomes when the view is given new values, in operators that write nothing.
  InverseRule<Args> inverse = {};
  // The operator in terms of others.
  Rule<Args, Result> ref = {};
  // Each is {of, reads, rule}: see Derivative. With none, autograd follows the ref. What a pointwise step
  // broadcast is summed afterwards; other rules call sum_to themselves.
  GradientRules<Args> vjp = {};
  Rule<Args, int64_t> flops = {};

  constexpr operator Rules<Result>() const {
    const bool has_kernel = meta.function || map.function || view.function || direct.function;
    return {{tags, has_kernel, ref.function != nullptr, direct.function != nullptr, accepts.function,
             flops.function, map.function, run_map, fill_map, view.function, inverse.function,
             kHasTraining ? vjp.rules : decltype(vjp.rules)()},
            meta.function,
            cpu.function,
            direct.function,
            ref.function};
  }
};

}  // namespace taper::detail
