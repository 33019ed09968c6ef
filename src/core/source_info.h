// Where in a model a node, a kernel or a gradient comes from.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace taper::detail {

// Describes one node of an exported graph.
struct SourceInfo {
  std::string module;  // Such as "layers.0.mlp".
  std::string op;      // Such as "aten::linear".
  // A line for each Python frame, innermost first, as "file(line): function". It may be null.
  std::shared_ptr<const std::string> stack;
  int64_t elements;  // The size of the node's result, at the example's sizes.
  bool is_product;   // Whether the node is a matmul, a convolution or attention.
};

// The exported nodes that a node stands for: a fused node has those of all its parts. Null stands for none.
// The list never changes, so nodes can share it.
using SourceInfos = std::shared_ptr<const std::vector<std::shared_ptr<const SourceInfo>>>;
inline constexpr size_t kMaxSources = 128;

// A list of one.
SourceInfos single_source(SourceInfo source);
// The sources of `a`, and then those of `b` that are new, up to kMaxSources in all.
SourceInfos merge_sources(const SourceInfos& a, const SourceInfos& b);

}  // namespace taper::detail
