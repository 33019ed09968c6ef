// Owners of the C API's handles, for tests.
#pragma once

#include <taper/c_api.h>

#include <utility>

namespace handles {

template <class T, void (*kFree)(T*)>
struct Handle {
  Handle() = default;
  Handle(Handle&& other) noexcept : raw(std::exchange(other.raw, nullptr)) {}
  ~Handle() { kFree(raw); }
  operator T*() const { return raw; }
  T** place() { return &raw; }

  T* raw = nullptr;
};

using CTensor = Handle<taper_tensor, taper_tensor_free>;
using CProgram = Handle<taper_program, taper_program_free>;
using COptimizer = Handle<taper_optimizer, taper_optimizer_free>;

}  // namespace handles
