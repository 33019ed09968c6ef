// Who is to blame: within a group, and among the groups' findings.
#include "distributed/flight/findings.h"

#include <numeric>

#include "distributed/flight/words.h"

namespace taper::detail::flight {
namespace {

using Kind = Finding::Kind;

template <class Test>
std::vector<int> those(std::vector<int> ranks, Test test) {
  std::erase_if(ranks, std::not_fn(test));
  return ranks;
}

std::vector<int> all_ranks(const Flight& flight) {
  std::vector<int> ranks(flight.dumps.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

bool has_open_call(const Dump& dump) {
  return std::ranges::any_of(dump.groups, [](const auto& group) {
    return std::ranges::any_of(group.second.collectives, &Call::is_open) ||
           std::ranges::any_of(group.second.messages, &Call::is_open);
  });
}

// What Taper's ranks saw of each other. Ranks that are cut off from each other all accuse, so the majority
// counts.
Scene scene_of(const Flight& flight) {
  Scene scene{flight, false, {}, {}};
  std::map<int, int> votes;
  int most = 0;
  for (const auto& dump : flight.dumps) {
    if (!dump) continue;
    scene.is_taper = dump->is_taper;
    for (const int rank : dump->lost) most = std::max(most, ++votes[rank]);
    scene.left.insert(dump->left.begin(), dump->left.end());
    const bool has_crashed =
        dump->reporter < 0 &&
        std::set<std::string>{"SIGABRT", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL"}.contains(dump->reason);
    if (has_crashed) scene.fates[dump->rank] = "ended by " + dump->reason;
    if (dump->reporter == dump->rank && !has_open_call(*dump))
      scene.fates[dump->rank] = format("failed ({})", dump->reason);
  }
  for (const auto& [rank, count] : votes) {
    if (rank >= std::ssize(flight.dumps) || (flight.dumps[rank] && count < most)) continue;
    const Dump* dump = flight.dumps[rank].get();
    scene.fates.try_emplace(
        rank, dump && dump->reporter < 0 && dump->reason.starts_with("SIG") && dump->reason != "SIGUSR1"
                  ? "ended by " + dump->reason
                  : "died or stopped answering");
  }
  return scene;
}

// PyTorch's Gloo does not say, and then they are those that have used the group.
std::map<std::string, std::vector<int>> members_of(const Flight& flight) {
  std::map<std::string, std::vector<int>> stated;
  std::map<std::string, std::vector<int>> seen;
  for (const auto& dump : flight.dumps) {
    if (!dump) continue;
    for (const auto& [name, log] : dump->groups) {
      if (!stated.contains(name) && (!log.ranks.empty() || log.is_default))
        stated[name] = log.is_default ? all_ranks(flight) : log.ranks;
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

// For a job in which no call is stuck.
std::optional<Finding> other_cause(const Scene& scene) {
  const std::vector<int> absent = those(all_ranks(scene.flight), [&](int rank) {
    return !scene.flight.dumps[rank] && !scene.left.contains(rank);
  });
  if (!scene.fates.empty() && (absent.empty() || scene.flight.dumps[scene.fates.begin()->first])) {
    const auto& [rank, fate] = *scene.fates.begin();
    return Finding{Kind::error, format("rank {} {}, between two collectives", rank, fate), {rank}};
  }
  if (absent.empty()) return std::nullopt;
  return Finding{
    Kind::missing_dump,
    format("{} left no dump, and may have been killed or stopped. The others agree on every collective",
           name_ranks(absent)),
    absent};
}

// The ranks that a call lacks wait in the other one.
void tell_of_deadlock(Finding& finding, const Finding& other) {
  finding.sentence += format(". Rank {} waits in {} instead", finding.ranks[0], other.call);
  finding.sides = {Side{other.waiting, other.site, other.purpose},
                   Side{finding.waiting, finding.site, finding.purpose}};
  if (other.waiting.size() != finding.waiting.size()) return;
  finding.sentence =
      format("there is no majority: {} {} in {}, and {} in {}", name_ranks(finding.waiting),
             verb(finding.waiting, "waits", "wait"), finding.call, name_ranks(other.waiting), other.call);
  finding.ranks.clear();
  finding.site = finding.purpose = "";
}

// A rank that waits in one call is not the cause of missing another.
void put_cause_first(std::vector<Finding>& findings) {
  std::map<int, std::vector<const Finding*>> waits;
  for (const Finding& finding : findings) {
    for (const int rank : finding.kind == Kind::unfinished ? std::vector<int>() : finding.waiting)
      waits[rank].push_back(&finding);
  }
  const auto held_by = [&](const Finding& finding, int rank) -> const Finding* {
    const auto other =
        std::ranges::find_if(waits[rank], [&](const Finding* wait) { return wait != &finding; });
    return finding.kind != Kind::missing_call || other == waits[rank].end() ? nullptr : *other;
  };
  std::vector<std::pair<int, Finding>> ranked;
  for (const Finding& finding : findings) {
    const std::vector<int> free = those(finding.ranks, [&](int rank) { return !held_by(finding, rank); });
    auto& [tier, copy] = ranked.emplace_back(finding.kind == Kind::unfinished         ? 2
                                             : free.empty() && !finding.ranks.empty() ? 1
                                                                                      : 0,
                                             finding);
    if (!free.empty()) copy.ranks = free;
    if (tier == 1) tell_of_deadlock(copy, *held_by(finding, finding.ranks[0]));
    if (tier == 0 && free.size() < finding.ranks.size())
      copy.sentence +=
          format(". Of these, only {} {} for no other call", name_ranks(free), verb(free, "waits", "wait"));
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

std::string operands_of(const Form& what) {
  return what.shapes.empty() ? what.dtypes : what.dtypes + " " + what.shapes;
}

const Log* Scene::log_of(int rank) const {
  const Dump* dump = flight.dumps[rank].get();
  return dump && dump->groups.contains(group) ? &dump->groups.at(group) : nullptr;
}

Finding Scene::finding_for(const Call& call, std::string name, std::vector<int> waiting) const {
  return {Kind::unfinished,
          "",
          {},
          std::move(waiting),
          group,
          members,
          call.what->name,
          call.sequence,
          std::move(name) + where,
          call.what->site,
          call.what->purpose};
}

std::optional<Finding> Scene::blame(Finding finding, const std::vector<int>& behind,
                                    const std::vector<int>& others) const {
  const std::vector<int> absent =
      those(others, [&](int rank) { return !flight.dumps[rank] && !left.contains(rank); });
  const std::vector<int> departed = those(others, [&](int rank) {
    return left.contains(rank) && !std::ranges::binary_search(finding.waiting, rank);
  });
  const std::vector<int> ended = those(others, [&](int rank) { return fates.contains(rank); });
  const std::vector<int> vanished = those(absent, [&](int rank) { return fates.contains(rank); });
  const bool had_roll_call =
      std::ranges::any_of(flight.dumps, [](const auto& dump) { return dump && dump->reporter >= 0; });
  const auto conclude = [&](Kind kind, const std::vector<int>& ranks, const std::string& what) {
    std::erase_if(finding.waiting, [&](int rank) { return std::ranges::binary_search(ranks, rank); });
    finding.kind = kind;
    finding.ranks = ranks;
    finding.sentence = format("{} {}", name_ranks(ranks), what);
    if (!finding.waiting.empty())
      finding.sentence +=
          format(", for which {} {}", name_ranks(finding.waiting), verb(finding.waiting, "waits", "wait"));
    return finding;
  };
  if (!vanished.empty())
    return conclude(Kind::missing_dump, vanished,
                    format("died or stopped, and left no dump, in or before {}", finding.call));
  if (!ended.empty()) {
    const bool is_before = std::ranges::binary_search(behind, ended[0]);
    return conclude(
        Kind::lost_rank, ended,
        format("{} {} {}", fates.at(ended[0]), is_before ? "before" : "in or before", finding.call));
  }
  if (!departed.empty())
    return conclude(Kind::missing_call, departed, format("left the job without calling {}", finding.call));
  // A launcher ends the other ranks wherever they are, so being behind then says little.
  if (!absent.empty() && (behind.empty() || (is_taper && !had_roll_call)))
    return conclude(
        Kind::missing_dump, absent,
        format("left no dump, and may have been killed or stopped in or before {}", finding.call));
  if (behind.empty()) return std::nullopt;
  conclude(Kind::missing_call, behind, format("never called {}", finding.call));
  if (!absent.empty()) finding.sentence += format(", and {} left no dump", name_ranks(absent));
  if (!is_taper) {
    finding.ranks.clear();
    std::ranges::set_union(behind, absent, std::back_inserter(finding.ranks));
  }
  return finding;
}

std::vector<Finding> examine(const Flight& flight) {
  Scene scene = scene_of(flight);
  std::vector<Finding> findings;
  const std::map<std::string, std::vector<int>> groups = members_of(flight);
  for (const bool by_shape : {false, true}) {
    for (const auto& [name, members] : groups) {
      scene.group = name;
      scene.members = members;
      scene.where = in_group(name, members);
      examine_collectives(scene, by_shape, findings);
      examine_messages(scene, findings);
    }
    if (!findings.empty() || scene.is_taper) break;
  }
  put_cause_first(findings);
  if (std::optional<Finding> other = other_cause(scene);
      other && (findings.empty() || findings[0].kind == Kind::unfinished))
    findings.insert(findings.begin(), std::move(*other));
  for (Finding& finding : findings) finding.sentence = capitalized(finding.sentence) + ".";
  return findings;
}

}  // namespace taper::detail::flight
