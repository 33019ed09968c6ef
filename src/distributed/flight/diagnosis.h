// What `taper flight` reports about a job: the findings in its dumps, as text or as JSON.
#pragma once

#include <string>
#include <vector>

#include "distributed/flight/findings.h"

namespace taper::detail::flight {

class Diagnosis {
 public:
  // The dumps must outlive this object.
  explicit Diagnosis(const JobDumps& job_dumps);

  // The lines for a person to read. Long lists are cut short.
  std::vector<std::string> lines() const;
  std::vector<std::string> warning_lines() const;
  // Returns the whole report as one JSON object.
  std::string json() const;

 private:
  std::string no_stall_sentence() const;

  const JobDumps& job_dumps_;
  std::vector<Finding> findings_;  // The likeliest cause comes first.
  std::vector<int> ranks_with_dumps_;
  std::vector<int> ranks_without_dumps_;
  const Dump* first_dump_ = nullptr;  // The earliest of the dumps that Taper wrote, if there are any.
};

}  // namespace taper::detail::flight
