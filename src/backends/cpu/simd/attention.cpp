// The inner loops of attention for a block of queries.
#include "backends/cpu/simd/dot_products.h"
#include "backends/cpu/simd/math.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// One step along the summed dimension. Row r takes the word at words[r * stride].
template <NumberFormat kFormat, int kRows, int kVectors>
HWY_INLINE void add_step(V (&sums)[kRows][kVectors], const float* row_of_vectors, const float* words,
                         int64_t stride) {
  V vectors[kVectors];
  TAPER_UNROLLED_FOR (v, kVectors) vectors[v] = load(row_of_vectors + v * kLanes);
  TAPER_UNROLLED_FOR (r, kRows) {
    const V word = splat(words[r * stride]);
    TAPER_UNROLLED_FOR (v, kVectors) accumulate_words<kFormat>(sums[r][v], word, vectors[v]);
  }
}

// The scores of `tiles` times kRows keys.
template <NumberFormat kFormat, int kRows, int kVectors>
struct ScoreTiles {
  static HWY_NOINLINE void run(const ScoreBlock& block, int64_t first_key, int64_t tiles) {
    const int64_t stride = block.key_stride;
    const int64_t words = block.words;
    const float* const queries = as_floats(block.transposed_queries);
    const float* keys = as_floats(block.key_rows) + first_key * stride;
    float* scores = block.scores + first_key * kTileColumns;
    for (; tiles > 0; --tiles, keys += kRows * stride, scores += kRows * kTileColumns) {
      V sums[kRows][kVectors];
      clear_tile(sums);
      // The keys of one head are short rows that lie far apart, which the hardware does not prefetch.
      for (int64_t i = 0; i < words; i += kCacheLine / sizeof(float)) {
        TAPER_UNROLLED_FOR (r, kRows) __builtin_prefetch(keys + (2 * kRows + r) * stride + i);
      }
      for (int64_t i = 0; i < words; ++i)
        add_step<kFormat>(sums, queries + i * kTileColumns, keys + i, stride);
      store_rows(sums, scores, kTileColumns, kLanes);
    }
  }
};

// The results of `tiles` times kRows queries, in up to kVectors vectors of features.
template <NumberFormat kFormat, int kRows, int kVectors>
struct ValueTiles {
  static HWY_NOINLINE void run(const ValueBlock& block, int64_t query, int64_t tiles) {
    const int64_t stride = block.value_stride;
    for (; tiles > 0; --tiles, query += kRows) {
      V sums[kRows][kVectors];
      clear_tile(sums);
      float* const out = block.out + query * block.out_stride;
      if (block.normalizer) prefetch_tile<kRows, kVectors>(out, block.out_stride);
      const float* values = as_floats(block.values);
      const float* weights = as_floats(block.weights) + query;
      for (int64_t key = block.key_words; key > 0; --key, values += stride, weights += kTileColumns)
        add_step<kFormat>(sums, values, weights, 1);
      if (block.earlier) {
        TAPER_UNROLLED_FOR (r, kRows) {
          const float* const earlier = block.earlier + (query + r) * block.earlier_stride;
          TAPER_UNROLLED_FOR (v, kVectors)
            sums[r][v] = hn::MulAdd(load(earlier + v * kLanes), splat(block.rescale[query + r]), sums[r][v]);
        }
      }
      if (block.normalizer) {
        TAPER_UNROLLED_FOR (r, kRows) {
          TAPER_UNROLLED_FOR (v, kVectors) sums[r][v] *= splat(block.normalizer[query + r]);
        }
      }
      store_rows(sums, out, block.out_stride, block.features - (kVectors - 1) * kLanes);
    }
  }
};

// The tiles have 6, 4 or 1 rows. A last tile of 2 rows would leave the pipeline half empty, so two of 4 take
// the place of one of 6 and one of 2.
template <template <NumberFormat, int, int> class Tiles, NumberFormat kFormat, int kVectors = kTileVectors,
          class Block>
void cover_with_tiles(const Block& block, int64_t rows, int64_t columns) {
  if constexpr (kVectors > 1) {
    if (columns <= (kVectors - 1) * kLanes)
      return cover_with_tiles<Tiles, kFormat, kVectors - 1>(block, rows, columns);
  }
  static_assert(kTileRows == 6);
  const int64_t even_rows = rows < 4 ? 0 : rows / 2 * 2;
  const int64_t short_tiles = (3 - even_rows / 2 % 3) % 3;
  const int64_t tall_rows = even_rows - 4 * short_tiles;
  if (tall_rows > 0) Tiles<kFormat, 6, kVectors>::run(block, 0, tall_rows / 6);
  if (short_tiles > 0) Tiles<kFormat, 4, kVectors>::run(block, tall_rows, short_tiles);
  if (rows > even_rows) Tiles<kFormat, 1, kVectors>::run(block, even_rows, rows - even_rows);
}

template <NumberFormat kFormat>
void score(const ScoreBlock& block) {
  cover_with_tiles<ScoreTiles, kFormat>(block, block.keys, block.queries);
}

template <NumberFormat kFormat>
void add_values(const ValueBlock& all) {
  for (int64_t first = 0; first < all.features; first += kTileColumns) {
    ValueBlock block = all;
    block.features = std::min(kTileColumns, all.features - first);
    block.values += first;
    block.out += first;
    if (block.earlier) block.earlier += first;
    cover_with_tiles<ValueTiles, kFormat>(block, block.queries, block.features);
  }
}

// Replaces each score of one vector of queries with change(score, key).
template <class Change>
HWY_INLINE void change_scores(float* scores, int64_t keys, Change change) {
#pragma GCC unroll 2
  for (int64_t key = 0; key < keys; ++key)
    store(change(load(scores + key * kTileColumns), key), scores + key * kTileColumns);
}

// Applies the steps of the block to one vector of queries. It returns the factor that the scores still lack.
HWY_INLINE float apply_masks(const SoftmaxBlock& block, int64_t query) {
  float* const scores = block.scores + query;
  const int64_t keys = block.keys;
  const auto term = [&](const KeyTerms& terms, int64_t key) {
    return terms.has_lanes ? load(terms.data + key * kTileColumns + query) : splat(terms.data[key]);
  };
  float factor = block.scale;
  if (block.cap != 0) {
    const V inner = splat(factor / block.cap);
    change_scores(scores, keys, [&](V x, int64_t /*key*/) { return tanh(x * inner); });
    factor = block.cap;
  }
  if (const KeyTerms bias = block.bias; bias.data) {
    change_scores(scores, keys,
                  [&](V x, int64_t key) { return hn::MulAdd(x, splat(factor), term(bias, key)); });
    factor = 1;
  }
  // The softmax can take only a positive factor.
  if (factor != 1 && (block.keep.data || !(factor > 0))) {
    change_scores(scores, keys, [&](V x, int64_t /*key*/) { return x * splat(factor); });
    factor = 1;
  }
  if (const KeyTerms keep = block.keep; keep.data) {
    const V fill = splat(block.fill);
    change_scores(scores, keys,
                  [&](V x, int64_t key) { return hn::IfThenElse(term(keep, key) == splat(0), fill, x); });
  }
  if (block.first_visible) {
    const auto before = load(block.first_visible + query) - splat<int32_t>(1);
    const auto end = load(block.end_visible + query);
    change_scores(scores, keys, [&](V x, int64_t key) {
      const auto index = splat<int32_t>(static_cast<int32_t>(key));
      return hn::IfThenElse(hn::RebindMask(kF, hn::And(index > before, index < end)), x, splat(-kInfinity));
    });
  }
  return factor;
}

// Rounds two vectors of weights to bfloat16, and joins them into words. A NaN may be lost, but stays in the
// sum of the weights.
[[maybe_unused]] HWY_INLINE V join_weights(V first, V second) {
  const hn::RebindToUnsigned<Floats> words;
  const auto rounded = [&](V x) { return hn::BitCast(words, x) + hn::Set(words, 0x8000); };
  return hn::BitCast(
      kF, hn::OrAnd(hn::ShiftRight<16>(rounded(first)), rounded(second), hn::Set(words, 0xFFFF0000)));
}

template <NumberFormat kFormat>
HWY_FLATTEN void weigh_scores(const SoftmaxBlock& block) {
  constexpr bool kRounds = kFormat == NumberFormat::bfloat16;
  // Several keys go through the exponential together, as in store_all().
  constexpr int kGroup = kRegisters / 8;
  const int64_t keys = block.keys;
  for (int64_t query = 0; query < block.queries; query += kLanes) {
    // exp(factor * x) is exp2(to_binary * x).
    const V to_binary = splat(apply_masks(block, query) * std::numbers::log2e_v<float>);
    float* const scores = block.scores + query;
    const auto at = [&](int64_t key) { return scores + key * kTileColumns; };

    // The maximum may or may not be NaN if a score is. The exponentials bring the NaN back.
    const V earlier_max = load(block.max + query);
    V maxima[4] = {earlier_max, earlier_max, earlier_max, earlier_max};
    int64_t key = 0;
    for (; key + 4 <= keys; key += 4)
      unrolled<4>([&](auto g) { maxima[g] = hn::Max(maxima[g], load(at(key + g))); });
    for (; key < keys; ++key) maxima[0] = hn::Max(maxima[0], load(at(key)));
    const V max = hn::Max(hn::Max(maxima[0], maxima[1]), hn::Max(maxima[2], maxima[3]));
    // While every key so far is masked, subtracting -inf would give NaN where 0 is meant.
    const V shift = hn::IfThenZeroElse(max == splat(-kInfinity), max);
    const auto weight = [&](V x) { return exp2_nonpositive<kRounds>((x - shift) * to_binary); };

    V totals[kGroup];
    unrolled<kGroup>([&](auto g) { totals[g] = splat(0); });
    for (key = 0; key + kGroup <= keys; key += kGroup) {
      V weights[kGroup];
      unrolled<kGroup>([&](auto g) { weights[g] = weight(load(at(key + g))); });
      unrolled<kGroup>([&](auto g) {
        totals[g] += weights[g];
        if constexpr (!kRounds)
          store(weights[g], at(key + g));
        else if constexpr (g % 2 == 1)
          store(join_weights(weights[g - 1], weights[g]), at((key + g) / 2));
      });
    }
    V total = splat(0);
    for (V before = splat(0); key < keys; ++key) {
      const V last = weight(load(at(key)));
      total += last;
      if constexpr (kRounds)
        store(key % 2 == 0 ? join_weights(last, splat(0)) : join_weights(before, last), at(key / 2));
      else
        store(last, at(key));
      before = last;
    }
    unrolled<kGroup>([&](auto g) { total += totals[g]; });
    const V rescale = exp2_nonpositive((earlier_max - shift) * to_binary);
    store(max, block.max + query);
    store(rescale, block.rescale + query);
    store(hn::MulAdd(load(block.sum + query), rescale, total), block.sum + query);
  }
}

template <NumberFormat kFormat>
constexpr AttentionSteps kSteps{score<kFormat>, weigh_scores<kFormat>, add_values<kFormat>};

}  // namespace

void add_attention_loops(Kernels& table) {
  table.float32_attention = kSteps<NumberFormat::float32>;
#if TAPER_HAS_BFLOAT16_DOT_PRODUCTS
  if (table.cpu_features.bfloat16_dots) table.bfloat16_attention = kSteps<NumberFormat::bfloat16>;
#endif
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
