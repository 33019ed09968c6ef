#include "transforms/transform.h"

#include "graph/graph.h"
#include "op_args.h"
#include "transforms/viewed_value.h"

namespace taper::detail {
namespace {

const Link* wrapper_of(const Tensor& t) {
  return t.defined() ? static_cast<const Link*>(wrapper_link(t).get()) : nullptr;
}

// A storage without memory. Wrappers that are views of one another share one, which counts their writes.
std::shared_ptr<Storage> placeholder_on(Device device) {
  auto storage = std::make_shared<Storage>(Bytes{nullptr, 0, nullptr});
  storage->device = device;
  storage->is_placeholder = true;
  return storage;
}

}  // namespace

void Transform::begin() {
  if (!transform_hooks()) active_transform_hooks.store(&hooks_of_transforms(), std::memory_order_release);
  outer_ = std::exchange(dispatch_state().transform, this);
}

void Transform::end() {
  has_ended_.store(true, std::memory_order_relaxed);
  dispatch_state().transform = outer_;
}

Link* Transform::link_of(const Tensor& t) const {
  if (!t.defined()) return nullptr;
  for (Transformed* link = t.impl_().transformed.get(); link; link = link->next.get()) {
    if (static_cast<Link*>(link)->owner.get() == this) return static_cast<Link*>(link);
  }
  return nullptr;
}

bool Transform::owns_any(std::span<const Value> values) const {
  bool found = false;
  for (const Value& value : values) for_tensors(value, [&](const Tensor& t) { found = found || owns(t); });
  return found;
}

void Transform::pass_on(const Op& op, std::span<const Value> arguments, Values& results) const {
  const Outside outside(*this);
  call(op, arguments, results);
}

void Transform::decompose(const Op& op, std::span<const Value> arguments, Values& results) {
  const RefScope scope(op, arguments);
  call_ref(op, arguments, results);
}

Tensor Transform::make_wrapper(const Tensor& inner, int64_t first_dim, const Tensor& viewed,
                               bool hides_memory) {
  Geometry geometry(inner);
  for (int64_t d = 0; d < first_dim; ++d) geometry.erase(0);
  Tensor wrapper = make_view(geometry);
  TensorImpl& impl = wrapper.impl_();
  const bool is_on_meta = is_meta(inner) && inner.impl_().symbol == kNoSymbol;
  if (viewed.defined())
    impl.storage = viewed.impl_().storage;
  else if (!is_on_meta && (hides_memory || is_meta(inner)))
    impl.storage = placeholder_on(home_of(inner));
  impl.dynamic_dims = inner.impl_().dynamic_dims >> first_dim;
  auto link = std::make_shared<Link>();
  link->inner = inner;
  link->is_wrapper = true;
  link->is_batched = first_dim > 0 || is_batched(inner);
  link->owner = shared_from_this();
  impl.transformed = std::move(link);
  return wrapper;
}

RefScope::RefScope(const Op& op, std::span<const Value> arguments) {
  if (op.has(Tag::random)) {
    for (Transform* t = dispatch_state().transform; t; t = t->outer()) {
      if (t->draws_for_each()) transforms_.push_back(t);
    }
  }
  for (const Value& argument : arguments) {
    for_tensors(argument, [&](const Tensor& t) {
      for (const Link* link = wrapper_of(t); link && link->is_batched; link = wrapper_of(link->inner)) {
        if (std::ranges::count(transforms_, link->owner.get()) == 0) transforms_.push_back(link->owner.get());
      }
    });
  }
  for (Transform* transform : transforms_) ++transform->open_refs;
}

RefScope::~RefScope() {
  for (Transform* transform : transforms_) --transform->open_refs;
}

Tensor settled(const Tensor& t) {
  const Link* link = wrapper_of(t);
  return link && link->owner->has_ended() ? settled(link->owner->after_end(*link)) : t;
}

Tensor unwrapped(const Tensor& t, bool recurse) {
  const Link* link = wrapper_of(t);
  if (!link) return t;
  const Scoped outside(dispatch_state().transform,
                       link->owner->has_ended() ? dispatch_state().transform : link->owner->outer());
  const Tensor inner = link->value ? link->value->get() : link->inner;
  return recurse ? unwrapped(inner, true) : inner;
}

void become_wrapper(const Tensor& t, const Tensor& other) {
  become(t, other);
  t.impl_().dynamic_dims = other.impl_().dynamic_dims;
  std::shared_ptr<Transformed>* link = &t.impl_().transformed;
  while (!(*link)->is_wrapper) link = &(*link)->next;
  *link = wrapper_link(other);
}

TensorList flatten_results(std::span<const Value> results) {
  TensorList tensors;
  for (const Value& result : results) {
    if (result.is<TensorList>())
      tensors.insert(tensors.end(), result.get<TensorList>().begin(), result.get<TensorList>().end());
    else
      tensors.push_back(result.as<Tensor>());
  }
  return tensors;
}

Tensor zeros_for(const Tensor& like) {
  return zeros(sizes_of(like), like.dtype(), std::nullopt, like.device());
}

bool writes_arguments(const Op& op) { return std::ranges::any_of(op.parameters, &Parameter::written); }

bool is_composite_view(const Op& op) {
  const bool may_alias = (op.parameters[0].aliased && !op.parameters[0].written) || op.has(Tag::may_alias);
  return may_alias && op.rules->has_ref && !op.rules->has_kernel && !op.has_gradient() &&
         !op.has(Tag::no_gradient);
}

bool is_contiguous_already(const Op& op, std::span<const Value> arguments) {
  return &op == &op_contiguous::op &&
         arguments[0].get<Tensor>().is_contiguous(arguments[1].get<MemoryFormat>());
}

bool is_view_of(const Op& op, const Tensor& result, const Tensor& source) {
  if (op.rules->view || &op == &op_detach::op) return true;
  if (!op.parameters[0].aliased && !op.has(Tag::may_alias)) return false;
  if (!is_meta(result) && !is_meta(source)) return storage_of(result) == storage_of(source);
  if (&op != &op_reshape::op) return op.returns == Returns::tensors;
  if (source.is_contiguous()) return true;
  try {
    Values ignored;
    call_meta(op_view::op, Values{example_of(source), result.shape()}, ignored);
    return true;
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    return false;
  }
}

const Op* view_op_of(const Op& op) {
  if (&op == &op_detach_::op) return &op_detach::op;
  if (&op == &op_transpose_::op) return &op_transpose_int::op;
  if (!op.has(Tag::changes_shape)) return nullptr;
  std::string name(op.name);
  name.erase(std::min(name.find('.'), name.size()) - 1, 1);
  const Op* view = find_op(name);
  return view && view->parameters[0].aliased ? view : nullptr;
}

// Where the functional operator is only a ref, that ref may well call the in-place operator.
bool runs_as_functional(const Op& op) {
  return op.functional &&
         (!op.rules->has_ref || op.functional->rules->has_kernel || op.functional->has_gradient());
}

void count_writes(const Op& op, std::span<const Value> arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!op.parameters[i].written) continue;
    for_tensors(arguments[i], [](const Tensor& t) {
      if (!is_meta(t) && storage_of(t)->is_placeholder) ++storage_of(t)->writes;
    });
  }
}

void for_ops(std::string_view names, FunctionRef<void(const Op&)> body) {
  while (!names.empty()) {
    const std::string_view name = names.substr(0, names.find(' '));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    const Op* op = find_op(name);
    check(op || is_selective(), "a transform has a rule for {}, which is no operator", name);
    if (op) body(*op);
  }
}

}  // namespace taper::detail
