// Reading the members of the objects in a tokenizer.json.
#pragma once

#include <taper/text/tokenizer.h>

#include <initializer_list>

#include "base/function_ref.h"
#include "formats/containers/json.h"
#include "text/tokenizer/utf8.h"

namespace taper::text::tokenization {

// Ids index tables, so they are limited. The largest vocabularies have about a million tokens.
inline constexpr Token kMaxTokenId = (1 << 22) - 1;
// Limits the work at each position of a text.
inline constexpr size_t kMaxTokenBytes = 1 << 14;
// The most normalizers in one tokenizer, and likewise pre-tokenizers, post-processors and decoders.
inline constexpr size_t kMaxSteps = 256;

// A string, checked to be valid UTF-8, which an escape in JSON need not be.
std::string_view text_of(const Json& value);
// A string that must be one character.
std::string_view character_of(const Json& value);
Token id_of(const Json& value);
// An integer that must not be negative.
size_t count_of(const Json& value);
// The position of a string among `names`.
size_t choice_of(const Json& value, std::initializer_list<std::string_view> names);

// These give `otherwise` if the member is absent or null.
bool flag_of(const Json& object, std::string_view key, bool otherwise);
std::string_view text_of(const Json& object, std::string_view key, std::string_view otherwise);

// Calls visit(type, step) for each step of the section `key`, if there is one. A step of the type "Sequence"
// holds further steps in its member `list`.
void for_each_step(const Json& root, std::string_view key, std::string_view list,
                   FunctionRef<void(std::string_view, const Json&)> visit);

}  // namespace taper::text::tokenization
