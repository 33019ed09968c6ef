// The base of the function transforms, and the wrappers that they give the user's function.
//
// A transform is a mode that stands above autograd and the other modes. The innermost transform sees a call
// first. It makes the calls that carry it out with itself switched off, so the next transform sees those. A
// tensor of an outer transform is thus a plain tensor to an inner one, which is why they compose in any
// order.
#pragma once

#include <taper/ops.h>

#include <atomic>
#include <memory>

#include "core/dispatch/op.h"
#include "core/dispatch/transform_hooks.h"

namespace taper::detail {

struct CustomFunction;
class ViewedValue;

// What one transform knows of one tensor.
struct Link : Transformed {
  std::shared_ptr<Transform> owner;
  std::shared_ptr<ViewedValue> value;  // A tangent, or the value of a wrapper of functionalize.
  bool is_captured = false;            // The wrapper is for a tensor from outside the transformed function.
  bool is_view = false;                // The wrapper, of functionalize, is a view of another.
};

class Transform : public std::enable_shared_from_this<Transform> {
 public:
  Transform() = default;
  Transform(const Transform&) = delete;
  Transform& operator=(const Transform&) = delete;
  virtual ~Transform() = default;

  // Makes this the thread's innermost transform.
  void begin();
  // Undoes begin(). A tensor that the transform has touched may keep the object alive for longer.
  virtual void end();
  bool has_ended() const { return has_ended_.load(std::memory_order_relaxed); }
  Transform* outer() const { return outer_; }

  // Both are called while this transform is the innermost.
  virtual void handle(const Op& op, std::span<const Value> arguments, Values& results) = 0;
  virtual TensorList apply(const CustomFunction& function, const TensorList& inputs) = 0;

  // The tensor that takes a wrapper's place once the transform has ended.
  virtual Tensor after_end(const Link& wrapper) const { return wrapper.inner; }

  // Whether a random operator gives a value for each example, even if its arguments have none.
  virtual bool draws_for_each() const { return false; }

  // This transform's link of `t`, or null.
  Link* link_of(const Tensor& t) const;
  bool owns(const Tensor& t) const { return link_of(t) != nullptr; }
  bool owns_any(std::span<const Value> values) const;

  // How many refs are running on tensors of this transform. See RefScope.
  int open_refs = 0;

 protected:
  // Hands the call to the next transform as it is.
  void pass_on(const Op& op, std::span<const Value> arguments, Values& results) const;
  // Runs the operator's ref. This transform sees the calls inside.
  static void decompose(const Op& op, std::span<const Value> arguments, Values& results);
  // Makes a wrapper for `inner`, with its sizes from dimension `first_dim` on. If `inner` is a view of what
  // another wrapper stands for, `viewed` is that wrapper.
  Tensor make_wrapper(const Tensor& inner, int64_t first_dim, const Tensor& viewed, bool hides_memory);

 private:
  Transform* outer_ = nullptr;
  std::atomic<bool> has_ended_{false};
};

// Runs a new transform for the lifetime of this object.
template <class T>
class Active {
 public:
  template <class... Arguments>
  explicit Active(const Arguments&... arguments) : transform_(std::make_shared<T>(arguments...)) {
    transform_->begin();
  }
  Active(const Active&) = delete;
  Active& operator=(const Active&) = delete;
  ~Active() { transform_->end(); }
  T* operator->() const { return transform_.get(); }
  T& operator*() const { return *transform_; }

 private:
  std::shared_ptr<T> transform_;
};

// Switches a transform off, with any that are inside it, for the lifetime of this object.
struct Outside : Scoped<Transform*> {
  explicit Outside(const Transform& transform) : Scoped(dispatch_state().transform, transform.outer()) {}
};

// A ref may fill a temporary tensor in place, so under vmap that tensor must have a value for each example.
// While a RefScope lives, each vmap that the arguments depend on gives a batch dimension to the results of
// clone() and empty(). A random operator depends on every vmap that draws for each example.
class RefScope {
 public:
  RefScope(const Op& op, std::span<const Value> arguments);
  RefScope(const RefScope&) = delete;
  RefScope& operator=(const RefScope&) = delete;
  ~RefScope();

 private:
  SmallVector<Transform*> transforms_;
};

// `t` without the wrappers of transforms that have ended.
Tensor settled(const Tensor& t);
// What a wrapper stands for, or with `recurse` the tensor inside all wrappers. Any other tensor stays.
Tensor unwrapped(const Tensor& t, bool recurse);
// Gives the wrapper `t` the sizes and the meaning of another, as an operator such as unsqueeze_() does.
void become_wrapper(const Tensor& t, const Tensor& other);

inline bool is_differentiable(const Tensor& t) { return t.defined() && !is_integral(t.dtype()); }
// The tensors among the values, in order. None counts as an undefined tensor.
TensorList flatten_results(std::span<const Value> results);
// Zeros with the sizes, the dtype and the device of `like`, which depend on no transform.
Tensor zeros_for(const Tensor& like);

// Facts about operators that several transforms need.

bool writes_arguments(const Op& op);
// Whether the result may be a view of the first argument, and only the operator's ref can tell.
bool is_composite_view(const Op& op);
// Whether the call is a contiguous() that has nothing to do, and so returns its argument.
bool is_contiguous_already(const Op& op, std::span<const Value> arguments);
// Whether `result`, from a call of `op`, is a view of its first argument `source`. It also works for tensors
// that have no storage yet, as under taper.compile.
bool is_view_of(const Op& op, const Tensor& result, const Tensor& source);
// For an operator that makes its argument a view of itself, such as unsqueeze_(): the operator that returns
// that view. Null for any other, resize_() included.
const Op* view_op_of(const Op& op);
// Whether an in-place or `out` variant should run as its functional operator and a copy, and not as its ref.
bool runs_as_functional(const Op& op);
// Counts a write to each wrapper that the call writes to, so that autograd notices a changed saved tensor.
void count_writes(const Op& op, std::span<const Value> arguments);

// Looks up each of the operators' names, which spaces separate. A selective build skips those that it lacks.
void for_ops(std::string_view names, FunctionRef<void(const Op&)> body);

// The operators, apart from those with a `map`, that work on each element alone and have a gradient rule.
inline constexpr std::string_view kPointwiseWithGradients =
    "aten::clamp.Tensor aten::relu aten::hardtanh aten::softshrink aten::xlogy.Tensor aten::nextafter "
    "aten::special_log_ndtr aten::special_entr aten::special_xlog1py aten::logit taper::power_of_size "
    "aten::fake_quantize_per_tensor_affine";

const TransformHooks& hooks_of_transforms();

}  // namespace taper::detail
