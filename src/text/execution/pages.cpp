#include "text/execution/pages.h"

#include <algorithm>
#include <cstring>

namespace taper::text {

using namespace detail;

namespace {

void round_row(void* out, const float* in, int64_t count) {
  cpu::convert({static_cast<std::byte*>(out), DType::bfloat16},
               {reinterpret_cast<std::byte*>(const_cast<float*>(in)), DType::float32}, count);
}

// Writes each of `count` rows of words as a column.
void write_columns(float* out, int64_t stride, const float* rows, int64_t row_stride, int64_t count,
                   int64_t words) {
  if (count > 1) return cpu::kernels().transpose(out, stride, rows, row_stride, count, words);
  for (int64_t i = 0; i < words; ++i) std::memcpy(out + i * stride, rows + i, sizeof(float));
}

template <class T>
T* writable(const cpu::LowPrecisionPanel& panel) {
  return reinterpret_cast<T*>(const_cast<cpu::Word*>(panel.data));
}

// The tokens lie in one panel of keys.
void write_bfloat16(const Page& page, const CacheLayer& layer, int64_t head, ItemRange tokens,
                    const KeysAndValues& rows) {
  const int64_t slot = tokens.begin % kPageTokens;
  const int64_t row = tokens.begin - rows.first_token;
  const int64_t words = layer.key_features / 2;
  const Scratch<float> keys(tokens.size() * words);
  for (int64_t i = 0; i < tokens.size(); ++i)
    round_row(keys.data() + i * words, rows.keys.row(0, head, row + i), layer.key_features);
  const cpu::LowPrecisionPanel key_panel = page.key_panel(layer, head, slot);
  write_columns(writable<float>(key_panel) + slot % key_panel.width, key_panel.width, keys.data(), words,
                tokens.size(), words);

  // An even token clears the other half of its words, as the kernels multiply that too.
  const Scratch<uint16_t> value(layer.value_features);
  for (int64_t i = 0; i < tokens.size(); ++i) {
    round_row(value.data(), rows.values.row(0, head, row + i), layer.value_features);
    for (int64_t feature = 0; feature < layer.value_features;) {
      const cpu::LowPrecisionPanel panel = page.value_panel(layer, head, feature);
      uint32_t* __restrict const out = writable<uint32_t>(panel) + (slot + i) / 2 * panel.width;
      const uint16_t* __restrict const in = value.data() + feature;
      if ((slot + i) % 2 == 0) {
        for (int64_t j = 0; j < panel.width; ++j) out[j] = in[j];
      } else {
        for (int64_t j = 0; j < panel.width; ++j) out[j] = (out[j] & 0xFFFFU) | uint32_t{in[j]} << 16;
      }
      feature += panel.width;
    }
  }
}

void read_bfloat16(const Page& page, const CacheLayer& layer, int64_t head, ItemRange tokens,
                   const KeysAndValues& rows) {
  const cpu::Kernels& simd = cpu::kernels();
  const int64_t slot = tokens.begin % kPageTokens;
  const int64_t row = tokens.begin - rows.first_token;
  const Scratch<float> widened(std::max(layer.key_features, kPageTokens) * simd.max_panel_width);
  const cpu::LowPrecisionPanel keys = page.key_panel(layer, head, slot);
  simd.widen(widened.data(), keys, 0, layer.key_features);
  simd.transpose(rows.keys.row(0, head, row), rows.keys.row_stride(), widened.data() + slot % keys.width,
                 keys.width, layer.key_features, tokens.size());
  for (int64_t feature = 0; feature < layer.value_features;) {
    const cpu::LowPrecisionPanel panel = page.value_panel(layer, head, feature);
    simd.widen(widened.data(), panel, slot - slot % 2, round_up(slot % 2 + tokens.size(), 2));
    simd.gather_rows(rows.values.row(0, head, row) + feature, rows.values.row_stride(),
                     widened.data() + slot % 2 * panel.width, panel.width, nullptr, tokens.size(),
                     panel.width);
    feature += panel.width;
  }
}

void copy_head(const Page& to, const Page& from, const CacheLayer& layer, int64_t head, int64_t tokens) {
  if (layer.is_bfloat16) {
    std::memcpy(to.keys(layer, head), from.keys(layer, head), layer.head_words() * sizeof(float));
    return;
  }
  cpu::kernels().gather_rows(to.keys(layer, head), kPageTokens, from.keys(layer, head), kPageTokens, nullptr,
                             layer.key_features, tokens);
  std::copy_n(from.values(layer, head), tokens * layer.value_features, to.values(layer, head));
}

int64_t tokens_in_part(const CacheLayer& layer) {
  return layer.is_bfloat16 ? cpu::kernels().max_panel_width : kPageTokens;
}

}  // namespace

CacheLayer PageLayout::add(CacheLayer layer) {
  // The condition is the same on every CPU, so that all round alike.
  constexpr int64_t kWidestVector = 16;
  layer.is_bfloat16 =
      layer.is_bfloat16 && layer.key_features % 2 == 0 && layer.value_features % kWidestVector == 0;
  layer.offset = words_;
  words_ = checked_add(words_, checked_mul(layer.heads, layer.head_words()));
  return layers_.emplace_back(layer);
}

cpu::LowPrecisionPanel Page::key_panel(const CacheLayer& layer, int64_t head, int64_t slot) const {
  const int64_t width = cpu::kernels().max_panel_width;
  const float* const data = keys(layer, head) + (slot - slot % width) * layer.key_features / 2;
  return {cpu::NumberFormat::bfloat16, cpu::as_words(data), width, width, nullptr, nullptr};
}

cpu::LowPrecisionPanel Page::value_panel(const CacheLayer& layer, int64_t head, int64_t feature) const {
  const int64_t width = std::min(cpu::kernels().max_panel_width, layer.value_features - feature);
  const float* const data = values(layer, head) + feature * kPageTokens / 2;
  return {cpu::NumberFormat::bfloat16, cpu::as_words(data), width, width, nullptr, nullptr};
}

// The kernels read whole vectors, and so may read past the last row.
int64_t PageLayout::page_bytes() const { return checked_mul(words_ + kPageTokens, sizeof(float)); }

void prepare_pages(Pages& pages, const PageLayout& layout, ItemRange tokens) {
  pages.resize(ceil_div(tokens.end, kPageTokens));
  for (int64_t index = tokens.begin / kPageTokens; index < std::ssize(pages); ++index) {
    std::shared_ptr<Page>& page = pages[index];
    if (page.use_count() == 1) continue;
    auto own = std::make_shared<Page>(layout);
    if (const int64_t filled = tokens.begin - index * kPageTokens; filled > 0) {
      const std::vector<CacheLayer>& layers = layout.layers();
      const int64_t cost = layout.page_bytes() / std::ssize(layers) * filled / kPageTokens / 16;
      Context().parallel_for(std::ssize(layers), cost, [&](int64_t begin, int64_t end) {
        for (const CacheLayer& layer : std::span(layers).subspan(begin, end - begin)) {
          for (int64_t head = 0; head < layer.heads; ++head) copy_head(*own, *page, layer, head, filled);
        }
      });
    }
    page = std::move(own);
  }
}

void write_pages(const Pages& pages, const CacheLayer& layer, int64_t head, ItemRange tokens,
                 const KeysAndValues& rows) {
  const cpu::Kernels& simd = cpu::kernels();
  for_page_parts(pages, tokens, tokens_in_part(layer), [&](const Page& page, ItemRange part) {
    if (layer.is_bfloat16) return write_bfloat16(page, layer, head, part, rows);
    const int64_t slot = part.begin % kPageTokens;
    const int64_t row = part.begin - rows.first_token;
    write_columns(page.keys(layer, head) + slot, kPageTokens, rows.keys.row(0, head, row),
                  rows.keys.row_stride(), part.size(), layer.key_features);
    simd.gather_rows(page.values(layer, head) + slot * layer.value_features, layer.value_features,
                     rows.values.row(0, head, row), rows.values.row_stride(), nullptr, part.size(),
                     layer.value_features);
  });
}

void read_pages(const Pages& pages, const CacheLayer& layer, int64_t head, ItemRange tokens,
                const KeysAndValues& rows) {
  const cpu::Kernels& simd = cpu::kernels();
  for_page_parts(pages, tokens, tokens_in_part(layer), [&](const Page& page, ItemRange part) {
    if (layer.is_bfloat16) return read_bfloat16(page, layer, head, part, rows);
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
