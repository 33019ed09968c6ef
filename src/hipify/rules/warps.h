// The rules for code that assumes a warp of 32 lanes. A wave on AMD's data centre GPUs has 64 lanes.
#pragma once

#include <unordered_map>

#include "hipify/rules/editor.h"

namespace taper::detail::hipify {

class WarpRules {
 public:
  explicit WarpRules(Editor& editor) : editor_(editor), tokens_(editor.tokens) {}

  // Call this at each word that begins with an underscore. It warns about an intrinsic that takes or returns
  // a mask of lanes, and widens the mask to 64 bits where it can.
  void visit_intrinsic(size_t i);
  // Call this at each number. It warns about a 32, or a 31 or a 5 in bit operations, that is the warp's size.
  void visit_number(size_t i);

 private:
  std::string_view widen_mask(TokenRange mask);
  bool is_full_mask(TokenRange range) const;
  bool defines_full_mask(size_t i) const;
  bool names_full_mask(std::string_view name);
  std::optional<size_t> warp_size_name_before(size_t i) const;
  std::optional<size_t> lane_name_before(size_t i) const;

  Editor& editor_;
  const Tokens& tokens_;
  // The answer of names_full_mask() for each word of the source. It is filled in on first use.
  std::optional<std::unordered_map<std::string_view, bool>> full_mask_names_;
};

}  // namespace taper::detail::hipify
