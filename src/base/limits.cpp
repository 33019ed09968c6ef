#include "base/limits.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <limits>

#include "base/platform/host.h"
#include "base/text.h"

namespace taper {
namespace detail {
namespace {

constexpr int64_t kAnySize = std::numeric_limits<int64_t>::max();
constexpr int64_t kHostMemory = 0;  // As a default, this stands for the memory that the process may use.

struct LimitInfo {
  std::string_view name;
  int64_t default_value;
  int64_t max_value;
};

// In the order of Limit. Nested structures are read by recursion, and the maximum of `nesting` keeps the
// stack within half a megabyte.
constexpr std::array<LimitInfo, kLimitCount> kLimits{{
  {"entries", 1'000'000, kAnySize},
  {"unpacked_bytes", kHostMemory, kAnySize},
  {"json_depth", 1000, kAnySize},
  {"nesting", 64, 128},
  {"pickle_objects", 5'000'000, kAnySize},
  {"pickle_values", 2'000'000, kAnySize},
  {"rank", kMaxRank, kMaxRank},
  {"allocation_bytes", kHostMemory, kAnySize},
  {"memory_bytes", kHostMemory, kAnySize},
}};

// A value is 0 until its limit is first read or set.
constinit std::array<std::atomic<int64_t>, kLimitCount> limit_values{};

const LimitInfo& info_of(Limit limit) { return kLimits[static_cast<size_t>(limit)]; }
std::atomic<int64_t>& stored_value(Limit limit) { return limit_values[static_cast<size_t>(limit)]; }

int64_t checked_limit_value(Limit limit, int64_t value) {
  const int64_t max = info_of(limit).max_value;
  check(value >= 1 && value <= max, "the limit '{}' must be from 1 to {}, not {}", limit, max, value);
  return value;
}

// The value that TAPER_LIMITS gives to `limit`, if any. The variable is a list such as "entries=10,rank=8".
std::optional<int64_t> value_in_environment(Limit limit) {
  const char* variable = std::getenv("TAPER_LIMITS");
  std::optional<int64_t> found;
  for (std::string_view rest = variable ? variable : ""; !rest.empty();) {
    const std::string_view item = take_until(rest, ',');
    std::string_view digits = item;
    const std::string_view name = take_until(digits, '=');
    const std::optional<int64_t> value = parse_decimal<int64_t>(digits);
    if (!value) fail("'{}' must be a name, '=' and a whole number", item);
    if (find_limit(name) == limit) found = checked_limit_value(limit, *value);
  }
  return found;
}

// This is kept out of line so that get_limit(), which each allocation calls, stays small.
[[gnu::noinline]] int64_t initialize_limit(Limit limit) {
  int64_t value = info_of(limit).default_value;
  if (value == kHostMemory) value = platform::usable_memory();
  value = with_error_context("TAPER_LIMITS", [&] { return value_in_environment(limit); }).value_or(value);
  // Another thread may have set the limit meanwhile, and its value wins.
  int64_t current = 0;
  return stored_value(limit).compare_exchange_strong(current, value) ? value : current;
}

}  // namespace

Limit find_limit(std::string_view name) {
  std::array<std::string_view, kLimitCount> names;
  for (int i = 0; i < kLimitCount; ++i) {
    names[i] = kLimits[i].name;
    if (names[i] == name) return static_cast<Limit>(i);
  }
  fail("there is no limit '{}', only: {}", name, join(names));
}

void fail_limit(Limit limit, const char* pattern) {
  const int64_t value = get_limit(limit);
  std::string message = format(pattern, value);
  if (value < info_of(limit).max_value)
    message += format(". If that is expected, raise the limit '{}'", limit);
  const bool is_memory = limit == Limit::allocation_bytes || limit == Limit::memory_bytes;
  raise(is_memory ? Error::Kind::memory : Error::Kind::runtime, "{}", {message});
}

}  // namespace detail

std::string to_string(Limit limit) { return std::string(detail::info_of(limit).name); }

int64_t get_limit(Limit limit) {
  const int64_t value = detail::stored_value(limit).load(std::memory_order_relaxed);
  return value != 0 ? value : detail::initialize_limit(limit);
}

void set_limit(Limit limit, int64_t value) {
  detail::stored_value(limit) = detail::checked_limit_value(limit, value);
}

}  // namespace taper
