// A program's optimized graph, with what the text library must know to run parts of it: which values depend
// on the tokens, and which axes count tokens. The graph shares its packed weights with the program.
#pragma once

#include <taper/program.h>

#include <memory>
#include <optional>
#include <vector>

#include "graph/graph.h"
#include "runtime/executable.h"
#include "text/manifest.h"

namespace taper::text {

// A model with an encoder and a decoder has both sides. Any other has only the target.
enum class Side : uint8_t { target, source };

// Returns the nodes that compute `outputs` from `inputs`, as a graph of its own.
Graph slice_graph(const Graph& graph, const Values& inputs, const Values& outputs);

// Throws the Error that says why a network's tokens cannot be packed, unless `ok`.
void require_for_packing(bool ok, const Node* node, const char* reason);

class Network {
 public:
  // One input of the graph.
  struct Input {
    enum class Role : uint8_t { ids, type_ids, mask, features };
    Role role;
    Side side;
  };

  // Whether the program has an optimized graph that runs on the CPU.
  static bool is_available(const Program& program);

  // Takes the graph of eval mode, with the present weights.
  explicit Network(const Program& program);
  // Whether the program would still run this graph, on the same weights.
  bool is_current() const;
  const Program& program() const { return program_; }

  // Whether the program is quantized or runs in bfloat16. Its attention then works in bfloat16, which adds
  // little to the error that it has anyway.
  bool has_low_precision() const { return has_low_precision_; }

  const Graph& graph() const { return graph_; }
  const std::vector<Input>& inputs() const { return inputs_; }
  bool has_input(Side side, Input::Role role) const;
  // Returns null for an input of the graph, and for a constant.
  const Node* producer(const Value& value) const;

  // Whether the value depends on what that side's tokens or features are, and not just on their number.
  bool reads(const Value& value, Side side) const;
  bool reads_content(const Value& value) const {
    return reads(value, Side::target) || reads(value, Side::source);
  }
  // Whether it depends on them through a floating-point value, such as an embedding.
  bool reads_features(const Value& value) const;

  // The dimensions of a tensor that have one entry for each token of a sequence.
  Shape token_axes(const Tensor& t, Side side) const;
  // The one dimension that has an entry for each token of a sequence, or of the whole batch.
  std::optional<int64_t> row_axis(const Tensor& t, Side side) const;
  // Whether any dimension grows in proportion to the number of tokens.
  bool grows_with_tokens(const Tensor& t, Side side) const;
  // The size of a dimension in a batch of one.
  int64_t size_in_one(const Tensor& t, int64_t dim) const;

  // Returns inputs for one sequence that has no padding. That side has `length` tokens, which are all 0.
  Values placeholders(Side side, int64_t length) const;

 private:
  void find_inputs(const std::vector<std::string>& names);
  void read_size_from_input(Node& node) const;
  void follow(size_t index);
  uint8_t flags_of(const Value& value) const;
  int64_t example_length(Side side) const { return example_lengths_[static_cast<size_t>(side)]; }

  Program program_;
  std::weak_ptr<Executable> executable_;
  // The weights that are being trained or are lent, which the executable does not watch, with their stamps.
  std::vector<std::pair<Tensor, uint64_t>> variables_;
  bool has_low_precision_ = false;
  Graph graph_;
  std::vector<Input> inputs_;
  int64_t example_batch_ = 0;
  std::array<int64_t, 2> example_lengths_ = {0, 0};  // By side. It is 0 for a side with no tokens.
  std::vector<uint8_t> flags_;                       // By symbol.
  std::vector<int64_t> producers_;                   // By symbol: the index of a node, or -1.
};

// Calls the program in eval mode, whichever mode it is in.
TensorList run_in_eval_mode(const Program& program, const TensorDict& inputs);

// The settings under which the text library runs a program's kernels.
class InferenceScope {
 public:
  explicit InferenceScope(const Program& program);

 private:
  EagerScope eagerly_;
  DispatchGuard dispatch_;
  ThreadScope threads_;
};

}  // namespace taper::text
