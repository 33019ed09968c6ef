// `taper flight`.
#include "cli/commands.h"
#include "cli/report.h"
#include "distributed/flight/diagnosis.h"

namespace taper::cli {

int explain_flight(const Options& options) {
  const detail::flight::JobDumps job = detail::flight::read_job_dumps(options.paths);
  const detail::flight::Diagnosis diagnosis(job);
  if (options.json) {
    print_json(diagnosis.json());
    return 0;
  }
  for (const std::string& line : diagnosis.warning_lines()) print_line(stderr, line);
  for (const std::string& line : diagnosis.lines()) print_line(stdout, line);
  return 0;
}

}  // namespace taper::cli
