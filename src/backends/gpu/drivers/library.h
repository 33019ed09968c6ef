// A vendor's shared library, opened at run time. Taper declares the functions that it calls, so that it
// builds without the vendors' headers, and tests/python/test_gpu_headers.py holds the declarations to those.
#pragma once

#include <initializer_list>
#include <vector>

#include "backends/gpu/drivers/search_paths.h"
#include "base/check.h"
#include "base/platform/shared_library.h"

namespace taper::detail::gpu {

// Debian 12's ROCm and its OpenCL compilers each give the one LLVM 15 the same options, at which that ends
// the process. So whichever comes second is refused.
void check_room_for_rocm();
void check_room_for_opencl();

class Library {
 public:
  // One of these files that the process has loaded, or else the first that opens. It stays open.
  Library(const std::vector<std::string>& files, const SearchPaths& places);
  Library(std::initializer_list<const char*> files) : Library({files.begin(), files.end()}, SearchPaths{}) {}

  bool is_open() const { return library_.is_open(); }
  // Empty if it is not open.
  std::string folder() const;
  // For what must be of the same release: its own folder first.
  SearchPaths beside() const;
  // Refuses if none opened, with that advice.
  void require(std::string_view cure) const;
  // Null if it has no such function, or is not open.
  void* find(const char* name) const;

 private:
  platform::SharedLibrary library_;
  std::string problem_;
};

// The start of an interface that NVIDIA and AMD both offer, under different names.
struct TwinApi {
  template <class T>
  constexpr T either(T nvidia, T amd) const {
    return is_amd ? amd : nvidia;
  }

  bool is_amd;
  Library library;
};

template <class Signature>
class Function;

template <class Result, class... Parameters>
class Function<Result(Parameters...)> {
 public:
  using Type = Result(Parameters...);

  Function(const Library& library, const char* name)
      : name(name), address_(reinterpret_cast<Type*>(library.find(name))) {}

  explicit operator bool() const { return address_ != nullptr; }
  Result operator()(Parameters... arguments) const {
    check(address_ != nullptr, "the installed library lacks {}. Install a newer one", name);
    return address_(arguments...);
  }

  const char* name;

 private:
  Type* address_;
};

}  // namespace taper::detail::gpu
