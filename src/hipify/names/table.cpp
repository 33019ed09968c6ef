#include "hipify/names/table.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <string>

#include "hipify/syntax/lexer.h"

namespace taper::detail::hipify {
namespace {

// The numbers are offsets into kStrings.
struct Row {
  uint32_t cuda;
  uint32_t hip;
  uint32_t roc;
  uint32_t library;
  uint32_t advice;
  bool begins_qualified_name;
};

// This defines four arrays. The generator computes the same two hashes as the functions below.
//   kStrings  All the texts, each ending in a null character.
//   kRows     A Row for each name.
//   kSlots    A hash table with linear probing. A slot holds a row's index plus one, or 0 if it is empty.
//   kStarts   A set of 65,536 bits, in which the hash of the first four bytes of each name is set.
#include "hipify_names.inc"

uint32_t fnv1a_hash(std::string_view text) {
  uint32_t hash = 2166136261;
  for (const char c : text) hash = (hash ^ static_cast<unsigned char>(c)) * 16777619;
  return hash;
}

}  // namespace

bool may_be_in_table(std::string_view word) {
  if (word.size() < 3) return false;
  // A copy of a constant size compiles to a plain load.
  uint32_t start = 0;
  if (word.size() == 3) {
    std::memcpy(&start, word.data(), 3);
  } else {
    std::memcpy(&start, word.data(), 4);
  }
  const uint32_t bit = (start * 2654435761U) >> 16;  // Knuth's multiplicative hash.
  return ((kStarts[bit / 64] >> (bit % 64)) & 1) != 0;
}

std::optional<NameEntry> find_name(std::string_view cuda) {
  if (!may_be_in_table(cuda)) return std::nullopt;
  for (uint32_t position = fnv1a_hash(cuda);; ++position) {
    const uint16_t slot = kSlots[position % std::size(kSlots)];
    if (slot == 0) return std::nullopt;
    const Row& row = kRows[slot - 1];
    if (cuda != &kStrings[row.cuda]) continue;
    return NameEntry{&kStrings[row.hip], &kStrings[row.roc], &kStrings[row.library], &kStrings[row.advice],
                     row.begins_qualified_name};
  }
}

std::optional<NameEntry> find_family(std::string_view name) {
  constexpr size_t kMinPrefix = 4;
  constexpr size_t kMaxPrefix = 20;
  if (name.size() <= kMinPrefix) return std::nullopt;
  for (size_t end = std::min(name.size() - 1, kMaxPrefix); end >= kMinPrefix; --end) {
    const bool begins_word = name[end - 1] == '_' || (!is_upper(name[end - 1]) && is_upper(name[end]));
    if (!begins_word) continue;
    const std::optional<NameEntry> family = find_name(std::string(name.substr(0, end)) + "...");
    if (family) return family;
  }
  return std::nullopt;
}

}  // namespace taper::detail::hipify
