// The built-in table of CUDA's names and headers. It is constant data, made from the lists in names/.
#pragma once

#include <optional>
#include <string_view>

namespace taper::detail::hipify {

// The library of the names that only extension mode maps.
inline constexpr std::string_view kPyTorch = "PyTorch";

struct Name {
  std::string_view hip, roc;  // Empty where there is none.
  std::string_view library;
  std::string_view advice;  // Only a name that gets a warning has some.
  bool begins_longer;       // As `thrust` begins `thrust::cuda`.
};

// Quickly false for nearly all words that have neither an entry nor a family.
bool may_be_name(std::string_view word);
// A word, words joined by `::`, a header's path, or a folder of headers with its last slash.
std::optional<Name> find_name(std::string_view cuda);
// The entry of the longest prefix, such as `nvml...`, after which a new word begins in the name.
std::optional<Name> find_family(std::string_view name);

}  // namespace taper::detail::hipify
