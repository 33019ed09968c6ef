// Attention for packed tokens, in which each token sees only its own sequence, that sequence's cache or its
// source.
#pragma once

#include <span>
#include <vector>

#include "graph/graph.h"
#include "text/execution/pages.h"

namespace taper::text {

using namespace detail;

// What stays the same for one attention node.
struct AttentionLayer {
  enum class Kind : uint8_t {
    uncached,  // In an encoder.
    cached,    // It adds the new keys and values to the sequence's pages.
    cross,     // It reads the source's pages, and has no mask.
  };

  Kind kind;
  CacheLayer cache;
  float scale;
  float cap;
  bool may_round;
  size_t mask;  // An index into QueryGroup::masks.
};

// A mask of one sequence in one step.
struct StepMask {
  // `rows` is as AttentionMask::rows() gives it.
  StepMask(const Tensor& rows, ItemRange queries);

  Tensor tensor;  // It is undefined if every query sees all keys from `first_key` on, with no bias.
  cpu::Operand operand = {};
  int64_t first_key = 0;  // No query sees an earlier one.
};

// Neighbouring rows that attend to the same keys.
struct QueryGroup {
  ItemRange rows;
  int64_t keys;  // With those of these rows, unless they attend to a source.
  const Pages* pages = nullptr;
  std::vector<StepMask> masks = {};
};

// What the attention nodes need to know in one run of the graph.
struct AttentionStep {
  std::span<const AttentionLayer> layers;
  std::vector<QueryGroup> sequences = {};
  std::vector<QueryGroup> sources = {};
};

// The graph takes the step as an input, in the form of this tensor.
Tensor step_tensor(const AttentionStep& step);

// Makes an attention node attend as step.layers[layer] says. `step` is the graph's input. Cross-attention has
// no keys and values. No file can name the operator that the node then calls.
void make_packed_attention(Node& node, const Tensor& step, int64_t layer, const Tensor& key,
                           const Tensor& value);

// Describes [1, heads, rows, features], or the same without its first dimensions. The rows must be dense.
cpu::Heads heads_in(const Tensor& t);
// Returns `t`, or a copy of it whose rows are dense.
Tensor with_dense_features(const Tensor& t);

// The operands of one layer's attention for all rows.
struct AttentionOperands {
  // The keys and values of a group's own rows.
  KeysAndValues new_rows(const QueryGroup& group) const { return {key, value, group.keys - group.rows.end}; }

  const AttentionLayer& layer;
  int64_t heads;
  cpu::Heads query;
  cpu::Heads key;
  cpu::Heads value;
  cpu::Heads out;
};

// The kernel for groups of a few queries, as in decoding. It reads the pages in place.
void attend_to_pages(const Context& context, const AttentionOperands& operands,
                     std::span<const QueryGroup* const> groups);

}  // namespace taper::text
