// The block in which an operator is defined. docs/adding-an-operator.md walks through one.
#pragma once

#include <taper/ops.h>

#include "base/optional_parts.h"
#include "op_args.h"
#include "ops/support/support.h"

// Starts an operator's block. tools/generate_ops.py reads the schema and declares the class `op_<name>`, in
// which `Args` has one member for each argument, `Arg` has one bit for each, and `Result` is the return type.
#define TAPER_OP(name, schema) constinit const Rules<op_##name::Result> op_##name::rules = Block<Args, Result>

namespace taper::detail {

// The dispatcher knows only the base class AnyArgs. Each of the next four templates turns a block's lambda,
// which takes the operator's own `Args` and captures nothing, into a plain function pointer that takes
// AnyArgs.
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
  // The lambda returns one gradient, or an array or list of gradients.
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

// The value of `vjp`: one gradient rule, or a list of two or three.
template <class Args>
struct GradientRules {
  using One = GradientRule<Args>;

  constexpr GradientRules() = default;
  constexpr GradientRules(One first, One second, One third = {}) : rules{first, second, third} {}
  template <class F>
  constexpr GradientRules(uint32_t of, uint32_t reads, F function) : rules{One(of, reads, function)} {}

  std::array<Derivative, 3> rules = {};
};

// An operator needs a kernel, a ref, or both. A kernel is one of: `meta` with `cpu`, `map`, `view` or
// `direct`. In-place and out variants need no block: each is one line of ops/aten/variants.txt.
template <class Args, class Result>
struct Block {
  // Facts about the operator that passes and modes must know.
  Tag tags = Tag::none;
  // Says whether the kernel supports these arguments. If not, the ref runs. The default is yes.
  Rule<Args, bool> accepts = {};
  // The shape function. It checks the arguments, and gives each result's shape and dtype without reading
  // data.
  Rule<Args, typename Rules<Result>::Specs> meta = {};
  // The CPU kernel. It fills the results that `meta` described, and is not called if they have no elements.
  KernelRule<Args, typename Rules<Result>::Out> cpu = {};
  // For a pointwise operator: names the pointwise op, its type promotion and its operands.
  Rule<Args, Map> map = {};
  // For a view operator: gives the result's sizes, strides and offset in an argument's storage.
  Rule<Args, Geometry> view = {};
  // A kernel that checks, allocates and computes by itself. It suits an operator that writes to an argument,
  // returns a number, or has a result whose shape depends on data.
  Rule<Args, Result> direct = {};
  // For a view operator: computes the new value of `self` from new values of the view, without writing to
  // either. Functionalization uses it to remove a write through the view.
  InverseRule<Args> inverse = {};
  // The reference implementation, or decomposition: the operator written in terms of other operators.
  Rule<Args, Result> ref = {};
  // The gradient rules (vector-Jacobian products). Each is {arguments to differentiate, tensors to save,
  // lambda}. Without any, autograd differentiates the ref. For an operator with a `map`, autograd sums each
  // gradient over the broadcast dimensions. Other rules call sum_to() themselves.
  GradientRules<Args> vjp = {};
  // Counts the floating-point operations of a call, for the FLOP counter and the profiler.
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
