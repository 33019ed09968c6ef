// In-place and `out` forms, which run the plain operator and write its results.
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

bool has_data(const Tensor& t) { return !is_meta(t) && !storage_of(t)->planned && t.numel() > 0; }

bool shows_the_same(const Tensor& a, const Tensor& b) {
  return address(a) == address(b) && a.shape() == b.shape() && a.strides() == b.strides() &&
         a.dtype() == b.dtype();
}

// As in PyTorch, overlap is looked for only between tensors without gaps.
void check_overlap(const Op& op, std::span<const Value> inputs, const Tensor& target) {
  for (const Value& input : inputs) {
    for_tensors(input, [&](const Tensor& t) {
      const bool overlaps = is_same(t, target) || (has_data(t) && has_data(target) &&
                                                   may_overlap(t, target) && is_dense(t) && is_dense(target));
      check(!overlaps || (!op.functional->has(Tag::disjoint) && shows_the_same(t, target)),
            "an input shares memory with the tensor to write. Clone one of them first");
    });
  }
}

// The `out` form of a factory leaves out the options, which the tensor to write decides.
Values with_options(const Op& op, std::span<const Value> arguments, const Tensor& target) {
  Values all;
  for (const Parameter& p : op.functional->parameters) {
    const int i = op.find(p.name);
    const bool is_open = p.type == Type::dtype && i >= 0 && arguments[i].is_none() &&
                         op.functional->has(Tag::target_sets_dtype);
    all.push_back(i >= 0 && !is_open                                             ? arguments[i]
                  : p.type == Type::dtype                                        ? Value(target.dtype())
                  : p.type == Type::device && target.impl_().symbol == kNoSymbol ? Value(target.device())
                                                                                 : Value());
  }
  return all;
}

// A pointwise operator whose result has the target's shape and type writes it there directly.
bool fill_directly(const Op& op, std::span<const Value> inputs, const Tensor& target) {
  const AnyRules& rules = *op.functional->rules;
  bool filled = false;
  op.functional->unbox(inputs.data(), [&](const AnyArgs& args) {
    if (args.meta || !has_data(target) || (rules.accepts && !rules.accepts(args))) return;
    const Map map = rules.map(args);
    const Tensor result = rules.run_map(map, true);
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

void call_functional_form(const Op& op, std::span<const Value> arguments, Values& results) {
  const bool is_out = op.is_out_form();
  const TensorList targets = targets_of(op, arguments);
  std::span inputs = arguments.first(
      std::ranges::count_if(op.parameters, [](const Parameter& p) { return !p.keyword_only || !p.written; }));
  if (is_out || op.functional->has(Tag::disjoint)) {
    for (const Tensor& target : targets) check_overlap(op, inputs.subspan(is_out ? 0 : 1), target);
  }
  if (op.functional->rules->map && !dispatch_state().mode &&
      !(dispatch_state().grad_enabled && is_tracked(arguments)) && fill_directly(op, inputs, targets[0])) {
    results.emplace_back(targets[0]);
    return void();
  }

  Values completed;
  if (inputs.size() < op.functional->parameters.size() || op.functional->has(Tag::target_sets_dtype))
    inputs = completed = with_options(op, arguments, targets[0]);
  Values computed;
  call(*op.functional, inputs, computed);
  TensorList made;
  for (const Value& value : computed) for_tensors(value, [&](const Tensor& t) { made.push_back(t); });
  check(made.size() == targets.size(), "there are {} results, but {} tensors to write", made.size(),
        targets.size());
  for (size_t i = 0; i < made.size(); ++i) {
    const DType from = made[i].dtype();
    const DType to = targets[i].dtype();
    check(op.functional->has(Tag::writes_exact) ? from == to || (from == DType::bool_ && to == DType::uint8)
                                                : can_cast(from, to),
          "the result is {}, which cannot be written to a tensor of {}", from, to);
    check(is_out || targets[i].shape() == made[i].shape(),
          "the result has shape {}, but the tensor to write has {}", made[i].shape(), targets[i].shape());
  }
  for (size_t i = 0; i < made.size(); ++i) {
    if (targets[i].shape() != made[i].shape()) {
      if (op.functional->has(Tag::disjoint)) check_can_write(targets[i]);  // It refuses an expanded tensor.
      targets[i].resize_(sizes_of(made[i]));
      if (op.functional->has(Tag::disjoint)) check_overlap(op, inputs, targets[i]);
    }
    const Tensor written = targets[i].copy_(made[i]);
    if (op.returns != Returns::nothing) results.emplace_back(written);
  }
}

}  // namespace taper::detail
