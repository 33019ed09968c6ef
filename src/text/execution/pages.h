// The paged cache of keys and values. A page holds a run of tokens for all layers, and sequences share pages
// until one of them writes.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backends/cpu/kernels/attention/attention.h"
#include "backends/cpu/kernels/kernels.h"
#include "base/memory.h"

namespace taper::text {

// A whole number of the widest micro-kernel's columns.
inline constexpr int64_t kPageTokens = 64;

// Where one attention layer lies in each page. A head has its keys as [features, tokens], so that scores are
// a plain matmul with no sums across lanes, and then its values as [tokens, features]. In bfloat16 both
// matrices are cut into panels of columns, and a word holds two rows, as in a packed weight.
struct CacheLayer {
  int64_t key_words() const { return kPageTokens * key_features / (is_bfloat16 ? 2 : 1); }
  int64_t head_words() const { return kPageTokens * (key_features + value_features) / (is_bfloat16 ? 2 : 1); }

  int64_t heads = 0;
  int64_t key_features = 0;
  int64_t value_features = 0;
  bool is_bfloat16 = false;
  int64_t offset = 0;  // In words.
};

class PageLayout {
 public:
  // A layer stays in float32 if its sizes do not suit bfloat16.
  CacheLayer add(CacheLayer layer);
  const std::vector<CacheLayer>& layers() const { return layers_; }
  int64_t page_bytes() const;

 private:
  std::vector<CacheLayer> layers_;
  int64_t words_ = 0;
};

class Page {
 public:
  explicit Page(const PageLayout& layout) : memory_(layout.page_bytes()) {}

  float* keys(const CacheLayer& layer, int64_t head) const {
    return reinterpret_cast<float*>(memory_.data()) + layer.offset + head * layer.head_words();
  }
  float* values(const CacheLayer& layer, int64_t head) const { return keys(layer, head) + layer.key_words(); }

  // In bfloat16: the panel of keys that has a slot of the page, and the panel of values that starts at a
  // feature.
  detail::cpu::LowPrecisionPanel key_panel(const CacheLayer& layer, int64_t head, int64_t slot) const;
  detail::cpu::LowPrecisionPanel value_panel(const CacheLayer& layer, int64_t head, int64_t feature) const;

 private:
  detail::Buffer memory_;
};

using Pages = std::vector<std::shared_ptr<Page>>;

// Gives a sequence of `tokens.begin` tokens pages of its own for the tokens in that range.
void prepare_pages(Pages& pages, const PageLayout& layout, detail::ItemRange tokens);

// Rows of keys and values outside the cache. Row 0 is the token `first_token`.
struct KeysAndValues {
  detail::cpu::Heads keys;
  detail::cpu::Heads values;
  int64_t first_token;
};

// These copy some tokens of one head into the pages, and out of them.
void write_pages(const Pages& pages, const CacheLayer& layer, int64_t head, detail::ItemRange tokens,
                 const KeysAndValues& rows);
void read_pages(const Pages& pages, const CacheLayer& layer, int64_t head, detail::ItemRange tokens,
                const KeysAndValues& rows);

// Calls body(page, tokens) for each part of a range of tokens, which is cut at the multiples of `step`.
template <class Body>
void for_page_parts(const Pages& pages, detail::ItemRange tokens, int64_t step, Body body) {
  for (int64_t token = tokens.begin; token < tokens.end;) {
    const int64_t end = std::min(tokens.end, (token / step + 1) * step);
    body(*pages[token / kPageTokens], detail::ItemRange{token, end});
    token = end;
  }
}

}  // namespace taper::text
