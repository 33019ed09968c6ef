// Goes through a group's collectives by sequence number, up to the first one on which its ranks do not match.
#include <span>

#include "distributed/flight/common.h"
#include "distributed/flight/findings.h"

namespace taper::detail::flight {
namespace {

using Kind = Finding::Kind;

// The ranks whose dumps have one sequence number, each with its call.
using Callers = std::vector<std::pair<int, const Call*>>;

std::vector<int> ranks_of(const Callers& callers) {
  std::vector<int> ranks;
  for (const auto& [rank, call] : callers) ranks.push_back(rank);
  return ranks;
}

Finding finding_of(const GroupContext& context, const Call& call, const Callers& callers) {
  return context.finding_for(call, format("{} #{}", call.signature->name, call.sequence), ranks_of(callers));
}

void add_sides(const Callers& callers, Finding& finding) {
  const size_t first = finding.sides.size();
  for (const auto& [rank, call] : callers)
    add_to_side(finding.sides, first, rank, call->signature->site, call->signature->purpose);
}

// Formats the property of a call on which the ranks differ.
using Formatter = std::string (*)(const CallSignature&);

// Each of `parties` is a set of callers that agree with each other. They are in the order of their lowest
// ranks.
Finding without_majority(const GroupContext& context, const Callers& callers, Kind kind,
                         const std::vector<Callers>& parties, Formatter show) {
  constexpr size_t kMaxShown = 4;
  Finding finding = finding_of(context, *callers[0].second, callers);
  finding.kind = kind;
  finding.site.clear();
  finding.purpose.clear();
  const bool by_operation = kind == Kind::different_operation;
  std::vector<std::string> parts;
  for (const Callers& party : parties) {
    add_sides(party, finding);
    if (parts.size() < kMaxShown)
      parts.push_back(format("{} called {}{}", format_ranks(ranks_of(party)), by_operation ? "" : "it ",
                             show(*party[0].second->signature)));
  }
  if (parts.size() < parties.size()) parts.emplace_back("other ranks made yet other calls");
  finding.summary =
      format("the ranks disagree on {}, with no majority: {}",
             by_operation ? format("collective #{}{}", finding.sequence, context.where) : finding.call,
             join(parts, ", and "));
  return finding;
}

// Blames all callers outside `majority`, and quotes the first of their calls.
Finding against_majority(const GroupContext& context, const Callers& callers, Kind kind,
                         const std::vector<Callers>& parties, const Callers& majority, Formatter show) {
  Callers minority;
  std::ranges::set_difference(callers, majority, std::back_inserter(minority));
  const Callers& shown = parties[parties[0] == majority ? 1 : 0];
  const CallSignature& wrong = *shown[0].second->signature;
  Finding finding = finding_of(context, *majority[0].second, callers);
  finding.kind = kind;
  finding.ranks = ranks_of(minority);
  finding.site = wrong.site;
  finding.purpose = wrong.purpose;
  for (const Callers& party : parties) {
    if (party != majority) add_sides(party, finding);
  }
  add_sides(majority, finding);
  const std::string right = format("{} {}", format_ranks(ranks_of(majority)),
                                   kind == Kind::different_operation ? "called" : "did so");
  finding.summary = kind == Kind::different_operation
                        ? format("{} called {} as collective #{}{}", format_ranks(ranks_of(shown)),
                                 wrong.name, finding.sequence, context.where)
                        : format("{} called {} {}", format_ranks(ranks_of(shown)), finding.call, show(wrong));
  finding.summary += format(", but {} {}", right, show(*majority[0].second->signature));
  if (shown.size() < minority.size())
    finding.summary += format(". In all, {} differ", format_ranks(finding.ranks));
  return finding;
}

// Returns a finding unless key(signature) is the same for all callers. A value that more than half of them
// have is taken to be right.
template <class Key>
std::optional<Finding> compare(const GroupContext& context, const Callers& callers, Kind kind, Key key,
                               Formatter show) {
  const auto key_of = [&](const auto& caller) { return key(*caller.second->signature); };
  if (std::ranges::all_of(callers, [&](const auto& caller) { return key_of(caller) == key_of(callers[0]); }))
    return std::nullopt;
  std::map<decltype(key_of(callers[0])), size_t> indices;
  std::vector<Callers> parties;
  for (const auto& caller : callers) {
    const auto [index, is_new] = indices.try_emplace(key_of(caller), parties.size());
    if (is_new) parties.emplace_back();
    parties[index->second].push_back(caller);
  }
  const Callers& majority = *std::ranges::max_element(parties, {}, &Callers::size);
  return is_majority(majority.size(), callers.size())
             ? against_majority(context, callers, kind, parties, majority, show)
             : without_majority(context, callers, kind, parties, show);
}

// In an all_to_all, each pair of ranks has its own size. Taper records each size, so the rank in the most
// mismatched pairs is blamed. PyTorch records only each rank's totals.
std::optional<Finding> compare_all_to_all(const GroupContext& context, const Callers& callers) {
  if (callers[0].second->signature->family != "all_to_all") return std::nullopt;
  const auto group_rank_of = [&](int rank) {
    return static_cast<size_t>(std::ranges::lower_bound(context.members, rank) - context.members.begin());
  };
  std::map<int, int> mismatches;
  std::string first;
  int64_t sent = 0;
  int64_t expected = 0;
  for (const auto& [from, sender] : callers) {
    sent += sender->signature->input_elements;
    expected += sender->signature->output_elements;
    if (sender->signature->sends.size() != context.members.size()) continue;
    for (const auto& [to, receiver] : callers) {
      if (receiver->signature->receives.size() != context.members.size()) continue;
      const int64_t count = sender->signature->sends[group_rank_of(to)];
      const int64_t capacity = receiver->signature->receives[group_rank_of(from)];
      if (count == capacity) continue;
      if (mismatches.empty())
        first = format("rank {} sends {} elements to rank {}, which expects {}", from, count, to, capacity);
      ++mismatches[from];
      ++mismatches[to];
    }
  }
  if (mismatches.empty() && (callers.size() < context.members.size() || sent == expected))
    return std::nullopt;
  Finding finding = finding_of(context, *callers[0].second, callers);
  int max_count = 0;
  for (const auto& [rank, count] : mismatches) max_count = std::max(max_count, count);
  for (const auto& [rank, count] : mismatches) {
    if (count == max_count) finding.ranks.push_back(rank);
  }
  if (finding.ranks.size() > 1) finding.ranks.clear();  // In a tie, either rank may be right.
  const auto blamed =
      std::ranges::find(callers, finding.ranks.empty() ? -1 : finding.ranks[0], &Callers::value_type::first);
  if (!mismatches.empty()) finding.site = blamed == callers.end() ? "" : blamed->second->signature->site;
  Callers others = callers;
  if (blamed != callers.end()) {
    add_sides({*blamed}, finding);
    std::erase(others, *blamed);
  }
  add_sides(others, finding);
  finding.kind = Kind::different_size;
  finding.summary = format(
      "in {}, {}", finding.call,
      first.empty() ? format("the ranks send {} elements in all, but expect {}", sent, expected) : first);
  return finding;
}

// Compares the callers' calls, one property at a time, starting with the most basic.
std::optional<Finding> find_difference(const GroupContext& context, const Callers& callers, bool by_shape) {
  const auto operands = [](const CallSignature& signature) { return "with " + format_operands(signature); };
  std::optional<Finding> found = compare(
      context, callers, Kind::different_operation,
      [](const CallSignature& signature) { return std::string_view(signature.family); },
      [](const CallSignature& signature) { return signature.name; });
  if (!found && by_shape)
    found = compare(
        context, callers, Kind::different_size,
        [](const CallSignature& signature) { return std::string_view(signature.shapes); }, operands);
  if (!found)
    found = compare(
        context, callers, Kind::different_size,
        [](const CallSignature& signature) { return std::tie(signature.counts); }, operands);
  if (!found)
    found = compare(
        context, callers, Kind::different_dtype,
        [](const CallSignature& signature) { return std::string_view(signature.dtypes); }, operands);
  if (!found)
    found = compare(
        context, callers, Kind::different_argument,
        [](const CallSignature& signature) { return std::string_view(signature.detail); },
        [](const CallSignature& signature) {
          return signature.detail.empty() ? "with no other arguments" : signature.detail;
        });
  // PyTorch's ranks need not agree on the purpose, and their dumps may lack the frames that show it.
  if (!found && context.is_taper)
    found = compare(
        context, callers, Kind::different_argument,
        [](const CallSignature& signature) { return std::string_view(signature.purpose); },
        [](const CallSignature& signature) {
          return signature.purpose.empty() ? "directly" : "in " + signature.purpose;
        });
  return found ? found : compare_all_to_all(context, callers);
}

// Whether a call that a rank's dump lacks was never made, as opposed to overwritten in the ring buffer.
bool is_behind(const Dump& dump, const GroupLog* log, const Call& call) {
  if (log && log->count) return call.sequence > *log->count;
  if (log && !log->collectives.empty()) return call.sequence > log->collectives[0].sequence;
  return !dump.is_wrapped || call.is_pending || call.time > dump.oldest_time;
}

// Describes a collective that all ranks called, and that has not completed. The ranks that got least far are
// blamed.
Finding unfinished(const GroupContext& context, const Callers& callers) {
  const auto state_of = [](const auto& caller) {
    return caller.second->is_pending ? caller.second->state : Call::State::completed;
  };
  const Call::State earliest_state = state_of(std::ranges::min(callers, {}, state_of));
  Callers slowest;
  std::ranges::copy_if(callers, std::back_inserter(slowest),
                       [&](const auto& caller) { return state_of(caller) == earliest_state; });
  Finding finding = finding_of(context, *slowest[0].second, callers);
  finding.kind = Kind::unfinished;
  if (slowest.size() < callers.size()) finding.ranks = ranks_of(slowest);
  std::string outcome = "it has not completed. Check the network and the devices";
  if (!finding.ranks.empty())
    outcome =
        format("it has not {} on {}", earliest_state == Call::State::scheduled ? "started" : "completed",
               format_ranks(finding.ranks));
  finding.summary = format("all ranks called {} with matching arguments, but {}", finding.call, outcome);
  return finding;
}

}  // namespace

void analyze_collectives(const GroupContext& context, bool by_shape, std::vector<Finding>& findings) {
  // The ranks' logs are merged by sequence number, with one cursor for each rank.
  struct Cursor {
    int rank;
    const GroupLog* log;
    std::span<const Call> rest;
  };
  std::vector<Cursor> cursors;
  for (const int rank : context.members) {
    const GroupLog* log = context.log_of(rank);
    if (context.job_dumps.dumps[rank])
      cursors.push_back({rank, log, log ? std::span(log->collectives) : std::span<const Call>()});
  }
  // The first pending collective. It is reported only if no later collective explains more.
  std::optional<Finding> first_pending;
  for (Callers callers, previous;; previous.swap(callers)) {
    std::optional<int64_t> sequence;
    for (const Cursor& cursor : cursors) {
      if (!cursor.rest.empty())
        sequence = std::min(sequence.value_or(cursor.rest[0].sequence), cursor.rest[0].sequence);
    }
    if (!sequence) {
      // In PyTorch's Gloo a failed call looks like any other, so the last call may have lacked a rank.
      if (!first_pending && !previous.empty() && !context.is_taper &&
          previous[0].second->state != Call::State::completed)
        first_pending =
            context.blame(finding_of(context, *previous[0].second, previous), {}, context.members);
      if (first_pending) findings.push_back(std::move(*first_pending));
      return;
    }
    callers.clear();
    std::vector<const Cursor*> lacking;
    for (Cursor& cursor : cursors) {
      if (cursor.rest.empty() || cursor.rest[0].sequence != *sequence) {
        lacking.push_back(&cursor);
      } else {
        callers.emplace_back(cursor.rank, cursor.rest.data());
        cursor.rest = cursor.rest.subspan(1);
      }
    }
    if (std::optional<Finding> difference = find_difference(context, callers, by_shape))
      return findings.push_back(std::move(*difference));

    const auto is_pending = [](const auto& caller) { return caller.second->is_pending; };
    const auto waiter = std::ranges::find_if(callers, is_pending);
    const Call& call = *(waiter == callers.end() ? callers[0] : *waiter).second;
    std::vector<int> behind;
    for (const Cursor* cursor : lacking) {
      if (is_behind(*context.job_dumps.dumps[cursor->rank], cursor->log, call))
        behind.push_back(cursor->rank);
    }
    // Taper completes a collective only after all ranks have called it. So if one rank has completed this
    // one, a dump that lacks it is merely older.
    if (context.is_taper && !std::ranges::all_of(callers, is_pending)) behind.clear();
    if (behind.empty() && (!call.is_pending || first_pending)) continue;
    std::optional<Finding> blamed =
        context.blame(finding_of(context, call, callers), behind, context.members);
    if (blamed && (!behind.empty() || context.is_taper)) return findings.push_back(std::move(*blamed));
    first_pending = blamed ? blamed : unfinished(context, callers);
  }
}

}  // namespace taper::detail::flight
