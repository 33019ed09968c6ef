// Pairs a group's sends with its receives.
#include "distributed/flight/common.h"
#include "distributed/flight/findings.h"

namespace taper::detail::flight {
namespace {

// The sends and receives from one rank to another under one tag. The sender is -1 for receives from any rank.
struct MessageQueues {
  std::vector<const Call*> sends;
  std::vector<const Call*> receives;
};

// Analyzes a send and the receive that it should match. One of the two may be null.
std::optional<Finding> analyze_pair(const GroupContext& context, int from, const Call* send, int to,
                                    const Call* receive) {
  const Call& call = receive ? *receive : *send;
  const std::string tag = call.signature->tag == 0 ? "" : format(" with tag {}", call.signature->tag);
  if (send && receive) {
    Finding finding = context.finding_for(call, format("the send from rank {} to rank {}{}", from, to, tag),
                                          {std::min(from, to), std::max(from, to)});
    const bool differs_in_size = send->signature->counts != receive->signature->counts;
    if (!differs_in_size && send->signature->dtypes == receive->signature->dtypes)
      return send->is_pending || receive->is_pending ? context.blame(finding, {}, finding.waiting)
                                                     : std::nullopt;
    finding.kind = differs_in_size ? Finding::Kind::different_size : Finding::Kind::different_dtype;
    finding.ranks = finding.waiting;
    finding.sides = {side_of({from}, *send->signature), side_of({to}, *receive->signature)};
    finding.summary =
        format("rank {} sent {} to rank {}{}{}, which expected {}", from, format_operands(*send->signature),
               to, tag, context.where, format_operands(*receive->signature));
    return finding;
  }
  if (!call.is_pending) return std::nullopt;
  const int own = send ? from : to;
  std::vector<int> others = send || from >= 0 ? std::vector{send ? to : from} : context.members;
  std::erase(others, own);
  std::vector<int> behind = others;
  std::erase_if(behind, [&](int rank) { return !context.job_dumps.dumps[rank]; });
  return context.blame(
      context.finding_for(call, format("the {} rank {}{}", send ? "recv from" : "send to", own, tag), {own}),
      behind, others);
}

}  // namespace

void analyze_messages(const GroupContext& context, std::vector<Finding>& findings) {
  std::map<std::array<int, 3>, MessageQueues> queues_by_route;
  for (const int rank : context.members) {
    const GroupLog* log = context.log_of(rank);
    if (!log) continue;
    for (const Call& call : log->messages) {
      const CallSignature& signature = *call.signature;
      if (signature.peer >= std::ssize(context.members)) continue;
      const int peer = signature.peer < 0 ? -1 : context.members[signature.peer];
      if (signature.family == "recv") queues_by_route[{peer, rank, signature.tag}].receives.push_back(&call);
      if (signature.family == "send" && peer >= 0)
        queues_by_route[{rank, peer, signature.tag}].sends.push_back(&call);
    }
  }
  for (auto& [route, queues] : queues_by_route) {
    const auto [from, to, tag] = route;
    auto& [sends, receives] = queues;
    const auto is_complete = [&](int rank) {
      return rank >= 0 && context.job_dumps.dumps[rank] && !context.job_dumps.dumps[rank]->is_wrapped;
    };
    // Calls can be paired by position only if both dumps reach back to the first message. Otherwise, and in
    // Taper's dumps, pairing starts at the calls that are still pending.
    if (context.is_taper || !is_complete(from) || !is_complete(to)) {
      std::erase_if(receives, [](const Call* call) { return !call->is_pending; });
      const int64_t matched = receives.empty() ? -1 : receives[0]->message;
      std::erase_if(
          sends, [&](const Call* call) { return matched < 0 ? !call->is_pending : call->message < matched; });
      if (matched >= 0 && (sends.empty() || sends[0]->message != matched)) sends.clear();
    }
    for (size_t i = 0; i < std::max(sends.size(), receives.size()); ++i) {
      std::optional<Finding> found = analyze_pair(context, from, i < sends.size() ? sends[i] : nullptr, to,
                                                  i < receives.size() ? receives[i] : nullptr);
      if (!found) continue;
      findings.push_back(std::move(*found));
      break;
    }
  }
}

}  // namespace taper::detail::flight
