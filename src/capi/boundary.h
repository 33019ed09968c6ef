// The helpers that every function of the C API uses for errors, pointers and handles.
#pragma once

#include <taper/c_api.h>
#include <taper/program.h>

#include <span>

#include "base/check.h"
#include "base/function_ref.h"

namespace taper::detail::capi {

// Runs `body` under this thread's cancel callback, and turns whatever it throws into a status.
taper_status guarded(FunctionRef<void()> body) noexcept;

// Returns the pointer, or throws if it is null. `name` is the parameter's, for the error.
template <class T>
T* given(T* pointer, const char* name) {
  if (!pointer) fail_type("'{}' is NULL", name);
  return pointer;
}

// Returns an array. Its pointer may be null only if the array is empty.
template <class T>
std::span<T> given(T* first, size_t count, const char* name) {
  return {count > 0 ? given(first, name) : first, count};
}

// Returns an array for results, after setting each to null, so that a failed call leaves no stale handle.
template <class T>
std::span<T*> cleared(T** first, size_t count, const char* name) {
  std::ranges::fill(given(first, count, name), nullptr);
  return {first, count};
}

template <class T>
T*& cleared(T** slot, const char* name) {
  return cleared(slot, 1, name)[0];
}

// Throws if `flags` has a bit that is not in `known`.
void check_flags(uint64_t flags, uint64_t known);

// A caller that was compiled against a newer header has a longer struct. That is allowed if its new fields
// are zero.
void check_options_size(const void* options, size_t size, size_t known_size, const char* type);

// Returns a copy of a struct of options, which is all zeros for a null pointer. `type` is the struct's name.
template <class Options>
Options read_options(const Options* options, const char* type) {
  if (!options) return {};
  check_options_size(options, options->size, sizeof *options, type);
  return *options;
}

LoadOptions to_load_options(const taper_load_options* options);
DType to_dtype(int64_t code);

const Program& program_of(const taper_program* handle);
// Stores a handle to the program that `make` returns, or null if `make` throws.
taper_status create_program(taper_program** slot, FunctionRef<Program()> make);

// A tensor's handle is one reference to the tensor itself, so making a handle allocates nothing and cannot
// fail. Null is the undefined tensor.
taper_tensor* to_handle(const Tensor& tensor) noexcept;
Tensor from_handle(const taper_tensor* handle) noexcept;
TensorList from_handles(taper_tensor* const* handles, size_t count, const char* name);
// Stores a handle to a contiguous form of each tensor. If it throws, it has stored none.
void return_dense(TensorList tensors, std::span<taper_tensor*> slots);

}  // namespace taper::detail::capi
