#include "backends/cpu/kernels/attention/masks.h"

#include <algorithm>

namespace taper::detail::cpu {
namespace {

// Beside any ordinary score, a score this low has a weight of exactly 0.
constexpr float kHiddenScore = -1e30F;

// Returns whether the predicate holds for all `count` values. It does not stop early, so that the compiler
// vectorizes it.
template <class T, class Predicate>
bool all_of(const T* first, int64_t stride, int64_t count, Predicate predicate) {
  uint8_t failures = 0;
  for (int64_t j = 0; j < count; ++j) failures |= predicate(first[j * stride]) ? 0 : 1;
  return failures == 0;
}

template <class T, class IsHidden, class IsNeutral>
VisibleKeys scan_row(const T* row, int64_t stride, int64_t keys, IsHidden is_hidden, IsNeutral is_neutral) {
  constexpr int64_t kLeap = 32;
  const auto at = [&](int64_t key) { return row + key * stride; };
  int64_t end = keys;
  if (is_hidden(*at(end - 1))) {
    while (end >= kLeap && all_of(at(end - kLeap), stride, kLeap, is_hidden)) end -= kLeap;
    while (end > 0 && is_hidden(*at(end - 1))) --end;
  }
  // If no key is visible, the result depends on just how each one is masked.
  if (end == 0) return {0, keys, false};
  int64_t begin = 0;
  if (is_hidden(*row)) {
    while (begin + kLeap < end && all_of(at(begin), stride, kLeap, is_hidden)) begin += kLeap;
    while (is_hidden(*at(begin))) ++begin;
  }
  return {begin, end, is_neutral(*at(begin)) && all_of(at(begin), stride, end - begin, is_neutral)};
}

VisibleKeys scan(const Operand& mask, const std::byte* row, int64_t keys) {
  if (mask.dtype == DType::bool_) {
    return scan_row(
        reinterpret_cast<const uint8_t*>(row), mask.strides[3], keys, [](uint8_t flag) { return flag == 0; },
        [](uint8_t flag) { return flag != 0; });
  }
  return scan_row(
      reinterpret_cast<const float*>(row), mask.strides[3], keys,
      [](float bias) { return bias <= kHiddenScore; }, [](float bias) { return bias == 0; });
}

// Scanning one mask tells nothing if there are two, or if the fill does not hide a key.
const Operand* mask_to_scan(const Attention& a) {
  if (!a.keep) return a.mask;
  return !a.mask && a.fill <= kHiddenScore ? a.keep : nullptr;
}

}  // namespace

MaskScanner::MaskScanner(const Attention& a) : a_(a), scanned_mask_(mask_to_scan(a)), scanned_(a.queries) {
  if (scanned_mask_) std::fill_n(scanned_.data(), a.queries, ScannedRow{});
}

bool MaskScanner::is_same_for_all_queries() const {
  return !a_.causal && (!scanned_mask_ || scanned_mask_->strides[2] == 0);
}

const VisibleKeys& MaskScanner::find_visible(int64_t batch, int64_t head, int64_t query) {
  const int64_t keys = a_.causal ? std::min(a_.keys, query + 1) : a_.keys;
  ScannedRow& scanned = scanned_[query];
  if (!scanned_mask_) {
    scanned.visible = {0, keys, !a_.mask && !a_.keep};
    return scanned.visible;
  }
  const std::byte* row = mask_row(*scanned_mask_, batch, head, query);
  if (scanned.row != row) scanned = {row, scan(*scanned_mask_, row, keys)};
  return scanned.visible;
}

void read_mask_row(float* out, const Operand& mask, const std::byte* row, int64_t key, int64_t count,
                   float if_true, float if_false) {
  const int64_t stride = mask.strides[3];
  if (mask.dtype == DType::bool_) {
    const auto* flags = reinterpret_cast<const uint8_t*>(row) + key * stride;
    for (int64_t j = 0; j < count; ++j) out[j] = flags[j * stride] != 0 ? if_true : if_false;
  } else {
    const auto* values = reinterpret_cast<const float*>(row) + key * stride;
    for (int64_t j = 0; j < count; ++j) out[j] = values[j * stride];
  }
}

}  // namespace taper::detail::cpu
