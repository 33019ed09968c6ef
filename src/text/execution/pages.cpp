#include "text/execution/pages.h"

#include <algorithm>

#include "backends/cpu/kernels/kernels.h"

namespace taper::text {

using namespace detail;

CacheLayer PageLayout::add(int64_t heads, int64_t key_features, int64_t value_features) {
  const CacheLayer& layer = layers_.emplace_back(CacheLayer{heads, key_features, value_features, floats_});
  floats_ = checked_add(floats_, checked_mul(heads, layer.head_size()));
  return layer;
}

// The kernels read whole vectors, and so may read past the last row.
int64_t PageLayout::page_bytes() const { return checked_mul(floats_ + kPageTokens, sizeof(float)); }

void prepare_pages(Pages& pages, const PageLayout& layout, ItemRange tokens) {
  pages.resize(ceil_div(tokens.end, kPageTokens));
  for (int64_t index = tokens.begin / kPageTokens; index < std::ssize(pages); ++index) {
    std::shared_ptr<Page>& page = pages[index];
    if (page.use_count() == 1) continue;
    auto own = std::make_shared<Page>(layout);
    if (const int64_t filled = tokens.begin - index * kPageTokens; filled > 0) {
      const cpu::Kernels& simd = cpu::kernels();
      const std::vector<CacheLayer>& layers = layout.layers();
      const int64_t cost = layout.page_bytes() / std::ssize(layers) * filled / kPageTokens / 16;
      Context().parallel_for(std::ssize(layers), cost, [&](int64_t begin, int64_t end) {
        for (const CacheLayer& layer : std::span(layers).subspan(begin, end - begin)) {
          for (int64_t head = 0; head < layer.heads; ++head) {
            simd.gather_rows(own->keys(layer, head), kPageTokens, page->keys(layer, head), kPageTokens,
                             nullptr, layer.key_features, filled);
            std::copy_n(page->values(layer, head), filled * layer.value_features, own->values(layer, head));
          }
        }
      });
    }
    page = std::move(own);
  }
}

void write_pages(const Pages& pages, const CacheLayer& layer, int64_t head, ItemRange tokens,
                 const KeysAndValues& rows) {
  const cpu::Kernels& simd = cpu::kernels();
  for_pages(pages, tokens, [&](const Page& page, ItemRange part) {
    const int64_t slot = part.begin % kPageTokens;
    const int64_t row = part.begin - rows.first_token;
    float* const keys = page.keys(layer, head) + slot;
    const float* const key = rows.keys.row(0, head, row);
    if (part.size() == 1) {
      for (int64_t i = 0; i < layer.key_features; ++i) keys[i * kPageTokens] = key[i];
    } else {
      simd.transpose(keys, kPageTokens, key, rows.keys.row_stride(), part.size(), layer.key_features);
    }
    simd.gather_rows(page.values(layer, head) + slot * layer.value_features, layer.value_features,
                     rows.values.row(0, head, row), rows.values.row_stride(), nullptr, part.size(),
                     layer.value_features);
  });
}

void read_pages(const Pages& pages, const CacheLayer& layer, int64_t head, ItemRange tokens,
                const KeysAndValues& rows) {
  const cpu::Kernels& simd = cpu::kernels();
  for_pages(pages, tokens, [&](const Page& page, ItemRange part) {
    const int64_t slot = part.begin % kPageTokens;
    const int64_t row = part.begin - rows.first_token;
    simd.transpose(rows.keys.row(0, head, row), rows.keys.row_stride(), page.keys(layer, head) + slot,
                   kPageTokens, layer.key_features, part.size());
    simd.gather_rows(rows.values.row(0, head, row), rows.values.row_stride(),
                     page.values(layer, head) + slot * layer.value_features, layer.value_features, nullptr,
                     part.size(), layer.value_features);
  });
}

}  // namespace taper::text
