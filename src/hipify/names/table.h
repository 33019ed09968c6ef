// The built-in table of CUDA's names and headers. tools/generate_hipify_names.py makes it from the lists in
// this folder, as constant data.
#pragma once

#include <optional>
#include <string_view>

namespace taper::detail::hipify {

// The library of PyTorch's own names, which are mapped only with Options::extension.
inline constexpr std::string_view kPyTorch = "PyTorch";
// An entry with this as its HIP name says that the CUDA name is to be deleted.
inline constexpr std::string_view kDeletedName = "-";

struct NameEntry {
  std::string_view hip;  // Empty if HIP has no such name.
  std::string_view roc;  // The name in rocBLAS and its like. Empty if there is none.
  std::string_view library;
  std::string_view advice;     // Empty unless the name gets a warning.
  bool begins_qualified_name;  // As `thrust` begins the entry `thrust::cuda`.
};

// A quick filter. It is false for nearly all words that have neither an entry nor a family.
bool may_be_in_table(std::string_view word);

// `cuda` is a word, words joined by `::`, a header's path, or a folder of headers with its last slash.
std::optional<NameEntry> find_name(std::string_view cuda);

// A family is an entry such as `nvml...`, which stands for all unlisted names with that prefix. This finds
// the family with the longest prefix after which a new word of the name begins.
std::optional<NameEntry> find_family(std::string_view name);

}  // namespace taper::detail::hipify
