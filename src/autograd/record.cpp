// The autograd mode: it runs an operator and puts a step on the tape, from the rules in the operator's block.
#include <taper/ops.h>

#include "autograd/saved.h"
#include "base/optional_parts.h"
#include "op_args.h"

namespace taper::detail {
namespace {

// The storage that the call in progress is about to overwrite, so that what is saved of it must be a copy.
constinit thread_local const Storage* doomed = nullptr;

// Calls body(bit of the parameter, tensor) for each tensor among the arguments.
template <class Arguments, class Body>
void for_arguments(Arguments& arguments, Body body) {
  for (size_t i = 0; i < arguments.size(); ++i) for_tensors(arguments[i], [&](auto& t) { body(1U << i, t); });
}

class OperatorBackward : public Backward {
 public:
  OperatorBackward(const Op& op, std::span<const Value> arguments, std::vector<Edge> edges)
      : op_(op), arguments_(arguments.begin(), arguments.end()) {
    inputs = std::move(edges);
    uint32_t tracked = 0;
    size_t next = 0;
    for_arguments(arguments, [&](uint32_t bit, const Tensor&) { tracked |= inputs[next++].node ? bit : 0; });
    for (const Derivative& derivative : op.rules->vjp)
      reads_ |= (derivative.of & tracked) != 0 ? derivative.reads : 0;
    next = 0;
    for_arguments(arguments_, [&](uint32_t bit, Tensor& t) {
      const Edge& edge = inputs[next++];
      if (is_wrapped(t)) return;
      if ((reads_ & bit) != 0) {
        const NoGrad no_grad;
        saved_.emplace_back(doomed && storage_of(t) == doomed ? t.clone() : t, edge);
      }
      t = outline(t);
    });
  }

  void save_results(const TensorList& results) {
    for (size_t i = 0; (reads_ & kResult) != 0 && i < results.size(); ++i)
      saved_.push_back(
          Saved::output(i == 0 && (reads_ & kResult) != kResult ? outline(results[0]) : results[i], i));
  }

  TensorList apply(TensorList grads, const std::vector<bool>& needs,
                   const std::shared_ptr<Backward>& self) override {
    if (!op_.has_gradient()) fail("{} has no gradient", name());
    check_not_released(released_, *this);
    Values arguments = arguments_;
    std::vector<uint32_t> bits;
    uint32_t wanted = 0;
    auto saved = saved_.begin();
    for_arguments(arguments, [&](uint32_t bit, Tensor& t) {
      wanted |= needs[bits.size()] ? bit : 0;
      bits.push_back(bit);
      if ((reads_ & bit) != 0 && !is_wrapped(t)) t = saved++->unpack(self);
    });
    const auto is_on_meta = [](const Tensor& t) { return is_meta(t) && t.impl_().symbol == kNoSymbol; };
    const DispatchGuard without_data(
        dispatch_state().with_shapes_only(Mode::only_observers() && std::ranges::any_of(grads, is_on_meta)));
    const auto given = std::ranges::find_if(grads, &Tensor::defined);
    const DispatchGuard where(
        dispatch_state().on_device(given == grads.end() || is_meta(*given) ? Device() : given->device()));
    TensorList results = outputs;
    for (size_t i = 0; saved != saved_.end(); ++i) results[i] = saved++->unpack(self);
    if (!grads[0].defined() && outputs[0].defined() && op_.returns != Returns::tensors)
      grads[0] = zeros(sizes_of(outputs[0]), outputs[0].dtype());

    TensorList found(inputs.size());
    const Back back{grads[0], results[0], grads, results, wanted};
    op_.unbox(arguments.data(), [&](const AnyArgs& args) {
      for (const Derivative& derivative : op_.rules->vjp) {
        if ((derivative.of & wanted) == 0) continue;
        TensorList computed = derivative.function(args, back);
        // An optional tensor that was not given has a place in `computed`, but is no input.
        for (size_t i = 0, next = 0, input = 0; i < arguments.size(); ++i) {
          const bool is_own = (derivative.of >> i & 1) != 0;
          next += is_own && arguments[i].is_none() ? 1 : 0;
          for (; input < bits.size() && bits[input] == 1U << i; ++input) {
            if (is_own) found[input] = std::move(computed[next++]);
          }
        }
      }
    });
    for (size_t i = 0; op_.rules->map && i < found.size(); ++i) {
      if (needs[i] && found[i].defined())
        found[i] = sum_to(found[i], inputs[i].node->outputs[inputs[i].index]);
    }
    return found;
  }

  void release() override {
    released_ = released_ || !saved_.empty();
    saved_.clear();
  }

  std::string name() const override { return std::string(op_.name.substr(op_.name.find("::") + 2)); }

 private:
  const Op& op_;
  Values arguments_;  // Their tensors have no data.
  uint32_t reads_ = 0;
  std::vector<Saved> saved_;  // The arguments that are read, and then the results.
  bool released_ = false;
};

std::shared_ptr<OperatorBackward> step_for(const Op& op, std::span<const Value> arguments) {
  std::vector<Edge> edges;
  for_arguments(arguments, [&](uint32_t, const Tensor& t) { edges.push_back(edge_of(t)); });
  return make_step<OperatorBackward>(op, arguments, std::move(edges));
}

// The modes below keep what they are given, and must not keep the tape with it.
void call_below(const Op& op, std::span<const Value> arguments, Values& results) {
  const NoGrad no_grad;
  if (!dispatch_state().mode) return call(op, arguments, results);
  Values plain(arguments.begin(), arguments.end());
  for_arguments(plain, [](uint32_t, Tensor& t) { t = bare(t); });
  const size_t first = results.size();
  // A capture cannot know that the length of a list is fixed, but a ref can.
  op.returns == Returns::tensors ? call_ref(op, plain, results) : call(op, plain, results);
  for (Value& result : std::span(results).subspan(first)) for_tensors(result, [](Tensor& t) { t = bare(t); });
}

void record_write(const Op& op, std::span<const Value> arguments, Values& results) {
  const auto& target = arguments[0].get<Tensor>();
  check_writable(target);
  if (op.has(Tag::changes_shape) && !op.has_gradient()) fail("a tensor that requires grad cannot be resized");
  const auto step = step_for(op, arguments);
  Values ignored;
  op.has(Tag::changes_shape) ? (NoGrad(), call(op, arguments, ignored)) : call_below(op, arguments, ignored);
  results.emplace_back(target);
  if (is_integral(target.dtype())) return;
  step->outputs = {outline(target)};
  op.has(Tag::changes_shape) ? set_history(target, {step, 0}) : rebase(target, {step, 0});
}

void record(const Op& op, std::span<const Value> arguments, Values& results) {
  const auto step = step_for(op, arguments);
  const size_t first = results.size();
  call_below(op, arguments, results);
  TensorList made;
  for (const Value& result : std::span(results).subspan(first)) {
    if (result.is<TensorList>())
      made = result.get<TensorList>();
    else
      made.push_back(result.as<Tensor>());
  }
  const Tensor& source = arguments[0].is<Tensor>() ? arguments[0].get<Tensor>() : Tensor();
  const bool may_alias = op.parameters[0].aliased || op.has(Tag::may_alias);
  if (made.empty() || (may_alias && is_same(made[0], source))) return;
  for (const Tensor& t : made) {
    const bool has_gradient = t.defined() && !is_integral(t.dtype());
    step->outputs.push_back(has_gradient ? outline(t) : Tensor());
    if (!has_gradient) continue;
    if (may_alias && !is_meta(t) && storage_of(t) == storage_of(source)) link_view(t, source);
    set_history(t, {step, step->outputs.size() - 1});
  }
  step->save_results(made);
}

}  // namespace

std::shared_ptr<Backward> make_operator_step(const Op& op, std::span<const Value> arguments) {
  return step_for(op, arguments);
}

void call_tracked(const Op& op, std::span<const Value> arguments, Values& results) {
  if constexpr (!kHasTraining) fail_not_built("training");
  if (op.custom) return call_as(op, [&] { op.custom(op, arguments, results); });
  const bool writes = op.parameters[0].written;
  if (op.has(Tag::no_gradient) && writes) {
    const auto& target = arguments[0].get<Tensor>();
    unlink_view(target);
    set_history(target, {});
    return results.push_back(target);
  }
  if (op.returns == Returns::scalar || (op.returns == Returns::nothing && !op.functional) ||
      op.has(Tag::no_gradient))
    return call_below(op, arguments, results);
  if (!op.has_gradient() && op.functional && !op.has(Tag::random)) {
    const Value& target = writes ? arguments[0] : arguments.back();
    const Scoped overwriting(doomed, target.is<Tensor>() ? storage_of(target.get<Tensor>()) : nullptr);
    return call_as(op, [&] { call_functional_form(op, arguments, results); });
  }
  if (!op.has_gradient() && op.rules->has_ref) return call_ref(op, arguments, results);
  call_as(op, [&] { (writes ? record_write : record)(op, arguments, results); });
}

}  // namespace taper::detail
