#include "core/tensor.h"

#include "core/conjugates.h"
#include "core/device.h"
#include "core/dispatch/op.h"
#include "core/dispatch/replay.h"
#include "core/dispatch/transform_hooks.h"
#include "core/fake_devices.h"

#include <functional>

namespace taper {
namespace detail {
namespace {

// Counts the elements. The check for overflow treats a size of 0 as 1, because dense strides do too.
int64_t checked_numel(const Shape& shape, DType dtype) {
  if (shape.size() > get_limit(Limit::rank))
    fail_limit(Limit::rank, format("a tensor has at most {{}} dimensions, not {}", shape.size()).c_str());
  int64_t count = 1;
  int64_t bytes = itemsize(dtype);
  for (const int64_t size : shape) {
    check(size >= 0, "shape {} has a negative size", shape);
    const bool overflows = __builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes);
    check(!overflows, "shape {} is too large for any memory", shape);
    count *= size;
  }
  return count;
}

uint64_t current_replay_id() {
  const Replay* replay = dispatch_state().replay;
  return replay ? replay->id() : 0;
}

DType widest_type_for(const Scalar& number) {
  if (number.is_bool()) return DType::bool_;
  if (number.is_integer()) return DType::int64;
  return number.is_complex() ? DType::complex128 : DType::float64;
}

bool fits_inline(int64_t bytes) { return bytes <= (kExactBlocks ? 0 : int64_t{sizeof Storage::small}); }

}  // namespace

// The temporary handle releases the reference to the base.
TensorImpl::~TensorImpl() { Tensor::adopt_(base); }

// Every eager operator on the CPU comes through here, so this constructor does not go through the back end.
Storage::Storage(int64_t bytes) : data(small), size(bytes), replay(current_replay_id()) {
  if (!fits_inline(bytes)) {
    buffer = Buffer(bytes);
    data = buffer.data();
  }
  if (ProfilerHooks* hooks = profiler_hooks()) [[unlikely]]
    hooks->allocated(data, size);
}

Storage::Storage(int64_t bytes, Device device)
    : data(nullptr), size(bytes), replay(current_replay_id()), device(device.is_meta() ? Device() : device) {
  allocate_memory();
  if (ProfilerHooks* hooks = profiler_hooks(); hooks && has_host_memory(device)) [[unlikely]]
    hooks->allocated(data, size);
}

Storage::~Storage() {
  if (conjugates.load(std::memory_order_relaxed)) [[unlikely]]
    forget_conjugates();
  if (ProfilerHooks* hooks = profiler_hooks(); hooks && !external && has_host_memory(device)) [[unlikely]]
    hooks->allocated(data, -size);
}

void Storage::allocate_memory() {
  Backend& backend = backend_of(device);
  if (backend.capabilities.host_memory && fits_inline(size)) {
    data = small;
    return;
  }
  Allocation block = backend.allocate(device, size);
  data = block.data;
  buffer = std::move(block.buffer);
  owner = std::move(block.owner);
}

std::shared_ptr<Storage> Storage::copy(Device to) const {
  auto result = std::make_shared<Storage>(size, to);
  copy_bytes(result->data, to, elements(), device, size);
  return result;
}

void Storage::grow(int64_t bytes) {
  Allocation larger = backend_of(device).allocate(device, bytes);
  copy_bytes(larger.data, device, elements(), device, size);
  // A graph from a file can resize a tensor, and must not see what the memory held before.
  if (has_host_memory(device)) std::fill(larger.data + size, larger.data + bytes, std::byte{});
  data = larger.data;
  size = bytes;
  buffer = std::move(larger.buffer);
  if (larger.owner) owner = std::move(larger.owner);
}

Tensor allocate(Spec spec, bool meta) {
  Tensor result = Tensor::adopt_(new TensorImpl);
  TensorImpl& t = result.impl_();
  t.numel = checked_numel(spec.shape, spec.dtype);
  t.dtype = spec.dtype;
  const int64_t elements = spec.strides.empty() ? t.numel : extent(spec.shape, spec.strides);
  t.strides = spec.strides.empty() ? dense_strides(spec.shape) : std::move(spec.strides);
  t.shape = std::move(spec.shape);
  if (!meta) t.storage = std::make_shared<Storage>(checked_mul(elements, itemsize(t.dtype)));
  return result;
}

Tensor allocate(Spec spec, Device device) {
  Tensor t = allocate(std::move(spec), true);
  if (device.is_meta()) return t;
  const int64_t bytes = checked_mul(extent(t.shape(), t.strides()), itemsize(t.dtype()));
  t.impl_().storage = std::make_shared<Storage>(bytes, device);
  return t;
}

Tensor make_view(const Geometry& geometry) {
  Tensor result = Tensor::adopt_(new TensorImpl);
  TensorImpl& t = result.impl_();
  t.numel = checked_numel(geometry.shape, geometry.dtype);
  t.dtype = geometry.dtype;
  t.shape = geometry.shape;
  t.strides = geometry.strides;
  t.offset = geometry.offset;
  t.storage = geometry.base->impl_().storage;
  t.home = geometry.base->impl_().home;
  return result;
}

Tensor make_tensor(std::shared_ptr<Storage> storage, const Spec& spec, int64_t offset) {
  Tensor result = allocate(spec, true);
  check(offset >= 0, "the storage offset {} is negative", offset);
  if (storage && result.numel() > 0) {
    const int64_t needed =
        checked_mul(checked_add(offset, extent(result.shape(), result.strides())), itemsize(spec.dtype));
    check(needed <= storage->size,
          "{} of shape {}, strides {} and offset {} needs {} bytes, but its storage has {}", spec.dtype,
          spec.shape, result.strides(), offset, needed, storage->size);
  }
  result.impl_().offset = offset;
  result.impl_().storage = std::move(storage);
  return result;
}

std::shared_ptr<Storage> storage_over(Bytes bytes, DType dtype) {
  const int64_t alignment = itemsize(dtype) / (is_complex(dtype) ? 2 : 1);
  if (bytes.size > 0 && reinterpret_cast<uintptr_t>(bytes.data) % alignment == 0)
    return std::make_shared<Storage>(std::move(bytes));
  auto storage = std::make_shared<Storage>(bytes.size);
  std::copy_n(bytes.data, bytes.size, storage->data);
  return storage;
}

Tensor wrap(const Scalar& number) {
  Tensor result = allocate({{}, widest_type_for(number)}, number.id_() != kNoSymbol);
  result.impl_().wrapped_number = true;
  result.impl_().symbol = number.id_();
  if (is_meta(result)) return result;
  if (number.is_bool())
    *pointer<bool>(result) = number.to<bool>();
  else if (number.is_integer())
    *pointer<int64_t>(result) = number.to<int64_t>();
  else if (number.is_complex())
    *pointer<Complex>(result) = number.to<Complex>();
  else
    *pointer<double>(result) = number.to<double>();
  return result;
}

void fail_not_on_cpu(const Tensor& t) {
  if (t.device().is_fake()) fail_fake_values();
  check(
      !storage_of(t)->is_placeholder,
      "this needs the memory of a tensor, but one from inside a function transform, such as vmap, has none. "
      "Return the tensor from the transformed function");
  fail("this needs a tensor on the CPU, but it is on {}. Copy it with .cpu() first", t.device());
}

std::string view_key(const Tensor& t) {
  return format("{} {} {} {}", reinterpret_cast<uintptr_t>(location(t)), t.dtype(), t.shape(), t.strides());
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  const auto end = [](const Tensor& t) {
    return location(t) + extent(t.shape(), t.strides()) * itemsize(t.dtype());
  };
  return std::less()(location(a), end(b)) && std::less()(location(b), end(a));
}

void check_can_write(const Tensor& t) {
  for (int64_t d = 0; d < t.dim(); ++d) {
    check(t.strides()[d] != 0 || t.shape()[d] <= 1 || t.numel() == 0,
          "cannot write to an expanded tensor, as several elements share one location. Clone it first");
  }
  check(is_meta(t) || !storage_of(t)->read_only,
        "cannot write to a tensor over read-only memory. Pass a writable copy");
  check(!is_tied_conjugate(t),
        "cannot write to the result of conj(), mH or adjoint(), as the tensor that it came from would not "
        "change. Use conj_physical() for a copy, or write to that tensor");
}

Write begin_write(const Tensor& t) {
  check_can_write(t);
  return is_meta(t) ? Write() : Write(t.impl_().storage);
}

Write::Write(const std::shared_ptr<Storage>& storage) : storage_(storage.get()) {
  storage->elements();  // A write may change only a part of the contents.
  if (Replay* replay = dispatch_state().replay) replay->before_write(storage);
  storage->writes.fetch_add(1, std::memory_order_relaxed);
}

void Write::end() noexcept {
  if (storage_->conjugates.load(std::memory_order_relaxed)) [[unlikely]]
    storage_->refresh_conjugates();
  storage_->ended_writes.fetch_add(1, std::memory_order_release);
}

void become(const Tensor& t, const Tensor& other) {
  TensorImpl& to = t.impl_();
  const TensorImpl& from = other.impl_();
  to.dtype = from.dtype;
  to.symbol = from.symbol;
  to.offset = from.offset;
  to.numel = from.numel;
  to.shape = from.shape;
  to.strides = from.strides;
  to.storage = from.storage;
}

int64_t wrap_dim(int64_t dim, int64_t rank) {
  rank = std::max<int64_t>(rank, 1);
  check_index(dim >= -rank && dim < rank, "dimension {} is out of range: expected {} to {}", dim, -rank,
              rank - 1);
  return dim < 0 ? dim + rank : dim;
}

}  // namespace detail

using detail::check;
using detail::storage_of;

void Tensor::release() noexcept {
  // The sole owner need not pay for an atomic write.
  if (impl_ptr_->references.load(std::memory_order_acquire) == 1 ||
      impl_ptr_->references.fetch_sub(1, std::memory_order_acq_rel) == 1) {
    delete impl_ptr_;
  }
}

void Tensor::throw_undefined() { detail::fail_type("expected a tensor, but it is undefined (None)"); }

int64_t Tensor::size(int64_t dim) const {
  detail::check_index(this->dim() > 0, "dimension {} was asked of a tensor that has no dimensions", dim);
  return shape()[detail::wrap_dim(dim, this->dim())];
}

int64_t Tensor::stride(int64_t dim) const {
  size(dim);  // Raises the error for a bad dimension.
  return strides()[detail::wrap_dim(dim, this->dim())];
}

bool Tensor::is_contiguous(MemoryFormat memory_format) const {
  if (memory_format == MemoryFormat::channels_last || memory_format == MemoryFormat::channels_last_3d) {
    return dim() == (memory_format == MemoryFormat::channels_last ? 4 : 5) &&
           detail::is_dense(*this, detail::channels_last_order(dim()));
  }
  const detail::TensorImpl& t = impl_();
  int64_t expected = 1;
  for (int64_t d = t.shape.size() - 1; d >= 0; --d) {
    if (t.shape[d] != 1 && t.strides[d] != expected) return t.numel == 0;
    expected *= t.shape[d];
  }
  return true;
}

void* Tensor::checked_data(DType dtype, bool writable) const {
  const detail::EagerScope eagerly;
  if (dtype != this->dtype()) detail::fail_type("the tensor holds {}, not {}", this->dtype(), dtype);
  if (detail::is_wrapper(*this)) return detail::with_elements(*this).checked_data(dtype, writable);
  check(!detail::is_meta(*this) && (storage_of(*this)->data || numel() == 0), "a meta tensor has no data");
  void* const first = detail::pointer(*this);
  if (writable) {
    check(!storage_of(*this)->read_only, "the tensor is over read-only memory. Ask for a const pointer");
    storage_of(*this)->lend();  // The loan never ends, as there is no telling when the pointer is dropped.
  }
  return first;
}

Tensor from_blob(void* data, const Shape& shape, DType dtype, const Shape& strides) {
  const Tensor layout = detail::allocate({shape, dtype, strides}, true);
  const int64_t bytes = detail::checked_mul(detail::extent(shape, layout.strides()), itemsize(dtype));
  check(data != nullptr || bytes == 0, "from_blob: the pointer is null");
  auto storage = detail::storage_over({static_cast<std::byte*>(data), bytes, nullptr}, dtype);
  check(storage->external || bytes == 0, "from_blob: the pointer is not aligned for {}", dtype);
  storage->lend();
  return make_tensor(std::move(storage), {shape, dtype, strides});
}

}  // namespace taper
