#include "cpu/loop.h"

namespace taper::detail::cpu {

Loop::Loop(const Shape& shape, std::span<const Operand> operands) {
  Shape order;
  for (int64_t d = shape.size() - 1; d >= 0; --d) {
    count *= shape[d];
    if (shape[d] == 1) continue;
    int64_t place = order.size();
    while (place > 0 && operands[0].strides[order[place - 1]] > operands[0].strides[d]) --place;
    order.insert(place, d);
  }
  for (const int64_t d : order) {
    Offsets step{};
    bool continues = !sizes.empty();
    for (size_t i = 0; i < operands.size(); ++i) {
      step[i] = operands[i].strides[d];
      continues = continues && step[i] == strides.back()[i] * sizes.back();
    }
    if (continues) {
      sizes.back() *= shape[d];
    } else {
      sizes.push_back(shape[d]);
      strides.push_back(step);
    }
  }
  if (sizes.empty()) {
    sizes.push_back(1);
    strides.push_back({1, 1, 1, 1});
  }
}

}  // namespace taper::detail::cpu
