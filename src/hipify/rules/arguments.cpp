#include "hipify/rules/arguments.h"

#include <algorithm>
#include <array>

#include "base/check.h"

namespace taper::detail::hipify {
namespace {

enum class Fix : uint8_t {
  wrap_symbol,      // A device variable goes inside HIP_SYMBOL().
  cast_kernel,      // A kernel is cast to `const void*`.
  remove_callback,  // HIP takes no function that computes the size of shared memory.
  add_flags,        // The last argument is flags, for which only CUDA has a default.
  call_with_flags,  // As add_flags, and HIP's name for this overload ends in WithFlags.
};

struct ArgumentRule {
  std::string_view function;
  size_t index;  // Of the argument, from 0.
  Fix fix;
};

constexpr ArgumentRule kArgumentRules[] = {
  {"cudaMemcpyToSymbol", 0, Fix::wrap_symbol},
  {"cudaMemcpyToSymbolAsync", 0, Fix::wrap_symbol},
  {"cudaMemcpyFromSymbol", 1, Fix::wrap_symbol},
  {"cudaMemcpyFromSymbolAsync", 1, Fix::wrap_symbol},
  {"cudaGetSymbolAddress", 1, Fix::wrap_symbol},
  {"cudaGetSymbolSize", 1, Fix::wrap_symbol},
  {"cudaGraphMemcpyNodeSetParamsToSymbol", 1, Fix::wrap_symbol},
  {"cudaGraphMemcpyNodeSetParamsFromSymbol", 2, Fix::wrap_symbol},
  {"cudaGraphExecMemcpyNodeSetParamsToSymbol", 2, Fix::wrap_symbol},
  {"cudaGraphExecMemcpyNodeSetParamsFromSymbol", 3, Fix::wrap_symbol},
  {"cudaGraphAddMemcpyNodeToSymbol", 4, Fix::wrap_symbol},
  {"cudaGraphAddMemcpyNodeFromSymbol", 5, Fix::wrap_symbol},
  {"cudaFuncSetAttribute", 0, Fix::cast_kernel},
  {"cudaFuncSetCacheConfig", 0, Fix::cast_kernel},
  {"cudaFuncSetSharedMemConfig", 0, Fix::cast_kernel},
  {"cudaLaunchKernel", 0, Fix::cast_kernel},
  {"cudaLaunchCooperativeKernel", 0, Fix::cast_kernel},
  {"cudaFuncGetAttributes", 1, Fix::cast_kernel},
  {"cudaGetFuncBySymbol", 1, Fix::cast_kernel},
  {"cudaMalloc3DArray", 3, Fix::add_flags},
  {"cudaMallocMipmappedArray", 4, Fix::add_flags},
  {"cudaStreamWaitEvent", 2, Fix::add_flags},
  {"cudaEventCreate", 1, Fix::call_with_flags},
  {"cudaGraphInstantiate", 2, Fix::call_with_flags},
  {"cuGraphInstantiate", 2, Fix::call_with_flags},
  {"cuOccupancyMaxPotentialBlockSize", 3, Fix::remove_callback},
  {"cuOccupancyMaxPotentialBlockSizeWithFlags", 3, Fix::remove_callback},
};

bool is_cast_to_void_pointer(const Editor& editor, TokenRange range) {
  constexpr size_t kMaxCastTokens = 6;
  const std::string head =
      editor.short_text({range.first, std::min(range.first + kMaxCastTokens, range.end)});
  return std::ranges::any_of(
      std::array{"(void*)", "(constvoid*)", "reinterpret_cast<void*>", "reinterpret_cast<constvoid*>"},
      [&](const char* cast) { return head.starts_with(cast); });
}

}  // namespace

void adapt_arguments(Editor& editor, size_t i) {
  const Tokens& tokens = editor.tokens;
  const std::string_view name = tokens.text(i);
  const ArgumentRule* rule = std::ranges::find(kArgumentRules, name, &ArgumentRule::function);
  if (rule == std::end(kArgumentRules)) return;
  const std::optional<std::vector<TokenRange>> arguments = editor.call_arguments(i);
  // A call with one argument is left alone, as that argument may be a macro that stands for several.
  if (!arguments || arguments->size() < 2) return;
  const size_t count = arguments->size();
  const bool is_optional = rule->fix == Fix::add_flags || rule->fix == Fix::call_with_flags;
  if (count < (is_optional ? rule->index : rule->index + 1)) return;
  const TokenRange argument = is_optional ? arguments->back() : (*arguments)[rule->index];
  if (argument.size() == 0 || tokens.text(argument.end - 1) == "__VA_ARGS__") return;

  std::vector<Edit> edits;
  switch (rule->fix) {
    case Fix::wrap_symbol:
      if (tokens.text(argument.first) == "HIP_SYMBOL") break;
      if (editor.brackets().has_bare_comma(argument)) {
        editor.wrap(argument, "HIP_SYMBOL((", "))", edits);
      } else {
        editor.wrap(argument, "HIP_SYMBOL(", ")", edits);
      }
      break;
    case Fix::cast_kernel:
      if (!is_cast_to_void_pointer(editor, argument))
        editor.wrap(argument, "reinterpret_cast<const void*>(", ")", edits);
      break;
    case Fix::remove_callback:
      if (argument.size() == 1 && is_among(tokens.text(argument.first), "0 NULL nullptr")) {
        // The argument goes, and so does the comma before it.
        edits = {editor.replace(argument.first - 1, ""), editor.replace(argument.first, "")};
      } else {
        editor.warn(
            i, "unsupported", name,
            format("HIP's form of {} takes no function for the size of shared memory. Pass the size.", name));
      }
      break;
    case Fix::call_with_flags:
      if (count <= rule->index + 1) edits.push_back(editor.insert_after(i, "WithFlags"));
      [[fallthrough]];
    case Fix::add_flags:
      if (count == rule->index) edits.push_back(editor.insert_before(argument.end, ", 0"));
      break;
  }
  editor.apply(std::move(edits));
}

}  // namespace taper::detail::hipify
