#include "core/fused/conv_params.h"

#include "base/check.h"
#include "base/scanner.h"

namespace taper::detail {

ConvParams ConvParams::parse(std::string_view text) {
  return with_error_context("the convolution's parameters cannot be read", [&] {
    Scanner scanner(text);
    const auto read_list = [&](std::string_view label) {
      std::vector<int64_t> list;
      if (!scanner.take(label)) return list;
      scanner.expect("[");
      scanner.list("]", [&] { list.push_back(scanner.number<int64_t>()); });
      scanner.expect(",");
      return list;
    };
    ConvParams params;
    params.stride = read_list("stride=");
    params.padding = read_list("padding=");
    params.dilation = read_list("dilation=");
    scanner.expect("groups=");
    params.groups = scanner.number<int64_t>();
    scanner.expect_end();
    return params;
  });
}

std::string to_string(const ConvParams& params) {
  const auto print_list = [](std::string_view name, const std::vector<int64_t>& list) {
    return list.empty() ? std::string() : format("{}=[{}], ", name, join(list));
  };
  return format("{}{}{}groups={}", print_list("stride", params.stride), print_list("padding", params.padding),
                print_list("dilation", params.dilation), params.groups);
}

}  // namespace taper::detail
