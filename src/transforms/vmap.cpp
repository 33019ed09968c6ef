#include "transforms/vmap.h"

#include "autograd/tape.h"
#include "graph/graph.h"
#include "op_args.h"
#include "transforms/batch_rules.h"

namespace taper::detail {
namespace {

using func::Randomness;

bool is_temporary_in_ref(const Op& op) {
  return &op == &op_clone::op || &op == &op_empty_like::op || &op == &op_new_empty::op ||
         &op == &op_empty_memory_format::op || &op == &op_empty_strided::op;
}

void check_is_batched(const Vmap& vmap, const Tensor& target) {
  check(vmap.owns(target),
        "under vmap, values that differ between the examples cannot be written to a tensor that all examples "
        "share. Use the out-of-place operator, or make the tensor from an example, as with x.new_zeros(). "
        "For a "
        "batch norm's running statistics, call eval() or func.replace_all_batch_norm_modules_()");
  check(is_meta(target) || !storage_of(target)->read_only,
        "under vmap, an earlier view() of this tensor had to copy it, so neither can be written. Call "
        "contiguous() before view()");
}

// A rule's error speaks of the whole batch. If one example is wrong too, this raises the error for that.
void check_example(const Op& op, std::span<const Value> arguments) {
  const bool needs_data = op.has(Tag::data_dependent | Tag::picks) || &op == &op__to_copy::op;
  if (needs_data || !op.rules->has_kernel) return;
  Values ignored;
  call_meta(op, examples_of(arguments), ignored);
}

}  // namespace

Tensor Vmap::wrap_batch(const Tensor& batch, const Tensor& viewed) {
  return batch.defined() ? make_wrapper(batch, 1, viewed, true) : batch;
}

Tensor Vmap::add_batch_dim(const Tensor& t, int64_t dim) {
  check(t.size(dim) == size_.example_(), "dimension {} of shape {} is not the batch of {}", dim, t.shape(),
        size_.example_());
  const Outside outside(*this);
  return wrap_batch(wrap_dim(dim, t.dim()) == 0 ? settled(t) : t.movedim(dim, 0));
}

Tensor Vmap::remove_batch_dim(const Tensor& t, int64_t dim) const {
  const Outside outside(*this);
  const Tensor batch = batch_of(t);
  return wrap_dim(dim, batch.dim()) == 0 ? batch : batch.movedim(0, dim);
}

Tensor Vmap::inner_of(const Tensor& t) const {
  const Link* link = link_of(t);
  return link ? link->inner : t;
}

Tensor Vmap::batch_of(const Tensor& t) const {
  if (const Link* link = link_of(t)) return link->inner;
  return t.defined() ? t.expand(SizeList{size_} + SizeList::filled(t.dim(), -1)) : t;
}

Tensor Vmap::aligned(const Tensor& t, int64_t rank) const {
  const Link* link = link_of(t);
  if (!link) return t;
  Tensor batch = link->inner;
  while (batch.dim() <= rank) batch = batch.unsqueeze(1);
  return batch;
}

Tensor Vmap::after_end(const Link& /*wrapper*/) const {
  fail(
      "a tensor from inside vmap is used after vmap has returned. It has a value for each example, so return "
      "it from the mapped function");
}

void Vmap::handle(const Op& op, std::span<const Value> arguments, Values& results) {
  const bool has_batch = owns_any(arguments);
  if (op.has(Tag::random) && (has_batch || randomness_ != Randomness::same))
    return draw(op, arguments, results);
  if (!has_batch) {
    if (open_refs > 0 && is_temporary_in_ref(op)) return make_temporary(op, arguments, results);
    return pass_on(op, arguments, results);
  }
  if (op.returns == Returns::scalar) return read_number(op, arguments, results);
  if (writes_arguments(op)) return write(op, arguments, results);
  if (is_contiguous_already(op, arguments)) return results.push_back(arguments[0]);
  if (&op == &op_view::op && !arguments[0].get<Tensor>().is_contiguous())
    return results.push_back(view_or_copy(arguments));
  if (try_rule(op, arguments, results)) return;
  // An outer tape must see an operator that has a gradient rule, unless the ref's gradient is the same.
  if (op.rules->has_ref && (!op.has_gradient() || has_equivalent_ref(op)))
    return run_ref(op, arguments, results);
  check(!op.has(Tag::data_dependent) || op.has(Tag::effect) || op.custom,
        "the result's shape depends on the data, so it could differ between the examples of vmap. Keep the "
        "shape fixed, as with where() or masked_fill()");
  loop(op, arguments, results);
}

void Vmap::read_number(const Op& op, std::span<const Value> arguments, Values& results) {
  if (&op == &op_all_within::op) {  // This check of arguments holds only if it does for all examples.
    Values whole(arguments.begin(), arguments.end());
    whole[0] = inner_of(whole[0].get<Tensor>());
    return pass_on(op, whole, results);
  }
  check(!op.has(Tag::data_dependent),
        "under vmap a tensor has a value for each example, so it cannot become one number, or decide an `if` "
        "or "
        "a `while`. For data-dependent control flow, use where()");
  if (op.rules->has_ref) return decompose(op, arguments, results);
  const auto& t = arguments[0].get<Tensor>();
  if (&op == &op_sym_numel::op) return results.push_back(numel_of(t));
  if (&op != &op_sym_size_int::op) return call_meta(op, examples_of(arguments), results);
  t.size(arguments[1].as<int64_t>());  // Raises the error for a bad dimension.
  pass_on(op, Values{inner_of(t), wrap_dim(arguments[1].as<int64_t>(), t.dim()) + 1}, results);
}

void Vmap::draw(const Op& op, std::span<const Value> arguments, Values& results) {
  // The ref may draw nothing, as dropout does in eval mode.
  if (!op.rules->has_kernel && !op.has_gradient()) return run_ref(op, arguments, results);
  check(randomness_ != Randomness::error,
        "it draws random numbers under vmap. Pass randomness='different' to draw for each example, or 'same' "
        "to "
        "draw once for all");
  if (op.parameters[0].written) {
    const auto& target = arguments[0].get<Tensor>();
    check_is_batched(*this, target);
    const Outside outside(*this);
    const Tensor batch = inner_of(target);
    Values inner(arguments.begin(), arguments.end());
    const RefScope scope(op, inner);
    if (randomness_ == Randomness::different)
      inner[0] = batch;
    else
      inner[0] = empty(sizes_of(batch).slice(1, batch.dim()), batch.dtype(), std::nullopt, batch.device());
    Values drawn;
    call(op, inner, drawn);
    if (randomness_ == Randomness::same) batch.copy_(drawn[0].get<Tensor>());
    count_writes(op, arguments);
    return results.push_back(arguments[0]);
  }
  check(randomness_ == Randomness::different,
        "its parameters differ between the examples of vmap, so one draw cannot serve all. Pass "
        "randomness='different'");
  if (!try_rule(op, arguments, results)) loop(op, arguments, results);
}

void Vmap::write(const Op& op, std::span<const Value> arguments, Values& results) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (op.parameters[i].written)
      for_tensors(arguments[i], [&](const Tensor& t) { check_is_batched(*this, t); });
  }
  if (op.has(Tag::changes_shape) || &op == &op_detach_::op) {
    const auto& target = arguments[0].get<Tensor>();
    if (const Op* view_op = view_op_of(op)) {
      Values view;
      call(*view_op, arguments, view);
      become_wrapper(target, view[0].get<Tensor>());
    } else {
      const bool keeps_shape = arguments[1].is<Tensor>()
                                   ? arguments[1].get<Tensor>().shape() == target.shape()
                                   : examples(arguments[1].get<SizeList>()) == target.shape();
      check(keeps_shape, "an example of vmap cannot be resized. Use reshape, or make a new tensor");
    }
    return results.push_back(arguments[0]);
  }
  if (try_rule(op, arguments, results)) return count_writes(op, arguments);
  if (runs_as_functional(op)) return call_overwriting(op, arguments, results);
  if (op.rules->has_ref) return decompose(op, arguments, results);
  loop(op, arguments, results);
  count_writes(op, arguments);
}

void Vmap::make_temporary(const Op& op, std::span<const Value> arguments, Values& results) {
  if (&op == &op_clone::op || &op == &op_empty_like::op) {
    try_rule(op, arguments, results);
    return;
  }
  const Outside outside(*this);
  Values made;
  call(op, arguments, made);
  const auto& example = made[0].get<Tensor>();
  results.emplace_back(wrap_batch(in_memory_order(batch_of(example), order_of(example),
                                                  [](const Tensor& t) { return t.new_empty(sizes_of(t)); })));
}

bool Vmap::try_rule(const Op& op, std::span<const Value> arguments, Values& results) {
  const BatchRule* rule = find_batch_rule(op);
  if (!rule) return false;
  const Outside outside(*this);
  Batches batches;
  try {
    batches = (*rule)({*this, op, arguments});
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    check_example(op, arguments);
    throw;
  }
  if (batches) append_results(op, arguments, *batches, results);
  return batches.has_value();
}

void Vmap::append_results(const Op& op, std::span<const Value> arguments, const TensorList& batches,
                          Values& results) {
  if (op.parameters[0].written && op.returns == Returns::tensor) return results.push_back(arguments[0]);
  const Tensor source = arguments[0].is<Tensor>() ? arguments[0].get<Tensor>() : Tensor();
  TensorList wrappers;
  for (const Tensor& batch : batches) {
    const bool is_view = batch.defined() && owns(source) && is_view_of(op, batch, inner_of(source));
    wrappers.push_back(wrap_batch(batch, is_view ? source : Tensor()));
  }
  if (op.returns == Returns::tensors)
    results.emplace_back(std::move(wrappers));
  else
    results.insert(results.end(), wrappers.begin(), wrappers.end());
}

// A rule may leave the examples interleaved in memory, where a call for one example gives a contiguous
// result. The user's view() must still work, so it may copy. Writes are then refused, as they could tell the
// two apart.
Tensor Vmap::view_or_copy(std::span<const Value> arguments) {
  Values results;
  try_rule(op_reshape::op, arguments, results);
  const auto& source = arguments[0].get<Tensor>();
  const auto& result = results[0].get<Tensor>();
  if (open_refs == 0 && storage_of(result) != storage_of(source)) {
    storage_of(source)->read_only = true;
    storage_of(result)->read_only = true;
  }
  return result;
}

void Vmap::run_ref(const Op& op, std::span<const Value> arguments, Values& results) {
  const size_t first = results.size();
  decompose(op, arguments, results);
  if (!op.has(Tag::no_gradient) || writes_arguments(op)) return;
  for (Value& result : std::span(results).subspan(first))
    for_tensors(result, [](Tensor& t) { t = is_differentiable(t) ? t.detach() : t; });
}

// The last resort: a call for each example.
void Vmap::loop(const Op& op, std::span<const Value> arguments, Values& results) {
  check(size_.id_() == kNoSymbol,
        "under vmap it needs a call for each example, so the batch size cannot vary");
  const Outside outside(*this);
  if (size_.value() == 0) {
    Values shapes;
    call_meta(op, examples_of(arguments), shapes);
    TensorList batches = flatten_results(shapes);
    for (Tensor& t : batches)
      t = t.defined() ? empty(Shape{0} + t.shape(), t.dtype(), std::nullopt, device_of(arguments)) : t;
    return append_results(op, arguments, batches, results);
  }
  Values example(arguments.begin(), arguments.end());
  std::vector<std::pair<Tensor*, TensorList>> slices;
  for (Value& argument : example) {
    for_tensors(argument, [&](Tensor& t) {
      if (owns(t)) slices.emplace_back(&t, inner_of(t).unbind(0));
    });
  }
  std::vector<TensorList> columns;
  for (int64_t i = 0; i < size_.value(); ++i) {
    for (const auto& [place, all] : slices) *place = all[i];
    Values made;
    call(op, example, made);
    const TensorList tensors = flatten_results(made);
    check(i == 0 || tensors.size() == columns.size(),
          "the examples of vmap give different numbers of results");
    columns.resize(tensors.size());
    for (size_t j = 0; j < tensors.size(); ++j) columns[j].push_back(tensors[j]);
  }
  TensorList batches;
  for (const TensorList& column : columns) batches.push_back(column[0].defined() ? stack(column) : Tensor());
  append_results(op, arguments, batches, results);
}

int64_t batch_size_of(const TensorList& inputs, const std::vector<std::optional<int64_t>>& in_dims) {
  check(in_dims.empty() || in_dims.size() == inputs.size(), "vmap: there are {} in_dims for {} inputs",
        in_dims.size(), inputs.size());
  Shape sizes;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::optional<int64_t> dim = in_dims.empty() ? 0 : in_dims[i];
    if (!dim) continue;
    const int64_t rank = inputs[i].dim();
    check(*dim >= -rank && *dim < rank, "vmap: an input of shape {} has no dimension {} to map over",
          inputs[i].shape(), *dim);
    sizes.push_back(inputs[i].size(*dim));
  }
  check(!sizes.empty(), "vmap: there must be a tensor to map over, but no input has an in_dim");
  check(std::ranges::count(sizes, sizes[0]) == sizes.size(),
        "vmap: the dimensions to map over must have the same size, but theirs are {}", sizes);
  return sizes[0];
}

}  // namespace taper::detail
