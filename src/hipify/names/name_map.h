// Says what each CUDA name and header becomes under a set of options. The user's custom map comes first, and
// the built-in table after it.
#pragma once

#include <taper/hipify.h>

#include <bitset>
#include <functional>
#include <optional>
#include <set>
#include <unordered_map>

#include "hipify/names/table.h"

namespace taper::detail::hipify {

using taper::hipify::Options;
using taper::hipify::Warning;

// What to do with one name or header.
struct Mapping {
  std::string replacement;  // Empty if the name stays.
  std::string_view library;
  std::string warning;  // Empty if there is nothing to say.
};

// The text of the warning for a name that stays because HIP has nothing like it.
std::string no_equivalent_warning(std::string_view cuda, std::string_view advice);

// Many threads may read a NameMap at once. The options must outlive it.
class NameMap {
 public:
  explicit NameMap(const Options& options);

  const Options& options() const { return options_; }
  // Like find_name(), but leaves out PyTorch's names unless the options ask for them.
  std::optional<NameEntry> find(std::string_view cuda) const;
  Mapping map_name(std::string_view cuda, const NameEntry& entry) const;
  // Returns nothing if the header is not one of CUDA's.
  std::optional<Mapping> map_header(std::string_view path) const;

  struct CustomMatch {
    size_t length;  // Of the key.
    std::string_view replacement;
  };
  // A quick filter. If it is false, match_custom() finds nothing in the source.
  bool may_have_custom_keys(std::string_view source) const;
  // The longest key of the custom map that begins at `at` and does not end inside a word.
  std::optional<CustomMatch> match_custom(std::string_view text, size_t at) const;

 private:
  const Options& options_;
  std::unordered_map<std::string_view, std::string_view> custom_;
  std::set<size_t, std::greater<>> key_lengths_;  // Longest first.
  std::bitset<256> key_first_bytes_;
};

}  // namespace taper::detail::hipify
