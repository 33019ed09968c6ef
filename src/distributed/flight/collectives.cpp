// Goes through a group's collectives by their numbers, to the first that its ranks do not share.
#include <span>

#include "distributed/flight/findings.h"
#include "distributed/flight/words.h"

namespace taper::detail::flight {
namespace {

using Kind = Finding::Kind;

// The ranks that have one collective in their rings, each with its call.
using Callers = std::vector<std::pair<int, const Call*>>;

std::vector<int> ranks_of(const Callers& callers) {
  std::vector<int> ranks;
  for (const auto& [rank, call] : callers) ranks.push_back(rank);
  return ranks;
}

Finding finding_of(const Scene& scene, const Call& call, const Callers& callers) {
  return scene.finding_for(call, format("{} #{}", call.what->name, call.sequence), ranks_of(callers));
}

void add_sides(const Callers& callers, Finding& finding) {
  const size_t first = finding.sides.size();
  for (const auto& [rank, call] : callers)
    join_side(finding.sides, first, rank, call->what->site, call->what->purpose);
}

using Show = std::string (*)(const Form&);

// Each of `parties` agrees within itself, and they are in the order of their lowest ranks.
Finding without_majority(const Scene& scene, const Callers& callers, Kind kind,
                         const std::vector<Callers>& parties, Show show) {
  constexpr size_t kMostShown = 4;
  Finding finding = finding_of(scene, *callers[0].second, callers);
  finding.kind = kind;
  finding.site = finding.purpose = "";
  const bool by_operation = kind == Kind::different_operation;
  std::vector<std::string> parts;
  for (const Callers& party : parties) {
    add_sides(party, finding);
    if (parts.size() < kMostShown)
      parts.push_back(format("{} called {}{}", name_ranks(ranks_of(party)), by_operation ? "" : "it ",
                             show(*party[0].second->what)));
  }
  if (parts.size() < parties.size()) parts.emplace_back("the others differ again");
  finding.sentence =
      format("the ranks disagree on {}, with no majority: {}",
             by_operation ? format("collective #{}{}", finding.sequence, scene.where) : finding.call,
             join(parts, ", and "));
  return finding;
}

Finding against_majority(const Scene& scene, const Callers& callers, Kind kind,
                         const std::vector<Callers>& parties, const Callers& most, Show show) {
  Callers odd;
  std::ranges::set_difference(callers, most, std::back_inserter(odd));
  const Callers& shown = parties[parties[0] == most ? 1 : 0];
  const Form& wrong = *shown[0].second->what;
  Finding finding = finding_of(scene, *most[0].second, callers);
  finding.kind = kind;
  finding.ranks = ranks_of(odd);
  finding.site = wrong.site;
  finding.purpose = wrong.purpose;
  for (const Callers& party : parties) {
    if (party != most) add_sides(party, finding);
  }
  add_sides(most, finding);
  const std::string right =
      format("{} {}", name_ranks(ranks_of(most)), kind == Kind::different_operation ? "called" : "did so");
  finding.sentence = kind == Kind::different_operation
                         ? format("{} called {} as collective #{}{}", name_ranks(ranks_of(shown)), wrong.name,
                                  finding.sequence, scene.where)
                         : format("{} called {} {}", name_ranks(ranks_of(shown)), finding.call, show(wrong));
  finding.sentence += format(", but {} {}", right, show(*most[0].second->what));
  if (shown.size() < odd.size()) finding.sentence += format(". In all, {} differ", name_ranks(finding.ranks));
  return finding;
}

// A value that more than half of the callers have is taken to be right.
template <class Key>
std::optional<Finding> compare(const Scene& scene, const Callers& callers, Kind kind, Key key, Show show) {
  const auto key_of = [&](const auto& caller) { return key(*caller.second->what); };
  if (std::ranges::all_of(callers, [&](const auto& caller) { return key_of(caller) == key_of(callers[0]); }))
    return std::nullopt;
  std::map<decltype(key_of(callers[0])), size_t> places;
  std::vector<Callers> parties;
  for (const auto& caller : callers) {
    const auto [place, is_new] = places.try_emplace(key_of(caller), parties.size());
    if (is_new) parties.emplace_back();
    parties[place->second].push_back(caller);
  }
  const Callers& most = *std::ranges::max_element(parties, {}, &Callers::size);
  return is_majority(most.size(), callers.size())
             ? against_majority(scene, callers, kind, parties, most, show)
             : without_majority(scene, callers, kind, parties, show);
}

// Ranks may send each other any amounts. Taper records each, and PyTorch only their sums.
std::optional<Finding> compare_all_to_all(const Scene& scene, const Callers& callers) {
  if (callers[0].second->what->family != "all_to_all") return std::nullopt;
  const auto place_of = [&](int rank) {
    return static_cast<size_t>(std::ranges::lower_bound(scene.members, rank) - scene.members.begin());
  };
  std::map<int, int> quarrels;
  std::string first;
  int64_t sent = 0;
  int64_t expected = 0;
  for (const auto& [from, sender] : callers) {
    sent += sender->what->input_elements;
    expected += sender->what->output_elements;
    if (sender->what->sends.size() != scene.members.size()) continue;
    for (const auto& [to, receiver] : callers) {
      if (receiver->what->receives.size() != scene.members.size()) continue;
      const int64_t count = sender->what->sends[place_of(to)];
      const int64_t room = receiver->what->receives[place_of(from)];
      if (count == room) continue;
      if (quarrels.empty())
        first = format("rank {} sends {} elements to rank {}, which expects {}", from, count, to, room);
      ++quarrels[from];
      ++quarrels[to];
    }
  }
  if (quarrels.empty() && (callers.size() < scene.members.size() || sent == expected)) return std::nullopt;
  Finding finding = finding_of(scene, *callers[0].second, callers);
  const int most = quarrels.empty() ? 0 : std::ranges::max_element(quarrels, {}, [](const auto& each) {
                                            return each.second;
                                          })->second;
  for (const auto& [rank, count] : quarrels) {
    if (count == most) finding.ranks.push_back(rank);
  }
  if (finding.ranks.size() > 1) finding.ranks.clear();  // Of two that disagree, either may be right.
  const auto blamed =
      std::ranges::find(callers, finding.ranks.empty() ? -1 : finding.ranks[0], &Callers::value_type::first);
  if (!quarrels.empty()) finding.site = blamed == callers.end() ? "" : blamed->second->what->site;
  Callers others = callers;
  if (blamed != callers.end()) {
    add_sides({*blamed}, finding);
    std::erase(others, *blamed);
  }
  add_sides(others, finding);
  finding.kind = Kind::different_size;
  finding.sentence = format(
      "in {}, {}", finding.call,
      first.empty() ? format("the ranks send {} elements in all, but expect {}", sent, expected) : first);
  return finding;
}

std::optional<Finding> find_difference(const Scene& scene, const Callers& callers, bool by_shape) {
  const auto operands = [](const Form& what) { return "with " + operands_of(what); };
  std::optional<Finding> found = compare(
      scene, callers, Kind::different_operation,
      [](const Form& what) { return std::string_view(what.family); },
      [](const Form& what) { return what.name; });
  if (!found && by_shape)
    found = compare(
        scene, callers, Kind::different_size, [](const Form& what) { return std::string_view(what.shapes); },
        operands);
  if (!found)
    found = compare(
        scene, callers, Kind::different_size, [](const Form& what) { return std::tie(what.counts); },
        operands);
  if (!found)
    found = compare(
        scene, callers, Kind::different_dtype, [](const Form& what) { return std::string_view(what.dtypes); },
        operands);
  if (!found)
    found = compare(
        scene, callers, Kind::different_argument,
        [](const Form& what) { return std::string_view(what.detail); },
        [](const Form& what) { return what.detail.empty() ? "plainly" : what.detail; });
  // PyTorch's ranks need not agree on this, and their dumps may lack the frames that tell it.
  if (!found && scene.is_taper)
    found = compare(
        scene, callers, Kind::different_argument,
        [](const Form& what) { return std::string_view(what.purpose); },
        [](const Form& what) { return what.purpose.empty() ? "directly" : "in " + what.purpose; });
  return found ? found : compare_all_to_all(scene, callers);
}

// Whether a rank has not made a call that its ring lacks. It may also have been overwritten.
bool is_behind(const Dump& dump, const Log* log, const Call& call) {
  if (log && log->count) return call.sequence > *log->count;
  if (log && !log->collectives.empty()) return call.sequence > log->collectives[0].sequence;
  return !dump.is_wrapped || call.is_open || call.time > dump.oldest_time;
}

Finding unfinished(const Scene& scene, const Callers& callers) {
  const auto state_of = [](const auto& caller) {
    return caller.second->is_open ? caller.second->state : Call::State::completed;
  };
  const Call::State least = state_of(std::ranges::min(callers, {}, state_of));
  Callers last;
  std::ranges::copy_if(callers, std::back_inserter(last),
                       [&](const auto& caller) { return state_of(caller) == least; });
  Finding finding = finding_of(scene, *last[0].second, callers);
  finding.kind = Kind::unfinished;
  if (last.size() < callers.size()) finding.ranks = ranks_of(last);
  finding.sentence =
      format("all ranks called {} alike, but {}", finding.call,
             finding.ranks.empty()
                 ? "it has not completed. Look at the network and the devices"
                 : format("it has not {} on {}", least == Call::State::scheduled ? "started" : "completed",
                          name_ranks(finding.ranks)));
  return finding;
}

}  // namespace

void examine_collectives(const Scene& scene, bool by_shape, std::vector<Finding>& findings) {
  struct Cursor {
    int rank;
    const Log* log;
    std::span<const Call> rest;
  };
  std::vector<Cursor> cursors;
  for (const int rank : scene.members) {
    const Log* log = scene.log_of(rank);
    if (scene.flight.dumps[rank])
      cursors.push_back({rank, log, log ? std::span(log->collectives) : std::span<const Call>()});
  }
  std::optional<Finding> open;
  for (Callers callers, latest;; latest.swap(callers)) {
    std::optional<int64_t> sequence;
    for (const Cursor& cursor : cursors) {
      if (!cursor.rest.empty())
        sequence = std::min(sequence.value_or(cursor.rest[0].sequence), cursor.rest[0].sequence);
    }
    if (!sequence) {
      // A call that failed in PyTorch's Gloo looks like any other.
      if (!open && !latest.empty() && !scene.is_taper && latest[0].second->state != Call::State::completed)
        open = scene.blame(finding_of(scene, *latest[0].second, latest), {}, scene.members);
      if (open) findings.push_back(std::move(*open));
      return;
    }
    callers.clear();
    std::vector<const Cursor*> without;
    for (Cursor& cursor : cursors) {
      if (cursor.rest.empty() || cursor.rest[0].sequence != *sequence)
        without.push_back(&cursor);
      else {
        callers.emplace_back(cursor.rank, cursor.rest.data());
        cursor.rest = cursor.rest.subspan(1);
      }
    }
    if (std::optional<Finding> difference = find_difference(scene, callers, by_shape))
      return findings.push_back(std::move(*difference));

    const auto is_open = [](const auto& caller) { return caller.second->is_open; };
    const auto waiter = std::ranges::find_if(callers, is_open);
    const Call& call = *(waiter == callers.end() ? callers[0] : *waiter).second;
    std::vector<int> behind;
    for (const Cursor* cursor : without) {
      if (is_behind(*scene.flight.dumps[cursor->rank], cursor->log, call)) behind.push_back(cursor->rank);
    }
    // Taper completes none that a rank has not called, so that rank's dump is only older.
    if (scene.is_taper && !std::ranges::all_of(callers, is_open)) behind.clear();
    if (behind.empty() && (!call.is_open || open)) continue;
    std::optional<Finding> blamed = scene.blame(finding_of(scene, call, callers), behind, scene.members);
    if (blamed && (!behind.empty() || scene.is_taper)) return findings.push_back(std::move(*blamed));
    open = blamed ? blamed : unfinished(scene, callers);
  }
}

}  // namespace taper::detail::flight
