// Finds the CUDA names that a source defines itself, as a compatibility header does. The uses of such a name
// mean that definition, and so they are not translated.
#pragma once

#include "hipify/rules/editor.h"
#include "hipify/syntax/branches.h"

namespace taper::detail::hipify {

// If the word at `i` is being defined as a macro, an alias, a constant, a type or a function, returns the
// tokens that give its meaning. For a long definition, it returns only the first of those tokens.
std::optional<TokenRange> definition_at(Editor& editor, size_t i);

// Whether the CUDA name at `i` is the whole definition of its own HIP name, as in `#define hipFree cudaFree`.
bool defines_hip_name(const Tokens& tokens, size_t i, std::string_view hip);

// Collects the CUDA names that one source has ported to HIP by defining them.
class PortedNames {
 public:
  explicit PortedNames(Editor& editor) : editor_(editor) {}

  // Call this at each use of a CUDA name. `hip` is the name's HIP equivalent, and is empty if there is none.
  void visit_name(size_t i, std::string_view hip, Target target);
  // A mere forward declaration, or a wrapper around CUDA, does not count as a port.
  NameSet names() const;

 private:
  Editor& editor_;
  NameSet certain_;
  NameSet doubtful_;  // These count only if some definition in the source mentions HIP.
  bool any_mentions_hip_ = false;
};

}  // namespace taper::detail::hipify
