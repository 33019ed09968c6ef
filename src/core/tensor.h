// Storages, and functions that create and inspect tensors without calling an operator.
#pragma once

#include <taper/tensor.h>

#include "base/file.h"
#include "base/limits.h"
#include "base/memory.h"

namespace taper::detail {

struct Conjugates;
struct PackedForms;

// The memory that a tensor and its views share.
struct Storage {
  // Allocates uninitialized memory on the CPU.
  explicit Storage(int64_t bytes);
  Storage(int64_t bytes, Device device);
  // Adopts memory that something else allocated, such as a file's contents.
  explicit Storage(Bytes bytes)
      : data(bytes.data),
        size(bytes.size),
        owner(std::move(bytes.owner)),
        external(true),
        mapped(bytes.mapped),
        is_private(bytes.is_private) {}
  ~Storage();

  // Returns `data`, for a caller that will read or write the contents. See `refill`.
  std::byte* elements() const {
    if (const auto fill = refill.load(std::memory_order_acquire)) [[unlikely]]
      fill(*this);
    return data;
  }

  std::shared_ptr<Storage> copy() const { return copy(device); }
  std::shared_ptr<Storage> copy(Device to) const;
  // Gives a storage that has no memory yet `size` bytes on its `device`.
  void allocate_memory();
  // Moves the contents to a larger block.
  void grow(int64_t bytes);

  // A version counter that changes whenever the contents may have. Whatever is derived from the contents,
  // such as a packed weight, records the stamp and is stale once that differs.
  uint64_t stamp() const {
    return writes.load(std::memory_order_relaxed) + lendings.load(std::memory_order_relaxed) +
           ended_writes.load(std::memory_order_acquire);
  }
  // A storage is lent while code outside Taper, such as a NumPy array, holds a writable pointer to it. Writes
  // through that pointer cannot be counted.
  bool is_lent() const { return loans.load(std::memory_order_relaxed) > 0; }
  void lend() {
    ++loans;
    ++lendings;
  }
  void end_loan() {
    --loans;
    ++lendings;
  }
  // See core/conjugates.h.
  void refresh_conjugates() noexcept;
  void forget_conjugates() noexcept;

  // Unless the device has host memory, only its back end can dereference this.
  std::byte* data;
  int64_t size;  // In bytes.
  // A weight that is held only in packed form has nothing in `data`. This function then puts the contents
  // back, and clears this pointer. Any number of threads may call it at once.
  mutable std::atomic<void (*)(const Storage&)> refill{nullptr};
  // What has been packed from this storage. See backends/cpu/lowering/packed_forms.h.
  std::shared_ptr<PackedForms> packed_forms;
  // Unless `data` points to `small`, one of these two keeps it alive.
  Buffer buffer;
  std::shared_ptr<void> owner;
  // The optimizer reads weights on the CPU. If this storage is such a copy, this is the original on its
  // device.
  std::shared_ptr<Storage> mirrored;
  // The list of this storage's conjugate copies, which it owns.
  std::atomic<Conjugates*> conjugates{nullptr};
  // If this storage is a conjugate copy, this is its source.
  std::weak_ptr<Storage> conjugated;
  std::atomic<uint64_t> writes{0};  // How many writes have begun. Autograd checks saved tensors by this.
  std::atomic<uint64_t> ended_writes{0};  // How many have ended.
  std::atomic<uint64_t> lendings{0};      // How many times a loan has begun or ended.
  uint64_t replay = 0;                    // The id of the Replay under which it was created, or 0.
  std::atomic<int64_t> loans{0};          // How many loans are outstanding.
  Device device;
  bool external = false;  // The memory was adopted, and not allocated by this storage.
  bool mapped = false;    // The memory is a mapping of a file.
  bool read_only = false;
  bool is_private = false;  // The memory is external, but no other library can reach it.
  bool planned = false;     // This is a Region of a plan, which has memory only while the plan runs.
  // It has no memory, and stands for that of a tensor inside a function transform, such as an example of
  // vmap.
  bool is_placeholder = false;
  // Holds the elements of a tiny tensor, which saves an allocation.
  alignas(16) std::byte small[64];
};

// The description of a result that a shape function gives. Empty strides mean a contiguous tensor.
struct Spec {
  Shape shape;
  DType dtype{};
  Shape strides = {};
};

// Creates an uninitialized tensor on the CPU, or with `meta` one without data.
Tensor allocate(Spec spec, bool meta = false);
Tensor allocate(Spec spec, Device device);

// Describes a view of the storage of `base`. It starts as the geometry of `base` itself, and a view operator
// edits it.
struct Geometry {
  explicit Geometry(const Tensor& tensor)
      : base(&tensor),
        shape(tensor.shape()),
        strides(tensor.strides()),
        offset(tensor.storage_offset()),
        dtype(tensor.dtype()) {}

  void erase(int64_t dim) {
    shape.erase(dim);
    strides.erase(dim);
  }
  void insert(int64_t dim, int64_t size, int64_t stride) {
    shape.insert(dim, size);
    strides.insert(dim, stride);
  }

  const Tensor* base;
  Shape shape;
  Shape strides;
  int64_t offset;
  DType dtype;
};

// The caller must keep the view inside the storage.
Tensor make_view(const Geometry& geometry);
// Raises an Error if the tensor would reach outside the storage. A null storage gives a meta tensor.
Tensor make_tensor(std::shared_ptr<Storage> storage, const Spec& spec, int64_t offset = 0);
// Makes a storage of `bytes`. They are copied only if they are not aligned for `dtype`.
std::shared_ptr<Storage> storage_over(Bytes bytes, DType dtype);

// Makes a wrapped number: a tensor of no dimensions that takes part in type promotion as a Python number
// does.
Tensor wrap(const Scalar& number);

inline Storage* storage_of(const Tensor& t) { return t.impl_().storage.get(); }
inline bool is_meta(const Tensor& t) { return t.defined() && !storage_of(t); }
inline bool is_wrapped(const Tensor& t) { return t.impl_().wrapped_number; }
// Whether the two are handles to one tensor, like `is` in Python.
inline bool is_same(const Tensor& a, const Tensor& b) { return &a.impl_() == &b.impl_(); }
inline int64_t nbytes(const Tensor& t) { return t.numel() * itemsize(t.dtype()); }

// The tensor's device. For a tensor without data, it is the device of the tensor that it stands for.
inline Device home_of(const Tensor& t) { return storage_of(t) ? storage_of(t)->device : t.impl_().home; }

// The address of the first element, on any device.
inline std::byte* address(const Tensor& t) {
  return storage_of(t)->elements() + t.storage_offset() * itemsize(t.dtype());
}
// The same address, for a caller that only compares it. A weight that is held only in packed form stays so.
inline const std::byte* location(const Tensor& t) {
  return storage_of(t)->data + t.storage_offset() * itemsize(t.dtype());
}

[[noreturn]] void fail_not_on_cpu(const Tensor& t);
// The CPU's kernels, and the libraries that Taper lends memory to, can only read a tensor on the CPU.
inline void require_cpu(const Tensor& t) {
  if (storage_of(t)->device != Device() || storage_of(t)->is_placeholder) [[unlikely]]
    fail_not_on_cpu(t);
}

// Points to the first element of a tensor on the CPU. `T` is not checked. It is null for an undefined tensor.
template <class T = std::byte>
T* pointer(const Tensor& t) {
  if (!t.defined()) return nullptr;
  require_cpu(t);
  return reinterpret_cast<T*>(address(t));
}

// A key that is equal for tensors with the same address, type, shape and strides.
std::string view_key(const Tensor& t);

// Whether the address ranges that the two span intersect. Interleaved views count as overlapping.
bool may_overlap(const Tensor& a, const Tensor& b);

// Raises an Error for a tensor that is expanded, read-only or a conjugate copy.
void check_can_write(const Tensor& t);

// Marks a write to a storage, from its construction to its destruction. The storage's stamp changes at both
// ends, so whatever another thread derives from half-written elements is stale once the write is over.
class Write {
 public:
  Write() = default;
  explicit Write(const std::shared_ptr<Storage>& storage);
  Write(Write&& other) noexcept : storage_(std::exchange(other.storage_, nullptr)) {}
  Write& operator=(Write&& other) noexcept {
    std::swap(storage_, other.storage_);
    return *this;
  }
  ~Write() {
    if (storage_) end();
  }

 private:
  void end() noexcept;

  Storage* storage_ = nullptr;
};

// Call before changing a tensor's elements, and keep the result until they are changed.
[[nodiscard]] Write begin_write(const Tensor& t);
// Counts a write that has already happened, or whose end another call will count.
inline void note_write(const std::shared_ptr<Storage>& storage) { const Write write(storage); }
// Gives `t` the storage, geometry and type of `other`, in place. All handles to `t` see the change.
void become(const Tensor& t, const Tensor& other);

// Checks a dimension, and counts a negative one from the end. As in PyTorch, rank 0 accepts 0 and -1.
int64_t wrap_dim(int64_t dim, int64_t rank);

// An order lists the dimensions as they are nested in memory, outermost first. Channels-last is {0, 2, 3, 1}.
Shape row_major_order(int64_t rank);
Shape channels_last_order(int64_t rank);
Shape order_of(const Shape& shape, const Shape& strides);
inline Shape order_of(const Tensor& t) { return order_of(t.shape(), t.strides()); }
Shape order_of(MemoryFormat format, int64_t rank);
Shape dense_strides(const Shape& shape, const Shape& order);
Shape dense_strides(const Shape& shape);
// A tensor is dense if its elements have no gaps and no overlap: in the given order, or else in any.
bool is_dense(const Tensor& t, const Shape& order);
inline bool is_dense(const Tensor& t) { return is_dense(t, order_of(t)); }
// The number of elements from the first to just past the last.
int64_t extent(const Shape& shape, const Shape& strides);

Shape broadcast_shapes(const Shape& a, const Shape& b);
// The strides that `t` has when it is expanded to `shape`.
Shape broadcast_strides(const Tensor& t, const Shape& shape);

}  // namespace taper::detail
