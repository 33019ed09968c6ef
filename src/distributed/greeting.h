// Before each collective, its ranks tell each other what they are about to do. The engines would answer a
// disagreement with a hang, wrong numbers or the end of the process, and would not say who is missing.
#pragma once

#include "distributed/flight/words.h"
#include "distributed/job.h"
#include "distributed/reduction.h"

namespace taper::detail::cluster {

// Returns once all members have called the same. `operand` is such as "100 float32".
void greet(const Task& task, const std::string& operand = {});

// A call's innermost frame, for an error on another rank. A long path loses its beginning.
using SiteText = FixedText<176>;
SiteText text_of(const Site& site);

// Such as ". The call of rank 0 is at a.py:3, in f, and that of rank 1 at a.py:5, in f".
std::string name_sites(const std::vector<flight::Side>& sides);

// Sends and receives those that are not empty, by member, but for this rank's own.
void exchange(const Task& task, const std::vector<Bytes>& sends, const std::vector<Bytes>& receives,
              const char* lack);

}  // namespace taper::detail::cluster
