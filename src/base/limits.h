// Naming and enforcing the limits.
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
// The rank's limit is no higher, as sets of dimensions are bit masks.
inline constexpr int64_t kMaxRank = 64;

Limit find_limit(std::string_view name);

// `pattern` says what is too large, with {} for the limit.
[[noreturn]] void fail_limit(Limit limit, const char* pattern);

inline void check_limit(Limit limit, int64_t value, const char* pattern) {
  if (value > get_limit(limit)) [[unlikely]]
    fail_limit(limit, pattern);
}

}  // namespace taper::detail
