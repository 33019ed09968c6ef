// What each name and header becomes under a set of options: the user's map, and then the built-in table.
#pragma once

#include <taper/hipify.h>

#include <bitset>
#include <functional>
#include <optional>
#include <set>
#include <unordered_map>

#include "hipify/names.h"

namespace taper::detail::hipify {

using taper::hipify::Options;
using taper::hipify::Warning;

inline constexpr size_t kMostKeyBytes = 1000;  // Of the user's map.

struct Mapping {
  std::string target;  // Empty if the name stays.
  std::string_view library;
  std::string warning;  // Empty if there is nothing to say.
};

// The warning for a name that stays.
std::string no_equivalent(std::string_view cuda, std::string_view advice);

// Many threads may read one. The options must outlive it.
class Vocabulary {
 public:
  explicit Vocabulary(const Options& options);

  const Options& options() const { return options_; }
  // Nothing if it is not in the table.
  std::optional<Name> find(std::string_view cuda) const;
  Mapping mapped(std::string_view cuda, const Name& name) const;
  std::optional<Mapping> header(std::string_view path) const;

  struct Custom {
    size_t length;
    std::string_view target;
  };
  bool may_have_custom(std::string_view source) const;
  // The longest key of the user's map that stands at `at`, and does not end inside a word.
  std::optional<Custom> custom(std::string_view text, size_t at) const;

 private:
  const Options& options_;
  std::unordered_map<std::string_view, std::string_view> custom_;
  std::set<size_t, std::greater<>> lengths_;
  std::bitset<256> first_bytes_;
};

}  // namespace taper::detail::hipify
