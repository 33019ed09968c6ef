// What a model prints as it runs.
#include <charconv>
#include <cstdio>

#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Of Python's format specifications it follows the precision of "f" and "g", as in ".3f".
std::string formatted(const Tensor& value, std::string_view spec) {
  const size_t dot = spec.rfind('.');
  int digits = 0;
  const bool has_precision = dot != std::string_view::npos && (spec.ends_with('f') || spec.ends_with('g')) &&
                             std::from_chars(&spec[dot + 1], &spec.back(), digits).ec == std::errc();
  if (has_precision && digits >= 0 && digits <= 100 && value.numel() == 1 && !is_complex(value.dtype()))
    return (spec.ends_with('f') ? show_fixed : show_digits)(value.item<double>(), digits);
  return is_wrapped(value) || (value.dim() == 0 && !spec.empty()) ? to_string(value.item())
                                                                  : to_string(value);
}

}  // namespace

// Writes `text`, and then `value` if there is one, to standard output. Both come from a file, so control
// characters, which could steer a terminal, are replaced.

TAPER_OP(print_value, "taper::print_value(str text, Tensor? value, str spec) -> ()"){
  .tags = Tag::effect | Tag::data_dependent,
  .direct =
      [](const Args& a) {
        std::string text(a.text);
        if (a.value.defined()) text += formatted(a.value, a.spec);
        std::ranges::replace_if(
            text, [](unsigned char c) { return (c < ' ' && c != '\n' && c != '\t') || c == 0x7F; }, '?');
        std::fputs(text.c_str(), stdout);
        if (text.ends_with('\n')) std::fflush(stdout);
      },
};

}  // namespace taper::detail
