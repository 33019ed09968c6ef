// The operator behind a model's calls to print().
#include <charconv>
#include <cstdio>

#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Formats a value by a Python format specification. Only the precision of "f" and "g" is followed, as in
// ".3f".
std::string format_value(const Tensor& value, std::string_view spec) {
  const size_t dot = spec.rfind('.');
  int digits = 0;
  const bool has_precision = dot != std::string_view::npos && (spec.ends_with('f') || spec.ends_with('g')) &&
                             std::from_chars(&spec[dot + 1], &spec.back(), digits).ec == std::errc();
  if (has_precision && digits >= 0 && digits <= 100 && value.numel() == 1 && !is_complex(value.dtype())) {
    const auto number = value.item<double>();
    return spec.ends_with('f') ? show_fixed(number, digits) : show_digits(number, digits);
  }
  const bool is_number = is_wrapped(value) || (value.dim() == 0 && !spec.empty());
  return is_number ? to_string(value.item()) : to_string(value);
}

}  // namespace

// Writes `text`, and then `value` if there is one, to standard output. Both come from a model file, so
// control characters, which could command a terminal, are replaced.
TAPER_OP(print_value, "taper::print_value(str text, Tensor? value, str spec) -> ()"){
  .tags = Tag::effect | Tag::data_dependent,
  .direct =
      [](const Args& a) {
        std::string text(a.text);
        if (a.value.defined()) text += format_value(a.value, a.spec);
        std::ranges::replace_if(
            text, [](unsigned char c) { return (c < ' ' && c != '\n' && c != '\t') || c == 0x7F; }, '?');
        std::fputs(text.c_str(), stdout);
        if (text.ends_with('\n')) std::fflush(stdout);
      },
};

}  // namespace taper::detail
