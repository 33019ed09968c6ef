// The flight recorder: a ring of this rank's latest collectives, and its dump. The dump's fields are
// PyTorch's where PyTorch has one.
#pragma once

#include <deque>
#include <map>

#include "distributed/backend.h"
#include "formats/containers/json_writer.h"

namespace taper::detail::cluster {

struct Entry {
  enum class State : uint8_t { scheduled, started, completed, failed };
  struct Operands {
    void add(const Tensor& t) {
      shapes.push_back(t.shape());
      dtypes.push_back(t.dtype());
    }
    std::vector<Shape> shapes;
    std::vector<DType> dtypes;
  };

  Entry(std::string name, Site from) : op(std::move(name)), site(std::move(from)) {}
  void move_to(State next);

  std::string op;
  Site site;
  std::string detail;  // What the ranks must agree on besides sizes and dtypes, such as "by max to rank 0".
  Operands inputs, outputs;
  std::vector<int64_t> sends, receives;  // Of an all_to_all: elements, by member.
  // Of a send or a receive. The first is a place in the group, or -1 for any. The last counts the messages
  // from that sender to that receiver, and is -1 until a receive is matched.
  int peer = -1, tag = 0;
  int64_t message = -1;
  bool is_p2p = false;

  // The recorder's own.
  int group = 0;
  int64_t id = 0, sequence = 0, p2p_sequence = 0;
  State state = State::scheduled;
  std::array<int64_t, 3> times = {};  // In nanoseconds since 1970, at each of the first three states.
};

// Its caller guards it and its entries.
class Recorder {
 public:
  struct Group {
    std::vector<int> ranks;
    int rank;  // This process's place among them.
    Milliseconds timeout;
    int64_t collectives = 0, messages = 0;
  };

  Recorder(std::string job, std::string backend, int rank, int size);

  void add_group(int number, Group group) { groups_[number] = std::move(group); }
  // It numbers the entry.
  void add(int group, std::shared_ptr<Entry> entry);
  // `facts` are members that the dump starts with.
  std::string dump(JsonObject facts) const;
  // Of this rank's dump, and what to give `taper flight` for all ranks'.
  const std::string& path() const { return path_; }
  const std::string& all_paths() const { return all_paths_; }
  void write(const std::string& dump) const;

 private:
  std::string entry_json(const Entry& entry) const;

  std::string job_, backend_, path_, all_paths_;
  int rank_, size_;
  size_t capacity_;
  int64_t count_ = 0;
  std::map<int, Group> groups_;
  std::deque<std::shared_ptr<Entry>> ring_;
};

}  // namespace taper::detail::cluster
