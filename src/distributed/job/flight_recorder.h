// The flight recorder: a ring buffer of this rank's latest calls, which can be dumped as JSON. The dump uses
// PyTorch's field names wherever PyTorch has the field.
#pragma once

#include <deque>
#include <map>

#include "distributed/transport.h"
#include "formats/containers/json_writer.h"

namespace taper::detail::cluster {

// The record of one collective, send or receive.
struct FlightEntry {
  enum class State : uint8_t { scheduled, started, completed, failed };
  struct Operands {
    void add(const Tensor& t) {
      shapes.push_back(t.shape());
      dtypes.push_back(t.dtype());
    }
    std::vector<Shape> shapes;
    std::vector<DType> dtypes;
  };

  FlightEntry(std::string name, Site from) : op(std::move(name)), site(std::move(from)) {}
  // Also notes the time of the change.
  void set_state(State next);

  std::string op;
  Site site;
  // What the ranks must agree on besides sizes and dtypes, such as "by max to rank 0".
  std::string detail;
  Operands inputs;
  Operands outputs;
  // For an all_to_all, the numbers of elements, by group rank.
  std::vector<int64_t> sends;
  std::vector<int64_t> receives;

  // These four members describe a send or a receive.
  int peer = -1;  // A group rank, or -1 for any rank.
  int tag = 0;
  // The message's number among those from its sender to its receiver. It is -1 until a receive is matched.
  int64_t message = -1;
  bool is_p2p = false;

  // The recorder sets the remaining members.
  int group = 0;
  int64_t id = 0;
  int64_t sequence = 0;
  int64_t p2p_sequence = 0;
  State state = State::scheduled;
  // When the call was scheduled, started and completed, in nanoseconds since 1970.
  std::array<int64_t, 3> times = {};
};

// The recorder and its entries are not thread-safe. The job's mutex guards them.
class FlightRecorder {
 public:
  struct Group {
    std::vector<int> ranks;
    int rank;  // This process's index in `ranks`.
    Milliseconds timeout;
    int64_t collectives = 0;
    int64_t messages = 0;
  };

  FlightRecorder(std::string job, std::string backend, int rank, int size);

  void add_group(int number, Group group) { groups_[number] = std::move(group); }
  // Gives the entry its sequence numbers, and evicts the oldest entry if the buffer is full.
  void add(int group, std::shared_ptr<FlightEntry> entry);
  // Returns the dump's text. The members of `header` come first, after the format and version.
  std::string dump(JsonObject header) const;
  // The path of this rank's dump.
  const std::string& path() const { return path_; }
  // The argument with which `taper flight` finds the dumps of all ranks.
  const std::string& all_paths() const { return all_paths_; }
  // Writes a result of dump() to path(). This needs no lock.
  void write(const std::string& dump) const;

 private:
  std::string entry_json(const FlightEntry& entry) const;

  std::string job_;
  std::string backend_;
  std::string path_;
  std::string all_paths_;
  int rank_;
  int size_;
  size_t capacity_;
  int64_t count_ = 0;
  std::map<int, Group> groups_;
  std::deque<std::shared_ptr<FlightEntry>> ring_;
};

}  // namespace taper::detail::cluster
