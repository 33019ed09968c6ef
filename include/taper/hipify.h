// Translates CUDA source to HIP. Link taper::hipify, which needs no other part of Taper.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace taper::hipify {

struct Options {
  bool hip_launch = false;  // Rewrites `kernel<<<...>>>(...)` as hipLaunchKernelGGL.
  bool roc = false;         // Prefers rocBLAS, rocSPARSE, rocSOLVER and rocRAND to their hip wrappers.
  bool extension = false;   // Also maps PyTorch's own names and headers.
  bool comments = false, strings = false;  // Also maps names in those.
  // Names, headers or any other text, with what replaces each. They come before the built-in names.
  std::map<std::string, std::string> custom_map;
};

// Something that a person has to look at.
struct Warning {
  size_t line = 0, column = 0;  // In the source, from 1. Columns count bytes.
  std::string kind;             // One of those that docs/hipify.md lists.
  std::string name;             // The word that it is about.
  std::string message;          // With advice.
};

struct Translation {
  std::string text;
  std::vector<Warning> warnings;
};

// The extension of `file_name` says whether nvcc would have included its runtime unasked. Throws taper::Error
// for text that is too long, or in UTF-16 or UTF-32.
Translation translate(std::string_view source, const Options& options = {},
                      std::string_view file_name = "source.cu");

}  // namespace taper::hipify
