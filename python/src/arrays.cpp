// Sharing memory with NumPy and DLPack.
#include <nanobind/ndarray.h>

#include "bindings.h"

namespace taper::python {
namespace {

nb::dlpack::dtype dlpack_type(DType t) {
  using enum nb::dlpack::dtype_code;
  const nb::dlpack::dtype_code code = t == DType::bool_                       ? Bool
                                      : t == DType::bfloat16                  ? Bfloat
                                      : is_complex(t)                         ? Complex
                                      : is_floating_point(t)                  ? Float
                                      : t >= DType::int8 && t <= DType::int64 ? Int
                                                                              : UInt;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * itemsize(t)), 1};
}

// Undefined if the strides are negative or the address is not aligned.
template <class Array>
Tensor share(const Array& array, bool read_only) {
  check(array.device_type() == nb::device::cpu::value || array.device_type() == nb::device::cuda_host::value,
        "the array is not in CPU memory. Move it there first");
  Spec spec;
  int type = 0;
  while (type < kDTypeCount && dlpack_type(static_cast<DType>(type)) != array.dtype()) ++type;
  if (type == kDTypeCount)
    fail_type("the array's dtype (DLPack code {}, {} bits) is not supported", array.dtype().code,
              array.dtype().bits);
  spec.dtype = static_cast<DType>(type);
  for (size_t d = 0; d < array.ndim(); ++d) {
    const bool matters = array.shape(d) > 1 && array.size() > 0;
    if (array.stride(d) < 0 && matters) return {};
    spec.shape.push_back(static_cast<int64_t>(array.shape(d)));
    spec.strides.push_back(std::abs(array.stride(d)));
  }
  const int64_t bytes = extent(spec.shape, spec.strides) * itemsize(spec.dtype);
  auto storage =
      storage_over({static_cast<std::byte*>(const_cast<void*>(static_cast<const void*>(array.data()))), bytes,
                    std::make_shared<Array>(array)},
                   spec.dtype);
  storage->read_only = read_only;
  return storage->external || bytes == 0 ? make_tensor(std::move(storage), spec) : Tensor();
}

Tensor try_share(nb::handle object) {
  if (nb::ndarray<> array; nb::try_cast(object, array, false)) return share(array, false);
  if (nb::ndarray<nb::ro> array; nb::try_cast(object, array, false)) return share(array, true);
  return {};
}

// While another library holds the memory, a program cannot know when it is written.
struct Loan {
  explicit Loan(const Tensor& t) : storage(t.impl_().storage) { storage->lend(); }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() { storage->end_loan(); }
  std::shared_ptr<Storage> storage;
};

template <class Framework>
nb::object lend(const Tensor& t) {
  check(!is_meta(t), "a meta tensor has no data");
  const nb::capsule owner(new Loan(t), [](void* loan) noexcept { delete static_cast<Loan*>(loan); });
  const std::vector<size_t> shape(t.shape().begin(), t.shape().end());
  const auto make = [&]<class... Access>() {
    return nb::cast(nb::ndarray<Framework, Access...>(pointer(t), shape.size(), shape.data(), owner,
                                                      t.strides().data(), dlpack_type(t.dtype()),
                                                      nb::device::cpu::value));
  };
  return storage_of(t)->read_only ? make.template operator()<nb::ro>() : make.template operator()<>();
}

}  // namespace

Tensor import_array(nb::handle object, bool may_copy) {
  if (const Tensor* own = tensor_in(object)) return own->alias();
  if (Tensor shared = try_share(object); shared.defined()) return shared;
  if (!nb::hasattr(object, "__array_interface__"))
    fail_type("this {} is not a NumPy array, and does not share its memory through DLPack", class_of(object));
  const nb::object dtype = object.attr("dtype");
  Tensor copy = try_share(nb::module_::import_("numpy").attr("array")(
      object, nb::arg("dtype") = dtype.attr("newbyteorder")("="), nb::arg("order") = "C"));
  if (!copy.defined()) fail_type("arrays of dtype {} are not supported", nb::str(dtype).c_str());
  check(may_copy,
        "the array's memory cannot be shared, because of negative strides, its byte order or its alignment. "
        "Pass a copy");
  storage_of(copy)->read_only = true;  // A write would not reach the caller's array.
  return copy;
}

nb::object export_numpy(const Tensor& tensor) {
  if (tensor.dtype() == DType::bfloat16) fail_type("NumPy has no bfloat16. Call .float() first");
  return lend<nb::numpy>(tensor);
}

nb::object export_dlpack(const Tensor& tensor) { return lend<nb::array_api>(tensor); }

}  // namespace taper::python
