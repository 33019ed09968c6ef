// What `taper flight` reports about a job: the findings in its dumps, as text or as JSON.
#pragma once

#include <string>
#include <vector>

#include "distributed/flight/findings.h"

namespace taper::detail::flight {

class Diagnosis {
 public:
  // The flight must outlive this object.
  explicit Diagnosis(const Flight& flight);

  // The lines for a person to read. Long lists are cut short.
  std::vector<std::string> lines() const;
  std::vector<std::string> warning_lines() const;
  // One object, which has everything.
  std::string json() const;

 private:
  std::string no_stall_sentence() const;

  const Flight& flight_;
  std::vector<Finding> findings_;  // The likeliest cause comes first.
  std::vector<int> ranks_with_dumps_;
  std::vector<int> ranks_without_dumps_;
  const Dump* first_dump_ = nullptr;  // The earliest of the dumps that Taper wrote, if there are any.
};

}  // namespace taper::detail::flight
