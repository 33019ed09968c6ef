// Custom autograd functions under vmap.
#include "transforms/custom_functions.h"
#include "transforms/vmap.h"

namespace taper::detail {
namespace {

using Flags = std::vector<bool>;

TensorList wrap_where(Vmap& vmap, TensorList tensors, const Flags& is_batch) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (is_batch[i]) tensors[i] = vmap.wrap_batch(tensors[i]);
  }
  return tensors;
}

TensorList batches_of(const Vmap& vmap, TensorList tensors) {
  const Outside outside(vmap);
  for (Tensor& t : tensors) t = vmap.batch_of(settled(t));
  return tensors;
}

// Replaces the wrappers by what they stand for, and returns which tensors were wrappers.
Flags unwrap_all(const Vmap& vmap, TensorList& tensors) {
  Flags is_batch;
  for (Tensor& t : tensors) {
    is_batch.push_back(vmap.owns(t));
    t = vmap.inner_of(t);
  }
  return is_batch;
}

// A function of batches, each of whose parts is that of `function` under a vmap of its own. All its outputs
// are batches.
CustomFunction mapped(const CustomFunction& function, Size size, func::Randomness randomness,
                      const Flags& is_batch) {
  CustomFunction result = function;
  result.forward = [=, &function](const TensorList& inputs) {
    const Active<Vmap> vmap(size, randomness);
    return batches_of(*vmap, function.forward(wrap_where(*vmap, inputs, is_batch)));
  };
  result.setup = [=, &function](const TensorList& inputs, const TensorList& outputs) {
    const Active<Vmap> vmap(size, randomness);
    CustomFunction::Context context = function.setup(wrap_where(*vmap, inputs, is_batch),
                                                     wrap_where(*vmap, outputs, Flags(outputs.size(), true)));
    unwrap_all(*vmap, context.dirty);
    unwrap_all(*vmap, context.non_differentiable);
    context.backward = [=, backward = context.backward, is_saved_batch = unwrap_all(*vmap, context.saved)](
                           const TensorList& saved, const TensorList& grads) {
      const Active<Vmap> again(size, randomness);
      TensorList found = batches_of(*again, backward(wrap_where(*again, saved, is_saved_batch),
                                                     wrap_where(*again, grads, Flags(grads.size(), true))));
      const Outside outside(*again);
      for (size_t i = 0; i < std::min(found.size(), is_batch.size()); ++i) {
        if (!is_batch[i] && found[i].defined()) found[i] = found[i].sum(0);
      }
      return found;
    };
    const Flags is_kept_batch = unwrap_all(*vmap, context.saved_for_forward);
    if (!context.jvp) return context;
    context.jvp = [=, jvp = context.jvp](const TensorList& saved, const TensorList& tangents) {
      const Active<Vmap> again(size, randomness);
      return batches_of(
          *again, jvp(wrap_where(*again, saved, is_kept_batch), wrap_where(*again, tangents, is_batch)));
    };
    return context;
  };
  return result;
}

TensorList apply_to_each(const CustomFunction& function, int64_t size, const TensorList& inputs,
                         const Flags& is_batch) {
  check(size > 0, "{} runs once for each example of vmap, so the batch cannot be empty", function.name);
  std::vector<TensorList> columns;
  for (int64_t example = 0; example < size; ++example) {
    TensorList given = inputs;
    for (size_t i = 0; i < given.size(); ++i) {
      if (is_batch[i]) given[i] = given[i][example];
    }
    const TensorList outputs = apply_custom(function, given);
    check(example == 0 || outputs.size() == columns.size(),
          "{} returns or saves another number of tensors for each example of vmap", function.name);
    columns.resize(outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) columns[i].push_back(outputs[i]);
  }
  TensorList batches;
  for (const TensorList& column : columns) batches.push_back(column[0].defined() ? stack(column) : Tensor());
  return batches;
}

}  // namespace

TensorList Vmap::apply(const CustomFunction& function, const TensorList& inputs) {
  using Batching = CustomFunction::Batching;
  TensorList inner = inputs;
  const Flags is_batch = unwrap_all(*this, inner);
  const Outside outside(*this);
  const bool may_draw = function.batching == Batching::generated && draws_for_each();
  if (std::ranges::count(is_batch, true) == 0 && !may_draw) return apply_custom(function, inputs);

  TensorList outputs;
  std::vector<std::optional<int64_t>> out_dims;
  if (function.batching == Batching::by_rule) {
    std::tie(outputs, out_dims) = function.vmap(size_.value(), randomness_, is_batch, inner);
  } else if (function.batching == Batching::generated) {
    outputs = apply_custom(mapped(function, size_, randomness_, is_batch), inner);
  } else {
    check(function.batching == Batching::loop,
          "{} cannot run under vmap. Give it setup_context, and either generate_vmap_rule = True or a static "
          "method vmap",
          function.name);
    outputs = apply_to_each(function, size_.value(), inner, is_batch);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    Tensor& t = outputs[i];
    const std::optional<int64_t> dim = out_dims.empty() ? 0 : out_dims[i];
    if (!t.defined() || !dim) continue;
    check(t.dim() > 0 && t.size(*dim) == size_.example_(),
          "the vmap rule of {} returned shape {}, whose dimension {} is not the batch of {}", function.name,
          t.shape(), *dim, size_.example_());
    const std::optional<size_t> input = position_in(inner, t);
    t = input && is_batch[*input] && *dim == 0 ? inputs[*input] : add_batch_dim(t, *dim);
  }
  return outputs;
}

}  // namespace taper::detail
