#include "distributed/greeting.h"

#include "flight/words.h"

namespace taper::detail::cluster {
namespace {

struct Greeting {
  FixedText<112> call;
  int64_t sends, receives;  // Of an all_to_all: the elements to and from the rank that is greeted.
};

// The odd ones come first.
[[noreturn]] void fail_to_agree(const Group& group, const Shared<Greeting>& heard) {
  std::map<std::string, std::vector<int>> callers;
  for (int peer = 0; peer < group.size(); ++peer)
    callers[heard[peer].call.get()].push_back(group.ranks[peer]);
  std::vector<std::pair<std::string, std::vector<int>>> sides(callers.begin(), callers.end());
  std::ranges::sort(sides, {},
                    [](const auto& side) { return std::pair(side.second.size(), -side.second[0]); });
  fail("{} called {}, but {} called {}", flight::name_ranks(sides[0].second), sides[0].first,
       flight::name_ranks(sides.back().second), sides.back().first);
}

}  // namespace

void exchange(const Task& task, const std::vector<Bytes>& sends, const std::vector<Bytes>& receives,
              const char* lack) {
  const Group& group = *task.group;
  Communicator& engine = *group.communicator;
  std::vector<Task::Awaited> transfers;
  engine.together([&] {
    // Each starts with its own neighbour, so that no rank is everyone's first.
    for (int step = 1; step < group.size(); ++step) {
      const int peer = (group.rank + step) % group.size();
      try {
        if (receives[peer].size > 0)
          transfers.push_back({peer, engine.receive(receives[peer], peer, kCollectiveTag)});
        if (sends[peer].size > 0) transfers.push_back({peer, engine.send(sends[peer], peer, kCollectiveTag)});
      } catch (const std::runtime_error& error) {
        fail("{}", group.lost_connection(peer, error));
      }
    }
  });
  task.await(std::move(transfers), lack);
}

void greet(const Task& task, const std::string& operand) {
  const Group& group = *task.group;
  const Entry& entry = *task.entry;
  const std::string call =
      entry.op + (operand.empty() ? "" : " of " + operand) + (entry.detail.empty() ? "" : " " + entry.detail);
  const Shared<Greeting> said(group.size());
  const Shared<Greeting> heard(group.size());
  std::vector<Bytes> sends;
  std::vector<Bytes> receives;
  for (int peer = 0; peer < group.size(); ++peer) {
    said[peer].call.set(call);
    if (!entry.sends.empty())
      said[peer].sends = entry.sends[peer], said[peer].receives = entry.receives[peer];
    sends.push_back(said.bytes(peer)), receives.push_back(heard.bytes(peer));
  }
  heard[group.rank] = said[group.rank];
  exchange(task, sends, receives, "called it");

  for (int peer = 0; peer < group.size(); ++peer) {
    if (heard[peer].call.characters != said[peer].call.characters) fail_to_agree(group, heard);
  }
  const auto check_pair = [&](int from, int64_t sent, int to, int64_t expected) {
    check(sent == expected, "rank {} sends {} elements to rank {}, which expects {}", group.ranks[from], sent,
          group.ranks[to], expected);
  };
  for (int peer = 0; peer < group.size(); ++peer) {
    check_pair(peer, heard[peer].sends, group.rank, said[peer].receives);
    check_pair(group.rank, said[peer].sends, peer, heard[peer].receives);
  }
}

}  // namespace taper::detail::cluster
