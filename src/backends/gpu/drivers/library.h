// Opens a vendor's shared library at run time, and calls its functions. The *_api.h files declare those
// functions, so Taper builds without the vendors' headers. tests/backends/gpu/test_gpu_headers.py compares
// the declarations with the real headers. It finds each constant's official name in the comment after it.
#pragma once

#include <initializer_list>
#include <vector>

#include "backends/gpu/drivers/search_paths.h"
#include "base/check.h"
#include "base/platform/shared_library.h"

namespace taper::detail::gpu {

// Debian 12's ROCm and its OpenCL compilers share one LLVM 15, which aborts the process when both register
// the same command-line options. These functions raise an Error if the other one is already loaded.
void check_rocm_can_load();
void check_opencl_can_load();

class Library {
 public:
  // `files` are alternative names, in order of preference. One that the process has already loaded wins over
  // a search. Failure is not an error until require() is called. The library is never unloaded.
  Library(const std::vector<std::string>& files, const SearchPaths& paths);
  Library(std::initializer_list<const char*> files) : Library({files.begin(), files.end()}, SearchPaths{}) {}

  bool is_open() const { return library_.is_open(); }
  // The folder that holds the library, or an empty string if the library is not open.
  std::string folder() const;
  // Search paths that start with this library's folder, for a library that must be of the same release.
  SearchPaths sibling_paths() const;
  // Unless the library is open, raises an Error that gives the reason and then `advice`.
  void require(std::string_view advice) const;
  // Returns a function's address, or null if the library lacks the function or is not open.
  void* find(const char* name) const;

 private:
  platform::SharedLibrary library_;
  std::string open_error_;
};

// The base of an API that NVIDIA and AMD both offer, with the same signatures but different names and
// constants.
struct PairedApi {
  template <class T>
  constexpr T either(T nvidia, T amd) const {
    return is_amd ? amd : nvidia;
  }

  bool is_amd;
  Library library;
};

// A function of a Library. A missing function is an Error only when it is called.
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
