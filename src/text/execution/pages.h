// The paged cache of keys and values. A page holds a run of tokens for all layers, and sequences share pages
// until one of them writes.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backends/cpu/kernels/attention/attention.h"
#include "base/memory.h"

namespace taper::text {

// A whole number of the widest micro-kernel's columns.
inline constexpr int64_t kPageTokens = 64;

// Where one attention layer lies in each page. A head has its keys as [features, tokens], so that scores are
// a plain matmul with no sums across lanes, and then its values as [tokens, features].
struct CacheLayer {
  int64_t head_size() const { return kPageTokens * (key_features + value_features); }

  int64_t heads = 0;
  int64_t key_features = 0;
  int64_t value_features = 0;
  int64_t offset = 0;  // In floats.
};

class PageLayout {
 public:
  CacheLayer add(int64_t heads, int64_t key_features, int64_t value_features);
  const std::vector<CacheLayer>& layers() const { return layers_; }
  int64_t page_bytes() const;

 private:
  std::vector<CacheLayer> layers_;
  int64_t floats_ = 0;
};

class Page {
 public:
  explicit Page(const PageLayout& layout) : memory_(layout.page_bytes()) {}

  float* keys(const CacheLayer& layer, int64_t head) const {
    return reinterpret_cast<float*>(memory_.data()) + layer.offset + head * layer.head_size();
  }
  float* values(const CacheLayer& layer, int64_t head) const {
    return keys(layer, head) + kPageTokens * layer.key_features;
  }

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

// Calls body(page, tokens) for each page's part of a range of tokens.
template <class Body>
void for_pages(const Pages& pages, detail::ItemRange tokens, Body body) {
  for (int64_t token = tokens.begin; token < tokens.end;) {
    const int64_t end = std::min(tokens.end, (token / kPageTokens + 1) * kPageTokens);
    body(*pages[token / kPageTokens], detail::ItemRange{token, end});
    token = end;
  }
}

}  // namespace taper::text
