#include "transforms/viewed_value.h"

#include <taper/ops.h>

#include "autograd/tape.h"
#include "op_args.h"

namespace taper::detail {
namespace {

// as_strided() addresses the memory of `source`, but `whole` may have another layout. So the elements of
// `whole` are first put where those of `source` lie.
Tensor as_strided_like(const Tensor& whole, const Tensor& source, const Tensor& view) {
  const auto end = [](const Tensor& t) { return t.storage_offset() + extent(t.shape(), t.strides()); };
  const int64_t first = std::min(source.storage_offset(), view.storage_offset());
  const int64_t length = std::max(end(source), end(view)) - first;
  const auto positions = [&](const Tensor& t) {
    return arange(length, DType::int64, std::nullopt, whole.device())
        .as_strided(t.shape(), t.strides(), t.storage_offset() - first);
  };
  return whole.new_zeros({length}).index_put({positions(source)}, whole).index({positions(view)});
}

}  // namespace

ViewedValue::ViewedValue(const Tensor& tensor, Tensor value)
    : like_(outline(tensor)), value_(std::move(value)), writes_(std::make_shared<uint64_t>(0)) {}

ViewedValue::ViewedValue(const Tensor& view, std::shared_ptr<ViewedValue> source, const Op& op,
                         std::span<const Value> arguments)
    : like_(outline(view)),
      writes_(source->writes_),
      source_(std::move(source)),
      op_(&op),
      arguments_(arguments.begin(), arguments.end()) {
  arguments_[0] = Value();
}

const Tensor& ViewedValue::get() {
  if (!source_ || writes_at_value_ == *writes_) return value_;
  const Tensor& whole = source_->get();
  const DispatchGuard as_then(dispatch_state().with_grad(records_gradients_));
  value_ = whole.defined() ? take_view(whole) : Tensor();
  writes_at_value_ = *writes_;
  return value_;
}

void ViewedValue::set(Tensor value) {
  if (!source_) {
    value_ = std::move(value);
    ++*writes_;
    return;
  }
  const Tensor whole = source_->get().defined() ? source_->get() : source_->zeros();
  source_->set(put_back(whole, value.defined() ? value : zeros()));
}

// The value need not have the tensor's strides, so this avoids every operator that depends on them.
Tensor ViewedValue::take_view(const Tensor& whole) const {
  if (op_ == &op_as_strided::op) return as_strided_like(whole, source_->like_, like_);
  Values arguments = arguments_;
  arguments[0] = op_->has(Tag::reads_strides) ? whole.clone(MemoryFormat::contiguous_format) : whole;
  Values results;
  call(op_ == &op_view::op ? op_reshape::op : *op_, arguments, results);
  return results[0].get<Tensor>();
}

Tensor ViewedValue::put_back(const Tensor& whole, const Tensor& part) const {
  if (op_ == &op_detach::op) return part;
  if (op_ == &op_view_as_complex::op) return view_as_real(part);
  if (op_ == &op_view_dtype::op) return part.contiguous().view(whole.dtype());
  if (!op_->rules->inverse) {
    const Tensor positions = arange(numel_of(whole), DType::int64, std::nullopt, whole.device());
    const SizeList sizes = sizes_of(whole);
    return whole.flatten().index_put({take_view(positions.view(sizes))}, part).view(sizes);
  }
  Values arguments = arguments_;
  arguments[0] = whole;
  Tensor updated;
  op_->unbox(arguments.data(), [&](const AnyArgs& args) { updated = op_->rules->inverse(args, part); });
  return updated;
}

Tensor ViewedValue::zeros() const {
  return taper::zeros(sizes_of(like_), like_.dtype(), std::nullopt, home_of(like_));
}

}  // namespace taper::detail
