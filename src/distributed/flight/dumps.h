// The flight recorder dumps of a job's ranks, as read from Taper's or PyTorch's files.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace taper::detail::flight {

// Everything about a call except when it was made. Repeated calls share one object.
struct CallSignature {
  std::string name;    // As recorded, without the back end's prefix, such as "all_reduce_barrier".
  std::string family;  // The name without a back end's variations, such as "barrier".
  std::string detail;  // Taper's other arguments, such as "by max to rank 0".
  // The dtypes, shapes and numbers of elements of the operands on which all ranks must agree.
  std::string dtypes;
  std::string shapes;
  std::vector<int64_t> counts;
  int64_t input_elements = 0;
  int64_t output_elements = 0;
  // For Taper's all_to_all, the numbers of elements, by group rank.
  std::vector<int64_t> sends;
  std::vector<int64_t> receives;
  // For a send or a receive, the group ranks of the caller and of its peer. A peer of -1 is any rank.
  int own = -1;
  int peer = -1;
  int tag = 0;
  std::string site;
  // Such as "DistributedDataParallel's buffer broadcast". It is empty for the program's own call.
  std::string purpose;
};

struct Call {
  enum class State : uint8_t { scheduled, started, completed };

  const CallSignature* signature;
  int64_t sequence;
  int64_t time;     // When the call was made, in nanoseconds since 1970.
  int64_t message;  // Taper's number for a message among those between its two ranks, or -1.
  State state;
  // The rank is still waiting for the call. The state cannot tell this, because PyTorch's Gloo only retires
  // calls and never marks them as completed.
  bool is_pending;
};

// One rank's calls in one group.
struct GroupLog {
  std::vector<int> ranks;         // The group's members. It is empty if the dump does not list them.
  std::vector<Call> collectives;  // One for each sequence number, in ascending order.
  std::vector<Call> messages;
  std::optional<int64_t> count;  // How many collectives the rank has ever called, if the dump says.
  bool is_default = false;
};

// One rank's dump.
struct Dump {
  std::string path;
  int rank = 0;
  int world_size = 0;
  std::map<std::string, GroupLog> groups;  // By name.
  std::deque<CallSignature> signatures;    // The calls point into this.
  bool is_wrapped = false;                 // The ring buffer has overwritten its oldest entries.
  int64_t oldest_time = 0;

  // The remaining members are set only for a dump that Taper wrote.
  bool is_taper = false;
  std::string job;
  std::string reason;  // Why the dump was written: a signal's name, or the cause of a failure.
  int64_t time = 0;
  int reporter = -1;      // The rank that detected the failure.
  std::vector<int> lost;  // The ranks that this rank found dead or unresponsive.
  std::vector<int> left;  // The ranks that told this rank that they were leaving.
};

// Raises an Error if the file is not a dump.
std::unique_ptr<Dump> read_dump(const std::string& path);

struct JobDumps {
  std::vector<std::unique_ptr<Dump>> dumps;  // By rank, with null for a rank that has no dump.
  std::vector<std::string> warnings;
};

// Reads the dumps in the given files and folders. If they come from several jobs, it keeps the latest job's.
// A file that cannot be read becomes a warning, unless no file can be read.
JobDumps read_job_dumps(const std::vector<std::string>& paths);

}  // namespace taper::detail::flight
