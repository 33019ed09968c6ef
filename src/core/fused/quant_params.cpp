#include "core/fused/quant_params.h"

#include "base/check.h"
#include "base/scanner.h"

namespace taper::detail {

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
