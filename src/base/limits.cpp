#include "base/limits.h"

#include <array>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <limits>

#include "base/machine.h"

namespace taper {
namespace detail {
namespace {

constexpr int64_t kAnySize = std::numeric_limits<int64_t>::max();
constexpr int64_t kHostMemory = 0;

struct LimitRow {
  std::string_view name;
  int64_t initial, highest;
};

// In the order of Limit. Nesting costs stack, which the highest keeps within half a megabyte.
constexpr std::array<LimitRow, kLimitCount> kLimits{{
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

constinit std::array<std::atomic<int64_t>, kLimitCount> limit_values{};  // 0 until first read or set.

const LimitRow& row_of(Limit limit) { return kLimits[static_cast<size_t>(limit)]; }

int64_t allowed(Limit limit, int64_t value) {
  check(value >= 1 && value <= row_of(limit).highest, "the limit '{}' must be from 1 to {}, not {}", limit,
        row_of(limit).highest, value);
  return value;
}

[[gnu::noinline]] int64_t first_value(Limit limit) {
  int64_t value = row_of(limit).initial == kHostMemory ? usable_memory() : row_of(limit).initial;
  const char* variable = std::getenv("TAPER_LIMITS");
  about("TAPER_LIMITS", [&] {
    for (std::string_view rest = variable ? variable : ""; !rest.empty();) {
      const std::string_view item = rest.substr(0, rest.find(','));
      rest.remove_prefix(std::min(item.size() + 1, rest.size()));
      const size_t sign = item.find('=');
      int64_t number = 0;
      check(sign != std::string_view::npos &&
                std::from_chars(item.data() + sign + 1, item.end(), number).ptr == item.end(),
            "'{}' must be a name, '=' and a whole number", item);
      if (find_limit(item.substr(0, sign)) == limit) value = allowed(limit, number);
    }
  });
  int64_t held = 0;
  return limit_values[static_cast<size_t>(limit)].compare_exchange_strong(held, value) ? value : held;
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
  raise(limit >= Limit::allocation_bytes ? Error::Kind::memory : Error::Kind::runtime,
        value == row_of(limit).highest ? "{}" : "{}. If that is expected, raise the limit '{}'",
        {format(pattern, value), limit});
}

}  // namespace detail

std::string to_string(Limit limit) { return std::string(detail::row_of(limit).name); }

int64_t get_limit(Limit limit) {
  const int64_t value = detail::limit_values[static_cast<size_t>(limit)].load(std::memory_order_relaxed);
  return value != 0 ? value : detail::first_value(limit);
}

void set_limit(Limit limit, int64_t value) {
  detail::limit_values[static_cast<size_t>(limit)] = detail::allowed(limit, value);
}

}  // namespace taper
