// The rules for comments and strings, whose text the lexer does not split into tokens.
#pragma once

#include "hipify/rules/editor.h"

namespace taper::detail::hipify {

// The span of string token `i` in which names may be replaced. Its first byte is a quote. For a raw string,
// the span is from its `(` to its `)`, because the two delimiters must stay equal and short.
Span string_span(const Tokens& tokens, size_t i);

// Replaces CUDA's names and headers in a comment or a string.
void translate_free_text(Editor& editor, const NameMap& names, Span span);

// Warns if string token `i`, which is not being translated, seems to hold CUDA code or to name an NVIDIA
// library.
void warn_about_string(Editor& editor, const NameMap& names, size_t i);

}  // namespace taper::detail::hipify
