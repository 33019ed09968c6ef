// In-place and `out` variants. Each runs its functional operator, and copies the results to the target
// tensors.
#include <taper/ops.h>

#include "core/dispatch/op.h"
#include "core/promotion.h"

namespace taper::detail {
namespace {

TensorList targets_of(const Op& op, std::span<const Value> arguments) {
  TensorList targets;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (op.parameters[i].written) for_tensors(arguments[i], [&](const Tensor& t) { targets.push_back(t); });
  }
  return targets;
}

bool has_data(const Tensor& t) {
  return !is_meta(t) && !storage_of(t)->planned && !storage_of(t)->is_placeholder && t.numel() > 0;
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return address(a) == address(b) && a.shape() == b.shape() && a.strides() == b.strides() &&
         a.dtype() == b.dtype();
}

// An input may be exactly the target, but may not overlap it in part. As in PyTorch, overlap is only detected
// between dense tensors.
void check_overlap(const Op& op, std::span<const Value> inputs, const Tensor& target) {
  for (const Value& input : inputs) {
    for_tensors(input, [&](const Tensor& t) {
      const bool overlaps = is_same(t, target) || (has_data(t) && has_data(target) &&
                                                   may_overlap(t, target) && is_dense(t) && is_dense(target));
      check(!overlaps || (!op.functional->has(Tag::disjoint) && is_same_view(t, target)),
            "an input shares memory with the tensor to write. Clone one of them first");
    });
  }
}

// The argument that a variant passes for a parameter of its functional operator. The `out` variant of a
// factory has no `dtype` or `device`, because the target decides those.
Value functional_argument(const Op& op, const Parameter& p, std::span<const Value> arguments,
                          const Tensor& target) {
  if (const int i = op.find(p.name); i >= 0) {
    const bool defaults_to_target =
        p.type == Type::dtype && arguments[i].is_none() && op.functional->has(Tag::target_sets_dtype);
    if (!defaults_to_target) return arguments[i];
  }
  if (p.type == Type::dtype) return target.dtype();
  if (p.type == Type::device && target.impl_().symbol == kNoSymbol) return target.device();
  return {};
}

void check_fits_target(const Op& op, const Tensor& result, const Tensor& target) {
  const DType from = result.dtype();
  const DType to = target.dtype();
  const bool is_exact = from == to || (from == DType::bool_ && to == DType::uint8);
  check(op.functional->has(Tag::writes_exact) ? is_exact : can_cast(from, to),
        "the result is {}, which cannot be written to a tensor of {}", from, to);
  check(op.is_out_variant() || target.shape() == result.shape(),
        "the result has shape {}, but the tensor to write has {}", result.shape(), target.shape());
}

// The fast path: a pointwise operator writes straight to a target that has the result's shape and type. It
// returns false, having done nothing, if that is not safe.
bool fill_directly(const Op& op, std::span<const Value> inputs, const Tensor& target) {
  const AnyRules& rules = *op.functional->rules;
  bool filled = false;
  op.functional->unbox(inputs.data(), [&](const AnyArgs& args) {
    if (args.meta || !has_data(target) || (rules.accepts && !rules.accepts(args))) return;
    const Map map = rules.map(args);
    const Tensor result = rules.run_map(map, /*meta=*/true);
    const auto is_safe = [&](const Tensor* t) {
      return !t || is_same(*t, target) ||
             (!may_overlap(*t, target) && (target.device() == t->device() || is_wrapped(*t)));
    };
    if (result.shape() != target.shape() || result.dtype() != target.dtype() || is_integral(target.dtype()) ||
        !is_dense(target) || !std::ranges::all_of(map.operands, is_safe))
      return;
    const Write write = begin_write(target);
    if (needs_backend_dispatch(target))
      call_kernel(Context(), *op.functional, inputs, {target});
    else
      rules.fill_map(Context(), map, target);
    filled = true;
  });
  return filled;
}

}  // namespace

std::vector<Write> begin_writes(const Op& op, std::span<const Value> arguments) {
  std::vector<Write> writes;
  for (const Tensor& target : targets_of(op, arguments)) writes.push_back(begin_write(target));
  return writes;
}

void call_as_functional(const Op& op, std::span<const Value> arguments, Values& results) {
  const bool is_out = op.is_out_variant();
  const TensorList targets = targets_of(op, arguments);
  std::span inputs = arguments.first(
      std::ranges::count_if(op.parameters, [](const Parameter& p) { return !p.keyword_only || !p.written; }));
  if (is_out || op.functional->has(Tag::disjoint)) {
    for (const Tensor& target : targets) check_overlap(op, inputs.subspan(is_out ? 0 : 1), target);
  }
  // A transform, a mode or autograd must see the functional call and the copy.
  const DispatchState& state = dispatch_state();
  if (op.functional->rules->map && !state.mode && !state.transform &&
      !(state.grad_enabled && is_tracked(arguments))) {
    if (fill_directly(op, inputs, targets[0])) {
      results.emplace_back(targets[0]);
      return;
    }
  }

  Values completed;
  if (inputs.size() < op.functional->parameters.size() || op.functional->has(Tag::target_sets_dtype)) {
    for (const Parameter& p : op.functional->parameters)
      completed.push_back(functional_argument(op, p, arguments, targets[0]));
    inputs = completed;
  }
  Values computed;
  call(*op.functional, inputs, computed);
  TensorList made;
  for (const Value& value : computed) for_tensors(value, [&](const Tensor& t) { made.push_back(t); });
  check(made.size() == targets.size(), "there are {} results, but {} tensors to write", made.size(),
        targets.size());
  // Check all the targets before writing any.
  for (size_t i = 0; i < made.size(); ++i) check_fits_target(op, made[i], targets[i]);
  for (size_t i = 0; i < made.size(); ++i) {
    if (targets[i].shape() != made[i].shape()) {
      if (op.functional->has(Tag::disjoint))
        check_can_write(targets[i]);  // Resizing would hide that it is expanded.
      targets[i].resize_(sizes_of(made[i]));
      if (op.functional->has(Tag::disjoint)) check_overlap(op, inputs, targets[i]);
    }
    const Tensor written = targets[i].copy_(made[i]);
    if (op.returns != Returns::nothing) results.emplace_back(written);
  }
}

}  // namespace taper::detail
