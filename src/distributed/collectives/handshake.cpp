#include "distributed/collectives/handshake.h"

namespace taper::detail::cluster {
namespace {

struct HandshakeMessage {
  FixedText<176> call;
  // For an all_to_all, the numbers of elements sent to and expected from the rank that gets this message.
  int64_t sends;
  int64_t receives;
};

using flight::format_ranks;
using flight::Side;

// An error names at most this many different calls, because it must fit in the watchdog's message.
constexpr size_t kMaxCallsNamed = 3;

// Sends this rank's call site to the chosen members, and returns their sites. Those members must choose this
// rank too. Sites are exchanged only after a mismatch, which keeps the usual handshake small.
SharedArray<SiteText> exchange_sites(const Task& task, FunctionRef<bool(int peer)> is_chosen) {
  const Group& group = *task.group;
  const SharedArray<SiteText> sites(group.size());
  sites[group.rank] = site_text(task.entry->site);
  std::vector<Bytes> sends(group.size());
  std::vector<Bytes> receives(group.size());
  for (int peer = 0; peer < group.size(); ++peer) {
    if (!is_chosen(peer)) continue;
    sends[peer] = sites.bytes(group.rank);
    receives[peer] = sites.bytes(peer);
  }
  exchange(task, sends, receives, "said where its call is, after the ranks disagreed");
  return sites;
}

// The members that made the same call.
struct SameCall {
  std::string call;
  std::vector<int> peers;  // Group ranks.
  std::vector<int> ranks;  // The same members' ranks in the job.
};

// Groups the members by their calls, in the order of their lowest ranks.
std::vector<SameCall> group_by_call(const Group& group, const SharedArray<HandshakeMessage>& received) {
  std::map<std::string, size_t> indices;
  std::vector<SameCall> same_calls;
  for (int peer = 0; peer < group.size(); ++peer) {
    const auto [entry_of_call, is_new] = indices.try_emplace(received[peer].call.get(), same_calls.size());
    if (is_new) same_calls.push_back(SameCall{entry_of_call->first, {}, {}});
    same_calls[entry_of_call->second].peers.push_back(peer);
    same_calls[entry_of_call->second].ranks.push_back(group.ranks[peer]);
  }
  return same_calls;
}

// Throws an Error that says which ranks made which call. If one call has a majority, the Error contrasts the
// first other call with it.
[[noreturn]] void fail_with_mismatch(const Task& task, const SharedArray<HandshakeMessage>& received) {
  const Group& group = *task.group;
  const SharedArray<SiteText> sites = exchange_sites(task, [](int /*peer*/) { return true; });
  std::vector<SameCall> same_calls = group_by_call(group, received);
  const size_t count = same_calls.size();
  const auto largest = std::ranges::max_element(
      same_calls, {}, [](const SameCall& same_call) { return same_call.peers.size(); });
  const bool has_majority = flight::is_majority(largest->peers.size(), group.size());
  if (has_majority) same_calls = {same_calls[largest == same_calls.begin() ? 1 : 0], *largest};
  same_calls.resize(std::min(same_calls.size(), kMaxCallsNamed));
  std::vector<std::string> calls;
  std::vector<Side> sides;
  for (const SameCall& same_call : same_calls) {
    calls.push_back(format("{} called {}", format_ranks(same_call.ranks), same_call.call));
    const size_t first = sides.size();
    for (const int peer : same_call.peers)
      flight::add_to_side(sides, first, group.ranks[peer], sites[peer].get(), "");
    sides.resize(std::min(sides.size(), first + 2));
  }
  const char* prefix = has_majority ? "" : "the ranks disagree, with no majority: ";
  const char* suffix = same_calls.size() < count ? ", and other ranks made yet other calls" : "";
  fail("{}{}{}{}", prefix, join(calls, has_majority ? ", but " : ", and "), suffix, format_sides(sides));
}

// Checks that each pair of ranks in an all_to_all agrees on its sizes. Only that pair learns of a mismatch.
void check_split_sizes(const Task& task, const SharedArray<HandshakeMessage>& sent,
                       const SharedArray<HandshakeMessage>& received) {
  const Group& group = *task.group;
  const auto disagrees = [&](int peer) {
    return received[peer].sends != sent[peer].receives || sent[peer].sends != received[peer].receives;
  };
  for (int peer = 0; peer < group.size(); ++peer) {
    if (!disagrees(peer)) continue;
    const SharedArray<SiteText> sites = exchange_sites(task, disagrees);
    const bool is_sender = received[peer].sends == sent[peer].receives;
    const int from = is_sender ? group.rank : peer;
    const int to = is_sender ? peer : group.rank;
    const int64_t sent_count = (is_sender ? sent : received)[peer].sends;
    const int64_t expected_count = (is_sender ? received : sent)[peer].receives;
    const Side sender{{group.ranks[from]}, sites[from].get()};
    const Side receiver{{group.ranks[to]}, sites[to].get()};
    fail("rank {} sends {} elements to rank {}, which expects {}{}", group.ranks[from], sent_count,
         group.ranks[to], expected_count, format_sides({sender, receiver}));
  }
}

}  // namespace

SiteText site_text(const Site& site) {
  constexpr size_t kMaxPathLength = 120;
  SiteText text{};
  if (site.frames.empty()) return text;
  const auto& [function, file, line] = site.frames[0];
  const bool is_too_long = file.size() > kMaxPathLength;
  const std::string path = is_too_long ? "..." + file.substr(file.size() - kMaxPathLength) : file;
  text.set(flight::format_site(path, line, function));
  return text;
}

std::string format_sides(const std::vector<Side>& sides) {
  std::string text;
  for (const Side& side : sides) {
    if (side.site.empty()) continue;
    text += format(text.empty() ? ". The call of {} is at {}" : ", and that of {} at {}",
                   format_ranks(side.ranks), side.site);
  }
  return text;
}

void exchange(const Task& task, const std::vector<Bytes>& sends, const std::vector<Bytes>& receives,
              const char* pending_action) {
  const Group& group = *task.group;
  Communicator& communicator = *group.communicator;
  std::vector<Task::PendingTransfer> transfers;
  communicator.batch([&] {
    // Each rank starts with its next neighbour, so that they do not all send to one rank first.
    for (int step = 1; step < group.size(); ++step) {
      const int peer = (group.rank + step) % group.size();
      try {
        if (receives[peer].size > 0)
          transfers.push_back({peer, communicator.receive(receives[peer], peer, kCollectiveTag)});
        if (sends[peer].size > 0)
          transfers.push_back({peer, communicator.send(sends[peer], peer, kCollectiveTag)});
      } catch (const std::runtime_error& error) {
        fail("{}", group.lost_connection_message(peer, error));
      }
    }
  });
  task.await(std::move(transfers), pending_action);
}

void handshake(const Task& task, const std::string& operand) {
  const Group& group = *task.group;
  const FlightEntry& entry = *task.entry;
  const std::string call =
      entry.op + (operand.empty() ? "" : " of " + operand) + (entry.detail.empty() ? "" : " " + entry.detail);
  const SharedArray<HandshakeMessage> sent(group.size());
  const SharedArray<HandshakeMessage> received(group.size());
  std::vector<Bytes> sends;
  std::vector<Bytes> receives;
  for (int peer = 0; peer < group.size(); ++peer) {
    sent[peer].call.set(call);
    if (!entry.sends.empty()) {
      sent[peer].sends = entry.sends[peer];
      sent[peer].receives = entry.receives[peer];
    }
    sends.push_back(sent.bytes(peer));
    receives.push_back(received.bytes(peer));
  }
  received[group.rank] = sent[group.rank];
  exchange(task, sends, receives, "called it");

  for (int peer = 0; peer < group.size(); ++peer) {
    if (received[peer].call.characters != sent[peer].call.characters) fail_with_mismatch(task, received);
  }
  check_split_sizes(task, sent, received);
}

}  // namespace taper::detail::cluster
