// Shares memory between tensors and the arrays of other libraries, through NumPy's C API and DLPack.
#include <nanobind/ndarray.h>

#include "base/dtype_names.h"
#include "bindings.h"
#include "core/dispatch/transform_hooks.h"

// NumPy arrays go through NumPy's C API, because an exchange by DLPack takes about as long as a small model
// runs.
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>
#undef import_array

namespace taper::python {
namespace {

nb::dlpack::dtype dlpack_type(DType t) {
  using enum nb::dlpack::dtype_code;
  nb::dlpack::dtype_code code = UInt;
  if (t >= DType::int8 && t <= DType::int64) code = Int;
  if (is_floating_point(t)) code = Float;
  if (is_complex(t)) code = Complex;
  if (t == DType::bfloat16) code = Bfloat;
  if (t == DType::bool_) code = Bool;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * itemsize(t)), 1};
}

// Asks NumPy for the type number of each dtype. The numbers of the integer types differ between platforms.
std::array<int, kDTypeCount> read_numpy_types() {
  std::array<int, kDTypeCount> types{};
  types.fill(NPY_NOTYPE);
  for (const DTypeNames& names : kDTypeNames) {
    if (names.numpy.empty()) continue;
    PyArray_Descr* descriptor = nullptr;
    if (PyArray_DescrConverter(to_str(names.numpy).ptr(), &descriptor) == NPY_FAIL) throw nb::python_error();
    types[static_cast<size_t>(names.dtype)] = descriptor->type_num;
    Py_DECREF(descriptor);
  }
  return types;
}

// Returns NumPy's type number for a dtype, or NPY_NOTYPE. load_numpy() must have been called.
int numpy_type(DType t) {
  static const std::array<int, kDTypeCount> types = read_numpy_types();
  return types[static_cast<size_t>(t)];
}

template <class Matches>
std::optional<DType> find_dtype(Matches matches) {
  for (int type = 0; type < kDTypeCount; ++type) {
    if (matches(static_cast<DType>(type))) return static_cast<DType>(type);
  }
  return std::nullopt;
}

// Returns a tensor over foreign memory, which `owner` keeps alive. The tensor is undefined if a stride is
// negative or the address is not aligned.
Tensor share(const void* data, Spec spec, std::shared_ptr<void> owner, bool read_only) {
  for (int64_t d = 0; d < spec.shape.size(); ++d) {
    if (spec.strides[d] < 0 && spec.shape[d] > 1 && product(spec.shape) > 0) return {};
    spec.strides[d] = std::abs(spec.strides[d]);
  }
  const int64_t bytes = extent(spec.shape, spec.strides) * itemsize(spec.dtype);
  auto storage =
      storage_over({static_cast<std::byte*>(const_cast<void*>(data)), bytes, std::move(owner)}, spec.dtype);
  storage->read_only = read_only;
  return storage->external || bytes == 0 ? make_tensor(std::move(storage), spec) : Tensor();
}

template <class Array>
Tensor share_dlpack(const Array& array, bool read_only) {
  check(array.device_type() == nb::device::cpu::value || array.device_type() == nb::device::cuda_host::value,
        "the array is not in CPU memory. Move it there first");
  const std::optional<DType> dtype = find_dtype([&](DType t) { return dlpack_type(t) == array.dtype(); });
  if (!dtype)
    fail_type("the array's dtype (DLPack code {}, {} bits) is not supported", array.dtype().code,
              array.dtype().bits);
  Spec spec{{}, *dtype};
  for (size_t d = 0; d < array.ndim(); ++d) {
    spec.shape.push_back(static_cast<int64_t>(array.shape(d)));
    spec.strides.push_back(array.stride(d));
  }
  return share(array.data(), std::move(spec), std::make_shared<Array>(array), read_only);
}

void load_numpy() {
  if (PyArray_ImportNumPyAPI() != 0) throw nb::python_error();
}

// Shares a NumPy array. The tensor is undefined if the array's dtype, byte order or strides do not fit a
// tensor.
Tensor share_numpy(nb::handle object) {
  load_numpy();
  if (!PyArray_CheckExact(object.ptr())) return {};
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  const int64_t size = PyArray_ITEMSIZE(array);
  const std::optional<DType> dtype =
      find_dtype([&](DType t) { return numpy_type(t) == PyArray_TYPE(array); });
  if (!dtype || !PyArray_ISNOTSWAPPED(array)) return {};
  Spec spec{{}, *dtype};
  for (int d = 0; d < PyArray_NDIM(array); ++d) {
    if (PyArray_STRIDE(array, d) % size != 0) return {};
    spec.shape.push_back(PyArray_DIM(array, d));
    spec.strides.push_back(PyArray_STRIDE(array, d) / size);
  }

  return share(PyArray_DATA(array), std::move(spec), hold(object), !PyArray_ISWRITEABLE(array));
}

// Shares an array by the fastest way that works. The tensor is undefined if no way does.
Tensor try_share(nb::handle object) {
  if (is_ndarray(object)) {
    Tensor shared = share_numpy(object);
    if (shared.defined()) return shared;
  }
  if (nb::ndarray<> array; nb::try_cast(object, array, false)) return share_dlpack(array, false);
  if (nb::ndarray<nb::ro> array; nb::try_cast(object, array, false)) return share_dlpack(array, true);
  return {};
}

// Has the array's own library make an aligned copy in native byte order, and shares that copy. A PyTorch
// tensor can need a copy too, if it lies at an unaligned offset in a mapped file.
Tensor plain_copy(nb::handle object) {
  if (nb::hasattr(object, "__array_interface__")) {
    const nb::object dtype = object.attr("dtype");
    Tensor copy = try_share(nb::module_::import_("numpy").attr("array")(
        object, nb::arg("dtype") = dtype.attr("newbyteorder")("="), nb::arg("order") = "C"));
    if (!copy.defined()) fail_type("arrays of dtype {} are not supported", nb::str(dtype).c_str());
    return copy;
  }
  Tensor copy = nb::hasattr(object, "clone") ? try_share(object.attr("clone")()) : Tensor();
  if (!copy.defined())
    fail_type("this {} is not a NumPy array, and does not share aligned memory through DLPack",
              class_of(object));
  return copy;
}

// PyTorch conjugates and negates lazily, by flags that DLPack does not carry.
bool has_lazy_flags(nb::handle object) {
  if (is_ndarray(object) || !nb::hasattr(object, "resolve_conj")) return false;
  return nb::bool_(object.attr("is_conj")()) || nb::bool_(object.attr("is_neg")());
}

// Marks a storage as shared with another library for as long as this object lives. That library can write to
// the memory without changing the storage's version, so a program cannot trust what it has derived from the
// values.
struct ExportedStorage {
  explicit ExportedStorage(const Tensor& t) : storage(t.impl_().storage) { storage->lend(); }
  ExportedStorage(const ExportedStorage&) = delete;
  ExportedStorage& operator=(const ExportedStorage&) = delete;
  ~ExportedStorage() { storage->end_loan(); }
  std::shared_ptr<Storage> storage;
};

// Checks that the tensor can be shared. Returns a capsule that keeps the storage alive and marked as shared.
nb::capsule export_storage(const Tensor& t) {
  const EagerScope eagerly;
  check(!is_meta(t), "a meta tensor has no data");
  require_cpu(t);
  check(!dispatch_state().grad_enabled || !is_tracked(t),
        "a tensor that requires grad cannot be shared with another library. Call detach() first");
  return {new ExportedStorage(t),
          [](void* exported) noexcept { delete static_cast<ExportedStorage*>(exported); }};
}

// For a tensor inside a function transform.
Tensor elements_to_share(const Tensor& wrapper) {
  const EagerScope eagerly;
  return bare(with_elements(wrapper));
}

}  // namespace

// The type is compared by name, so that a script that uses no arrays never imports NumPy.
bool is_ndarray(nb::handle object) {
  return std::strcmp(Py_TYPE(object.ptr())->tp_name, "numpy.ndarray") == 0;
}

Tensor import_array(nb::handle object, bool may_copy) {
  if (const Tensor* own = tensor_in(object)) return own->detach();
  if (has_lazy_flags(object)) {
    check(may_copy,
          "PyTorch has marked the tensor as conjugated or negated, so its memory does not hold its values. "
          "Call resolve_conj() and resolve_neg() on it first");
    Tensor copy = import_array(object.attr("resolve_conj")().attr("resolve_neg")(), true);
    storage_of(copy)->read_only = true;  // A write would not reach the caller's tensor.
    return copy;
  }
  if (Tensor shared = try_share(object); shared.defined()) return shared;
  Tensor copy = plain_copy(object);
  check(may_copy,
        "the array's memory cannot be shared, because of negative strides, its byte order or its alignment. "
        "Pass a copy");
  storage_of(copy)->read_only = true;  // A write would not reach the caller's array.
  return copy;
}

nb::object export_numpy(const Tensor& tensor) {
  if (is_wrapper(tensor) && !is_tracked(tensor)) return export_numpy(elements_to_share(tensor));
  if (tensor.dtype() == DType::bfloat16) fail_type("NumPy has no bfloat16. Call .float() first");
  nb::capsule owner = export_storage(tensor);
  load_numpy();
  Shape strides = tensor.strides();
  for (int64_t& stride : strides) stride *= itemsize(tensor.dtype());
  const nb::object array = nb::steal(PyArray_New(
      &PyArray_Type, static_cast<int>(tensor.dim()), tensor.shape().data(), numpy_type(tensor.dtype()),
      strides.data(), pointer(tensor), 0, storage_of(tensor)->read_only ? 0 : NPY_ARRAY_WRITEABLE, nullptr));
  if (!array.is_valid() ||
      PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()), owner.release().ptr()) != 0)
    throw nb::python_error();
  return array;
}

nb::object export_dlpack(const Tensor& t) {
  if (is_wrapper(t) && !is_tracked(t)) return export_dlpack(elements_to_share(t));
  const nb::capsule owner = export_storage(t);
  const std::vector<size_t> shape(t.shape().begin(), t.shape().end());
  const auto make = [&]<class... Access>() {
    return nb::cast(nb::ndarray<nb::array_api, Access...>(pointer(t), shape.size(), shape.data(), owner,
                                                          t.strides().data(), dlpack_type(t.dtype()),
                                                          nb::device::cpu::value));
  };
  return storage_of(t)->read_only ? make.template operator()<nb::ro>() : make.template operator()<>();
}

}  // namespace taper::python
