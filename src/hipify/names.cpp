#include "hipify/names.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <string>

#include "hipify/lexer.h"

namespace taper::detail::hipify {
namespace {

struct Row {
  uint32_t cuda, hip, roc, library, advice;  // Places in kStrings.
  bool begins_longer;
};

// kSlots holds a row's index plus one. kStarts has a bit for the first four bytes of each name.
#include "hipify_names.inc"

}  // namespace

bool may_be_name(std::string_view word) {
  if (word.size() < 3) return false;
  uint32_t start = 0;
  word.size() > 3 ? std::memcpy(&start, word.data(), 4) : std::memcpy(&start, word.data(), 3);
  const uint32_t bit = start * 2654435761U >> 16;
  return (kStarts[bit / 64] >> bit % 64 & 1) != 0;
}

std::optional<Name> find_name(std::string_view cuda) {
  if (!may_be_name(cuda)) return {};
  uint32_t hash = 2166136261;
  for (const char c : cuda) hash = (hash ^ static_cast<unsigned char>(c)) * 16777619;
  for (; const uint16_t slot = kSlots[hash % std::size(kSlots)]; ++hash) {
    const Row& row = kRows[slot - 1];
    if (cuda == &kStrings[row.cuda])
      return Name{&kStrings[row.hip], &kStrings[row.roc], &kStrings[row.library], &kStrings[row.advice],
                  row.begins_longer};
  }
  return {};
}

std::optional<Name> find_family(std::string_view name) {
  constexpr size_t kShortestPrefix = 4;
  constexpr size_t kLongestPrefix = 20;
  if (name.size() <= kShortestPrefix) return {};
  for (size_t end = std::min(name.size() - 1, kLongestPrefix); end >= kShortestPrefix; --end) {
    if (name[end - 1] != '_' && (is_upper(name[end - 1]) || !is_upper(name[end]))) continue;
    if (const std::optional<Name> family = find_name(std::string(name.substr(0, end)) + "...")) return family;
  }
  return {};
}

}  // namespace taper::detail::hipify
