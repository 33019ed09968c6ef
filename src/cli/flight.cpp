// `taper flight`.
#include "cli/commands.h"
#include "cli/report.h"
#include "distributed/flight/findings.h"
#include "distributed/flight/words.h"
#include "formats/containers/json_writer.h"

namespace taper::cli {
namespace {

using namespace detail;
using namespace detail::flight;

constexpr size_t kMostLines = 5;

std::string side_json(const Side& side) {
  JsonObject json;
  json.encoded("ranks", json_integers(side.ranks)).add("site", side.site).add("purpose", side.purpose);
  return json.text();
}

// `call` is such as "The call".
void print_site(const std::string& call, const std::string& site, const std::string& purpose) {
  if (!purpose.empty()) {
    print_line(stdout, format("  {} is part of {}{}{}", call, purpose,
                              site.empty() ? "" : ", for the line at ", site));
  } else if (!site.empty()) {
    print_line(stdout, format("  {} is at {}", call, site));
  }
}

void print_sites(const Finding& finding) {
  const std::vector<Side>& sides = finding.sides;
  if (sides.empty()) print_site("The call", finding.site, finding.purpose);
  for (size_t i = 0; i < std::min(sides.size(), kMostLines); ++i)
    print_site("The call of " + name_ranks(sides[i].ranks), sides[i].site, sides[i].purpose);
  if (sides.size() > kMostLines)
    print_line(stdout, format("  And {} more places, which --json lists.", sides.size() - kMostLines));
}

JsonObject finding_json(const Finding& finding) {
  JsonObject json;
  json.add("summary", finding.sentence)
      .add("kind", to_string(finding.kind))
      .encoded("ranks", json_integers(finding.ranks));
  if (finding.operation.empty()) return json;
  json.add("operation", finding.operation).add("sequence", finding.sequence).add("group", finding.group);
  json.encoded("group_ranks", json_integers(finding.members)).add("site", finding.site);
  return json.add("purpose", finding.purpose).encoded("sides", json_array(finding.sides, side_json));
}

}  // namespace

int explain_flight(const Options& options) {
  const Flight flight = read_flight(options.paths);
  const std::vector<Finding> findings = examine(flight);
  std::vector<int> present;
  std::vector<int> absent;
  const Dump* first = nullptr;
  for (int rank = 0; const auto& dump : flight.dumps) {
    (dump ? present : absent).push_back(rank++);
    if (dump && dump->is_taper && (!first || dump->time < first->time)) first = dump.get();
  }
  const std::string calm = format(
      "No stall: the dumps of {} agree on every collective, and none is waited for.", name_ranks(present));
  const std::string reason =
      first ? format("The first dump is rank {}'s, for this reason: {}", first->rank, first->reason) : "";
  if (options.json) {
    JsonObject json = findings.empty()
                          ? JsonObject().add("summary", calm).add("kind", "none").encoded("ranks", "[]")
                          : finding_json(findings[0]);
    json.add("stalled", !findings.empty())
        .add("world_size", flight.dumps.size())
        .encoded("missing_dumps", json_integers(absent));
    json.encoded("findings",
                 json_array(findings, [](const Finding& finding) { return finding_json(finding).text(); }));
    std::puts(json.add("reason", first ? first->reason : "").add("warnings", flight.warnings).text().c_str());
    return 0;
  }
  for (size_t i = 0; i < std::min(flight.warnings.size(), kMostLines); ++i)
    print_line(stderr, "warning: " + flight.warnings[i]);
  if (flight.warnings.size() > kMostLines)
    print_line(stderr, format("warning: and {} more", flight.warnings.size() - kMostLines));
  print_line(stdout, findings.empty() ? calm : findings[0].sentence);
  if (!findings.empty()) print_sites(findings[0]);
  for (size_t i = 1; i < std::min(findings.size(), kMostLines); ++i)
    print_line(stdout, "  Also: " + findings[i].sentence);
  if (findings.size() > kMostLines)
    print_line(stdout, format("  And {} more, which --json lists.", findings.size() - kMostLines));
  if (first) print_line(stdout, "  " + reason);
  return 0;
}

}  // namespace taper::cli
