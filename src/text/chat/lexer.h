// Cuts a template into lexemes, and applies Jinja's rules for white space with trim_blocks and lstrip_blocks.
#pragma once

#include "text/chat/value.h"

namespace taper::text::jinja {

struct Lexeme {
  enum class Kind : uint8_t {
    data,  // Text outside all tags.
    output_begin,
    tag_begin,
    close,  // The end of either.
    name,
    symbol,
    constant,  // A string or a number.
    end,
  };
  Kind kind;
  int line;
  std::string text = {};  // As it is spelled, but for data and constants.
  Value value = {};
};

// The last lexeme is of the kind `end`.
std::vector<Lexeme> lex(std::string_view source);

}  // namespace taper::text::jinja
