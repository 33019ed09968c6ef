// The tensor: a strided view of shared storage. Copies of a Tensor refer to the same elements.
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

enum class Layout : uint8_t { strided };
enum class MemoryFormat : uint8_t { contiguous_format, preserve_format, channels_last, channels_last_3d };

// "cpu"; "meta", for shapes and types with no data; or a GPU: "cuda", "hip" or "opencl", with an index as in
// "cuda:1" or else the current one. Naming a GPU opens its driver, and raises an error if that fails.
class Device {
 public:
  enum class Type : uint8_t { cpu, meta, cuda, hip, opencl };

  Device() = default;
  Device(std::string_view name);
  Device(const char* name) : Device(std::string_view(name)) {}
  Type type() const { return static_cast<Type>(code_ / kMost_); }
  int index() const { return code_ % kMost_; }
  bool is_meta() const { return type() == Type::meta; }
  bool is_gpu() const { return type() >= Type::cuda; }
  bool operator==(const Device&) const = default;

  // The members that end in an underscore are for Taper's own use.
  static constexpr int kMost_ = 32;  // Of one type.
  static Device named_(Type type, int index) {
    Device device;
    device.code_ = static_cast<uint8_t>(static_cast<int>(type) * kMost_ + index);
    return device;
  }

 private:
  uint8_t code_ = 0;
};
std::string to_string(Device device);

namespace detail {

struct RandomState;
struct Storage;
struct Tracking;
struct Hook;

struct TensorImpl {
  ~TensorImpl();
  std::atomic<int32_t> references{1};
  DType dtype{};
  bool wrapped_number = false;  // A Scalar in a Tensor's place, which promotes as a Scalar.
  bool is_parameter = false;    // A module takes it as one when it is assigned.
  Device home;                  // With no storage: where its data was, or will be.
  Symbol symbol = kNoSymbol;
  uint64_t dynamic_dims = 0;  // Of a graph's value: bit d is set where size d is only an example.
  int64_t offset = 0, numel = 1;
  Shape shape, strides;
  std::shared_ptr<Storage> storage;  // Null on the meta device.
  std::shared_ptr<Tracking> tracking;
  TensorImpl* base = nullptr;  // Of a view that autograd may have to follow. It counts as a reference.
  void* wrapper = nullptr;     // The Python object, while there is one.
};

}  // namespace detail

class Tensor;
struct Index;

// A stream of random numbers. Copies share it.
class Generator {
 public:
  explicit Generator(uint64_t seed = 0);
  void manual_seed(uint64_t seed) const;
  // Bytes that set_state() takes, to go on from here.
  Tensor get_state() const;
  void set_state(const Tensor& state) const;
  detail::RandomState& state_() const { return *shared_; }

 private:
  std::shared_ptr<detail::RandomState> shared_;
};

// What random operators use when they are given no generator.
const Generator& default_generator();

class HookHandle {
 public:
  explicit HookHandle(std::weak_ptr<detail::Hook> hook) : hook_(std::move(hook)) {}
  void remove() const;

 private:
  std::weak_ptr<detail::Hook> hook_;
};

using TensorList = std::vector<Tensor>;

class Tensor {
 public:
  // An undefined tensor, which stands for None.
  Tensor() noexcept : impl_ptr_(nullptr) {}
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

  bool defined() const { return impl_ptr_ != nullptr; }
  DType dtype() const { return impl_().dtype; }
  Device device() const;
  const Shape& shape() const { return impl_().shape; }
  const Shape& strides() const { return impl_().strides; }
  int64_t dim() const { return shape().size(); }
  int64_t numel() const { return impl_().numel; }
  int64_t storage_offset() const { return impl_().offset; }
  // A negative dimension counts from the end.
  int64_t size(int64_t dim) const;
  int64_t stride(int64_t dim) const;
  bool is_contiguous(MemoryFormat memory_format = MemoryFormat::contiguous_format) const;

  // The tensor itself if it is there.
  Tensor to(Device device) const;
  Tensor cpu() const;

  // The first element, which must be on the CPU; the others follow by strides(). T must match the dtype. Ask
  // for `const T` to read: a program no longer packs or folds a weight whose writable address has been handed
  // out.
  template <class T>
  T* data() const {
    return static_cast<T*>(checked_data(detail::dtype_of<std::remove_const_t<T>>(), !std::is_const_v<T>));
  }
  // The only element, converted.
  template <class T>
  T item() const {
    return item().to<T>();
  }
  // All elements in row-major order, converted.
  template <class T>
  std::vector<T> to_vector() const {
    const Tensor flat = to(Device(), detail::dtype_of<T>()).contiguous();
    const T* first = flat.data<const T>();
    return std::vector<T>(first, first + flat.numel());
  }
  Tensor operator[](int64_t index) const { return select(0, index); }
  // Indexing as in Python: x.at({0, Slice{1, None}, Ellipsis, mask}). See <taper/indexing.h>.
  Tensor at(const std::vector<Index>& key) const;
  void put_at(const std::vector<Index>& key, const Tensor& value) const;

  // Autograd. <taper/autograd.h> has the rest.
  bool requires_grad() const;
  const Tensor& requires_grad_(bool requires_grad = true) const;
  bool is_leaf() const;
  // Undefined until a backward pass has reached this leaf, or a tensor that retains its gradient.
  Tensor grad() const;
  void set_grad(const Tensor& grad) const;
  void retain_grad() const;
  // The hook sees the gradient, and may return another in its place.
  HookHandle register_hook(std::function<Tensor(const Tensor&)> hook) const;
  void backward(const Tensor& gradient = {}, std::optional<bool> retain_graph = {},
                bool create_graph = false) const;

  // Every operator whose first argument is `self`, under ATen's name.
#include <taper/tensor_methods.inc>
  // A plain integer would fit both of the overloads above.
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

// A tensor over the caller's memory, which must outlive it and all its views. Strides count
// elements; without them the elements are in row-major order.
Tensor from_blob(void* data, const Shape& shape, DType dtype, const Shape& strides = {});
template <class T>
  requires(!std::is_void_v<T> && !std::is_const_v<T>)
Tensor from_blob(T* data, const Shape& shape, const Shape& strides = {}) {
  return from_blob(data, shape, detail::dtype_of<T>(), strides);
}

// A one-dimensional copy of `values`.
template <class T>
Tensor tensor(std::vector<T> values) {
  return from_blob(values.data(), {static_cast<int64_t>(values.size())}).clone();
}
template <class T>
Tensor tensor(std::initializer_list<T> values) {
  return tensor(std::vector<T>(values));
}

// The values, shortened in the middle if there are many, then the shape and the dtype.
std::string to_string(const Tensor& tensor);
// A template, so that the library itself links no streams.
template <class Traits>
std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& stream, const Tensor& tensor) {
  return stream << to_string(tensor);
}

namespace detail {

// A tensor, or a number on one side of an arithmetic operator.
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
