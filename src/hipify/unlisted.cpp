#include "hipify/unlisted.h"

#include <algorithm>
#include <array>

#include "base/check.h"
#include "hipify/definitions.h"

namespace taper::detail::hipify {
namespace {

// Nearly every program has a cudaCheck, a cudaSafeCall or an NVML_TRY of its own.
bool checks_a_status(std::string_view name) {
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

}  // namespace

bool UnlistedNames::is_own(size_t i, const Name& family) {
  const Tokens& tokens = editor_.tokens;
  const std::string_view name = tokens.text(i);
  const bool is_member = tokens.is(i - 1, '.') || tokens.spells(i - 2, "->") ||
                         (tokens.spells(i - 2, "::") && editor_.is_declared_at(i - 2));
  if (is_member || definition_at(editor_, i)) return true;
  // A source may declare a function of the compiler's, and it is then still the compiler's.
  if (name.starts_with("__")) return false;
  // Programs name their variables after the libraries that HIP has, as in cudaStatus or cublasHandle.
  if (family.advice.empty() && !tokens.is(i + 1, '(')) return !name.ends_with("_t");
  const bool follows_type =
      editor_.is_declared_at(i)
          ? !is_among(tokens.text(i - 1), "const struct enum new if elif ifdef ifndef undef defined")
          : is_lower(name[0]) && (tokens.is(i - 1, '*') || tokens.is(i - 1, '>'));
  return follows_type && is_among(tokens.text(i + 1), "( ) [ { ; , =");
}

void UnlistedNames::meet(size_t i) {
  const std::string_view name = editor_.tokens.text(i);
  const std::optional<Name> family = find_family(name);
  if (!family) return;
  if (is_own(i, *family)) {
    editor_.changes.declared.emplace_back(name);
  } else if (!checks_a_status(name) && !editor_.is_reserved(editor_.tokens[i])) {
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
      editor_.warn(i, "unsupported", name, no_equivalent(name, advice));
    }
  }
}

}  // namespace taper::detail::hipify
