// What `tokenizers` believes about each code point. Its parts follow different versions of Unicode, and none
// need be that of the PCRE2 or utf8proc at hand. CharacterMap::parse() reads a table.
#pragma once

#include <string_view>

namespace taper::text::tokenization {

// The general categories and the scripts of regular expressions. The value n stands for the nth name.
extern const std::string_view kCategoryNames, kCategories, kScriptNames, kScripts;
// What \w matches besides letters, marks, digits and connectors: alone, and between brackets.
extern const std::string_view kOtherRegexWordCharacters, kOtherRegexWordCharactersInClass;
// The same for the pre-tokenizer Whitespace and for an added token's `single_word`.
extern const std::string_view kOtherWordCharacters;
// What the pre-tokenizers Digits and Punctuation split at.
extern const std::string_view kNumeric, kPunctuation;
// What BertNormalizer removes as controls and as accents, and what StripAccents removes.
extern const std::string_view kBertControls, kNonspacingMarks, kCombiningMarks;
// The characters that decompose, have a combining class, or compose with the character before them.
extern const std::string_view kChangedByNormalForms;
extern const std::string_view kChangedByLowercase;
// Pairs of a recent capital and its lower case, which utf8proc may not know.
extern const std::string_view kNewLowercase;
// The part that each character plays in a grapheme cluster, as a GraphemeRole. Hangul and flags are left out.
extern const std::string_view kGraphemeRoles;
// A number for each script of the pre-tokenizer UnicodeScripts. 0 goes with any script.
extern const std::string_view kScriptGroups;

}  // namespace taper::text::tokenization
