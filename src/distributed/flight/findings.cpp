// Decides which ranks are to blame within a group, and orders the findings of all groups.
#include "distributed/flight/findings.h"

#include <numeric>

#include "distributed/flight/common.h"

namespace taper::detail::flight {
namespace {

using Kind = Finding::Kind;

template <class Predicate>
std::vector<int> ranks_where(std::vector<int> ranks, Predicate predicate) {
  std::erase_if(ranks, std::not_fn(predicate));
  return ranks;
}

std::vector<int> all_ranks(const JobDumps& job_dumps) {
  std::vector<int> ranks(job_dumps.dumps.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

bool has_pending_call(const Dump& dump) {
  return std::ranges::any_of(dump.groups, [](const auto& group) {
    return std::ranges::any_of(group.second.collectives, &Call::is_pending) ||
           std::ranges::any_of(group.second.messages, &Call::is_pending);
  });
}

// Gathers what Taper's ranks reported about themselves and each other. Ranks that are cut off from each other
// report each other as lost, so a rank that has a dump counts as lost only if it has the most reports.
GroupContext context_of(const JobDumps& job_dumps) {
  GroupContext context{job_dumps, false, {}, {}};
  std::map<int, int> votes;
  int max_votes = 0;
  for (const auto& dump : job_dumps.dumps) {
    if (!dump) continue;
    context.is_taper = dump->is_taper;
    for (const int rank : dump->lost) max_votes = std::max(max_votes, ++votes[rank]);
    context.left.insert(dump->left.begin(), dump->left.end());
    const bool has_crashed =
        dump->reporter < 0 &&
        std::set<std::string>{"SIGABRT", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL"}.contains(dump->reason);
    if (has_crashed) context.exit_reasons[dump->rank] = "ended by " + dump->reason;
    if (dump->reporter == dump->rank && !has_pending_call(*dump))
      context.exit_reasons[dump->rank] = format("failed ({})", dump->reason);
  }
  for (const auto& [rank, count] : votes) {
    if (rank >= std::ssize(job_dumps.dumps) || (job_dumps.dumps[rank] && count < max_votes)) continue;
    const Dump* dump = job_dumps.dumps[rank].get();
    const bool ended_by_signal =
        dump && dump->reporter < 0 && dump->reason.starts_with("SIG") && dump->reason != "SIGUSR1";
    context.exit_reasons.try_emplace(
        rank, ended_by_signal ? "ended by " + dump->reason : "died or stopped answering");
  }
  return context;
}

// Returns the members of each group that has been used. PyTorch's Gloo does not list them, so any rank that
// has used a group also counts as a member.
std::map<std::string, std::vector<int>> members_of(const JobDumps& job_dumps) {
  std::map<std::string, std::vector<int>> stated;
  std::map<std::string, std::vector<int>> seen;
  for (const auto& dump : job_dumps.dumps) {
    if (!dump) continue;
    for (const auto& [name, log] : dump->groups) {
      if (!stated.contains(name) && (!log.ranks.empty() || log.is_default))
        stated[name] = log.is_default ? all_ranks(job_dumps) : log.ranks;
      if (!log.collectives.empty() || !log.messages.empty()) seen[name].push_back(dump->rank);
    }
  }
  for (auto& [name, ranks] : seen) {
    std::vector<int> both;
    std::ranges::set_union(stated[name], ranks, std::back_inserter(both));
    ranks = std::move(both);
  }
  return seen;
}

// Returns a phrase that follows the ranks' names.
std::string no_dump_phrase(const std::vector<int>& ranks) {
  return format("wrote no dump. {} probably killed or paused", verb(ranks, "It was", "They were"));
}

// Looks for a cause that lies outside any call: a rank that ended between collectives, or that has no dump.
std::optional<Finding> cause_outside_calls(const GroupContext& context) {
  const std::vector<int> absent = ranks_where(all_ranks(context.job_dumps), [&](int rank) {
    return !context.job_dumps.dumps[rank] && !context.left.contains(rank);
  });
  if (!context.exit_reasons.empty() &&
      (absent.empty() || context.job_dumps.dumps[context.exit_reasons.begin()->first])) {
    const auto& [rank, exit_reason] = *context.exit_reasons.begin();
    return Finding{Kind::error, format("rank {} {}, between two collectives", rank, exit_reason), {rank}};
  }
  if (absent.empty()) return std::nullopt;
  return Finding{
    Kind::missing_dump,
    format("{} {}. The other ranks agree on every collective", format_ranks(absent), no_dump_phrase(absent)),
    absent};
}

// Rewords a finding whose missing ranks are waiting in the call of `other`. If both calls have equally many
// waiting ranks, neither side is blamed.
void describe_deadlock(Finding& finding, const Finding& other) {
  finding.summary += format(". Rank {} waits in {} instead", finding.ranks[0], other.call);
  finding.sides = {Side{other.waiting, other.site, other.purpose},
                   Side{finding.waiting, finding.site, finding.purpose}};
  if (other.waiting.size() != finding.waiting.size()) return;
  finding.summary =
      format("there is no majority: {} {} in {}, and {} in {}", format_ranks(finding.waiting),
             verb(finding.waiting, "waits", "wait"), finding.call, format_ranks(other.waiting), other.call);
  finding.ranks.clear();
  finding.site.clear();
  finding.purpose.clear();
}

// Orders the findings by how likely each is to be the root cause. A rank that misses a call because it waits
// in another call is not the cause. So the findings fall into three tiers: those that blame an unblocked rank
// or no rank, deadlocks, and calls that are merely unfinished.
void put_cause_first(std::vector<Finding>& findings) {
  std::map<int, std::vector<const Finding*>> waits;
  for (const Finding& finding : findings) {
    for (const int rank : finding.kind == Kind::unfinished ? std::vector<int>() : finding.waiting)
      waits[rank].push_back(&finding);
  }
  const auto blocking_call = [&](const Finding& finding, int rank) -> const Finding* {
    const auto other =
        std::ranges::find_if(waits[rank], [&](const Finding* wait) { return wait != &finding; });
    return finding.kind != Kind::missing_call || other == waits[rank].end() ? nullptr : *other;
  };
  enum Tier : uint8_t { cause, deadlock, merely_unfinished };
  std::vector<std::pair<Tier, Finding>> ranked;
  for (const Finding& finding : findings) {
    const std::vector<int> unblocked =
        ranks_where(finding.ranks, [&](int rank) { return !blocking_call(finding, rank); });
    Tier tier = cause;
    if (finding.kind == Kind::unfinished) {
      tier = merely_unfinished;
    } else if (unblocked.empty() && !finding.ranks.empty()) {
      tier = deadlock;
    }
    Finding& copy = ranked.emplace_back(tier, finding).second;
    if (!unblocked.empty()) copy.ranks = unblocked;
    if (tier == deadlock) describe_deadlock(copy, *blocking_call(finding, finding.ranks[0]));
    if (tier == cause && unblocked.size() < finding.ranks.size())
      copy.summary += format(". Of the missing ranks, only {} {} not waiting in another call",
                             format_ranks(unblocked), verb(unblocked, "is", "are"));
  }
  std::ranges::stable_sort(ranked, {}, [](const auto& each) {
    return std::tuple(each.first, each.second.kind, each.second.ranks.size(), each.second.waiting.size());
  });
  findings.clear();
  for (auto& [tier, finding] : ranked) findings.push_back(std::move(finding));
}

}  // namespace

std::string to_string(Kind kind) {
  return std::array{"different_operation", "different_size", "different_dtype",
                    "different_argument",  "lost_rank",      "missing_dump",
                    "missing_call",        "unfinished",     "error"}[static_cast<size_t>(kind)];
}

std::string format_operands(const CallSignature& signature) {
  return signature.shapes.empty() ? signature.dtypes : signature.dtypes + " " + signature.shapes;
}

const GroupLog* GroupContext::log_of(int rank) const {
  const Dump* dump = job_dumps.dumps[rank].get();
  return dump && dump->groups.contains(group) ? &dump->groups.at(group) : nullptr;
}

Finding GroupContext::finding_for(const Call& call, std::string name, std::vector<int> waiting) const {
  return {.kind = Kind::unfinished,
          .summary = "",
          .ranks = {},
          .waiting = std::move(waiting),
          .group = group,
          .members = members,
          .operation = call.signature->name,
          .sequence = call.sequence,
          .call = std::move(name) + where,
          .site = call.signature->site,
          .purpose = call.signature->purpose};
}

std::optional<Finding> GroupContext::blame(Finding finding, const std::vector<int>& behind,
                                           const std::vector<int>& others) const {
  const std::vector<int> absent =
      ranks_where(others, [&](int rank) { return !job_dumps.dumps[rank] && !left.contains(rank); });
  const std::vector<int> departed = ranks_where(others, [&](int rank) {
    return left.contains(rank) && !std::ranges::binary_search(finding.waiting, rank);
  });
  const std::vector<int> ended = ranks_where(others, [&](int rank) { return exit_reasons.contains(rank); });
  const std::vector<int> lost_without_dump =
      ranks_where(absent, [&](int rank) { return exit_reasons.contains(rank); });
  // After a failure that Taper detected, each rank that could still answer has dumped.
  const bool was_failure_reported =
      std::ranges::any_of(job_dumps.dumps, [](const auto& dump) { return dump && dump->reporter >= 0; });
  const auto conclude = [&](Kind kind, const std::vector<int>& ranks, const std::string& phrase) {
    std::erase_if(finding.waiting, [&](int rank) { return std::ranges::binary_search(ranks, rank); });
    finding.kind = kind;
    finding.ranks = ranks;
    finding.summary = format("{} {}", format_ranks(ranks), phrase);
    if (!finding.waiting.empty())
      finding.summary +=
          format(", for which {} {}", format_ranks(finding.waiting), verb(finding.waiting, "waits", "wait"));
    return finding;
  };
  if (!lost_without_dump.empty())
    return conclude(Kind::missing_dump, lost_without_dump,
                    format("wrote no dump, and died or stopped answering in or before {}", finding.call));
  if (!ended.empty()) {
    const bool is_before = std::ranges::binary_search(behind, ended[0]);
    return conclude(
        Kind::lost_rank, ended,
        format("{} {} {}", exit_reasons.at(ended[0]), is_before ? "before" : "in or before", finding.call));
  }
  if (!departed.empty())
    return conclude(Kind::missing_call, departed, format("left the job without calling {}", finding.call));
  // A launcher ends the other ranks wherever they happen to be, so a rank that is behind is then weak
  // evidence.
  if (!absent.empty() && (behind.empty() || (is_taper && !was_failure_reported)))
    return conclude(Kind::missing_dump, absent,
                    format("{} in or before {}", no_dump_phrase(absent), finding.call));
  if (behind.empty()) return std::nullopt;
  conclude(Kind::missing_call, behind, format("never called {}", finding.call));
  if (!absent.empty()) finding.summary += format(", and {} wrote no dump", format_ranks(absent));
  if (!is_taper) {
    finding.ranks.clear();
    std::ranges::set_union(behind, absent, std::back_inserter(finding.ranks));
  }
  return finding;
}

std::vector<Finding> analyze(const JobDumps& job_dumps) {
  GroupContext context = context_of(job_dumps);
  std::vector<Finding> findings;
  const std::map<std::string, std::vector<int>> groups = members_of(job_dumps);
  // If nothing else is wrong in PyTorch's dumps, a second round also compares shapes.
  for (const bool by_shape : {false, true}) {
    for (const auto& [name, members] : groups) {
      context.group = name;
      context.members = members;
      context.where = group_suffix(name, members);
      analyze_collectives(context, by_shape, findings);
      analyze_messages(context, findings);
    }
    if (!findings.empty() || context.is_taper) break;
  }
  put_cause_first(findings);
  if (std::optional<Finding> other = cause_outside_calls(context);
      other && (findings.empty() || findings[0].kind == Kind::unfinished))
    findings.insert(findings.begin(), std::move(*other));
  for (Finding& finding : findings) finding.summary = capitalized(finding.summary) + ".";
  return findings;
}

}  // namespace taper::detail::flight
