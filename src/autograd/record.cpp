// Recording operator calls on the tape. The backward node of a call runs the `vjp` rules of the operator's
// block.
#include <taper/ops.h>

#include "autograd/saved.h"
#include "base/optional_parts.h"
#include "op_args.h"

namespace taper::detail {
namespace {

// The tensor that the in-place or `out` call in progress is about to overwrite. A tensor in its storage must
// be copied when it is saved.
constinit thread_local const Tensor* tensor_to_overwrite = nullptr;

// The target may be a wrapper, and `t` a tensor of an outer transform's tape.
bool is_about_to_be_overwritten(const Tensor& t) {
  for (const Tensor* target = tensor_to_overwrite; target && target->defined();) {
    if (!is_meta(t) && storage_of(t) == storage_of(*target)) return true;
    target = is_wrapper(*target) ? &wrapper_link(*target)->inner : nullptr;
  }
  return false;
}

// Calls body(bit, tensor) for each tensor among the arguments, where `bit` is its parameter's bit in `Arg`.
// These tensors, in this order, are the inputs of a backward node.
template <class Arguments, class Body>
void for_input_tensors(Arguments& arguments, Body body) {
  for (size_t i = 0; i < arguments.size(); ++i) for_tensors(arguments[i], [&](auto& t) { body(1U << i, t); });
}

class OperatorBackward : public BackwardNode {
 public:
  OperatorBackward(const Op& op, std::span<const Value> arguments, std::vector<Edge> edges)
      : op_(op), arguments_(arguments.begin(), arguments.end()) {
    inputs = std::move(edges);
    uint32_t tracked = 0;
    size_t input = 0;
    for_input_tensors(arguments, [&](uint32_t bit, const Tensor&) {
      if (inputs[input].node) tracked |= bit;
      ++input;
    });
    // Only what the rules for the tracked arguments read is saved.
    for (const Derivative& derivative : op.rules->vjp) {
      if ((derivative.of & tracked) != 0) reads_ |= derivative.reads;
    }
    save_arguments();
  }

  void save_results(const TensorList& results) {
    if ((reads_ & kResult) == 0) return;
    const bool reads_first = (reads_ & kResult) == kResult;
    for (size_t i = 0; i < results.size(); ++i)
      saved_.push_back(SavedTensor::output(i == 0 && !reads_first ? outline(results[0]) : results[i], i));
  }

  TensorList apply(TensorList grads, const std::vector<bool>& needs,
                   const std::shared_ptr<BackwardNode>& self) override {
    if (!op_.has_gradient()) fail("{} has no gradient", name());
    check_not_released(released_, *this);
    Values arguments = arguments_;
    std::vector<uint32_t> input_bits;
    uint32_t wanted = 0;
    size_t next_saved = 0;
    for_input_tensors(arguments, [&](uint32_t bit, Tensor& t) {
      if (needs[input_bits.size()]) wanted |= bit;
      input_bits.push_back(bit);
      if (is_saved(bit, t)) t = saved_[next_saved++].unpack(self);
    });
    const DispatchGuard guard(state_for_rules(grads));
    TensorList results = outputs;
    for (size_t i = 0; next_saved + i < saved_.size(); ++i) results[i] = saved_[next_saved + i].unpack(self);
    // Rules may assume that the first result has a gradient.
    if (!grads[0].defined() && outputs[0].defined() && op_.returns != Returns::tensors)
      grads[0] = zeros(sizes_of(outputs[0]), outputs[0].dtype());

    TensorList input_grads(inputs.size());
    const Back back{grads[0], results[0], grads, results, wanted};
    op_.unbox(arguments.data(), [&](const AnyArgs& args) {
      for (const Derivative& derivative : op_.rules->vjp) {
        if ((derivative.of & wanted) == 0) continue;
        assign_to_inputs(derivative.function(args, back), derivative.of, input_bits, input_grads);
      }
    });
    if (op_.rules->map) undo_broadcasts(needs, input_grads);
    return input_grads;
  }

  void release() override {
    released_ = released_ || !saved_.empty();
    saved_.clear();
  }

  std::string name() const override { return std::string(op_.name.substr(op_.name.find("::") + 2)); }

 private:
  // A wrapped number stays in `arguments_`, so it need not be saved.
  bool is_saved(uint32_t bit, const Tensor& t) const { return (reads_ & bit) != 0 && !is_wrapped(t); }

  void save_arguments() {
    size_t input = 0;
    for_input_tensors(arguments_, [&](uint32_t bit, Tensor& t) {
      const Edge& edge = inputs[input++];
      if (is_saved(bit, t)) saved_.emplace_back(is_about_to_be_overwritten(t) ? unrecorded_copy(t) : t, edge);
      if (!is_wrapped(t)) t = outline(t);
    });
  }

  // The tapes outside a transform must still record the copy.
  static Tensor unrecorded_copy(const Tensor& t) { return bare(t).clone(); }

  // What a rule creates with a factory, such as zeros(), must be on the device of the incoming gradients.
  static DispatchState state_for_rules(const TensorList& grads) {
    const auto is_on_meta = [](const Tensor& t) { return is_meta(t) && t.impl_().symbol == kNoSymbol; };
    const bool shapes_only = Mode::only_observers() && std::ranges::any_of(grads, is_on_meta);
    const auto first = std::ranges::find_if(grads, &Tensor::defined);
    const Device device = first == grads.end() || is_meta(*first) ? Device() : first->device();
    return dispatch_state().with_shapes_only(shapes_only).on_device(device);
  }

  // A rule returns a gradient for each tensor of the parameters in `of`. An optional tensor that was None has
  // an entry there too, though it is not an input.
  void assign_to_inputs(TensorList computed, uint32_t of, const std::vector<uint32_t>& input_bits,
                        TensorList& input_grads) const {
    size_t next = 0;
    size_t input = 0;
    for (size_t parameter = 0; parameter < arguments_.size(); ++parameter) {
      const uint32_t bit = 1U << parameter;
      const bool is_computed = (of & bit) != 0;
      if (is_computed && arguments_[parameter].is_none()) ++next;
      for (; input < input_bits.size() && input_bits[input] == bit; ++input) {
        if (is_computed) input_grads[input] = std::move(computed[next++]);
      }
    }
  }

  // A pointwise operator's rules return gradients in the shape of the result.
  void undo_broadcasts(const std::vector<bool>& needs, TensorList& input_grads) const {
    for (size_t i = 0; i < input_grads.size(); ++i) {
      if (needs[i] && input_grads[i].defined())
        input_grads[i] = sum_to(input_grads[i], inputs[i].node->outputs[inputs[i].index]);
    }
  }

  const Op& op_;
  Values arguments_;                // Their tensors have no data.
  uint32_t reads_ = 0;              // The bits of the arguments and results that the rules will read.
  std::vector<SavedTensor> saved_;  // Those arguments, and then the results.
  bool released_ = false;
};

std::shared_ptr<OperatorBackward> node_for(const Op& op, std::span<const Value> arguments) {
  std::vector<Edge> edges;
  for_input_tensors(arguments, [&](uint32_t, const Tensor& t) { edges.push_back(edge_of(t)); });
  return make_backward_node<OperatorBackward>(op, arguments, std::move(edges));
}

// Runs the call without recording it. A mode may keep the tensors that it sees, so it gets them without their
// history: otherwise it would keep the tape alive.
void call_below_autograd(const Op& op, std::span<const Value> arguments, Values& results) {
  if (dispatch_state().transform) return transform_hooks()->call_below_tape(op, arguments, results);
  const NoGrad no_grad;
  if (!dispatch_state().mode) return call(op, arguments, results);
  Values detached(arguments.begin(), arguments.end());
  for_input_tensors(detached, [](uint32_t, Tensor& t) { t = bare(t); });
  const size_t first = results.size();
  // A capture cannot know that the length of a returned list is fixed. The ref makes each tensor separately.
  if (op.returns == Returns::tensors)
    call_ref(op, detached, results);
  else
    call(op, detached, results);
  for (Value& result : std::span(results).subspan(first)) for_tensors(result, [](Tensor& t) { t = bare(t); });
}

// Records an operator that writes to its first argument.
void record_in_place(const Op& op, std::span<const Value> arguments, Values& results) {
  const auto& target = arguments[0].get<Tensor>();
  check_writable(target);
  const bool changes_shape = op.has(Tag::changes_shape);
  if (changes_shape && !op.has_gradient()) fail("a tensor that requires grad cannot be resized");
  const auto node = node_for(op, arguments);
  Values ignored;
  if (changes_shape && !dispatch_state().transform) {
    // The operator changes the handle itself, so it must get this very handle.
    const NoGrad no_grad;
    call(op, arguments, ignored);
  } else {
    call_below_autograd(op, arguments, ignored);
  }
  results.emplace_back(target);
  if (is_integral(target.dtype())) return;
  node->outputs = {outline(target)};
  if (changes_shape)
    set_history(target, {node, 0});
  else
    rebase(target, {node, 0});
}

// Records an operator that writes to no argument.
void record_functional(const Op& op, std::span<const Value> arguments, Values& results) {
  const auto node = node_for(op, arguments);
  const size_t first = results.size();
  call_below_autograd(op, arguments, results);
  TensorList outputs;
  for (const Value& result : std::span(results).subspan(first)) {
    if (result.is<TensorList>())
      outputs = result.get<TensorList>();
    else
      outputs.push_back(result.as<Tensor>());
  }
  const Tensor& self = arguments[0].is<Tensor>() ? arguments[0].get<Tensor>() : Tensor();
  const bool may_alias = op.parameters[0].aliased || op.has(Tag::may_alias);
  // An operator such as contiguous() may return its argument, whose history then stays as it is.
  if (outputs.empty() || (may_alias && is_same(outputs[0], self))) return;
  for (const Tensor& t : outputs) {
    const bool has_gradient = t.defined() && !is_integral(t.dtype());
    node->outputs.push_back(has_gradient ? outline(t) : Tensor());
    if (!has_gradient) continue;
    if (may_alias && !is_meta(t) && storage_of(t) == storage_of(self)) link_view(t, self);
    set_history(t, {node, node->outputs.size() - 1});
  }
  node->save_results(outputs);
}

}  // namespace

std::shared_ptr<BackwardNode> make_operator_node(const Op& op, std::span<const Value> arguments) {
  return node_for(op, arguments);
}

void call_overwriting(const Op& op, std::span<const Value> arguments, Values& results) {
  const Value& target = op.parameters[0].written ? arguments[0] : arguments.back();
  const Scoped overwriting(tensor_to_overwrite, target.is<Tensor>() ? &target.get<Tensor>() : nullptr);
  call_as_functional(op, arguments, results);
}

void call_tracked(const Op& op, std::span<const Value> arguments, Values& results) {
  if constexpr (!kHasTraining) fail_not_built("training");
  // A user's operator records itself, as a custom function.
  if (op.custom) return call_as(op, [&] { op.custom(op, arguments, results); });
  const bool is_in_place = op.parameters[0].written;
  if (op.has(Tag::no_gradient) && is_in_place) {  // This is detach_().
    const auto& target = arguments[0].get<Tensor>();
    unlink_view(target);
    set_history(target, {});
    if (dispatch_state().transform) return call_below_autograd(op, arguments, results);
    results.emplace_back(target);
    return;
  }
  const bool makes_no_tensor =
      op.returns == Returns::scalar || (op.returns == Returns::nothing && !op.functional);
  if (makes_no_tensor || op.has(Tag::no_gradient)) return call_below_autograd(op, arguments, results);
  // An in-place or `out` variant is recorded as its functional operator and a copy.
  if (!op.has_gradient() && op.functional && !op.has(Tag::random))
    return call_as(op, [&] { call_overwriting(op, arguments, results); });
  // Without gradient rules, the calls inside the ref are recorded.
  if (!op.has_gradient() && op.rules->has_ref) return call_ref(op, arguments, results);
  call_as(op, [&] {
    if (is_in_place)
      record_in_place(op, arguments, results);
    else
      record_functional(op, arguments, results);
  });
}

}  // namespace taper::detail
