// Where in a model a node, a kernel or a gradient comes from.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace taper::detail {

// One node of an exported graph.
struct SourceInfo {
  std::string module, op;
  // A line for each Python frame, innermost first, as "file(line): function". It may be null.
  std::shared_ptr<const std::string> stack;
  int64_t elements;  // Of its result, at the examples' sizes.
  bool is_product;
};

// Null for none. What a pass fuses from several nodes has the places of all.
using SourceInfos = std::shared_ptr<const std::vector<std::shared_ptr<const SourceInfo>>>;
inline constexpr size_t kMaxSources = 128;

SourceInfos only(SourceInfo place);
// Those of `a`, and then the others of `b`, up to kMaxSources.
SourceInfos joined(const SourceInfos& a, const SourceInfos& b);

}  // namespace taper::detail
