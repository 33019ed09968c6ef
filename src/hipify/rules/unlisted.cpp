#include "hipify/rules/unlisted.h"

#include <algorithm>
#include <array>

#include "base/check.h"
#include "hipify/rules/definitions.h"

namespace taper::detail::hipify {
namespace {

// Nearly every program has its own helper to check a status, such as cudaCheck, cudaSafeCall or NVML_TRY.
bool is_status_checker(std::string_view name) {
  const auto has_word = [&](std::string_view word) {
    const size_t at = name.rfind(word);
    if (at == std::string_view::npos) return false;
    const std::string_view rest = name.substr(at + word.size());
    return rest.empty() || rest[0] == '_' || (is_lower(word.back()) && !is_lower(rest[0]));
  };
  constexpr std::array kWords{"Check",  "CHECK",  "Safe",  "SAFE", "Assert",  "ASSERT",
                              "Errchk", "ErrChk", "_CALL", "_TRY", "_ENFORCE"};
  return name.ends_with("Call") || std::ranges::any_of(kWords, has_word);
}

// Whether the token before the name at `i` seems to be the end of a type.
bool follows_type(const Editor& editor, size_t i) {
  const Tokens& tokens = editor.tokens;
  if (editor.is_declared_at(i))
    return !is_among(tokens.text(i - 1), "const struct enum new if elif ifdef ifndef undef defined");
  return is_lower(tokens.text(i)[0]) && (tokens.is(i - 1, '*') || tokens.is(i - 1, '>'));
}

}  // namespace

// Whether the name at `i` belongs to the program, and not to the library whose prefix it has.
bool UnlistedNames::is_programs_own(size_t i, const NameEntry& family) {
  const Tokens& tokens = editor_.tokens;
  const std::string_view name = tokens.text(i);
  const bool is_member = tokens.is(i - 1, '.') || tokens.spells(i - 2, "->") ||
                         (tokens.spells(i - 2, "::") && editor_.is_declared_at(i - 2));
  if (is_member || definition_at(editor_, i)) return true;
  // A source may declare one of the compiler's functions, which does not make that function its own.
  if (name.starts_with("__")) return false;
  // Programs name their variables after the libraries that HIP also has, as in cudaStatus or cublasHandle.
  if (family.advice.empty() && !tokens.is(i + 1, '(')) return !name.ends_with("_t");
  return follows_type(editor_, i) && is_among(tokens.text(i + 1), "( ) [ { ; , =");
}

void UnlistedNames::visit_word(size_t i) {
  const std::string_view name = editor_.tokens.text(i);
  const std::optional<NameEntry> family = find_family(name);
  if (!family) return;
  if (is_programs_own(i, *family)) {
    editor_.changes.declared.emplace_back(name);
  } else if (!is_status_checker(name) && !editor_.is_reserved(editor_.tokens[i])) {
    uses_.push_back({i, family->advice});
  }
}

void UnlistedNames::finish() {
  std::vector<std::string>& declared = editor_.changes.declared;
  std::ranges::sort(declared);
  for (const auto& [i, advice] : uses_) {
    const std::string name(editor_.tokens.text(i));
    if (std::ranges::binary_search(declared, name)) continue;
    if (advice.empty()) {
      editor_.warn(
          i, "unknown", name,
          format("{} is not in the table, and was left. If it is CUDA's, map it with a custom map.", name));
    } else {
      editor_.warn(i, "unsupported", name, no_equivalent_warning(name, advice));
    }
  }
}

void warn_about_pasted_prefix(Editor& editor, size_t i) {
  constexpr std::string_view kPrefixes =
      "cuda cu cublas cusparse cusolver cusolverDn cufft curand cudnn nvrtc nvtx "
      "CUDA_ CU_ CUBLAS_ CUSPARSE_ CUSOLVER_ CUFFT_ CURAND_ CUDNN_";
  const std::string_view prefix = editor.tokens.text(i);
  if (!is_among(prefix, kPrefixes) || editor.is_reserved(editor.tokens[i])) return;
  editor.warn(
      i, "unknown", prefix,
      format("A name that is pasted onto {} cannot be translated. Change the prefix by hand.", prefix));
}

}  // namespace taper::detail::hipify
