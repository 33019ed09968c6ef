// Pairs a group's sends with its receives.
#include "distributed/flight/findings.h"
#include "distributed/flight/words.h"

namespace taper::detail::flight {
namespace {

// From one rank to another under one tag. Either may be -1 for any.
struct Channel {
  std::vector<const Call*> sends, receives;
};

std::optional<Finding> examine_pair(const Scene& scene, int from, const Call* send, int to,
                                    const Call* receive) {
  const Call& call = receive ? *receive : *send;
  const std::string tag = call.what->tag == 0 ? "" : format(" with tag {}", call.what->tag);
  if (send && receive) {
    Finding finding = scene.finding_for(call, format("the send from rank {} to rank {}{}", from, to, tag),
                                        {std::min(from, to), std::max(from, to)});
    const bool differs_in_size = send->what->counts != receive->what->counts;
    if (!differs_in_size && send->what->dtypes == receive->what->dtypes)
      return send->is_open || receive->is_open ? scene.blame(finding, {}, finding.waiting) : std::nullopt;
    finding.kind = differs_in_size ? Finding::Kind::different_size : Finding::Kind::different_dtype;
    finding.ranks = finding.waiting;
    finding.sides = {side_of({from}, *send->what), side_of({to}, *receive->what)};
    finding.sentence = format("rank {} sent {} to rank {}{}{}, which expected {}", from,
                              operands_of(*send->what), to, tag, scene.where, operands_of(*receive->what));
    return finding;
  }
  if (!call.is_open) return std::nullopt;
  const int own = send ? from : to;
  std::vector<int> others = send || from >= 0 ? std::vector{send ? to : from} : scene.members;
  std::erase(others, own);
  std::vector<int> behind = others;
  std::erase_if(behind, [&](int rank) { return !scene.flight.dumps[rank]; });
  return scene.blame(
      scene.finding_for(call, format("the {} rank {}{}", send ? "recv from" : "send to", own, tag), {own}),
      behind, others);
}

}  // namespace

void examine_messages(const Scene& scene, std::vector<Finding>& findings) {
  std::map<std::array<int, 3>, Channel> channels;
  for (const int rank : scene.members) {
    const Log* log = scene.log_of(rank);
    for (size_t i = 0; log && i < log->messages.size(); ++i) {
      const Call& call = log->messages[i];
      const Form& what = *call.what;
      if (what.peer >= std::ssize(scene.members)) continue;
      const int peer = what.peer < 0 ? -1 : scene.members[what.peer];
      if (what.family == "recv") channels[{peer, rank, what.tag}].receives.push_back(&call);
      if (what.family == "send" && peer >= 0) channels[{rank, peer, what.tag}].sends.push_back(&call);
    }
  }
  for (auto& [ends, channel] : channels) {
    const auto [from, to, tag] = ends;
    auto& [sends, receives] = channel;
    const auto is_whole = [&](int rank) {
      return rank >= 0 && scene.flight.dumps[rank] && !scene.flight.dumps[rank]->is_wrapped;
    };
    // Where the rings do not reach back to the first, those that are still open must be each other's.
    if (scene.is_taper || !is_whole(from) || !is_whole(to)) {
      std::erase_if(receives, [](const Call* call) { return !call->is_open; });
      const int64_t matched = receives.empty() ? -1 : receives[0]->message;
      std::erase_if(sends,
                    [&](const Call* call) { return matched < 0 ? !call->is_open : call->message < matched; });
      if (matched >= 0 && (sends.empty() || sends[0]->message != matched)) sends.clear();
    }
    for (size_t i = 0; i < std::max(sends.size(), receives.size()); ++i) {
      std::optional<Finding> found = examine_pair(scene, from, i < sends.size() ? sends[i] : nullptr, to,
                                                  i < receives.size() ? receives[i] : nullptr);
      if (!found) continue;
      findings.push_back(std::move(*found));
      break;
    }
  }
}

}  // namespace taper::detail::flight
