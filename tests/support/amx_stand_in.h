// A software stand-in for Intel's AMX. On a CPU without AMX, each of its instructions raises SIGILL. The
// handler decodes the instruction, does its work and steps over it, so tests run the machine code that users
// get.
#pragma once

#include <cstdint>

namespace taper::detail {

// The handler is in place while this object lives. It is only for x86-64.
class AmxStandIn {
 public:
  // A `faulty` unit reads unsigned bytes as signed, and drops the second bfloat16 of each word.
  explicit AmxStandIn(bool faulty = false);
  AmxStandIn(const AmxStandIn&) = delete;
  AmxStandIn& operator=(const AmxStandIn&) = delete;
  ~AmxStandIn();

  // The matrix multiplications that it has done, on all threads.
  static int64_t multiplications();
};

}  // namespace taper::detail
