// Finds the names of CUDA's that a source defines itself. Their uses mean that definition, and so they stay.
#pragma once

#include "hipify/branches.h"
#include "hipify/editor.h"

namespace taper::detail::hipify {

// If a macro, an alias, a constant, a type or a function is defined with the name at `i`: the tokens that
// give its meaning, or the first of them.
std::optional<Range> definition_at(Editor& editor, size_t i);

// Whether the CUDA name at `i` is all that its HIP name is defined as, as in `#define hipFree cudaFree`.
bool defines_hip_name(const Tokens& tokens, size_t i, std::string_view hip);

class Definitions {
 public:
  explicit Definitions(Editor& editor) : editor_(editor) {}

  // At each use of a name. `hip` is its HIP equivalent, and is empty if there is none.
  void meet(size_t i, std::string_view hip, Platform platform);
  // Those that the source has ported. A mere forward declaration, or a wrapper around CUDA, is no port.
  Names ported() const;

 private:
  Editor& editor_;
  Names certain_;
  Names doubtful_;  // These count only in a source that ports another name to HIP.
  bool ports_to_hip_ = false;
};

}  // namespace taper::detail::hipify
