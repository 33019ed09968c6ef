// Translating a regular expression from Oniguruma's syntax, which `tokenizers` uses, to PCRE2's.
//
// The translation matches one byte for each character of a text. ASCII stands for itself, and other
// characters share a byte if the expression cannot tell them apart. So PCRE2's version of Unicode does not
// matter, and every class is a bitmap.
#pragma once

#include "text/tokenizer/characters.h"

namespace taper::text::tokenization {

struct TranslatedRegex {
  std::string pattern;
  CharacterMap bytes;
};

// Throws an Error that names any construct that has no exact translation.
TranslatedRegex translate_regex(std::string_view source);

}  // namespace taper::text::tokenization
