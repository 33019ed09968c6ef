// Flash attention, and the choice between it, the vendor's and the plain form.
#include <cmath>

#include "backends/gpu/codegen/kernels/table.h"
#include "backends/gpu/vendor.h"

namespace taper::detail::gpu {
namespace {

using taper::gpu::Attention;

// Each thread keeps a sixteenth of the result's features for four queries.
constexpr int64_t kMostValueFeatures = 256;
// As in decoding. They would leave a tile nearly empty, and one block to walk all of a head's keys.
constexpr int64_t kFewQueries = 4;

// A block takes 64 queries through the keys, 64 at a time, with a running softmax. A thread has the scores of
// 4 queries and 4 keys. Features pass through shared memory 16 at a time, for the scores and for the result.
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

struct Heads {
  Heads(const op_attention::Args& a, const Tensor& result)
      : query(with_four_dims(a.query)),
        key(with_four_dims(a.key)),
        value(with_four_dims(a.value)),
        out(with_four_dims(result)),
        scale(a.scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))))) {}

  Tensor query, key, value, out;
  double scale;
};

void attend_by_tiles(const op_attention::Args& a, const Heads& h) {
  const int64_t sharing = h.query.size(1) / h.key.size(1);
  const Shape scores = h.query.shape().slice(0, 3) + Shape{h.key.size(2)};
  Kernel kernel("attention", h.out.device(), DType::float32, 0);
  Space heads{{h.query.size(0), h.key.size(1), sharing}};
  const auto add = [&](const std::string& name, const Shape& strides, bool is_shared) {
    heads.with(name, is_shared ? Shape{strides[0], strides[1], 0}
                               : Shape{strides[0], strides[1] * sharing, strides[1]});
    kernel.size(name + "_row", strides[2]).size(name + "_by", strides[3]);
  };
  kernel.reads("query", h.query).reads("key", h.key).reads("value", h.value).writes("out", h.out);
  add("query", h.query.strides(), false);
  add("out", h.out.strides(), false);
  add("key", h.key.strides(), true);
  add("value", h.value.strides(), true);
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
      .size("features", h.query.size(3));
  kernel.size("value_features", h.value.size(3)).define("SLABS", round_up(ceil_div(h.value.size(3), 16), 2));
  kernel.size("is_causal", a.is_causal ? 1 : 0)
      .size("is_safe", a.safe ? 1 : 0)
      .number("scale", h.scale)
      .number("fill", a.fill);
  kernel.launch(kFlash, heads.count() * ceil_div(scores[2], 64));
}

void attend(const op_attention::Args& a, const Tensor& out) {
  const Heads h(a, out);
  const Attention chosen = settings()->attention;
  const bool fits = a.value.size(-1) <= kMostValueFeatures;
  if (chosen == Attention::vendor) {
    const auto work = [&](Vendor& vendor) {
      return vendor.attend(h.out, h.query, h.key, h.value, h.scale, a.is_causal);
    };
    check(!a.attn_mask.defined() && !a.keep.defined() &&
              by_vendor("attention", {&h.out, &h.query, &h.key, &h.value}, work),
          "the vendor's attention was chosen, but {} has none for {} of shape {}{}", out.device(),
          out.dtype(), a.query.shape(), a.attn_mask.defined() || a.keep.defined() ? " with a mask" : "");
  } else if (chosen == Attention::flash ||
             (chosen == Attention::automatic && fits && h.query.size(2) > kFewQueries)) {
    check(fits, "flash attention was chosen, but it takes values of at most {} features, not {}",
          kMostValueFeatures, a.value.size(-1));
    attend_by_tiles(a, h);
  } else {
    copy_elements(out, op_attention::rules.ref(a));
  }
}

}  // namespace

void add_attention(KernelTable& table) {
  table.add<op_attention>([](const auto& a, const Tensor& out) { attend(a, out); });
}

}  // namespace taper::detail::gpu
