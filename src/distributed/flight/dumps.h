// The flight recorders of a job's ranks, as Taper or PyTorch dumped them.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace taper::detail::flight {

// What calls that are alike have in common.
struct Form {
  std::string name;    // As it was recorded, without the back end: "all_reduce_barrier".
  std::string family;  // "barrier".
  std::string detail;
  // Of the operands that all ranks must agree on.
  std::string dtypes, shapes;
  std::vector<int64_t> counts;
  int64_t input_elements = 0, output_elements = 0;
  std::vector<int64_t> sends, receives;  // Of Taper's all_to_all, by member.
  // Of a send or a receive: places in the group. The other's is -1 for any.
  int own = -1, peer = -1, tag = 0;
  std::string site;
  std::string
      purpose;  // Such as "DistributedDataParallel's buffer broadcast". Empty for a program's own call.
};

struct Call {
  enum class State : uint8_t { scheduled, started, completed };

  const Form* what;
  int64_t sequence, time, message;  // The last is Taper's number for it between its two ranks, or -1.
  State state;
  bool is_open;  // PyTorch's Gloo marks no call as completed, but only retires it.
};

// One rank's calls in one group.
struct Log {
  std::vector<int> ranks;         // Empty if the dump does not say.
  std::vector<Call> collectives;  // One for each sequence number, in ascending order.
  std::vector<Call> messages;
  std::optional<int64_t> count;  // Of all its collectives, where that is known.
  bool is_default = false;
};

struct Dump {
  std::string path;
  int rank = 0, world_size = 0;
  std::map<std::string, Log> groups;
  std::deque<Form> forms;
  bool is_wrapped = false;
  int64_t oldest_time = 0;

  bool is_taper = false;  // The rest is only in Taper's own.
  std::string job, reason;
  int64_t time = 0;
  int reporter = -1;
  std::vector<int> lost, left;  // Ranks that it found dead or silent, and that had said that they left.
};

// An Error for a file that is none.
std::unique_ptr<Dump> read_dump(const std::string& path);

struct Flight {
  std::vector<std::unique_ptr<Dump>> dumps;  // By rank. Null where there is none.
  std::vector<std::string> warnings;
};

// From files and folders. Of several jobs it takes the latest. It is an Error only if no file can be read.
Flight read_flight(const std::vector<std::string>& paths);

}  // namespace taper::detail::flight
