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

// What passes and modes ask about an operator, in place of its name.
enum class Tag : uint32_t {
  none = 0,
  identity = 1 << 0,   // The result has the first argument's values, shape and type.
  may_alias = 1 << 1,  // The result may be the first argument or its view, though the schema does not say so.
  reads_strides = 1 << 2,  // The result depends on how the first argument lies in memory.
  random = 1 << 3,
  data_dependent = 1 << 4,      // The result's shape or number cannot be known without data.
  effect = 1 << 5,              // Kept though nothing reads its result.
  updates_statistics = 1 << 6,  // Writes `running_mean` and `running_var` when training.
  autocast_low = 1 << 7,        // Autocast gives it its own type,
  autocast_float = 1 << 8,      // or float32,
  autocast_promote = 1 << 16,   // or the widest of its arguments',
  autocast_whole = 1 << 17,     // or leaves it and the calls in its ref alone.
  widen_half = 1 << 9,          // The ref gets float32 for 16-bit floats, and its results are rounded once.
  changes_shape = 1 << 10,      // Changes the sizes or strides of `self` in place.
  writes_strided = 1 << 11,  // The kernel fills a part of a larger tensor as readily as a result of its own.
  no_gradient = 1 << 12,     // The result is a constant, whatever it was made from.
  disjoint = 1 << 13,        // No form of it may write to memory that another argument shows.
  writes_exact = 1 << 14,    // Its forms write only to tensors of the results' own types.
  target_sets_dtype = 1 << 15,  // In its forms, `dtype` defaults to that of the tensor to write.
  picks = 1 << 18,  // It touches no more of its first argument than the size of another, or of its result.
};
constexpr Tag operator|(Tag a, Tag b) {
  return static_cast<Tag>(static_cast<uint32_t>(a) | static_cast<uint32_t>(b));
}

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
  bool optional;  // For a list of tensors, its elements are.
  bool keyword_only;
  bool aliased, written;
  int8_t length;  // Of a list that one number may fill; otherwise 0.
  Value (*default_value)();
  const Value* constant = nullptr;  // The default, where the schema was read at run time.
};

enum class Returns : uint8_t { nothing, tensor, two, three, four, five, tensors, tensor_and_list, scalar };

// The base of every operator's generated `Args`.
struct AnyArgs {
  bool meta;  // Some tensor or device among them is on the meta device.
};

// How a pointwise primitive types its result.
enum class Promotion : uint8_t {
  common,     // The operands' common type.
  to_float,   // That, or float32 for integers.
  floats,     // That, which must be a float.
  integers,   // That, which must be an integer or bool.
  to_bool,    // Computed in the common type.
  to_real,    // A complex type's real one.
  condition,  // The common type of all but the first.
};

// A pointwise primitive: one step over broadcast operands.
struct Map {
  PointwiseOp step;
  Promotion promotion;
  std::array<const Tensor*, 3> operands;
  Scalar p = 1, q = 0;
};

// What a gradient rule gets besides the arguments.
struct Back {
  // Whether any of these arguments needs its gradient.
  bool needs(uint32_t arguments) const { return (wanted & arguments) != 0; }

  const Tensor& grad;       // Of the first result.
  const Tensor& result;     // The first. Unless the rule reads kResult, it has no data.
  const TensorList& grads;  // Of every result. An unused one's is undefined.
  const TensorList& results;
  uint32_t wanted;
};

// Sets of arguments have a bit for each, which the generator names in `Arg`, and these for the results.
inline constexpr uint32_t kOtherResults = 1U << 30;  // All but the first.
inline constexpr uint32_t kResult = 1U << 31 | kOtherResults;
inline constexpr uint32_t kNothing = 0;

// The gradients `of` some arguments, in the schema's order. Only the tensors that it `reads` are saved: the
// others have their shapes and no data.
struct Derivative {
  uint32_t of = 0, reads = 0;
  TensorList (*function)(const AnyArgs&, const Back&) = nullptr;
};

struct AnyRules {
  Tag tags = Tag::none;
  bool has_kernel = false, has_ref = false, is_direct = false;
  bool (*accepts)(const AnyArgs&) = nullptr;
  int64_t (*flops)(const AnyArgs&) = nullptr;
  Map (*map)(const AnyArgs&) = nullptr;
  Tensor (*run_map)(const Map&, bool meta) = nullptr;
  void (*fill_map)(const Context&, const Map&, const Tensor& out) = nullptr;
  Geometry (*view)(const AnyArgs&) = nullptr;
  Tensor (*inverse)(const AnyArgs&, const Tensor& updated) = nullptr;
  std::array<Derivative, 3> vjp = {};
};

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

struct Op {
  bool has(Tag tag) const { return (static_cast<uint32_t>(rules->tags) & static_cast<uint32_t>(tag)) != 0; }
  // A form in variants.txt, which runs as `functional` and a copy.
  bool is_derived() const { return !rules->has_kernel && !rules->has_ref; }
  bool is_out_form() const { return parameters.back().keyword_only && parameters.back().written; }
  bool has_gradient() const { return rules->vjp[0].function != nullptr; }
  // The index of a parameter, or -1.
  int find(std::string_view parameter) const;

  std::string_view name;  // Such as "aten::add.Tensor".
  std::string_view schema;
  std::span<const Parameter> parameters;
  Returns returns;
  const AnyRules* rules;
  void (*unbox)(const Value* arguments, FunctionRef<void(const AnyArgs&)> body);
  const Op* functional;  // For an in-place or `out` form, the same operator without the write.
  // Of an operator that a user registered: runs it, with or without data, and records it if it is tracked.
  void (*custom)(const Op& op, std::span<const Value> arguments, Values& results) = nullptr;
};

// Sorted by name.
std::span<const Op* const> all_ops();
// Whether that list holds only what some models need. The linker then drops what nothing else calls.
bool is_selective();
// Of the operators in the namespace `taper`, selected or not.
std::string_view own_schemas();
// Among those, and then among the added ones.
const Op* find_op(std::string_view name);
// It must live as long as the process.
void add_op(const Op& op);
std::vector<const Op*> added_ops();

// The boxed call. `arguments` are as bind_arguments() leaves them, and `results` are appended to.
void call(const Op& op, std::span<const Value> arguments, Values& results);
// The same with no data and no modes: only the results' shapes and types.
void call_meta(const Op& op, std::span<const Value> arguments, Values& results);
// Runs the ref even where there is a kernel.
void call_ref(const Op& op, std::span<const Value> arguments, Values& results);

// Runs an in-place or `out` form as the plain one and a copy.
void call_functional_form(const Op& op, std::span<const Value> arguments, Values& results);
// begin_write() for each tensor that the operator writes.
[[nodiscard]] std::vector<Write> begin_writes(const Op& op, std::span<const Value> arguments);
// Whether the operator has a kernel that takes these arguments, on dispatch_state().device.
bool has_kernel_for(const Op& op, std::span<const Value> arguments);
// Has such a kernel, a `cpu` or a `map`, fill results that were made from what call_meta() gives.
void call_kernel(const Context& context, const Op& op, std::span<const Value> arguments,
                 const TensorList& results);
// Any Error that leaves `body` names `op`, in place of whatever operator raised it.
void call_as(const Op& op, FunctionRef<void()> body);

// What the generated functions are made of.
template <class Result>
Result evaluate(const Op& op, const AnyArgs& args);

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
// `tracked` says that an argument requires grad, and `for_backend` that one needs_backend_dispatch().
inline bool needs_boxing(const Op& op, bool tracked, bool for_backend) {
  const DispatchState& state = dispatch_state();
  return for_backend || (tracked && state.grad_enabled) || state.mode != nullptr || state.autocast_type ||
         needs_backend_dispatch(state.device) || op.is_derived() || op.has(Tag::widen_half) ||
         profiler_reads_arguments.load(std::memory_order_relaxed);
}
inline bool is_meta(const std::optional<Device>& device) { return device && device->is_meta(); }
bool is_meta(const TensorList& tensors);

}  // namespace taper::detail
