// What went wrong in a job, from its ranks' dumps.
#pragma once

#include <set>

#include "distributed/flight/dumps.h"
#include "distributed/flight/words.h"

namespace taper::detail::flight {

struct Finding {
  // The earlier, the surer it is to be the cause.
  enum class Kind : uint8_t {
    different_operation,
    different_size,
    different_dtype,
    different_argument,
    lost_rank,
    missing_dump,
    missing_call,
    unfinished,
    error
  };

  Kind kind;
  std::string sentence;
  std::vector<int> ranks;         // To blame. None where ranks disagree and there is no majority.
  std::vector<int> waiting = {};  // That made the call.
  std::string group = {};
  std::vector<int> members = {};
  std::string operation = {};
  int64_t sequence = -1;
  std::string call = {};                // Such as "all_reduce #5 in group 1 (ranks 0 and 2)".
  std::string site = {}, purpose = {};  // Of the call that is meant. Empty where no side is to blame.
  std::vector<Side> sides = {};  // Where ranks disagree: all of them, with any that are to blame first.
};
std::string to_string(Finding::Kind kind);

// The likeliest cause comes first. There are none if all ranks agree, and none waits.
std::vector<Finding> examine(const Flight& flight);

// The rest is shared by the files that examine.

// One group of the job, and what the dumps say of its ranks.
struct Scene {
  const Log* log_of(int rank) const;
  // Blames the right ones for a call that `waiting` have made, and `behind` have not, though they have dumps.
  // `others` are all that the call needs. Nothing if none is to blame.
  std::optional<Finding> blame(Finding finding, const std::vector<int>& behind,
                               const std::vector<int>& others) const;
  // Without its kind, sentence and ranks.
  Finding finding_for(const Call& call, std::string name, std::vector<int> waiting) const;

  const Flight& flight;
  bool is_taper;
  std::map<int, std::string> fates;  // Of the ranks that are known to have ended or stopped.
  std::set<int> left;
  std::string group = {}, where = {};
  std::vector<int> members = {};
};

// With `by_shape`, operands with as many elements but other shapes differ too, which stalls nothing.
void examine_collectives(const Scene& scene, bool by_shape, std::vector<Finding>& findings);
void examine_messages(const Scene& scene, std::vector<Finding>& findings);
inline Side side_of(std::vector<int> ranks, const Form& what) {
  return {std::move(ranks), what.site, what.purpose};
}
// Such as "float32 [2, 3]".
std::string operands_of(const Form& what);

}  // namespace taper::detail::flight
