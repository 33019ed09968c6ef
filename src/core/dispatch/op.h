// Operators: their schemas, their rules, and the typed and boxed ways to call them.
#pragma once

#include <span>
#include <string_view>

#include "base/context.h"
#include "core/device.h"
#include "core/dispatch/mode.h"
#include "core/dispatch/profiler_hooks.h"
#include "core/dispatch/tracking.h"

namespace taper::detail {

// Facts about an operator. Passes and modes test these, and keep no lists of operators' names.
enum class Tag : uint32_t {
  none = 0,
  // The result has the first argument's values, shape and type.
  identity = 1 << 0,
  // The result may be the first argument or a view of it, though the schema does not say so.
  may_alias = 1 << 1,
  // The result depends on the first argument's strides.
  reads_strides = 1 << 2,
  random = 1 << 3,
  // The result's shape, or the number that it returns, cannot be known without data.
  data_dependent = 1 << 4,
  // The call is kept even if nothing reads its result.
  effect = 1 << 5,
  // In training, the operator writes `running_mean` and `running_var`.
  updates_statistics = 1 << 6,
  // Autocast casts the arguments to its low-precision type.
  autocast_low = 1 << 7,
  // Autocast casts the arguments to float32.
  autocast_float = 1 << 8,
  // Autocast casts the arguments to the widest type among them.
  autocast_promote = 1 << 16,
  // Autocast casts neither the arguments nor the calls in the ref.
  autocast_whole = 1 << 17,
  // The ref gets float32 in place of 16-bit floats, and its results are rounded once.
  widen_half = 1 << 9,
  // The operator changes the sizes or strides of `self` in place.
  changes_shape = 1 << 10,
  // The kernel can fill a slice of a larger tensor as fast as a result of its own.
  writes_strided = 1 << 11,
  // The result never requires grad.
  no_gradient = 1 << 12,
  // An in-place or `out` variant must not write to memory that an input shares.
  disjoint = 1 << 13,
  // An in-place or `out` variant only writes to a tensor of the result's own type.
  writes_exact = 1 << 14,
  // In an in-place or `out` variant, `dtype` defaults to that of the tensor to write.
  target_sets_dtype = 1 << 15,
  // The operator touches only a part of its first argument, as a lookup does. That part is no larger than
  // another argument or the result.
  picks = 1 << 18,
};
constexpr Tag operator|(Tag a, Tag b) {
  return static_cast<Tag>(static_cast<uint32_t>(a) | static_cast<uint32_t>(b));
}

// The type of a parameter in a schema.
enum class Type : uint8_t {
  tensor,
  tensors,
  scalar,
  int_,
  size,
  float_,
  bool_,
  ints,
  sizes,
  floats,
  string,
  dtype,
  layout,
  device,
  memory_format,
  generator,
  fused_program,
  conv_params,
  quant_params,
};

struct Parameter {
  std::string_view name;
  Type type;
  bool optional;  // For a list of tensors, this says that its elements may be None.
  bool keyword_only;
  bool aliased;   // A result may share its memory, as in `Tensor(a)`.
  bool written;   // The operator writes to it, as in `Tensor(a!)`.
  int8_t length;  // For a list such as `int[2]`, which a single number may fill. Otherwise 0.
  Value (*default_value)();
  const Value* constant = nullptr;  // The default value, if the schema was parsed at run time.
};

// What an operator returns. `two` to `five` are tuples of tensors.
enum class Returns : uint8_t { nothing, tensor, two, three, four, five, tensors, tensor_and_list, scalar };

// The base of every operator's generated `Args`.
struct AnyArgs {
  bool meta;  // Some tensor or device among them is on the meta device.
};

// How a pointwise primitive types its result.
enum class Promotion : uint8_t {
  common,     // The operands' common type.
  to_float,   // The common type, or float32 for integers.
  floats,     // The common type, which must be a float.
  integers,   // The common type, which must be an integer or bool.
  to_bool,    // Bool, though computed in the common type.
  to_real,    // The common type, or its real type if that is complex.
  condition,  // The common type of all operands but the first, as in where().
};

// A call of a pointwise primitive: one pointwise op over broadcast operands. Unused operands are null, and
// `p` and `q` are the op's constants.
struct Map {
  PointwiseOp step;
  Promotion promotion;
  std::array<const Tensor*, 3> operands;
  Scalar p = 1;
  Scalar q = 0;
};

// What a gradient rule gets besides the arguments.
struct Back {
  // Whether any of these arguments needs its gradient.
  bool needs(uint32_t arguments) const { return (wanted & arguments) != 0; }

  const Tensor& grad;       // The gradient of the first result.
  const Tensor& result;     // The first result. It has no data unless the rule reads kResult.
  const TensorList& grads;  // The gradients of all results. That of an unused result is undefined.
  const TensorList& results;
  uint32_t wanted;
};

// A set of arguments has a bit for each, which the generator names in `Arg`. These bits stand for the
// results.
inline constexpr uint32_t kOtherResults = 1U << 30;  // All results but the first.
inline constexpr uint32_t kResult = 1U << 31 | kOtherResults;
inline constexpr uint32_t kNothing = 0;

// A rule that computes the gradients `of` some arguments, in the schema's order. Autograd saves only the
// tensors that the rule `reads`. The rule gets the other tensors with their shapes but without data.
struct Derivative {
  uint32_t of = 0;
  uint32_t reads = 0;
  TensorList (*function)(const AnyArgs&, const Back&) = nullptr;
};

// The rules of an operator's block that do not depend on its result type. ops/support/define.h explains them.
struct AnyRules {
  Tag tags = Tag::none;
  bool has_kernel = false;
  bool has_ref = false;
  bool is_direct = false;
  bool (*accepts)(const AnyArgs&) = nullptr;
  int64_t (*flops)(const AnyArgs&) = nullptr;
  Map (*map)(const AnyArgs&) = nullptr;
  Tensor (*run_map)(const Map&, bool meta) = nullptr;
  void (*fill_map)(const Context&, const Map&, const Tensor& out) = nullptr;
  Geometry (*view)(const AnyArgs&) = nullptr;
  Tensor (*inverse)(const AnyArgs&, const Tensor& updated) = nullptr;
  std::array<Derivative, 3> vjp = {};
};

// What the shape function of an operator with that result returns.
template <class Result>
struct SpecsFor {
  using type = Spec;
};
template <size_t kCount>
struct SpecsFor<std::array<Tensor, kCount>> {
  using type = std::array<Spec, kCount>;
};

// An operator's block with its argument types erased. ops/support/define.h explains the fields.
template <class Result>
struct Rules : AnyRules {
  using Specs = typename SpecsFor<Result>::type;
  using Out = std::conditional_t<std::is_same_v<Specs, Spec>, Tensor, Result>;

  Specs (*meta)(const AnyArgs&) = nullptr;
  void (*cpu)(const Context&, const AnyArgs&, const Out&) = nullptr;
  Result (*direct)(const AnyArgs&) = nullptr;
  Result (*ref)(const AnyArgs&) = nullptr;
};

// One overload of an operator. Those that are built in are constant data, which the generator writes.
struct Op {
  bool has(Tag tag) const { return (static_cast<uint32_t>(rules->tags) & static_cast<uint32_t>(tag)) != 0; }
  // Whether it is a variant from variants.txt, which has no block. It runs as `functional` and a copy.
  bool is_derived() const { return !rules->has_kernel && !rules->has_ref; }
  bool is_out_variant() const { return parameters.back().keyword_only && parameters.back().written; }
  bool has_gradient() const { return rules->vjp[0].function != nullptr; }
  // The index of a parameter, or -1.
  int find(std::string_view parameter) const;

  std::string_view name;  // Such as "aten::add.Tensor".
  std::string_view schema;
  std::span<const Parameter> parameters;
  Returns returns;
  const AnyRules* rules;
  // Calls `body` with the boxed arguments converted to the operator's `Args`.
  void (*unbox)(const Value* arguments, FunctionRef<void(const AnyArgs&)> body);
  const Op* functional;  // For an in-place or `out` variant, the same operator without the write.
  // Set for an operator that a user defined. It runs the operator, with or without data, and records it on
  // the tape if need be.
  void (*custom)(const Op& op, std::span<const Value> arguments, Values& results) = nullptr;
};

// The built-in operators, sorted by name.
std::span<const Op* const> all_ops();
// Whether all_ops() holds only the operators of some models. The linker then drops those that nothing calls.
bool is_selective();
// The schemas of all operators in the namespace `taper`, even in a selective build.
std::string_view own_schemas();
// Looks among the built-in operators, and then among the added ones. It returns null if there is none.
const Op* find_op(std::string_view name);
// Registers a user's operator, which must live as long as the process.
void add_op(const Op& op);
std::vector<const Op*> added_ops();

// The boxed call. `arguments` are as bind_arguments() leaves them, and `results` are appended to.
void call(const Op& op, std::span<const Value> arguments, Values& results);
// Infers the results' shapes and types. It reads no data, and no mode sees it.
void call_meta(const Op& op, std::span<const Value> arguments, Values& results);
// Runs the ref even where there is a kernel.
void call_ref(const Op& op, std::span<const Value> arguments, Values& results);

// Runs an in-place or `out` variant as its functional operator and a copy.
void call_as_functional(const Op& op, std::span<const Value> arguments, Values& results);
// Calls begin_write() for each tensor that the operator writes.
[[nodiscard]] std::vector<Write> begin_writes(const Op& op, std::span<const Value> arguments);
// Whether the operator has a kernel that takes these arguments, on dispatch_state().device.
bool has_kernel_for(const Op& op, std::span<const Value> arguments);
// Runs the kernel of an operator with a `cpu` or `map` rule on the results' device. The results must already
// be allocated as call_meta() describes them.
void call_kernel(const Context& context, const Op& op, std::span<const Value> arguments,
                 const TensorList& results);
// Runs `body`. An Error from it gets the name of `op`, in place of the name of the operator that raised it.
void call_as(const Op& op, FunctionRef<void()> body);

// The generated operator functions are built from the rest of this file.

// The typed path, which runs the operator's rules on the CPU.
template <class Result>
Result evaluate(const Op& op, const AnyArgs& args);

// Refers to a typed argument, and can box it. This keeps the boxing code out of each generated function.
struct Boxer {
  template <class T>
  Boxer(const T& argument)
      : value(&argument), box([](const void* p) { return Value(*static_cast<const T*>(p)); }) {}
  const void* value;
  Value (*box)(const void*);
};
template <class Result>
Result call_boxed(const Op& op, std::initializer_list<Boxer> arguments);

// Whether a typed call must take the boxed path, because something other than the CPU's kernel has to see it.
// `tracked` says that an argument requires grad, and `for_backend` that one needs_backend_dispatch() or
// is_transformed().
inline bool needs_boxing(const Op& op, bool tracked, bool for_backend) {
  const DispatchState& state = dispatch_state();
  return for_backend || (tracked && state.grad_enabled) || state.mode != nullptr ||
         state.transform != nullptr || state.autocast_type || needs_backend_dispatch(state.device) ||
         op.is_derived() || op.has(Tag::widen_half) ||
         profiler_reads_arguments.load(std::memory_order_relaxed);
}
inline bool is_meta(const std::optional<Device>& device) { return device && device->is_meta(); }
bool is_meta(const TensorList& tensors);

}  // namespace taper::detail
