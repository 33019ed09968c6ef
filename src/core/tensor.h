// Storage, and making and inspecting tensors without going through an operator.
#pragma once

#include <taper/tensor.h>

#include "base/file.h"
#include "base/limits.h"
#include "base/memory.h"

namespace taper::detail {

struct Conjugates;

struct Storage {
  explicit Storage(int64_t bytes);
  Storage(int64_t bytes, Device device);
  explicit Storage(Bytes bytes)
      : data(bytes.data),
        size(bytes.size),
        owner(std::move(bytes.owner)),
        external(true),
        mapped(bytes.mapped),
        is_private(bytes.is_private) {}
  ~Storage();

  std::shared_ptr<Storage> copy() const { return copy(device); }
  std::shared_ptr<Storage> copy(Device to) const;
  // Gives a storage that has no memory yet `size` bytes on its `device`.
  void allocate_memory();
  // Moves it to a larger block.
  void grow(int64_t bytes);
  // Changes whenever the contents may have, so that what was derived from them can be redone.
  uint64_t stamp() const {
    return writes.load(std::memory_order_relaxed) + lendings.load(std::memory_order_relaxed) +
           ended_writes.load(std::memory_order_acquire);
  }
  // True while someone outside holds a writable pointer.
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

  std::byte* data;  // On a GPU, an address that only its driver can follow.
  int64_t size;
  Buffer buffer;
  std::shared_ptr<void> owner;
  std::shared_ptr<Storage> mirrored;  // The one on a GPU that this stands for while a graph is optimized.
  std::atomic<Conjugates*> conjugates{nullptr};  // The copies that are tied to this one, which owns the list.
  std::weak_ptr<Storage> conjugated;             // The one that this is such a copy of.
  std::atomic<uint64_t> writes{0}, ended_writes{0}, lendings{0};
  uint64_t replay = 0;  // The Replay under which it was made, if any.
  std::atomic<int64_t> loans{0};
  Device device;
  bool external = false, mapped = false, read_only = false;
  bool is_private = false;          // It is external, but in a file's contents, which no other library has.
  bool planned = false;             // A plan's, which has memory only while that runs.
  alignas(16) std::byte small[64];  // Spares tiny tensors an allocation.
};

// What a shape function says of a result. No strides means row-major.
struct Spec {
  Shape shape;
  DType dtype{};
  Shape strides = {};
};

Tensor allocate(Spec spec, bool meta = false);
Tensor allocate(Spec spec, Device device);

// A view of some tensor's storage, which starts as that tensor's own.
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
  Shape shape, strides;
  int64_t offset;
  DType dtype;
};

Tensor make_view(const Geometry& geometry);
// Refuses a view that reaches outside the storage. A null storage gives a meta tensor.
Tensor make_tensor(std::shared_ptr<Storage> storage, const Spec& spec, int64_t offset = 0);
// Storage over `bytes`, which are copied only if they are not aligned for `dtype`.
std::shared_ptr<Storage> storage_over(Bytes bytes, DType dtype);

// A number in a Tensor's place.
Tensor wrap(const Scalar& number);

inline Storage* storage_of(const Tensor& t) { return t.impl_().storage.get(); }
inline bool is_meta(const Tensor& t) { return t.defined() && !storage_of(t); }
inline bool is_wrapped(const Tensor& t) { return t.impl_().wrapped_number; }
inline bool is_same(const Tensor& a, const Tensor& b) { return &a.impl_() == &b.impl_(); }
inline int64_t nbytes(const Tensor& t) { return t.numel() * itemsize(t.dtype()); }

// Its device, or for one with no data that of the tensor that it stands for.
inline Device home_of(const Tensor& t) { return storage_of(t) ? storage_of(t)->device : t.impl_().home; }

// Of the first element, on any device.
inline std::byte* address(const Tensor& t) {
  return storage_of(t)->data + t.storage_offset() * itemsize(t.dtype());
}

[[noreturn]] void fail_not_on_cpu(const Tensor& t);
// The CPU's kernels, and the libraries that Taper lends memory to, can only read a tensor on the CPU.
inline void require_cpu(const Tensor& t) {
  if (storage_of(t)->device != Device()) [[unlikely]]
    fail_not_on_cpu(t);
}

// The first element, of any type, for the CPU to read. Null for an undefined tensor.
template <class T = std::byte>
T* pointer(const Tensor& t) {
  if (!t.defined()) return nullptr;
  require_cpu(t);
  return reinterpret_cast<T*>(address(t));
}

// Equal for the same view of the same memory.
std::string view_key(const Tensor& t);

// Whether any byte lies between the first and last elements of both.
bool may_overlap(const Tensor& a, const Tensor& b);

// Refuses a tensor that cannot be written.
void check_can_write(const Tensor& t);

// Lives while a storage's elements change. The stamp moves at both ends, so whatever another thread derives
// from half-written elements is out of date once the write is over.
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
// For a write that is over, or whose end is noted by another call.
inline void note_write(const std::shared_ptr<Storage>& storage) { const Write write(storage); }
// Has this very handle show the elements of `other`.
void become(const Tensor& t, const Tensor& other);

// Counts a negative dimension from the end. As in PyTorch, rank 0 takes 0 and -1.
int64_t wrap_dim(int64_t dim, int64_t rank);

// A layout is the order of the dimensions in memory, outermost first.
Shape row_major_order(int64_t rank);
Shape channels_last_order(int64_t rank);
Shape order_of(const Shape& shape, const Shape& strides);
inline Shape order_of(const Tensor& t) { return order_of(t.shape(), t.strides()); }
Shape order_of(MemoryFormat format, int64_t rank);
Shape dense_strides(const Shape& shape, const Shape& order);
Shape dense_strides(const Shape& shape);
// No gaps and no overlap, in that order or in any.
bool is_dense(const Tensor& t, const Shape& order);
inline bool is_dense(const Tensor& t) { return is_dense(t, order_of(t)); }
// The number of elements from the first to just past the last.
int64_t extent(const Shape& shape, const Shape& strides);

Shape broadcast_shapes(const Shape& a, const Shape& b);
// The strides that show `t` at a larger shape.
Shape broadcast_strides(const Tensor& t, const Shape& shape);

}  // namespace taper::detail
