// What the flight recorder and its reader share: the format's name, and how they speak of ranks.
#pragma once

#include <algorithm>
#include <vector>

#include "base/check.h"

namespace taper::detail::flight {

inline constexpr std::string_view kFormat = "taper flight";
inline constexpr int kVersion = 1;
inline constexpr int kMostRanks = 65536;

// Such as "rank 3", "ranks 0 and 2" or "ranks 0-2, 5 and 7". The ranks ascend.
inline std::string name_ranks(const std::vector<int>& ranks) {
  constexpr size_t kMostRuns = 8;
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    if (runs.size() == kMostRuns) {
      runs.push_back(format("{} more", ranks.size() - first));
      break;
    }
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last < first + 2) last = first;
    runs.push_back(first == last ? format("{}", ranks[first]) : format("{}-{}", ranks[first], ranks[last]));
  }
  if (runs.size() < 2) return runs.empty() ? "no rank" : (ranks.size() == 1 ? "rank " : "ranks ") + runs[0];
  const std::string last = runs.back();
  runs.pop_back();
  return format("ranks {} and {}", join(runs), last);
}

// The verb's form for those ranks.
inline const char* verb(const std::vector<int>& ranks, const char* one, const char* several) {
  return ranks.size() == 1 ? one : several;
}

// Such as " in group 1 (ranks 0 and 2)", or nothing for the group of all ranks.
inline std::string in_group(const std::string& name, const std::vector<int>& ranks) {
  return name == "0" ? "" : format(" in group {} ({})", name, name_ranks(ranks));
}

// Some ranks that made one call at one place in the source, where other ranks made another.
struct Side {
  std::vector<int> ranks;
  std::string site;          // Such as "train.py:40, in step". Empty if it is not known.
  std::string purpose = {};  // One of those below, if the call was not the program's own.
};

// Only more than half of the ranks can say what the right call was.
inline bool is_majority(size_t count, size_t all) { return 2 * count > all; }

// Adds a rank to the side from `first` on that has its site and purpose, or else as a new one.
inline void join_side(std::vector<Side>& sides, size_t first, int rank, const std::string& site,
                      const std::string& purpose) {
  const auto same =
      std::find_if(sides.begin() + static_cast<ptrdiff_t>(first), sides.end(),
                   [&](const Side& side) { return side.site == site && side.purpose == purpose; });
  same == sides.end() ? sides.push_back({{rank}, site, purpose}) : same->ranks.push_back(rank);
}

// A call's `detail` ends in one of these, in round brackets, if Taper made the call for the program.
inline constexpr std::string_view kGradientReduction = "DistributedDataParallel's gradient reduction";
inline constexpr std::string_view kBufferBroadcast = "DistributedDataParallel's buffer broadcast";
inline constexpr std::string_view kBucketOrder = "DistributedDataParallel's ordering of buckets";
inline constexpr std::string_view kReplicaSetup = "DistributedDataParallel's constructor";
inline constexpr std::string_view kShardedStep = "ZeroRedundancyOptimizer's step";
inline constexpr std::string_view kCheckpointSave = "the saving of a checkpoint";

inline std::string name_site(std::string_view file, int64_t line, std::string_view function) {
  return format("{}:{}, in {}", file, line, function);
}

inline std::string capitalized(std::string text) {
  if (!text.empty() && text[0] >= 'a' && text[0] <= 'z') text[0] = static_cast<char>(text[0] - 'a' + 'A');
  return text;
}

}  // namespace taper::detail::flight
