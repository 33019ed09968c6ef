// Works out from the ranks' dumps what went wrong in a job.
#pragma once

#include <set>

#include "distributed/flight/common.h"
#include "distributed/flight/dumps.h"

namespace taper::detail::flight {

struct Finding {
  // An earlier kind is more likely to be the root cause.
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
  std::string summary;
  std::vector<int> ranks;         // The ranks to blame. It is empty if ranks disagree with no majority.
  std::vector<int> waiting = {};  // The ranks that made the call.
  std::string group = {};
  std::vector<int> members = {};
  std::string operation = {};
  int64_t sequence = -1;
  std::string call = {};  // Such as "all_reduce #5 in group 1 (ranks 0 and 2)".
  // The site and purpose of the call in question. They are empty if no side is to blame.
  std::string site = {};
  std::string purpose = {};
  std::vector<Side> sides = {};  // All sides of a mismatch, with those to blame first.
};
std::string to_string(Finding::Kind kind);

// Returns the findings, with the likeliest cause first. There are none if all ranks agree and no rank is
// waiting.
std::vector<Finding> analyze(const JobDumps& job_dumps);

// The rest of this header is shared by the files that implement analyze().

// One group of the job, and what the dumps say of its ranks.
struct GroupContext {
  // Returns null if the rank has no dump, or its dump lacks this group.
  const GroupLog* log_of(int rank) const;
  // Decides which ranks to blame for a call that `finding.waiting` have made. `behind` are the ranks whose
  // dumps show that they have not made it, and `others` are all the ranks that the call needs. Returns
  // nothing if no rank is to blame.
  std::optional<Finding> blame(Finding finding, const std::vector<int>& behind,
                               const std::vector<int>& others) const;
  // Starts a finding about a call. The caller sets its kind, summary and ranks.
  Finding finding_for(const Call& call, std::string name, std::vector<int> waiting) const;

  const JobDumps& job_dumps;
  bool is_taper;
  // For each rank that is known to have ended or stopped, a phrase such as "ended by SIGSEGV".
  std::map<int, std::string> exit_reasons;
  std::set<int> left;  // The ranks that left the job normally.
  std::string group = {};
  std::string where = {};  // The group's group_suffix().
  std::vector<int> members = {};
};

// Each of these appends its findings in one group. With `by_shape`, operands with equal numbers of elements
// but different shapes also count as a mismatch, although they stall nothing.
void analyze_collectives(const GroupContext& context, bool by_shape, std::vector<Finding>& findings);
void analyze_messages(const GroupContext& context, std::vector<Finding>& findings);
inline Side side_of(std::vector<int> ranks, const CallSignature& signature) {
  return {std::move(ranks), signature.site, signature.purpose};
}
// Returns a text such as "float32 [2, 3]".
std::string format_operands(const CallSignature& signature);

}  // namespace taper::detail::flight
