#include "hipify/names.h"

#include <cstdint>
#include <iterator>

namespace taper::detail::hipify {
namespace {

struct Row {
  uint32_t cuda, hip, roc, library, advice;  // Places in kStrings.
  bool begins_longer;
};

// kSlots holds a row's index plus one. kStarts has a bit for the first two bytes of each name, which spares
// most words the hash.
#include "hipify_names.inc"

}  // namespace

std::optional<Name> find_name(std::string_view cuda) {
  if (cuda.size() < 2 || (kStarts[cuda[0] & 127] >> (cuda[1] & 63) & 1) == 0) return {};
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

}  // namespace taper::detail::hipify
