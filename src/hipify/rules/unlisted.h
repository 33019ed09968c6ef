// Warns about names that are not in the table, but have the prefix of one of CUDA's libraries.
#pragma once

#include "hipify/rules/editor.h"

namespace taper::detail::hipify {

class UnlistedNames {
 public:
  explicit UnlistedNames(Editor& editor) : editor_(editor) {}

  // Call this at each word that has no entry in the table.
  void visit_word(size_t i);
  // Adds the warnings. A name gets none if the source declares it anywhere, even after its use.
  void finish();

 private:
  struct Use {
    size_t token;
    std::string_view advice;  // Empty if the name may have a HIP equivalent.
  };

  bool is_programs_own(size_t i, const NameEntry& family);

  Editor& editor_;
  std::vector<Use> uses_;
};

// Warns if the word at `i`, which `##` follows, is a prefix of CUDA's. A name that is pasted together cannot
// be translated.
void warn_about_pasted_prefix(Editor& editor, size_t i);

}  // namespace taper::detail::hipify
