#include "hipify/rules/runtime_include.h"

#include "base/check.h"

namespace taper::detail::hipify {
namespace {

constexpr std::string_view kRuntimeHeader = "hip/hip_runtime.h";

// Such as dim3, float4 or make_int2.
bool is_vector_type(std::string_view word) {
  if (word.size() <= 3 || word.back() < '2' || word.back() > '4') return false;
  word.remove_suffix(1);
  if (word.starts_with("make_")) word.remove_prefix(5);
  return is_among(word, "dim float double int uint short ushort char uchar long ulong longlong ulonglong");
}

}  // namespace

void RuntimeInclude::visit_word(std::string_view word) {
  if (is_required_ || is_included_) return;
  if (word[0] == '_' || word[0] == 'h') {
    if (is_among(word, "__global__ __shared__ __syncthreads hipLaunchKernelGGL")) require();
    if (is_among(word, "__device__ __host__ __constant__ __managed__ __forceinline__")) require_in_cu();
  } else if (is_cu_ && is_vector_type(word)) {
    uses_api_ = true;
  }
}

void RuntimeInclude::visit_directive(size_t i) {
  const std::string_view name = tokens_.text(i + 1);
  if (name.starts_with("if")) ++if_depth_;
  if (name == "endif") --if_depth_;
  // The #include goes after a `#pragma once` that stands at the top of the source.
  const bool is_pragma_once =
      name == "pragma" && tokens_.text(i + 2) == "once" && tokens_.is(i + 3, Token::line_end);
  const bool is_at_top = if_depth_ == 0 && !is_required_ && !uses_api_ && !has_includes_ && !has_body_;
  if (!is_pragma_once || !is_at_top) return;
  const uint32_t end = tokens_[i + 3].end;
  insert_at_ = end + (tokens_.source().substr(end, 2) == "\r\n" ? 2 : 1);
}

void RuntimeInclude::visit_include(std::string_view path, bool is_own) {
  has_includes_ = true;
  // Under nvcc such a header found the runtime already included, even if the source includes it further down.
  const bool may_rely = is_own || path == "hip/hip_cooperative_groups.h";
  headers_may_rely_ |= may_rely && is_cu_ && !is_included_ && path != kRuntimeHeader;
  is_included_ |= path == kRuntimeHeader;
  has_api_header_ |= path == "hip/hip_runtime_api.h";
  if (path.ends_with(".cuh") || path.ends_with(".cu")) require_in_cu();
}

void RuntimeInclude::visit_include_for_hip(std::string_view path) {
  is_included_for_hip_ |= path == kRuntimeHeader;
}

void RuntimeInclude::visit_launch(bool is_rewritten) {
  if (is_rewritten) {
    require();
  } else if (has_includes_) {
    require_in_cu();
  }
}

std::optional<Edit> RuntimeInclude::edit() const {
  if (is_included_for_hip_) return std::nullopt;
  // A text with no function bodies and no includes is a fragment and not a whole source. It stays a fragment.
  const bool is_whole_source = has_body_ || has_includes_;
  const bool is_needed = is_required_ || (uses_api_ && is_whole_source) || (headers_may_rely_ && has_body_);
  if (!is_needed) return std::nullopt;
  return Edit{{insert_at_, insert_at_},
              format("#include \"{}\"{}", kRuntimeHeader, line_ending(tokens_.source()))};
}

}  // namespace taper::detail::hipify
