// Translating CUDA source to HIP. Link the CMake target taper::hipify, which needs no other part of Taper.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace taper::hipify {

// Options of translate().
struct Options {
  // Rewrites `kernel<<<...>>>(...)` as a call of hipLaunchKernelGGL.
  bool hip_launch = false;
  // Prefers rocBLAS, rocSPARSE, rocSOLVER and rocRAND to their hip wrappers.
  bool roc = false;
  // Also translates PyTorch's own names and headers.
  bool extension = false;
  // Also translates names inside comments, and inside strings.
  bool comments = false, strings = false;
  // Your own replacements for names, headers or any other text. They take precedence over the built-in names.
  std::map<std::string, std::string> custom_map;
};

// A place in the source that a person must port.
struct Warning {
  // The position in the source, counted from 1. Columns count bytes.
  size_t line = 0, column = 0;
  // "unsupported", "ptx", "warp-size", "unknown", "string" or "launch".
  std::string kind;
  // The word of the source that the warning is about.
  std::string name;
  // The problem, with advice.
  std::string message;
};

// The result of translate().
struct Translation {
  // The HIP source.
  std::string text;
  // What could not be translated, or needs a check.
  std::vector<Warning> warnings;
};

// Translates one source, and touches no file. The extension of `file_name` tells whether nvcc would have
// included the runtime's header implicitly. It throws taper::Error for a source that is too long, or is in
// UTF-16 or UTF-32.
Translation translate(std::string_view source, const Options& options = {},
                      std::string_view file_name = "source.cu");

}  // namespace taper::hipify
