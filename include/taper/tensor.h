// Tensors, devices and random number generators.
#pragma once

#include <taper/dtype.h>
#include <taper/error.h>
#include <taper/scalar.h>
#include <taper/shape.h>

#include <array>
#include <atomic>
#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

namespace taper {

// How a tensor stores its elements. Taper has only dense, strided tensors.
enum class Layout : uint8_t { strided };

// The order of a tensor's dimensions in memory, with PyTorch's names.
enum class MemoryFormat : uint8_t { contiguous_format, preserve_format, channels_last, channels_last_3d };

// Where a tensor's elements are: on the CPU, on a GPU, or nowhere ("meta", for shapes and dtypes without
// data).
class Device {
 public:
  // The kinds of device.
  enum class Type : uint8_t { cpu, meta, cuda, hip, opencl };

  // Makes the CPU.
  Device() = default;
  // Takes "cpu", "meta", "cuda", "hip" or "opencl". A GPU's name may have an index, as in "cuda:1", and
  // otherwise means the current GPU. Naming a GPU opens its driver, and throws Error if that fails.
  Device(std::string_view name);
  Device(const char* name) : Device(std::string_view(name)) {}
  // Returns the kind of device.
  Type type() const { return static_cast<Type>(code_ % kFake / kMax_); }
  // Returns the number of a GPU among those of its kind.
  int index() const { return code_ % kMax_; }
  // Returns whether this is the meta device.
  bool is_meta() const { return type() == Type::meta; }
  // Returns whether this is a CUDA, HIP or OpenCL device.
  bool is_gpu() const { return type() >= Type::cuda; }
  // Returns whether the device was named under a FakeTensorMode. Its tensors then take no memory, and have no
  // values.
  bool is_fake() const { return code_ >= kFake; }
  // Returns whether both are the same device.
  bool operator==(const Device&) const = default;

  // The members that end in an underscore are for Taper's own use. This is the maximum number of devices of
  // one kind.
  static constexpr int kMax_ = 32;
  static Device named_(Type type, int index, bool is_fake = false) {
    Device device;
    device.code_ = static_cast<uint16_t>((is_fake ? kFake : 0) + static_cast<int>(type) * kMax_ + index);
    return device;
  }
  bool is_gpu_or_fake_() const { return code_ >= static_cast<int>(Type::cuda) * kMax_; }

 private:
  static constexpr int kFake = 256;

  uint16_t code_ = 0;
};

// Returns the device's name, such as "cpu" or "cuda:1".
std::string to_string(Device device);

namespace detail {

struct RandomState;
struct Storage;
struct Tracking;
struct Transformed;
struct Hook;

// The reference-counted object that copies of a Tensor share.
struct TensorImpl {
  ~TensorImpl();
  std::atomic<int32_t> references{1};
  DType dtype{};
  bool wrapped_number = false;  // The tensor stands for a Scalar, and promotes as one.
  bool is_parameter = false;    // Assigning the tensor to a Python module registers a parameter.
  Device home;  // For a tensor with no storage: the device that its data was on, or will be on.
  Symbol symbol = kNoSymbol;
  uint64_t dynamic_dims = 0;  // For a value of a graph: bit d is set if size d varies between calls.
  int64_t offset = 0, numel = 1;
  Shape shape, strides;
  std::shared_ptr<Storage> storage;  // Null on the meta device.
  std::shared_ptr<Tracking> tracking;
  std::shared_ptr<Transformed> transformed;  // What function transforms, such as vmap, know of the tensor.
  TensorImpl* base = nullptr;  // For a view that autograd may have to follow: its base. It holds a reference.
  void* wrapper = nullptr;     // The Python object, while there is one.
};

}  // namespace detail

class Tensor;
struct Index;

// A stream of random numbers. Copies of a Generator refer to the same stream.
class Generator {
 public:
  // Makes a new stream.
  explicit Generator(uint64_t seed = 0);
  // Restarts the stream from a seed.
  void manual_seed(uint64_t seed) const;
  // Returns the seed that the stream last started from.
  uint64_t initial_seed() const;
  // Returns the stream's position, as a tensor of bytes.
  Tensor get_state() const;
  // Continues from a position that get_state() returned.
  void set_state(const Tensor& state) const;
  // For Taper's own use.
  detail::RandomState& state_() const { return *shared_; }

 private:
  std::shared_ptr<detail::RandomState> shared_;
};

// Returns the generator that random operators use when they are given none.
const Generator& default_generator();

// The result of Tensor::register_hook().
class HookHandle {
 public:
  explicit HookHandle(std::weak_ptr<detail::Hook> hook) : hook_(std::move(hook)) {}
  // Removes the hook.
  void remove() const;

 private:
  std::weak_ptr<detail::Hook> hook_;
};

// A list of tensors.
using TensorList = std::vector<Tensor>;

// A strided view of shared storage, like PyTorch's tensor. Copies of a Tensor refer to the same elements, and
// clone() copies the elements. Every operator whose first argument is `self` is also a method.
class Tensor {
 public:
  // Makes an undefined tensor, which stands for None.
  Tensor() noexcept : impl_ptr_(nullptr) {}
  // Copying or moving a Tensor does not copy its elements.
  Tensor(const Tensor& other) : impl_ptr_(other.impl_ptr_) {
    if (impl_ptr_) impl_ptr_->references.fetch_add(1, std::memory_order_relaxed);
  }
  Tensor(Tensor&& other) noexcept : impl_ptr_(std::exchange(other.impl_ptr_, nullptr)) {}
  Tensor& operator=(Tensor other) noexcept {
    std::swap(impl_ptr_, other.impl_ptr_);
    return *this;
  }
  ~Tensor() {
    if (impl_ptr_) release();
  }

  // Returns false for a tensor that stands for None.
  bool defined() const { return impl_ptr_ != nullptr; }
  // Returns the element type.
  DType dtype() const { return impl_().dtype; }
  // Returns the device that holds the elements.
  Device device() const;
  // Returns the size of each dimension.
  const Shape& shape() const { return impl_().shape; }
  // Returns the stride of each dimension, in elements.
  const Shape& strides() const { return impl_().strides; }
  // Returns the number of dimensions.
  int64_t dim() const { return shape().size(); }
  // Returns the number of elements.
  int64_t numel() const { return impl_().numel; }
  // Returns the position of the first element in the storage, in elements.
  int64_t storage_offset() const { return impl_().offset; }
  // These return one dimension's size or stride. A negative dimension counts from the end.
  int64_t size(int64_t dim) const;
  int64_t stride(int64_t dim) const;
  // Returns whether the elements lie in memory in this format's order, without gaps.
  bool is_contiguous(MemoryFormat memory_format = MemoryFormat::contiguous_format) const;

  // Returns a copy on the device, or the tensor itself if it is already there.
  Tensor to(Device device) const;
  // Returns a copy on the CPU, or the tensor itself if it is already there.
  Tensor cpu() const;

  // Returns the address of the first element, which must be on the CPU. The other elements follow by
  // strides(). T must match the dtype. To read only, ask for `const T`: once the writable address of a weight
  // has been handed out, programs no longer pack or fold that weight.
  template <class T>
  T* data() const {
    return static_cast<T*>(checked_data(detail::dtype_of<std::remove_const_t<T>>(), !std::is_const_v<T>));
  }
  // Returns the only element, converted to T.
  template <class T>
  T item() const {
    return item().to<T>();
  }
  // Returns all elements in row-major order, converted to T.
  template <class T>
  std::vector<T> to_vector() const {
    const Tensor flat = to(Device(), detail::dtype_of<T>()).contiguous();
    const T* first = flat.data<const T>();
    return std::vector<T>(first, first + flat.numel());
  }
  // Returns a view of one entry along the first dimension.
  Tensor operator[](int64_t index) const { return select(0, index); }
  // Indexes as Python does, as in `x.at({0, Slice{1, None}, Ellipsis, mask})`. <taper/indexing.h> has the
  // parts of a key.
  Tensor at(const std::vector<Index>& key) const;
  // Assigns to the elements that at() would select.
  void put_at(const std::vector<Index>& key, const Tensor& value) const;

  // Returns whether autograd records operators on this tensor. <taper/autograd.h> has the rest of autograd.
  bool requires_grad() const;
  // Turns that recording on or off for a leaf tensor.
  const Tensor& requires_grad_(bool requires_grad = true) const;
  // Returns whether the tensor is not the result of a recorded operator.
  bool is_leaf() const;
  // Returns the accumulated gradient. It is undefined until a backward pass reaches the tensor, which must be
  // a leaf or retain its gradient.
  Tensor grad() const;
  // Replaces the accumulated gradient. An undefined tensor removes it.
  void set_grad(const Tensor& grad) const;
  // Makes backward passes keep the gradient of a tensor that is not a leaf.
  void retain_grad() const;
  // Calls `hook` with each gradient of this tensor. If the hook returns a defined tensor, that replaces the
  // gradient.
  HookHandle register_hook(std::function<Tensor(const Tensor&)> hook) const;
  // Adds to the grad() of every leaf that this tensor depends on. `gradient` may be left out if the tensor
  // has one element.
  void backward(const Tensor& gradient = {}, std::optional<bool> retain_graph = {},
                bool create_graph = false) const;

  // Every operator whose first argument is `self`, under ATen's name.
#include <taper/tensor_methods.inc>
  // Splits into pieces of this size. The overload exists because a plain integer would match both of the
  // generated ones.
  TensorList split(std::integral auto size, int64_t dim = 0) const { return split(Size(size), dim); }

  // The members that end in an underscore are for Taper's own use.
  static Tensor adopt_(detail::TensorImpl* impl) {
    Tensor tensor;
    tensor.impl_ptr_ = impl;
    return tensor;
  }
  detail::TensorImpl& impl_() const {
    if (!impl_ptr_) throw_undefined();
    return *impl_ptr_;
  }

 private:
  void release() noexcept;
  void* checked_data(DType dtype, bool writable) const;
  [[noreturn]] static void throw_undefined();

  detail::TensorImpl* impl_ptr_;
};

// Returns a tensor over the caller's memory, which must outlive the tensor and all its views. Strides count
// elements. Without strides, the elements are in row-major order.
Tensor from_blob(void* data, const Shape& shape, DType dtype, const Shape& strides = {});

// Does the same, and takes the dtype from the pointer's type.
template <class T>
  requires(!std::is_void_v<T> && !std::is_const_v<T>)
Tensor from_blob(T* data, const Shape& shape, const Shape& strides = {}) {
  return from_blob(data, shape, detail::dtype_of<T>(), strides);
}

// Returns a one-dimensional tensor with a copy of `values`.
template <class T>
Tensor tensor(std::vector<T> values) {
  return from_blob(values.data(), {static_cast<int64_t>(values.size())}).clone();
}
template <class T>
Tensor tensor(std::initializer_list<T> values) {
  return tensor(std::vector<T>(values));
}

// Formats the values, the shape and the dtype. Many values are shortened in the middle.
std::string to_string(const Tensor& tensor);

// Prints to_string(tensor). It is a template so that the library itself does not link the streams.
template <class Traits>
std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& stream, const Tensor& tensor) {
  return stream << to_string(tensor);
}

namespace detail {

// One side of an arithmetic operator: a tensor or a number.
struct Term {
  Term(Tensor value) : tensor(std::move(value)) {}
  Term(const Scalar& value);
  Term(Size value) : Term(Scalar(value)) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  Term(T value) : Term(Scalar(value)) {}
  template <class T>
  Term(std::complex<T> value) : Term(Scalar(value)) {}
  Tensor tensor;
};

}  // namespace detail

// The elementwise operators, with Python's meanings. One side may be a number.
Tensor operator-(const Tensor& a);
Tensor operator~(const Tensor& a);
Tensor operator+(const detail::Term& a, const detail::Term& b);
Tensor operator-(const detail::Term& a, const detail::Term& b);
Tensor operator*(const detail::Term& a, const detail::Term& b);
Tensor operator/(const detail::Term& a, const detail::Term& b);
Tensor operator&(const detail::Term& a, const detail::Term& b);
Tensor operator|(const detail::Term& a, const detail::Term& b);
Tensor operator<(const detail::Term& a, const detail::Term& b);
Tensor operator<=(const detail::Term& a, const detail::Term& b);
Tensor operator>(const detail::Term& a, const detail::Term& b);
Tensor operator>=(const detail::Term& a, const detail::Term& b);
Tensor operator==(const detail::Term& a, const detail::Term& b);
Tensor operator!=(const detail::Term& a, const detail::Term& b);

}  // namespace taper
