#include "distributed/flight/diagnosis.h"

#include <algorithm>

#include "formats/containers/json_writer.h"

namespace taper::detail::flight {
namespace {

// The text shows at most this many items of a list.
constexpr size_t kMaxShownItems = 5;

std::string side_json(const Side& side) {
  return JsonObject()
      .encoded("ranks", json_integers(side.ranks))
      .add("site", side.site)
      .add("purpose", side.purpose)
      .text();
}

JsonObject finding_json(const Finding& finding) {
  JsonObject json;
  json.add("summary", finding.summary)
      .add("kind", to_string(finding.kind))
      .encoded("ranks", json_integers(finding.ranks));
  if (finding.operation.empty()) return json;
  json.add("operation", finding.operation)
      .add("sequence", finding.sequence)
      .add("group", finding.group)
      .encoded("group_ranks", json_integers(finding.members))
      .add("site", finding.site)
      .add("purpose", finding.purpose)
      .encoded("sides", json_array(finding.sides, side_json));
  return json;
}

// Says where a call was made, if that is known. `call` is the sentence's subject, such as "The call".
void describe_call_site(const std::string& call, const std::string& site, const std::string& purpose,
                        std::vector<std::string>& lines) {
  if (!purpose.empty() && !site.empty()) {
    lines.push_back(format("  {} is part of {}, for the line at {}", call, purpose, site));
  } else if (!purpose.empty()) {
    lines.push_back(format("  {} is part of {}", call, purpose));
  } else if (!site.empty()) {
    lines.push_back(format("  {} is at {}", call, site));
  }
}

void describe_call_sites(const Finding& finding, std::vector<std::string>& lines) {
  const std::vector<Side>& sides = finding.sides;
  if (sides.empty()) describe_call_site("The call", finding.site, finding.purpose, lines);
  for (size_t i = 0; i < std::min(sides.size(), kMaxShownItems); ++i)
    describe_call_site("The call of " + format_ranks(sides[i].ranks), sides[i].site, sides[i].purpose, lines);
  if (sides.size() > kMaxShownItems)
    lines.push_back(format("  And {} more places, which --json lists.", sides.size() - kMaxShownItems));
}

}  // namespace

Diagnosis::Diagnosis(const JobDumps& job_dumps) : job_dumps_(job_dumps), findings_(analyze(job_dumps)) {
  for (int rank = 0; rank < std::ssize(job_dumps.dumps); ++rank) {
    const Dump* dump = job_dumps.dumps[rank].get();
    if (!dump) {
      ranks_without_dumps_.push_back(rank);
      continue;
    }
    ranks_with_dumps_.push_back(rank);
    if (dump->is_taper && (!first_dump_ || dump->time < first_dump_->time)) first_dump_ = dump;
  }
}

std::string Diagnosis::no_stall_sentence() const {
  return format("No stall: the dumps of {} agree on every collective, and no rank is waiting.",
                format_ranks(ranks_with_dumps_));
}

std::vector<std::string> Diagnosis::lines() const {
  std::vector<std::string> lines;
  if (findings_.empty()) {
    lines.push_back(no_stall_sentence());
  } else {
    lines.push_back(findings_[0].summary);
    describe_call_sites(findings_[0], lines);
  }
  for (size_t i = 1; i < std::min(findings_.size(), kMaxShownItems); ++i)
    lines.push_back("  Also: " + findings_[i].summary);
  if (findings_.size() > kMaxShownItems)
    lines.push_back(format("  And {} more, which --json lists.", findings_.size() - kMaxShownItems));
  if (first_dump_)
    lines.push_back(
        format("  The first dump is rank {}'s, for this reason: {}", first_dump_->rank, first_dump_->reason));
  return lines;
}

std::vector<std::string> Diagnosis::warning_lines() const {
  const std::vector<std::string>& warnings = job_dumps_.warnings;
  std::vector<std::string> lines;
  for (size_t i = 0; i < std::min(warnings.size(), kMaxShownItems); ++i)
    lines.push_back("warning: " + warnings[i]);
  if (warnings.size() > kMaxShownItems)
    lines.push_back(format("warning: and {} more", warnings.size() - kMaxShownItems));
  return lines;
}

std::string Diagnosis::json() const {
  // The members of the likeliest finding are repeated at the top level.
  JsonObject json;
  if (findings_.empty()) {
    json.add("summary", no_stall_sentence()).add("kind", "none").encoded("ranks", json_list({}));
  } else {
    json = finding_json(findings_[0]);
  }
  const auto finding_text = [](const Finding& finding) { return finding_json(finding).text(); };
  return json.add("stalled", !findings_.empty())
      .add("world_size", job_dumps_.dumps.size())
      .encoded("missing_dumps", json_integers(ranks_without_dumps_))
      .encoded("findings", json_array(findings_, finding_text))
      .add("reason", first_dump_ ? first_dump_->reason : "")
      .add("warnings", job_dumps_.warnings)
      .text();
}

}  // namespace taper::detail::flight
