// The values of a network that depend on positions alone: position embeddings, rotary angles, and attention's
// masks and biases. The network's own nodes compute them for one long sequence, and each step takes its rows.
#pragma once

#include <memory>
#include <vector>

#include "base/mutex.h"
#include "graph/interpreter.h"
#include "text/execution/network.h"

namespace taper::text {

// Some values for all positions up to a length, which doubles as longer sequences arrive.
class PositionTables {
 public:
  // With `checks_growth`, it is an error if a longer table does not start with the shorter one.
  PositionTables(const Network& network, Side side, const TensorList& values, int64_t max_length,
                 bool checks_growth);

  // Any number of threads may call this at once.
  std::shared_ptr<const TensorList> at_least(int64_t length) const;

 private:
  const Network& network_;
  Side side_;
  TensorList values_;
  int64_t max_length_;
  bool checks_growth_;
  Interpreter interpreter_;
  mutable Mutex mutex_;  // It guards the members below.
  mutable std::shared_ptr<const TensorList> tables_;
  mutable int64_t length_ = 0;
};

// What an attention node hides from each query, or adds to its scores.
class AttentionMask {
 public:
  // The arguments of the node. `keep` hides the keys at which it is false.
  struct Arguments {
    bool operator==(const Arguments& other) const;

    Tensor mask;
    Tensor keep;
    bool is_causal;
  };

  AttentionMask(const Network& network, Side side, const Arguments& arguments, int64_t max_length);
  const Arguments& arguments() const { return arguments_; }

  // Returns the mask of some queries for the keys before `queries.end`. It is bool or float32, and broadcasts
  // to [1, heads, queries, keys]. It is undefined if the node has no mask.
  Tensor rows(ItemRange queries) const;
  // Whether no query sees a later key, in a short sequence.
  bool hides_the_future() const;
  // Whether it neither hides nor adds anything, in a short sequence.
  bool is_neutral() const;

 private:
  // The mask's last pointwise operators run on just the rows that are needed, so that a long context takes no
  // memory for all pairs of tokens. These are their operands.
  struct Leaves {
    TensorList values;
    Graph graph;  // From them to the mask and `keep`.
  };
  static Leaves find_leaves(const Network& network, Side side, const Arguments& arguments);
  AttentionMask(const Network& network, Side side, const Arguments& arguments, int64_t max_length,
                Leaves leaves);

  Arguments arguments_;
  std::vector<Shape> token_axes_;  // By leaf.
  PositionTables leaves_;
  Interpreter combine_;
  int64_t probe_length_;
};

}  // namespace taper::text
