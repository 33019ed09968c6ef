// Enforcing the limits of <taper/limits.h>, and finding them by name.
#pragma once

#include <taper/limits.h>

#include <string>
#include <string_view>

#include "base/check.h"

namespace taper {
std::string to_string(Limit limit);
}

namespace taper::detail {

inline constexpr int kLimitCount = static_cast<int>(Limit::memory_bytes) + 1;
// The limit on a tensor's rank cannot be raised past this, because a set of dimensions is a 64-bit mask.
inline constexpr int64_t kMaxRank = 64;

// Throws if no limit has that name.
Limit find_limit(std::string_view name);

// Throws an Error that tells the user which limit to raise. `pattern` says what is too large, and has {} for
// the limit's value.
[[noreturn]] void fail_limit(Limit limit, const char* pattern);

inline void check_limit(Limit limit, int64_t value, const char* pattern) {
  if (value > get_limit(limit)) [[unlikely]]
    fail_limit(limit, pattern);
}

}  // namespace taper::detail
