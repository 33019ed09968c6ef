#include "backends/gpu/codegen/kernels/rows.h"

#include "backends/gpu/codegen/kernels/table.h"

namespace taper::detail::gpu {
namespace {

// A lane adds its terms in sequence, and a longer sum than this would lose precision.
constexpr int64_t kMaxColumnsPerLane = 256;
// A row is not split into parts that leave a lane fewer columns than this.
constexpr int64_t kMinColumnsPerLane = 16;
// When rows are adjacent in memory, a block takes at least this many, so that its loads are coalesced.
constexpr int64_t kRowsAcross = 32;

// The macros that rows.h describes. FOLD is a tree reduction in shared memory, and `gap` is the distance
// between the threads of adjacent lanes.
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

// The start of every body, which finds the thread's row, lane and range of columns. The 8 is log2(THREADS).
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

RowSchedule::RowSchedule(Space all_rows, Space all_columns, int64_t columns_per_lane)
    : rows(std::move(all_rows)),
      columns(std::move(all_columns)),
      is_across(rows.smallest_stride() < columns.smallest_stride()) {
  const auto adjacent_rows =
      static_cast<int64_t>(std::bit_ceil<uint64_t>(std::min(rows.count(), kRowsAcross)));
  lanes = std::min(static_cast<int64_t>(std::bit_ceil<uint64_t>(ceil_div(columns.count(), columns_per_lane))),
                   is_across ? kThreads / adjacent_rows : kThreads);
}

void RowSchedule::split_rows(const Gpu& gpu) {
  const int64_t columns_per_lane = ceil_div(columns.count(), lanes);
  // Four blocks for each multiprocessor keep the device busy.
  const int64_t parts_to_fill =
      ceil_div(4 * int64_t{gpu.driver().properties().multi_processor_count}, blocks());
  parts = std::max({int64_t{1}, std::min(parts_to_fill, columns_per_lane / kMinColumnsPerLane),
                    ceil_div(columns_per_lane, kMaxColumnsPerLane)});
  // Rounding the parts' length up could leave the last parts empty, so count them again.
  if (parts > 1) parts = ceil_div(columns.count(), ceil_div(columns.count(), parts));
}

void RowSchedule::launch(Kernel& kernel, std::string_view body) const {
  kernel.helper(kRowMacros).space("row", rows).space("column", columns);
  kernel.size("lane_bits", std::countr_zero<uint64_t>(lanes)).size("is_across", is_across ? 1 : 0);
  kernel.size("blocks_in_part", blocks()).size("part_length", ceil_div(columns.count(), parts));
  kernel.launch(text(kRowStart, body), blocks() * parts);
}

RowSchedule rows_along(std::initializer_list<std::pair<const char*, Tensor>> tensors, int64_t dim,
                       int64_t columns_per_lane) {
  const Shape shape = unsqueeze_if_scalar(tensors.begin()->second).shape();
  const int64_t d = wrap_dim(dim, shape.size());
  Space rows{without_dim(shape, d)};
  Space columns{{shape[d]}};
  for (const auto& [name, t] : tensors) {
    const Shape strides = unsqueeze_if_scalar(t).strides();
    rows.with(name, without_dim(strides, d));
    columns.with(name, Shape{strides[d]});
  }
  return {rows.sorted_by(), columns, columns_per_lane};
}

}  // namespace taper::detail::gpu
