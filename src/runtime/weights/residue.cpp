#include "runtime/weights/residue.h"

#include <bit>

namespace taper::detail {
namespace {

uint32_t magnitude_bits(float x) { return std::bit_cast<uint32_t>(x) & 0x7FFFFFFF; }

// The next two functions have no branches, so that the loops over them are vectorized.

// Returns 1 if packing may change the value, because it is subnormal or NaN.
uint32_t is_fragile(float x) {
  const uint32_t bits = magnitude_bits(x);
  return static_cast<uint32_t>(bits - 1 < 0x007FFFFF) | static_cast<uint32_t>(bits > 0x7F800000);
}

// Compares a weight with (weight * scale) / scale. Returns 0, 1 or 2 if the weight's bits are one less than,
// equal to or one more than that quotient's. Returns 3 if the weight must be kept whole.
uint32_t nudge_of(float weight, float scale) {
  const float packed = weight * scale;
  const uint32_t nudge = std::bit_cast<uint32_t>(weight) - std::bit_cast<uint32_t>(packed / scale) + 1;
  const uint32_t is_missed =
      static_cast<uint32_t>(nudge > 2) | is_fragile(packed) |
      (static_cast<uint32_t>(magnitude_bits(packed) == 0) & static_cast<uint32_t>(nudge != 1));
  return (nudge | -is_missed) & 3;
}

}  // namespace

// Fills in a block's nudges, and returns whether any of its elements must be kept whole.
bool Residue::find_nudges(const float* block, float scale, Nudges& nudges) {
  constexpr int64_t kQuarter = kBlock / 4;
  Nudges found;
  uint32_t missed = 0;
  for (int64_t i = 0; i < kQuarter; ++i) {
    const uint32_t bits = nudge_of(block[i], scale) | nudge_of(block[kQuarter + i], scale) << 2 |
                          nudge_of(block[2 * kQuarter + i], scale) << 4 |
                          nudge_of(block[3 * kQuarter + i], scale) << 6;
    missed |= bits & (bits >> 1) & 0x55;  // A bit survives only where a nudge is 3.
    found[i] = static_cast<uint8_t>(bits);
  }
  nudges = found;
  return missed != 0;
}

std::optional<Residue> Residue::of(const Tensor& weight, const Tensor& scale, int64_t first) {
  Residue residue;
  const int64_t rows = scale.defined() ? weight.size(0) : 1;
  const int64_t length = weight.numel() / rows;
  if (scale.defined()) residue.nudges_.reserve(rows * ceil_div(length, kBlock));
  for (int64_t row = 0; row < rows; ++row) {
    const float factor = scale.defined() ? pointer<float>(scale)[(first + row) * scale.stride(0)] : 1;
    if (scale.defined()) residue.scales_.push_back(factor);
    for (int64_t start = row * length; start < (row + 1) * length; start += kBlock) {
      const int64_t count = std::min(kBlock, (row + 1) * length - start);
      const float* block = pointer<float>(weight) + start;
      std::array<float, kBlock> padded;
      if (count < kBlock) {
        std::fill(std::copy_n(block, count, padded.begin()), padded.end(), 0.0F);
        block = padded.data();
      }
      uint32_t has_missed = 0;
      if (scale.defined()) {
        has_missed = find_nudges(block, factor, residue.nudges_.emplace_back()) ? 1 : 0;
      } else {
        for (int64_t i = 0; i < kBlock; ++i) has_missed |= is_fragile(block[i]);
      }
      for (int64_t i = 0; has_missed != 0 && i < count; ++i) {
        if (scale.defined() ? nudge_of(block[i], factor) == 3 : is_fragile(block[i]) != 0)
          residue.kept_.emplace_back(start + i, block[i]);
      }
    }
    if (std::ssize(residue.kept_) > weight.numel() / 16) return std::nullopt;
  }
  return residue;
}

void Residue::apply(const Tensor& weight) const noexcept {
  auto* const values = reinterpret_cast<float*>(address(weight));
  const int64_t length = scales_.empty() ? 0 : weight.numel() / std::ssize(scales_);
  for (int64_t row = 0; row < std::ssize(scales_); ++row) {
    const Nudges* const blocks = nudges_.data() + row * ceil_div(length, kBlock);
    for (int64_t i = 0; i < length; ++i) {
      constexpr int64_t kQuarter = kBlock / 4;
      const uint32_t nudge = blocks[i / kBlock][i % kQuarter] >> (i % kBlock / kQuarter * 2) & 3;
      float& value = values[row * length + i];
      value = std::bit_cast<float>(std::bit_cast<uint32_t>(value / scales_[row]) + nudge - 1);
    }
  }
  for (const auto& [offset, value] : kept_) values[offset] = value;
}

}  // namespace taper::detail
