#include "distributed/greeting.h"

namespace taper::detail::cluster {
namespace {

struct Greeting {
  FixedText<176> call;
  int64_t sends, receives;  // Of an all_to_all: the elements to and from the rank that is greeted.
};

using flight::name_ranks;
using flight::Side;

constexpr size_t kMostSides = 3;  // That an error names, as it must fit into a note to the other ranks.

// Tells this rank's site to the chosen members, which must choose this one too, and returns theirs. Only a
// disagreement pays for that.
Shared<SiteText> trade_sites(const Task& task, FunctionRef<bool(int peer)> is_chosen) {
  const Group& group = *task.group;
  const Shared<SiteText> sites(group.size());
  sites[group.rank] = text_of(task.entry->site);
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

struct Party {
  std::string call;
  std::vector<int> peers, ranks;
};

// In the order of their lowest ranks.
std::vector<Party> parties_of(const Group& group, const Shared<Greeting>& heard) {
  std::map<std::string, size_t> places;
  std::vector<Party> parties;
  for (int peer = 0; peer < group.size(); ++peer) {
    const auto [place, is_new] = places.try_emplace(heard[peer].call.get(), parties.size());
    if (is_new) parties.push_back(Party{place->first, {}, {}});
    parties[place->second].peers.push_back(peer);
    parties[place->second].ranks.push_back(group.ranks[peer]);
  }
  return parties;
}

[[noreturn]] void fail_to_agree(const Task& task, const Shared<Greeting>& heard) {
  const Group& group = *task.group;
  const Shared<SiteText> sites = trade_sites(task, [](int /*peer*/) { return true; });
  std::vector<Party> parties = parties_of(group, heard);
  const size_t count = parties.size();
  const auto most =
      std::ranges::max_element(parties, {}, [](const Party& party) { return party.peers.size(); });
  const bool has_majority = flight::is_majority(most->peers.size(), group.size());
  if (has_majority) parties = {parties[most == parties.begin() ? 1 : 0], *most};
  parties.resize(std::min(parties.size(), kMostSides));
  std::vector<std::string> calls;
  std::vector<Side> sides;
  for (const Party& party : parties) {
    calls.push_back(format("{} called {}", name_ranks(party.ranks), party.call));
    const size_t first = sides.size();
    for (const int peer : party.peers)
      flight::join_side(sides, first, group.ranks[peer], sites[peer].get(), "");
    sides.resize(std::min(sides.size(), first + 2));
  }
  fail("{}{}{}{}", has_majority ? "" : "the ranks disagree, with no majority: ",
       join(calls, has_majority ? ", but " : ", and "),
       parties.size() < count ? ", and others differ again" : "", name_sites(sides));
}

// In an all_to_all, only the two ranks of a pair know that they disagree.
void check_amounts(const Task& task, const Shared<Greeting>& said, const Shared<Greeting>& heard) {
  const Group& group = *task.group;
  const auto disagrees = [&](int peer) {
    return heard[peer].sends != said[peer].receives || said[peer].sends != heard[peer].receives;
  };
  for (int peer = 0; peer < group.size(); ++peer) {
    if (!disagrees(peer)) continue;
    const Shared<SiteText> sites = trade_sites(task, disagrees);
    const bool is_sender = heard[peer].sends == said[peer].receives;
    const int from = is_sender ? group.rank : peer;
    const int to = is_sender ? peer : group.rank;
    fail(
        "rank {} sends {} elements to rank {}, which expects {}{}", group.ranks[from],
        (is_sender ? said : heard)[peer].sends, group.ranks[to], (is_sender ? heard : said)[peer].receives,
        name_sites({Side{{group.ranks[from]}, sites[from].get()}, Side{{group.ranks[to]}, sites[to].get()}}));
  }
}

}  // namespace

SiteText text_of(const Site& site) {
  constexpr size_t kLongestPath = 120;
  SiteText text{};
  if (site.frames.empty()) return text;
  const auto& [function, file, line] = site.frames[0];
  const bool is_cut = file.size() > kLongestPath;
  text.set(
      flight::name_site(is_cut ? "..." + file.substr(file.size() - kLongestPath) : file, line, function));
  return text;
}

std::string name_sites(const std::vector<Side>& sides) {
  std::string text;
  for (const Side& side : sides) {
    if (side.site.empty()) continue;
    text += format(text.empty() ? ". The call of {} is at {}" : ", and that of {} at {}",
                   name_ranks(side.ranks), side.site);
  }
  return text;
}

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
    if (!entry.sends.empty()) {
      said[peer].sends = entry.sends[peer];
      said[peer].receives = entry.receives[peer];
    }
    sends.push_back(said.bytes(peer));
    receives.push_back(heard.bytes(peer));
  }
  heard[group.rank] = said[group.rank];
  exchange(task, sends, receives, "called it");

  for (int peer = 0; peer < group.size(); ++peer) {
    if (heard[peer].call.characters != said[peer].call.characters) fail_to_agree(task, heard);
  }
  check_amounts(task, said, heard);
}

}  // namespace taper::detail::cluster
