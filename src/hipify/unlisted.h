// Reports the names that are not in the table, but have the prefix of one of CUDA's libraries.
#pragma once

#include "hipify/editor.h"

namespace taper::detail::hipify {

class UnlistedNames {
 public:
  explicit UnlistedNames(Editor& editor) : editor_(editor) {}

  // At a word that the table lacks.
  void meet(size_t i);
  // Warns of those that the source does not declare.
  void finish();

 private:
  struct Use {
    size_t token;
    std::string_view advice;  // Empty if the name may have a HIP equivalent.
  };

  bool is_own(size_t i, const Name& family);

  Editor& editor_;
  std::vector<Use> uses_;
};

}  // namespace taper::detail::hipify
