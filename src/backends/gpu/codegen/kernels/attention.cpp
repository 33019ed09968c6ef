// Flash attention, and the choice between that kernel, the vendor's, and the operator's ref.
#include <cmath>

#include "backends/gpu/codegen/kernels/table.h"
#include "backends/gpu/vendor.h"

namespace taper::detail::gpu {
namespace {

using taper::gpu::Attention;

// Each thread holds a sixteenth of the result's features for four queries, and more would not fit its
// registers.
constexpr int64_t kMaxValueFeatures = 256;
// With this few queries, as in decoding, the ref is chosen. The flash kernel would leave its tile nearly
// empty, and have one block walk all of a head's keys.
constexpr int64_t kFewQueries = 4;

// A block takes 64 queries of one head through all the keys, 64 at a time, with an online softmax. The
// threads form a 16 by 16 grid (`high` for queries, `low` for keys and features), and each has 4 queries. For
// each tile of keys:
//
// 1. Each thread computes the scores of its 4 queries with 4 keys. The features pass through the shared
// arrays `left`
//    and `right`, 16 at a time.
// 2. The scores are scaled and masked, and the threads exchange their maxima through `left`.
// 3. Each query's running maximum (`highest`) is updated, its sum of exponentials (`total`) and its partial
// results
//    (`sums`) are rescaled, and the new exponentials go into the shared array `weights`.
// 4. weights @ value is added to `sums`, in SLABS slabs of 16 features.
//
// At the end the threads add up their totals, and divide. With is_safe, a fully masked query gives 0 and not
// NaN. For each tensor x, x_head is the head's offset, and x_row and x_by are the strides of the last two
// dimensions.
constexpr std::string_view kFlash = R"(
  SHARED T left[16][65];
  SHARED T right[16][65];
  SHARED T weights[64][65];
  const I tiles = (queries + 63) / 64, first = block % tiles * 64;
  HEAD(block / tiles)
  const int low = THREAD % 16, high = THREAD / 16;
  T highest[4], total[4], sums[4][SLABS];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    highest[i] = -INF, total[i] = 0;
#pragma unroll
    for (int s = 0; s < SLABS; ++s) sums[i][s] = 0;
  }
  const I end = is_causal && first + 64 < keys ? first + 64 : keys;
  for (I start = 0; start < end; start += 64) {
    T scores[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i][0] = scores[i][1] = scores[i][2] = scores[i][3] = 0;
    for (I slab = 0; slab < features; slab += 16) {
      for (int i = high; i < 64; i += 16) {
        const I f = slab + low;
        left[low][i] = f < features && first + i < queries ? query(query_head + (first + i) * query_row + f * query_by) : 0;
        right[low][i] = f < features && start + i < keys ? key(key_head + (start + i) * key_row + f * key_by) : 0;
      }
      BARRIER;
      for (int f = 0; f < 16; ++f) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
#pragma unroll
          for (int j = 0; j < 4; ++j) scores[i][j] = MULTIPLY_ADD(left[f][high + 16 * i], right[f][low + 16 * j], scores[i][j]);
        }
      }
      BARRIER;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const I q = first + high + 16 * i < queries ? first + high + 16 * i : queries - 1;
      T own = -INF;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const I k = start + low + 16 * j;
        T score = -INF;
        if (k < keys) {
          score = scores[i][j] * scale;
#ifdef CAPPED
          score = cap * tanh(score / cap);
#endif
#ifdef mask
          score += MASKED(mask(mask_head + q * mask_row + k * mask_by));
#endif
#ifdef keep
          if (keep(keep_head + q * keep_row + k * keep_by) == 0) score = fill;
#endif
          if (is_causal && k > q) score = -INF;
        }
        scores[i][j] = score, own = fmax(own, score);
      }
      left[low][high + 16 * i] = own;
    }
    BARRIER;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      T top = highest[i];
      for (int other = 0; other < 16; ++other) top = fmax(top, left[other][high + 16 * i]);
      const T shift = top == -INF ? 0 : top, kept = exp(highest[i] - shift);
      highest[i] = top, total[i] *= kept;
#pragma unroll
      for (int s = 0; s < SLABS; ++s) sums[i][s] *= kept;
#pragma unroll
      for (int j = 0; j < 4; ++j) total[i] += weights[high + 16 * i][low + 16 * j] = exp(scores[i][j] - shift);
    }
    for (int slab = 0; slab < SLABS; ++slab) {
      for (int k = high; k < 64; k += 16) {
        const I f = 16 * slab + low;
        right[low][k] = f < value_features && start + k < keys ? value(value_head + (start + k) * value_row + f * value_by) : 0;
      }
      BARRIER;
      T part[4] = {0, 0, 0, 0};
      for (int k = 0; k < 64; ++k) {
#pragma unroll
        for (int i = 0; i < 4; ++i) part[i] = MULTIPLY_ADD(weights[high + 16 * i][k], right[low][k], part[i]);
      }
#pragma unroll
      for (int s = 0; s < SLABS; ++s) {
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i][s] += s == slab ? part[i] : 0;
      }
      BARRIER;
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) left[low][high + 16 * i] = total[i];
  BARRIER;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const I q = first + high + 16 * i;
    T all_lanes = 0;
    for (int other = 0; other < 16; ++other) all_lanes += left[other][high + 16 * i];
#pragma unroll
    for (int s = 0; s < SLABS; ++s) {
      if (q < queries && 16 * s + low < value_features)
        set_out(out_head + q * out_row + (16 * s + low) * out_by, is_safe && all_lanes == 0 ? 0 : sums[i][s] / all_lanes);
    }
  })";

Tensor with_four_dims(Tensor t) {
  while (t.dim() < 4) t = t.unsqueeze(0);
  return t;
}

// The tensors as [batch, heads, rows, features], and the scale.
struct AttentionTensors {
  AttentionTensors(const op_attention::Args& a, const Tensor& result)
      : query(with_four_dims(a.query)),
        key(with_four_dims(a.key)),
        value(with_four_dims(a.value)),
        out(with_four_dims(result)),
        scale(a.scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))))) {}

  Tensor query, key, value, out;
  double scale;
};

void launch_flash_attention(const op_attention::Args& a, const AttentionTensors& tensors) {
  // In grouped-query attention, this many query heads share each head of the keys and values.
  const int64_t group_size = tensors.query.size(1) / tensors.key.size(1);
  const Shape scores = tensors.query.shape().slice(0, 3) + Shape{tensors.key.size(2)};
  Kernel kernel("attention", tensors.out.device(), DType::float32, 0);
  Space heads{{tensors.query.size(0), tensors.key.size(1), group_size}};
  const auto add = [&](const std::string& name, const Shape& strides, bool is_per_group) {
    heads.with(name, is_per_group ? Shape{strides[0], strides[1], 0}
                                  : Shape{strides[0], strides[1] * group_size, strides[1]});
    kernel.size(name + "_row", strides[2]).size(name + "_by", strides[3]);
  };
  kernel.reads("query", tensors.query)
      .reads("key", tensors.key)
      .reads("value", tensors.value)
      .writes("out", tensors.out);
  add("query", tensors.query.strides(), false);
  add("out", tensors.out.strides(), false);
  add("key", tensors.key.strides(), true);
  add("value", tensors.value.strides(), true);
  for (const auto& [name, mask] : {std::pair("mask", &a.attn_mask), {"keep", &a.keep}}) {
    if (mask->defined()) {
      kernel.reads(name, *mask);
      add(name, broadcast_strides(*mask, scores), false);
    }
  }
  if (a.attn_mask.defined())
    kernel.define("MASKED(x)", a.attn_mask.dtype() == DType::bool_ ? "((x) != 0 ? 0 : -INF)" : "(x)");
  kernel.space("head", heads)
      .size("queries", scores[2])
      .size("keys", scores[3])
      .size("features", tensors.query.size(3));
  kernel.size("value_features", tensors.value.size(3))
      .define("SLABS", round_up(ceil_div(tensors.value.size(3), 16), 2));
  kernel.size("is_causal", a.is_causal ? 1 : 0)
      .size("is_safe", a.safe ? 1 : 0)
      .number("scale", tensors.scale)
      .number("fill", a.fill);
  if (a.cap != 0) kernel.define("CAPPED", 1).number("cap", a.cap);
  kernel.launch(kFlash, heads.count() * ceil_div(scores[2], 64));
}

void attend(const op_attention::Args& a, const Tensor& out) {
  const AttentionTensors tensors(a, out);
  const Attention chosen = settings()->attention;
  const bool fits_flash = a.value.size(-1) <= kMaxValueFeatures;
  if (chosen == Attention::vendor) {
    const auto work = [&](Vendor& vendor) {
      return vendor.attend(tensors.out, tensors.query, tensors.key, tensors.value, tensors.scale,
                           a.is_causal);
    };
    const bool has_mask = a.attn_mask.defined() || a.keep.defined() || a.cap != 0;
    const bool is_done =
        !has_mask &&
        by_vendor("attention", {&tensors.out, &tensors.query, &tensors.key, &tensors.value}, work);
    check(is_done, "the vendor's attention was chosen, but {} has none for {} of shape {}{}", out.device(),
          out.dtype(), a.query.shape(), has_mask ? " with a mask or a cap" : "");
  } else if (chosen == Attention::flash ||
             (chosen == Attention::automatic && fits_flash && tensors.query.size(2) > kFewQueries)) {
    check(fits_flash, "flash attention was chosen, but it takes values of at most {} features, not {}",
          kMaxValueFeatures, a.value.size(-1));
    launch_flash_attention(a, tensors);
  } else {
    copy_elements(out, op_attention::rules.ref(a));
  }
}

}  // namespace

void add_attention(KernelTable& table) {
  table.add<op_attention>([](const auto& a, const Tensor& out) { attend(a, out); });
}

}  // namespace taper::detail::gpu
