// What every function of the C API does with errors, pointers and handles.
#pragma once

#include <taper/c_api.h>
#include <taper/tensor.h>

#include <span>

#include "base/check.h"
#include "base/function_ref.h"

namespace taper::detail::capi {

// Runs `body` under this thread's cancel callback, and turns whatever it throws into a status.
taper_status guarded(FunctionRef<void()> body) noexcept;

// The pointer, which must not be null.
template <class T>
T* given(T* pointer, const char* name) {
  if (!pointer) fail_type("'{}' is NULL", name);
  return pointer;
}

template <class T>
std::span<T> given(T* first, size_t count, const char* name) {
  return {count > 0 ? given(first, name) : first, count};
}

// The places for results, set to null.
template <class T>
std::span<T*> cleared(T** first, size_t count, const char* name) {
  std::ranges::fill(given(first, count, name), nullptr);
  return {first, count};
}

template <class T>
T*& cleared(T** place, const char* name) {
  return cleared(place, 1, name)[0];
}

void check_flags(uint32_t flags, uint32_t known);
DType to_dtype(int64_t code);

// A tensor's handle is one reference to it, so handing one out cannot fail. Null is the undefined tensor.
taper_tensor* to_handle(const Tensor& tensor) noexcept;
Tensor from_handle(const taper_tensor* handle) noexcept;
TensorList from_handles(taper_tensor* const* handles, size_t count, const char* name);
// All or none, as row-major tensors.
void return_dense(TensorList tensors, std::span<taper_tensor*> places);

}  // namespace taper::detail::capi
