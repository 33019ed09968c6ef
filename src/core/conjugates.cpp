#include "core/conjugates.h"

#include <complex>
#include <mutex>
#include <vector>

#include "core/backend.h"

namespace taper::detail {

struct Conjugates {
  struct Copy {
    std::weak_ptr<Storage> storage;
    DType dtype;
    Shape shape;
    Shape strides;
    Shape source_strides;
    int64_t offset;
    int64_t source_offset;
  };

  std::mutex mutex;
  std::vector<Copy> copies;
};

namespace {

template <class T>
void copy_conjugates(const Conjugates::Copy& copy, int64_t dim, T* to, const T* from) {
  if (dim == copy.shape.size()) {
    *to = std::conj(*from);
    return;
  }
  for (int64_t i = 0; i < copy.shape[dim]; ++i)
    copy_conjugates(copy, dim + 1, to + i * copy.strides[dim], from + i * copy.source_strides[dim]);
}

template <class T>
void refresh(const Conjugates::Copy& copy, const Storage& to, const Storage& from) {
  copy_conjugates(copy, 0, reinterpret_cast<T*>(to.data) + copy.offset,
                  reinterpret_cast<const T*>(from.data) + copy.source_offset);
}

bool is_in_memory(const Tensor& t) {
  return !is_meta(t) && !storage_of(t)->planned && has_host_memory(storage_of(t)->device);
}

}  // namespace

void tie_conjugate(const Tensor& copy, const Tensor& source) {
  if (!is_complex(source.dtype()) || !is_in_memory(copy) || !is_in_memory(source)) return;
  Storage& storage = *storage_of(source);
  Conjugates* all = storage.conjugates.load(std::memory_order_acquire);
  if (!all) {  // Several threads may conjugate one weight at once, and only one list must win.
    auto made = std::make_unique<Conjugates>();
    if (storage.conjugates.compare_exchange_strong(all, made.get())) all = made.release();
  }
  const std::lock_guard lock(all->mutex);
  std::erase_if(all->copies, [](const Conjugates::Copy& other) { return other.storage.expired(); });
  all->copies.push_back({copy.impl_().storage, copy.dtype(), copy.shape(), copy.strides(), source.strides(),
                         copy.storage_offset(), source.storage_offset()});
  storage_of(copy)->conjugated = source.impl_().storage;
}

void Storage::refresh_conjugates() noexcept {
  Conjugates& all = *conjugates.load(std::memory_order_acquire);
  const std::lock_guard lock(all.mutex);
  for (const Conjugates::Copy& copy : all.copies) {
    const std::shared_ptr<Storage> storage = copy.storage.lock();
    if (!storage) continue;
    if (copy.dtype == DType::complex64)
      refresh<std::complex<float>>(copy, *storage, *this);
    else
      refresh<Complex>(copy, *storage, *this);
    ++storage->writes;
    if (storage->conjugates) storage->refresh_conjugates();
  }
}

void Storage::forget_conjugates() noexcept { delete conjugates.load(std::memory_order_acquire); }

}  // namespace taper::detail
