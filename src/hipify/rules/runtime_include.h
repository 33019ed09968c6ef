// Decides whether a source needs an #include of HIP's runtime header. nvcc includes CUDA's runtime header in
// every .cu file without being asked, and hipcc does not.
#pragma once

#include <optional>

#include "hipify/syntax/edits.h"

namespace taper::detail::hipify {

// The translator reports what it sees, in the order of the source, and asks for the edit at the end.
class RuntimeInclude {
 public:
  // `is_cu` says whether the source is a .cu file.
  RuntimeInclude(const Tokens& tokens, bool is_cu)
      : tokens_(tokens), is_cu_(is_cu), insert_at_(text_start(tokens.source())) {}

  void visit_word(std::string_view word);
  // `i` is the # token.
  void visit_directive(size_t i);
  // `path` is the header's path after translation. `is_own` says whether the header is the project's own.
  void visit_include(std::string_view path, bool is_own);
  // Call this as well for an #include in a branch that is for HIP alone.
  void visit_include_for_hip(std::string_view path);
  // `is_rewritten` says whether the launch has become a call of hipLaunchKernelGGL.
  void visit_launch(bool is_rewritten);
  // Call this for a name of the runtime's API, such as cudaMalloc.
  void visit_api_name() { uses_api_ |= is_cu_ && !is_included_ && !has_api_header_; }
  void visit_function_body() { has_body_ = true; }

  // The edit that inserts the #include, if the source needs one.
  std::optional<Edit> edit() const;

 private:
  void require() { is_required_ |= !is_included_; }
  // For what a header or a C++ file could only have used with an #include of its own.
  void require_in_cu() {
    if (is_cu_) require();
  }

  const Tokens& tokens_;
  bool is_cu_;
  uint32_t insert_at_;
  int if_depth_ = 0;

  bool is_required_ = false;       // Device code came before any #include of the runtime.
  bool uses_api_ = false;          // The runtime's API or vector types did.
  bool headers_may_rely_ = false;  // An earlier header may rely on nvcc's having included the runtime.
  bool is_included_ = false;
  bool has_api_header_ = false;
  bool has_includes_ = false;
  bool has_body_ = false;
  bool is_included_for_hip_ = false;  // The source includes the runtime itself, in a branch for HIP.
};

}  // namespace taper::detail::hipify
