#include "core/fused/quant_params.h"

#include "base/check.h"
#include "base/scanner.h"

namespace taper::detail {

// Saved programs rely on these numbers. The uneven ones come from Lloyd's method on groups of bell-shaped
// values, each with its best scale, where they leave a quarter less squared error than the even ones.
const Int4Levels& int4_levels(bool uneven) {
  static constexpr Int4Levels kEven{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  static constexpr Int4Levels kUneven{-64, -50, -39, -30, -23, -17, -11, -5, 0, 5, 11, 17, 23, 31, 40, 53};
  return uneven ? kUneven : kEven;
}

QuantParams QuantParams::parse(std::string_view text) {
  return with_error_context("the quantization parameters cannot be read", [&] {
    Scanner scanner(text);
    const auto read_byte = [&](std::string_view label) {
      scanner.expect(",");
      scanner.expect(label);
      return scanner.number<uint8_t>();
    };
    QuantParams params;
    scanner.expect("scale=");
    params.scale = scanner.number<double>();
    params.zero_point = read_byte("zero_point=");
    params.quant_min = read_byte("quant_min=");
    params.quant_max = read_byte("quant_max=");
    scanner.expect_end();
    return params;
  });
}

std::string to_string(const QuantParams& params) {
  return format("scale={}, zero_point={}, quant_min={}, quant_max={}", params.scale, params.zero_point,
                params.quant_min, params.quant_max);
}

}  // namespace taper::detail
