// One side of a network, made to run on the tokens of many sequences at once, which lie in one row with no
// padding.
//
// Nearly all of a transformer treats each token alone, and runs unchanged as a batch of one long sequence.
// Three kinds of value are replaced:
//
//   - Attention becomes packed attention, which keeps the sequences apart and has the cache.
//   - A value that depends on positions alone becomes an input, with a table's rows for the tokens'
//   positions.
//   - A running count of token ids, from which some models take positions, is computed for each sequence.
//
// Any other mixing of tokens would be wrong. Most is refused here, and the export's check finds the rest.
#pragma once

#include <deque>
#include <optional>
#include <span>

#include "compiler/runner.h"
#include "text/execution/packed_attention.h"
#include "text/execution/positions.h"

namespace taper::text {

// The keys and values that cross-attention reads.
struct SourcePages {
  Pages pages;
  int64_t length = 0;
};

// One sequence's part of a run.
struct PackedSequence {
  std::span<const Token> tokens;
  std::span<const int32_t> type_ids = {};  // If empty, all are 0.
  int64_t cached = 0;                      // How many of the first tokens have run before.
  const Pages* pages = nullptr;
  const SourcePages* source = nullptr;
};

// Returns the network's inputs for the whole of one sequence.
Values inputs_for(const Network& network, Side side, const PackedSequence& sequence);

class PackedLayers {
 public:
  // `outputs` are values of the network. With `is_cached`, attention must be causal.
  PackedLayers(const Network& network, Side side, const TensorList& outputs, bool is_cached,
               int64_t max_length);

  // Runs the tokens that are not cached, and returns the outputs. `rows` chooses among those tokens, in
  // rising order, and what follows the last attention runs only for the chosen. With no rows it returns
  // nothing. Any number of threads may call this at once.
  TensorList run(std::span<const PackedSequence> sequences,
                 std::optional<std::span<const int64_t>> rows = {}) const;

  const PageLayout& cache_layout() const { return cache_layout_; }
  const PageLayout& source_layout() const { return source_layout_; }
  // The values of the network that are the keys and then the values of each layer of source_layout().
  const TensorList& source_values() const { return source_values_; }

 private:
  // A value that goes into a part of the graph, with its axis of tokens if it has one.
  struct RowValue {
    Tensor value;
    std::optional<int64_t> axis;
  };

  // A part of the graph. In a decoder it may have a second form, for steps of few rows.
  class Part {
   public:
    Part(const Graph& graph, bool decodes);
    Values run(const Values& inputs, int64_t rows) const;

   private:
    Runner any_rows_;
    std::optional<Runner> few_rows_;
  };

  void replace_attention(Node& node, const Tensor& step);
  size_t mask_index(const AttentionMask::Arguments& arguments);
  bool becomes_input(const Node& node, const Tensor& result);
  std::optional<std::vector<RowValue>> values_across(const Graph& graph, size_t cut,
                                                     const Values& inputs) const;
  AttentionStep describe_step(std::span<const PackedSequence> sequences) const;
  Values pack_inputs(std::span<const PackedSequence> sequences, int64_t rows) const;

  const Network& network_;
  Side side_;
  bool is_cached_;
  int64_t max_length_;
  std::vector<AttentionLayer> layers_;
  std::deque<AttentionMask> masks_;
  PageLayout cache_layout_;
  PageLayout source_layout_;
  TensorList source_values_;
  TensorList table_values_;
  TensorList running_values_;
  std::optional<PositionTables> tables_;
  std::optional<Interpreter> running_;
  // The body ends with the last attention, and gives the tail its inputs.
  std::optional<Part> body_;
  std::vector<RowValue> tail_inputs_;
  std::optional<Part> tail_;
};

}  // namespace taper::text
