// Opening shared libraries while the process runs.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace taper::detail::platform {

enum class LoadMode : uint8_t {
  local,           // The library's symbols are found only through its SharedLibrary.
  global,          // Libraries that are opened later can link to its symbols too.
  already_loaded,  // As `local`, but fails unless the process has loaded the library before.
};

// A handle to a shared library. A library is never closed, since threads of its own may still run its code.
class SharedLibrary {
 public:
  SharedLibrary() = default;

  // A name without a slash is looked for in the system's search path. If the library cannot be opened, the
  // result is not open, and `error` receives the reason. A static executable can open no library.
  static SharedLibrary open(const std::string& name, LoadMode mode = LoadMode::local,
                            std::string* error = nullptr);

  bool is_open() const { return handle_ != nullptr; }
  // Opening the same library twice gives the same handle.
  const void* handle() const { return handle_; }
  // The folder that the library was found in. It is empty if the library is not open.
  std::string folder() const;

  // The address of a symbol. It is null if the library has no such symbol, or is not open.
  void* find(const char* symbol) const;
  template <class Function>
  Function* find_function(const char* symbol) const {
    return reinterpret_cast<Function*>(find(symbol));
  }

 private:
  void* handle_ = nullptr;
};

// The path of the library or executable that holds `address`, or nothing if that is not known.
std::string path_of_library_at(const void* address);

// The path that the library called `name` would have in the same folder as Taper's own library. For example,
// "taper_gpu" gives "/usr/lib/libtaper_gpu.so".
std::string path_beside_taper(std::string_view name);

// Whether the process has loaded a library whose path contains `part`.
bool is_library_loaded(const char* part);

// The system call behind SharedLibrary::open(). It is alone in its source file so that a static executable
// can define its own, which returns null: dlopen() would need the very C library that the executable was
// linked with.
void* load_library(const char* name, LoadMode mode);

}  // namespace taper::detail::platform
