// What the flight recorder and `taper flight` share: the format's name and limits, and the wording of ranks
// and call sites.
#pragma once

#include <algorithm>
#include <vector>

#include "base/check.h"

namespace taper::detail::flight {

inline constexpr std::string_view kFormat = "taper flight";
inline constexpr int kVersion = 1;
inline constexpr int kMaxRanks = 65536;

// Formats ascending ranks, such as "rank 3", "ranks 0 and 2" or "ranks 0-2, 5 and 7".
inline std::string format_ranks(const std::vector<int>& ranks) {
  constexpr size_t kMaxRuns = 8;
  std::vector<std::string> runs;
  size_t first = 0;
  while (first < ranks.size()) {
    if (runs.size() == kMaxRuns) {
      runs.push_back(format("{} more", ranks.size() - first));
      break;
    }
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last < first + 2) last = first;  // Two neighbours are listed, and not written as a range.
    runs.push_back(first == last ? format("{}", ranks[first]) : format("{}-{}", ranks[first], ranks[last]));
    first = last + 1;
  }
  if (runs.empty()) return "no rank";
  if (runs.size() == 1) return (ranks.size() == 1 ? "rank " : "ranks ") + runs[0];
  const std::string last = runs.back();
  runs.pop_back();
  return format("ranks {} and {}", join(runs), last);
}

// Picks the singular or the plural form, to agree with format_ranks(ranks).
inline const char* verb(const std::vector<int>& ranks, const char* one, const char* several) {
  return ranks.size() == 1 ? one : several;
}

// Returns a text such as " in group 1 (ranks 0 and 2)", or an empty string for the default group.
inline std::string group_suffix(const std::string& name, const std::vector<int>& ranks) {
  return name == "0" ? "" : format(" in group {} ({})", name, format_ranks(ranks));
}

// One side of a mismatch: the ranks that made the same call from the same line of source.
struct Side {
  std::vector<int> ranks;
  std::string site;          // Such as "train.py:40, in step". Empty if it is not known.
  std::string purpose = {};  // One of the constants below, or empty for the program's own call.
};

// A call is taken to be the right one only if more than half of the ranks made it.
inline bool is_majority(size_t count, size_t all) { return 2 * count > all; }

// Adds a rank to the side with the same site and purpose, searching from index `first`. If there is none, it
// appends a new side.
inline void add_to_side(std::vector<Side>& sides, size_t first, int rank, const std::string& site,
                        const std::string& purpose) {
  const auto same =
      std::find_if(sides.begin() + static_cast<ptrdiff_t>(first), sides.end(),
                   [&](const Side& side) { return side.site == site && side.purpose == purpose; });
  if (same == sides.end()) {
    sides.push_back({{rank}, site, purpose});
  } else {
    same->ranks.push_back(rank);
  }
}

// The purposes of the calls that Taper makes on the program's behalf. A dump has them in round brackets at
// the end of a call's `detail`, so their text is part of the format.
inline constexpr std::string_view kGradientReduction = "DistributedDataParallel's gradient reduction";
inline constexpr std::string_view kBufferBroadcast = "DistributedDataParallel's buffer broadcast";
inline constexpr std::string_view kBucketOrder = "DistributedDataParallel's ordering of buckets";
inline constexpr std::string_view kReplicaSetup = "DistributedDataParallel's constructor";
inline constexpr std::string_view kShardedStep = "ZeroRedundancyOptimizer's step";
inline constexpr std::string_view kCheckpointSave = "the saving of a checkpoint";

inline std::string format_site(std::string_view file, int64_t line, std::string_view function) {
  return format("{}:{}, in {}", file, line, function);
}

inline std::string capitalized(std::string text) {
  if (!text.empty() && text[0] >= 'a' && text[0] <= 'z') text[0] = static_cast<char>(text[0] - 'a' + 'A');
  return text;
}

}  // namespace taper::detail::flight
