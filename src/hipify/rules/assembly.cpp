#include "hipify/rules/assembly.h"

namespace taper::detail::hipify {
namespace {

// Most PTX instructions have a type after their name, as `add.f32` does. The four that are named here have
// none.
bool has_ptx_instruction(std::string_view text) {
  for (const char* untyped : {"trap;", "exit;", "brkpt;", "pmevent "}) {
    if (has_substring(text, untyped)) return true;
  }
  for (size_t at = 1; at + 1 < text.size(); ++at) {
    if (text[at] == '.' && is_word_byte(text[at - 1]) && is_lower(text[at + 1])) return true;
  }
  return false;
}

// Whether the operands, which begin at token `first`, have the constraint of a register that only PTX has.
bool has_ptx_register(const Tokens& tokens, size_t first) {
  constexpr size_t kMaxTokens = 64;
  for (size_t i = first; i < first + kMaxTokens && !tokens.is(i, ';'); ++i) {
    if (is_among(tokens.text(i), R"("=f" "+f" "f" "=l" "+l" "l" "=h" "+h" "h")")) return true;
  }
  return false;
}

}  // namespace

void warn_about_ptx(Editor& editor, size_t keyword) {
  const Tokens& tokens = editor.tokens;
  size_t i = keyword + 1;
  while (is_among(tokens.text(i), "volatile __volatile__ __volatile inline")) ++i;
  if (!tokens.is(i, '(')) return;
  bool has_semicolon = false;
  bool has_instruction = false;
  bool has_macro = false;
  for (++i; tokens.is(i, Token::string) || tokens.is(i, Token::word) || tokens.is(i, '#'); ++i) {
    has_semicolon |= has_substring(tokens.text(i), ";");
    has_instruction |= has_ptx_instruction(tokens.text(i));
    has_macro |= tokens.is(i, Token::word);
  }
  // The host's assembly seldom has both a semicolon and a typed instruction. If a macro hides the
  // instructions, the registers still show.
  const bool is_ptx = (has_semicolon && has_instruction) || (has_macro && has_ptx_register(tokens, i));
  if (!is_ptx) return;
  editor.warn(keyword, "ptx", tokens.text(keyword),
              "Inline PTX does not run on AMD GPUs. Use HIP's device functions or a __builtin_amdgcn_ one, "
              "under #ifdef __HIP_PLATFORM_AMD__.");
}

}  // namespace taper::detail::hipify
