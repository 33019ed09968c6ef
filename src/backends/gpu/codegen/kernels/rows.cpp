#include "backends/gpu/codegen/kernels/rows.h"

#include "backends/gpu/codegen/kernels/table.h"

namespace taper::detail::gpu {
namespace {

// A lane's sum of more terms would lose digits.
constexpr int64_t kLongestShare = 256;
// Rows that lie side by side are read this many at a time.
constexpr int64_t kRowsAcross = 32;

constexpr std::string_view kRowMacros = R"(#define shared_of(n) (THREAD + ((n) - lane) * gap)
#define FOR_COLUMNS for (I column = first_column + lane; column < end_column; column += lanes)
#define FOLD(x, f) \
  shared[THREAD] = x; BARRIER; \
  for (int reach = lanes / 2; reach > 0; reach /= 2) { \
    if (lane < reach) shared[THREAD] = f(shared[THREAD], shared[THREAD + reach * gap]); \
    BARRIER; \
  } \
  x = shared[shared_of(0)]; BARRIER;
#define FOLD_PLACES(x, place, BEATS) \
  shared[THREAD] = x; shared_places[THREAD] = place; BARRIER; \
  for (int reach = lanes / 2; reach > 0; reach /= 2) { \
    const int other = THREAD + reach * gap; \
    if (lane < reach && BEATS(shared[other], shared_places[other], shared[THREAD], shared_places[THREAD])) \
      shared[THREAD] = shared[other], shared_places[THREAD] = shared_places[other]; \
    BARRIER; \
  } \
  x = shared[shared_of(0)]; place = shared_places[shared_of(0)]; BARRIER;
#define SUM(a, b) ((a) + (b))
)";

constexpr std::string_view kRowStart = R"(  SHARED T shared[THREADS];
  SHARED I shared_places[THREADS];
  const int lanes = 1 << lane_bits, rows_in_block = THREADS >> lane_bits, gap = is_across ? rows_in_block : 1;
  const int lane = is_across ? THREAD >> (8 - lane_bits) : THREAD & (lanes - 1);
  const I part = block / blocks_in_part;
  const I row = (block - part * blocks_in_part) * rows_in_block +
                (is_across ? THREAD & (rows_in_block - 1) : THREAD >> lane_bits);
  const bool is_active = row < row_count;
  const I first_column = part * part_length;
  const I end_column = !is_active ? 0 : first_column + part_length < column_count ? first_column + part_length : column_count;
  ROW(is_active ? row : row_count - 1)
)";

}  // namespace

Rows::Rows(Space all_rows, Space all_columns, int64_t share)
    : rows(std::move(all_rows)),
      columns(std::move(all_columns)),
      is_across(rows.finest_stride() < columns.finest_stride()) {
  const auto side_by_side =
      static_cast<int64_t>(std::bit_ceil<uint64_t>(std::min(rows.count(), kRowsAcross)));
  lanes = std::min(static_cast<int64_t>(std::bit_ceil<uint64_t>(ceil_div(columns.count(), share))),
                   is_across ? kThreads / side_by_side : kThreads);
}

void Rows::cut(const Gpu& gpu) {
  const int64_t share = ceil_div(columns.count(), lanes);
  const int64_t to_fill = ceil_div(4 * int64_t{gpu.driver().properties().multi_processor_count}, blocks());
  parts = std::max({int64_t{1}, std::min(to_fill, share / 16), ceil_div(share, kLongestShare)});
  if (parts > 1)
    parts = ceil_div(columns.count(), ceil_div(columns.count(), parts));  // So that none is empty.
}

void Rows::launch(Kernel& kernel, std::string_view body) const {
  kernel.helper(kRowMacros).space("row", rows).space("column", columns);
  kernel.size("lane_bits", std::countr_zero<uint64_t>(lanes)).size("is_across", is_across ? 1 : 0);
  kernel.size("blocks_in_part", blocks()).size("part_length", ceil_div(columns.count(), parts));
  kernel.launch(text(kRowStart, body), blocks() * parts);
}

Rows lines_of(std::initializer_list<std::pair<const char*, Tensor>> tensors, int64_t dim, int64_t share) {
  const Shape shape = with_a_dimension(tensors.begin()->second).shape();
  const int64_t d = wrap_dim(dim, shape.size());
  Space rows{without(shape, d)};
  Space columns{{shape[d]}};
  for (const auto& [name, t] : tensors) {
    const Shape strides = with_a_dimension(t).strides();
    rows.with(name, without(strides, d));
    columns.with(name, Shape{strides[d]});
  }
  return {rows.sorted_by(), columns, share};
}

}  // namespace taper::detail::gpu
