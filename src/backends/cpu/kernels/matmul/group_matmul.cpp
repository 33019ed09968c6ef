#include "backends/cpu/kernels/matmul/group_matmul.h"

#include <algorithm>

#include "base/machine.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

// Returns how many blocks the tiles of rows are cut into. A block of the input stays in L2 while the panels
// pass, and each block unpacks the weight again.
int64_t count_row_blocks(int64_t tiles, int64_t tile_bytes, int64_t panels, int64_t threads) {
  constexpr int64_t kMinTiles = 8;
  constexpr int64_t kMaxTiles = 44;
  const int64_t fitting = std::clamp(l2_cache_bytes() / 2 / tile_bytes, kMinTiles, kMaxTiles);
  int64_t blocks = ceil_div(tiles, fitting);
  // With few panels, the threads get equal shares only if each has its own rows.
  if (blocks * panels < 8 * threads || blocks > threads) blocks = round_up(blocks, threads);
  return std::clamp<int64_t>(blocks, 1, ceil_div(tiles, kMinTiles));
}

LowPrecisionPanel group_panel(const GroupMatmul& matmul, int64_t index) {
  const PackedWeight& weight = matmul.b;
  const int64_t width = weight.layout.width;
  const int64_t column = index * width;
  const int64_t scale_words = ceil_div(matmul.k, 2 * kInt4Group);  // A word holds the scales of two groups.
  return {.format = weight.layout.format,
          .data = weight.panel(index),
          .width = width,
          .columns = std::min(width, matmul.n - column),
          .column_scales = weight.column_scales ? weight.column_scales + column : nullptr,
          .group_scales = weight.group_scales ? weight.group_scales + column * scale_words : nullptr};
}

}  // namespace

void multiply_groups(const Context& context, const GroupMatmul& matmul, const ResultMatrix& result) {
  if (matmul.m == 0) return;
  const Kernels& simd = kernels();
  const int64_t width = matmul.b.layout.width;
  const int64_t groups = matmul.k / kInt4Group;
  const int64_t tile_rows = simd.group_tile_rows(matmul.m, width);
  const int64_t tiles = ceil_div(matmul.m, tile_rows);
  const int64_t tile_size = groups * tile_rows;

  const Scratch<InputGroup> input(tiles * tile_size);
  context.parallel_for(tiles, tile_rows * matmul.k / 2, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin * tile_rows; row < end * tile_rows; ++row) {
      InputGroup* const out = input.data() + row / tile_rows * tile_size + row % tile_rows;
      if (row < matmul.m) {
        simd.quantize_groups(out, tile_rows, matmul.a + row * matmul.k, matmul.factors, groups,
                             matmul.b.layout.format);
      } else {
        for (int64_t group = 0; group < groups; ++group) out[group * tile_rows] = {};
      }
    }
  });

  const int64_t panels = ceil_div(matmul.n, width);
  const int64_t blocks =
      count_row_blocks(tiles, tile_size * int64_t{sizeof(InputGroup)}, panels, context.threads());
  const int64_t max_rows = ceil_div(tiles, blocks) * tile_rows;
  // With few rows, the cost is that of reading the panel.
  const int64_t cost = matmul.k * width * std::max<int64_t>(max_rows, 8) / 32;
  context.share(blocks * panels, cost, [&](NextRange next_range) {
    const Scratch<float> sums(max_rows * simd.max_panel_width);
    for_each_item(next_range, [&](int64_t item) {
      const int64_t block = item / panels;
      const int64_t first_tile = tiles * block / blocks;
      const int64_t row = first_tile * tile_rows;
      const int64_t column = item % panels * width;
      float* const out = result.data + row * result.stride + column;
      const bool has_program = result.epilogue.program != nullptr;
      const GroupStrip strip{.rows = std::min(tiles * (block + 1) / blocks * tile_rows, matmul.m) - row,
                             .groups = groups,
                             .a = input.data() + first_tile * tile_size,
                             .tile_rows = tile_rows,
                             .b = group_panel(matmul, item % panels),
                             .levels = matmul.levels,
                             .epilogue = result.epilogue.tile_at(row, column),
                             .sums = sums.data(),
                             .c = has_program ? sums.data() : out,
                             .ldc = has_program ? simd.max_panel_width : result.stride};
      simd.multiply_groups(strip);
      if (has_program) {
        result.epilogue.at(row, column)
            .run_program(out, result.stride, strip.c, strip.ldc, strip.rows, strip.b.columns);
      }
    });
  });
}

}  // namespace taper::detail::cpu
