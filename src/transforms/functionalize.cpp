// functionalize: a wrapper's value is replaced where the function writes to it, so that no tensor changes.
#include <taper/func.h>

#include "autograd/tape.h"
#include "op_args.h"
#include "transforms/custom_functions.h"
#include "transforms/transform.h"
#include "transforms/viewed_value.h"

namespace taper::detail {
namespace {

class Functionalization final : public Transform {
 public:
  explicit Functionalization(bool removes_views) : removes_views_(removes_views) {}

  Tensor wrap_value(const Tensor& t) {
    return t.defined() ? wrapper_for(t, {}, std::make_shared<ViewedValue>(t, t)) : t;
  }

  Tensor value_of(const Tensor& t) const {
    const Link* link = link_of(t);
    if (!link) return t;
    const Outside outside(*this);
    return removes_views_ && link->is_view ? link->value->get().clone() : link->value->get();
  }

  Tensor after_end(const Link& wrapper) const override { return wrapper.value->get(); }

  void handle(const Op& op, std::span<const Value> arguments, Values& results) override {
    if (is_contiguous_already(op, arguments)) return results.push_back(arguments[0]);
    if (writes_to_wrapper(op, arguments)) return write(op, arguments, results);
    const bool is_of_wrapper = arguments[0].is<Tensor>() && owns(arguments[0].get<Tensor>());
    if (is_of_wrapper && (op.rules->view || &op == &op_reshape::op || &op == &op_detach::op))
      return results.push_back(take_view(op, arguments));
    const bool may_alias = op.parameters[0].aliased || op.has(Tag::may_alias);
    // The schema of a batch norm does not say that it writes its statistics.
    if (op.rules->has_ref && ((may_alias && is_of_wrapper) || op.has(Tag::updates_statistics)))
      return decompose(op, arguments, results);

    Values plain(arguments.begin(), arguments.end());
    for (Value& argument : plain) for_tensors(argument, [&](Tensor& t) { t = value_of(t); });
    const size_t first = results.size();
    pass_on(op, plain, results);
    // A tensor from outside the function is really written, and so its views stay real too.
    if (writes_arguments(op) || (may_alias && !is_of_wrapper)) return;
    for (Value& result : std::span(results).subspan(first))
      for_tensors(result, [&](Tensor& t) { t = wrap_value(t); });
  }

  TensorList apply(const CustomFunction& function, const TensorList& inputs) override {
    // The function gets copies, since only afterwards is it known which inputs it changes.
    TensorList copies;
    const Outside outside(*this);
    for (const Tensor& t : inputs) copies.push_back(owns(t) ? value_of(t).clone() : t);
    TensorList outputs = apply_custom(function, copies);
    const TensorList dirty = function.setup(copies, outputs).dirty;
    for (Tensor& t : outputs) {
      const std::optional<size_t> input = position_in(dirty, t) ? position_in(copies, t) : std::nullopt;
      if (input && owns(inputs[*input])) link_of(inputs[*input])->value->set(t);
      t = input ? inputs[*input] : wrap_value(t);
    }
    return outputs;
  }

 private:
  Tensor wrapper_for(const Tensor& t, const Tensor& viewed, std::shared_ptr<ViewedValue> value) {
    Tensor wrapper = make_wrapper(t, 0, viewed, true);
    Link& link = *link_of(wrapper);
    link.inner = {};
    link.value = std::move(value);
    link.is_view = viewed.defined();
    return wrapper;
  }

  bool writes_to_wrapper(const Op& op, std::span<const Value> arguments) const {
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (op.parameters[i].written && owns_any(arguments.subspan(i, 1))) return true;
    }
    return false;
  }

  Tensor take_view(const Op& op, std::span<const Value> arguments) {
    const auto& source = arguments[0].get<Tensor>();
    // The wrapper has the strides that the tensor would have had, and those decide what is a view.
    Values described(arguments.begin(), arguments.end());
    described[0] = outline(source);
    Values shapes;
    call_meta(op, described, shapes);
    const auto& like = shapes[0].get<Tensor>();
    const Outside outside(*this);
    if (!is_view_of(op, like, described[0].get<Tensor>()))
      return wrap_value(value_of(source).reshape(arguments[1].get<SizeList>()));
    auto value = std::make_shared<ViewedValue>(like, link_of(source)->value, op, arguments);
    Tensor wrapper = wrapper_for(value->get(), source, value);
    wrapper.impl_().strides = like.strides();
    wrapper.impl_().offset = like.storage_offset();
    return wrapper;
  }

  void write(const Op& op, std::span<const Value> arguments, Values& results) {
    const bool is_copy = &op == &op_copy_::op;
    const bool changes_handle = op.has(Tag::changes_shape) || &op == &op_detach_::op;
    if (!is_copy && !changes_handle && !op.has(Tag::random) && runs_as_functional(op))
      return call_as_functional(op, arguments, results);
    if (!changes_handle && (op.rules->has_ref || op.is_derived())) return decompose(op, arguments, results);
    check(op.parameters[0].written && arguments[0].is<Tensor>() && !op.custom,
          "functionalize knows no form of it that writes to no argument");
    const auto& target = arguments[0].get<Tensor>();
    if (changes_handle) {
      Values view;
      if (const Op* view_op = view_op_of(op)) call(*view_op, arguments, view);
      become_wrapper(target, view.empty() ? resized(op, arguments) : view[0].get<Tensor>());
    } else {
      check_can_write(target);
      Values plain(arguments.begin(), arguments.end());
      for (Value& argument : plain) for_tensors(argument, [&](Tensor& t) { t = value_of(t); });
      const Outside outside(*this);
      // A random fill has no functional form, so it goes to a copy that nothing else can see.
      const RefScope scope(op, plain);
      if (!is_copy) plain[0] = plain[0].get<Tensor>().clone();
      Values made;
      call(is_copy ? op_copy::op : op, plain, made);
      link_of(target)->value->set(made[0].get<Tensor>());
      if (is_batched(made[0].get<Tensor>())) link_of(target)->is_batched = true;
    }
    results.emplace_back(target);
  }

  Tensor resized(const Op& op, std::span<const Value> arguments) {
    Values plain(arguments.begin(), arguments.end());
    for (Value& argument : plain) for_tensors(argument, [&](Tensor& t) { t = value_of(t); });
    const Outside outside(*this);
    plain[0] = plain[0].get<Tensor>().clone();
    Values made;
    call(op, plain, made);
    return wrap_value(made[0].get<Tensor>());
  }

  bool removes_views_;
};

}  // namespace
}  // namespace taper::detail

namespace taper::func {

TensorFunction functionalize(TensorFunction function, bool removes_views) {
  return [function = std::move(function), removes_views](const TensorList& inputs) {
    using namespace detail;
    TensorList wrappers;
    TensorList outputs;
    TensorList changed;
    {
      const Active<Functionalization> active(removes_views);
      for (const Tensor& t : inputs) {
        const std::optional<size_t> earlier = position_in(inputs, t);
        wrappers.push_back(earlier && *earlier < wrappers.size() ? wrappers[*earlier]
                                                                 : active->wrap_value(settled(t)));
      }
      for (const Tensor& t : function(wrappers)) outputs.push_back(active->value_of(settled(t)));
      for (const Tensor& t : wrappers)
        changed.push_back(t.defined() && active->link_of(t)->value->is_written() ? active->value_of(t)
                                                                                 : Tensor());
    }
    // An output may be a view of an input's old value, which the copy is about to overwrite.
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!changed[i].defined()) continue;
      for (Tensor& t : outputs) {
        if (t.defined() && storage_of(t) == storage_of(inputs[i])) t = t.clone();
      }
      inputs[i].copy_(changed[i].reshape(sizes_of(inputs[i])));
    }
    return outputs;
  };
}

}  // namespace taper::func
