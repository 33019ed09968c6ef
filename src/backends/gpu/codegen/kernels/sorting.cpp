// Kernels for sorting and for searchsorted. A sort maps the values to int64 keys, pads each row to a power of
// two, and runs a bitonic sorting network on the keys and their original indices.
#include "backends/gpu/codegen/kernels/table.h"

namespace taper::detail::gpu {
namespace {

// The number of keys that one block sorts in shared memory: two for each thread.
constexpr int64_t kSortTile = 2 * kThreads;

// Returns an expression that maps x to an int64 with the same order. NaN sorts last, and -0 equals 0.
std::string_view sort_key(DType compute) {
  if (compute == DType::int64) return "x";
  return compute == DType::float32
             ? "x != x ? 0x7fffffffL : x == 0 ? 0 : x > 0 ? (long)as_uint(x) : -(long)as_uint(-x)"
             : "x != x ? 0x7fffffffffffffffL : x == 0 ? 0 : x > 0 ? (long)as_ulong(x) : -(long)as_ulong(-x)";
}

// One compare-and-swap of the network. `run` is the length of the sorted runs that are being built, `reach`
// is the distance between the two keys, and `line` is the length of a row. Runs alternate between ascending
// and descending. The original indices ("places") break ties, which makes the sort stable.
constexpr std::string_view kCompareAndSwap = R"(#define EXCHANGE(keys, places, pair, base) { \
  const I low = (pair) / reach * reach * 2 + (pair) % reach, high = low + reach; \
  const long a = keys[low], b = keys[high], a_place = places[low], b_place = places[high]; \
  if ((a > b || (a == b && a_place > b_place)) == (((base + low) & (line - 1) & run) == 0)) \
    keys[low] = b, keys[high] = a, places[low] = b_place, places[high] = a_place; \
}
)";

// Sorts contiguous rows whose length is a power of two. Steps that stay within a tile run together in shared
// memory, and each step that reaches further is a launch of its own.
void bitonic_sort(const Tensor& keys, const Tensor& indices, int64_t row_length) {
  const auto network_kernel = [&](const char* name) {
    Kernel kernel(name, keys.device(), DType::int64, INT64_MAX);
    kernel.writes("keys", keys).writes("places", indices).size("line", row_length).helper(kCompareAndSwap);
    return kernel;
  };
  const auto sort_in_tiles = [&](int64_t first_run, int64_t last_run) {
    network_kernel("sort_tiles")
        .size("first_run", first_run)
        .size("last_run", last_run)
        .size("total", keys.numel())
        .launch(R"(
  SHARED long tile_keys[2 * THREADS];
  SHARED long tile_places[2 * THREADS];
  const I start = block * 2 * THREADS;
  for (int i = THREAD; i < 2 * THREADS; i += THREADS)
    tile_keys[i] = start + i < total ? keys(start + i) : 0, tile_places[i] = start + i < total ? places(start + i) : 0;
  BARRIER;
  for (I run = first_run; run <= last_run; run *= 2) {
    for (I reach = run / 2 < THREADS ? run / 2 : THREADS; reach > 0; reach /= 2) {
      EXCHANGE(tile_keys, tile_places, THREAD, start)
      BARRIER;
    }
  }
  for (int i = THREAD; i < 2 * THREADS && start + i < total; i += THREADS)
    set_keys(start + i, tile_keys[i]), set_places(start + i, tile_places[i]);)",
                ceil_div(keys.numel(), kSortTile));
  };
  sort_in_tiles(2, std::min(row_length, kSortTile));
  for (int64_t run = 2 * kSortTile; run <= row_length; run *= 2) {
    for (int64_t reach = run / 2; reach >= kSortTile; reach /= 2)
      network_kernel("sort_step")
          .size("run", run)
          .size("reach", reach)
          .for_each({{keys.numel() / 2}}, "  EXCHANGE(keys_data, places_data, index, 0)");
    sort_in_tiles(run, run);
  }
}

// Writes the indices that sort `values` along `dim`. If `out` is shorter in that dimension, it gets the first
// ones.
void argsort_into(const Tensor& values, int64_t dim, bool descending, const Tensor& out) {
  const Tensor in = unsqueeze_if_scalar(values).movedim(dim, -1);
  const int64_t last = in.dim() - 1;
  Shape shape = in.shape();
  shape[last] = static_cast<int64_t>(std::bit_ceil<uint64_t>(shape[last]));
  const Tensor keys = allocate({shape, DType::int64}, out.device());
  const Tensor indices = allocate({shape, DType::int64}, out.device());
  const DType compute = compute_type(in.dtype());
  // Inverting a key's bits reverses the order. The padding has the largest key, so it stays at the end.
  Kernel("sort_keys", out.device(), compute, keys.numel())
      .reads("in", in)
      .writes("keys", keys, DType::int64)
      .writes("places", indices, DType::int64)
      .size("filled", in.size(last))
      .word("flip", descending ? -1 : 0)
      .define("KEY", sort_key(compute))
      .for_each(Space{shape}.with("in", in.strides()).with("column", coordinate_strides(in.dim(), last)), R"(
  const T x = column_at < filled ? in(in_at) : 0;
  set_keys(index, column_at < filled ? (KEY) ^ flip : 0x7fffffffffffffffL);
  set_places(index, column_at);)");
  bitonic_sort(keys, indices, shape[last]);
  const Tensor result = unsqueeze_if_scalar(out).movedim(dim, -1);
  copy_elements(result, indices.narrow(last, 0, result.size(last)));
}

// Writes the indices that sort a matrix's rows lexicographically, by one stable sort for each column from the
// last.
void argsort_rows_into(const Tensor& rows, const Tensor& out) {
  Tensor order = arange(rows.size(0));
  for (int64_t column = rows.size(1) - 1; column >= 0; --column) {
    const Tensor keys = rows.select(1, column).index_select(0, order);
    order = order.index_select(0, rank(keys, rows.size(0), 0, false));
  }
  copy_elements(out, order);
}

// Each thread does a binary search for one value.
void launch_searchsorted(const op_searchsorted_Tensor::Args& a, const Tensor& out) {
  const Tensor sorted = a.sorter.defined() ? a.sorted_sequence.gather(-1, a.sorter) : a.sorted_sequence;
  Shape strides = Shape::filled(out.dim(), 0);
  for (int64_t d = 0; d + 1 < sorted.dim(); ++d) strides[d] = sorted.stride(d);
  Kernel("searchsorted", out.device(), compute_type(result_type(sorted, a.self)), out.numel())
      .reads("sorted", sorted)
      .reads("in", a.self)
      .writes("out", out, DType::int64)
      .size("filled", sorted.size(-1))
      .size("by", sorted.stride(-1))
      .size("right", a.right || a.side == "right" ? 1 : 0)
      .for_each(Space{out.shape()}.with("out", out).with("in", a.self).with("sorted", strides), R"(
  const T wanted = in(in_at);
  I low = 0;
  for (I high = filled; low < high;) {
    const I middle = low + (high - low) / 2;
    const T x = sorted(sorted_at + middle * by);
    if (right ? x > wanted : x >= wanted) high = middle; else low = middle + 1;
  }
  set_out(out_at, low);)");
}

}  // namespace

void add_sorting(KernelTable& table) {
  table.add<op_rank>(
      [](const auto& a, const Tensor& out) { argsort_into(a.self, a.dim, a.descending, out); });
  table.add<op_rank_rows>([](const auto& a, const Tensor& out) { argsort_rows_into(a.self, out); });
  table.add<op_searchsorted_Tensor>([](const auto& a, const Tensor& out) { launch_searchsorted(a, out); });
}

}  // namespace taper::detail::gpu
