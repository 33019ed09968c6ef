// The handshake before each collective, in which the ranks tell each other which call they are making. Gloo
// and MPI would answer a mismatch with a hang, wrong numbers or an abort, and would not say which rank is
// missing.
#pragma once

#include "distributed/collectives/reduction.h"
#include "distributed/flight/common.h"
#include "distributed/job/job.h"

namespace taper::detail::cluster {

// Returns once all members have made the same call, and throws if their calls differ. `operand` describes the
// tensor, such as "100 float32".
void handshake(const Task& task, const std::string& operand = {});

// The innermost frame of a call site, in a form that can be sent to another rank for its error message. A
// long path loses its beginning.
using SiteText = FixedText<176>;
SiteText site_text(const Site& site);

// Says where each side of a mismatch made its call, such as ". The call of rank 0 is at a.py:3, in f, and
// that of rank 1 at a.py:5, in f".
std::string format_sides(const std::vector<flight::Side>& sides);

// Sends to and receives from each member, and waits for all transfers. Both lists are indexed by group rank.
// Empty entries and this rank's own are skipped. See Task::await() for `pending_action`.
void exchange(const Task& task, const std::vector<Bytes>& sends, const std::vector<Bytes>& receives,
              const char* pending_action);

}  // namespace taper::detail::cluster
