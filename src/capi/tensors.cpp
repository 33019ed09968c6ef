// Tensors and operators in the C API.
#include "base/cancel.h"
#include "capi/boundary.h"
#include "core/dispatch/bind.h"

using namespace taper;
using namespace taper::detail;
using namespace taper::detail::capi;

namespace {

Tensor wrap_memory(const void* data, taper_dtype dtype, int32_t rank, const int64_t* shape,
                   const int64_t* strides) {
  check(rank >= 0 && rank <= kMaxRank, "the rank must be from 0 to {}, not {}", kMaxRank, rank);

  return from_blob(const_cast<void*>(data), Shape(given(shape, rank, "shape")), to_dtype(dtype),
                   strides ? Shape(strides, strides + rank) : Shape());
}

Value to_value(const taper_argument& argument) {
  const auto& [kind, value, count, name] = argument;
  const auto listed = [&]<class List>(const auto* first, const List&) {
    const std::span items = given(first, argument.count, "value");
    return List(items.data(), items.data() + items.size());
  };
  switch (kind) {
    case TAPER_ARGUMENT_NONE:
      return {};
    case TAPER_ARGUMENT_TENSOR:
      return from_handle(value.tensor);
    case TAPER_ARGUMENT_TENSORS:
      return from_handles(value.tensors, count, "value");
    case TAPER_ARGUMENT_INTEGER:
      return value.integer;
    case TAPER_ARGUMENT_INTEGERS:
      return listed(value.integers, Shape());
    case TAPER_ARGUMENT_NUMBER:
      return value.number;
    case TAPER_ARGUMENT_NUMBERS:
      return listed(value.numbers, Floats());
    case TAPER_ARGUMENT_TEXT:
      return std::string_view(given(value.text, "value"));
    case TAPER_ARGUMENT_BOOL:
      return value.integer != 0;
    case TAPER_ARGUMENT_DTYPE:
      return to_dtype(value.integer);
    default:
      fail_type("{} is not a kind of argument", kind);
  }
}

}  // namespace

taper_status taper_tensor_wrap(void* data, taper_dtype dtype, int32_t rank, const int64_t* shape,
                               const int64_t* strides, taper_tensor** tensor) {
  return guarded([&] {
    taper_tensor*& result = cleared(tensor, "tensor");
    result = to_handle(wrap_memory(data, dtype, rank, shape, strides));
  });
}

taper_status taper_tensor_wrap_const(const void* data, taper_dtype dtype, int32_t rank, const int64_t* shape,
                                     const int64_t* strides, taper_tensor** tensor) {
  const taper_status status = taper_tensor_wrap(const_cast<void*>(data), dtype, rank, shape, strides, tensor);
  if (status == TAPER_OK) storage_of(from_handle(*tensor))->read_only = true;
  return status;
}

// The temporary takes over the handle's reference, and releases it.
void taper_tensor_free(taper_tensor* tensor) { Tensor::adopt_(reinterpret_cast<TensorImpl*>(tensor)); }

taper_dtype taper_tensor_dtype(const taper_tensor* tensor) {
  return tensor ? static_cast<taper_dtype>(from_handle(tensor).dtype()) : TAPER_NO_DTYPE;
}

int32_t taper_tensor_rank(const taper_tensor* tensor) {
  return tensor ? static_cast<int32_t>(from_handle(tensor).dim()) : 0;
}

int64_t taper_tensor_numel(const taper_tensor* tensor) { return tensor ? from_handle(tensor).numel() : 0; }

const int64_t* taper_tensor_shape(const taper_tensor* tensor) {
  return tensor ? from_handle(tensor).shape().begin() : nullptr;
}

const int64_t* taper_tensor_strides(const taper_tensor* tensor) {
  return tensor ? from_handle(tensor).strides().begin() : nullptr;
}

taper_status taper_tensor_data(const taper_tensor* tensor, const void** data) {
  return guarded([&] {
    const void*& result = cleared(data, "data");
    const Tensor t = from_handle(given(tensor, "tensor"));
    check(!is_meta(t), "a meta tensor has no data");
    result = pointer(t);
  });
}

taper_status taper_tensor_read(const taper_tensor* tensor, taper_dtype dtype, void* buffer, int64_t count) {
  return guarded([&] {
    const Tensor t = from_handle(given(tensor, "tensor"));
    check(count == t.numel(), "the tensor of shape {} has {} elements, not {}", t.shape(), t.numel(), count);
    const NoGrad no_grad;
    from_blob(buffer, t.shape(), to_dtype(dtype)).copy_(t);
  });
}

taper_status taper_tensor_copy(taper_tensor* target, const taper_tensor* source) {
  return guarded([&] {
    const Tensor to = from_handle(given(target, "target"));
    const Tensor from = from_handle(given(source, "source"));
    check(to.shape() == from.shape(), "the target has shape {}, but the source {}", to.shape(), from.shape());
    const NoGrad no_grad;
    const Uninterrupted whole;
    to.copy_(from);
  });
}

taper_status taper_call(const char* name, const taper_argument* arguments, size_t argument_count,
                        taper_tensor** results, size_t result_count) {
  return guarded([&] {
    const std::span slots = cleared(results, result_count, "results");
    const Op* op = find_op(given(name, "name"));
    check(op && !op->name.starts_with("taper::"),
          "there is no operator '{}'. `taper ops` lists them, with their overloads", name);
    std::vector<Argument> loose;
    for (const taper_argument& argument : given(arguments, argument_count, "arguments"))
      loose.push_back({argument.name ? argument.name : "", to_value(argument)});
    Values values;
    call(*op, bind_arguments(*op, loose), values);
    const TensorList tensors = as_tensors(values);
    check(tensors.size() == result_count, "{} gave {} results, not {}", name, tensors.size(), result_count);
    std::ranges::transform(tensors, slots.begin(), to_handle);
  });
}
