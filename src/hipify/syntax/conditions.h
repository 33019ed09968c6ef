// Evaluates the condition of an #if as far as the macros of CUDA and HIP decide it.
#pragma once

#include "hipify/syntax/lexer.h"

namespace taper::detail::hipify {

// A three-valued logic. In this order, `&&` is the minimum and `||` is the maximum.
enum class Truth : uint8_t { no, unknown, yes };

// The build that a condition is evaluated for, which decides the macros that are defined.
enum class Build : uint8_t {
  cuda,
  hip,         // The source as it is, compiled for HIP.
  translated,  // As `hip`, but tests of CUDA's compiler have become tests of HIP's compiler.
};

// Whether a build for HIP defines the macro. It is `no` for a word that is not one of HIP's macros.
Truth is_defined_by_hip(std::string_view word);
// Whether a build for CUDA defines the macro. It is `no` for a word that is not one of CUDA's macros.
Truth is_defined_by_cuda(std::string_view word);

bool is_hip_compiler_macro(std::string_view word);
// Whether the macro says that HIP is being compiled for NVIDIA's GPUs.
bool is_hip_on_nvidia_macro(std::string_view word);

// `directive` is the # token of an #if, #ifdef, #elif, #else or the like. An #else is always true.
Truth evaluate_condition(const Tokens& tokens, size_t directive, Build build);

}  // namespace taper::detail::hipify
