#include "backends/gpu/codegen/kernels/contraction.h"

#include "backends/gpu/codegen/kernels/pointwise_ops.h"
#include "backends/gpu/codegen/kernels/rows.h"
#include "backends/gpu/codegen/kernels/table.h"

namespace taper::detail::gpu {
namespace {

// The tile's sizes, which kTiled has as literals.
constexpr int64_t kTileSide = 64;
constexpr int64_t kTileDepth = 16;

// The tiled kernel. A block computes a 64 by 64 tile of the result, and each thread accumulates 4 by 4
// elements of it in registers, 16 apart in each direction.
//
// - The operands pass through shared memory in slabs that are 16 deep in k. The next slab is loaded into
// registers
//   (a_next, b_next) while the current one is multiplied, so the first iteration only loads.
// - The shared arrays have 65 columns, to avoid bank conflicts.
// - a_runs_deep and b_runs_deep say that an operand's smallest stride is along k. They choose which threads
// load which
//   elements, so that the loads are coalesced.
// - RowSchedule beyond the end of m or n repeat the last row, and are not stored.
// - With split-K, `part` selects this block's range of k.
//
// The text ends inside the two loops over a thread's results, where the caller appends the epilogue.
constexpr std::string_view kTiled = R"(
  SHARED T a_tile[16][65];
  SHARED T b_tile[16][65];
  const I n_tiles = (n_count + 63) / 64, m_tiles = (m_count + 63) / 64;
  const I n_first = block % n_tiles * 64, m_first = block / n_tiles % m_tiles * 64;
  const I item = block / n_tiles / m_tiles, part = item / batch_count;
  BATCH(item - part * batch_count)
  const I k_first = part * part_depth, k_end = k_first + part_depth < k_count ? k_first + part_depth : k_count;
  const int low = THREAD % 16, high = THREAD / 16;
  const int a_depth = a_runs_deep ? low : high, a_side = a_runs_deep ? high : low;
  const int b_depth = b_runs_deep ? low : high, b_side = b_runs_deep ? high : low;
  I a_rows[4], b_rows[4], edges[4][EDGES + 1];
  T a_next[4], b_next[4], sums[4][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const I m = m_first + a_side + 16 * i, n = n_first + b_side + 16 * i;
    M(m < m_count ? m : m_count - 1)
    N(n < n_count ? n : n_count - 1)
    a_rows[i] = a_start + a_batch + a_m, b_rows[i] = b_batch + b_n;
    KEEP_EDGES
    sums[i][0] = sums[i][1] = sums[i][2] = sums[i][3] = a_next[i] = b_next[i] = 0;
  }
  for (I slab = k_first; slab < k_end + 16; slab += 16) {
#pragma unroll
    for (int i = 0; i < 4; ++i) a_tile[a_depth][a_side + 16 * i] = a_next[i], b_tile[b_depth][b_side + 16 * i] = b_next[i];
    BARRIER;
    {
      const bool is_there = slab + a_depth < k_end;
      K(is_there ? slab + a_depth : 0)
#pragma unroll
      for (int i = 0; i < 4; ++i) a_next[i] = is_there && IS_INSIDE ? a(a_rows[i] + a_k) : 0;
    }
    {
      const bool is_there = slab + b_depth < k_end;
      K(is_there ? slab + b_depth : 0)
#pragma unroll
      for (int i = 0; i < 4; ++i) b_next[i] = is_there ? b(b_rows[i] + b_k) : 0;
    }
    for (int depth = slab == k_first ? 16 : 0; depth < 16; ++depth) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[i][j] = MULTIPLY_ADD(a_tile[depth][high + 16 * i], b_tile[depth][low + 16 * j], sums[i][j]);
      }
    }
    BARRIER;
  }
  // These loops stay rolled, so that the epilogue is compiled once.
  for (int j = 0; j < 4; ++j) {
    const I n = n_first + low + 16 * j;
    N(n < n_count ? n : 0)
    for (int i = 0; i < 4; ++i) {
      const I m = m_first + high + 16 * i;
      const T sum = PICK(i, j);
      if (m >= m_count || n >= n_count) continue;
      M(m)
)";

// PICK(i, j) is sums[i][j]. Indexing the array by a variable would move it from registers to local memory.
constexpr std::string_view kPick =
    R"(#define PICK_COLUMN(i, j) (j == 0 ? sums[i][0] : j == 1 ? sums[i][1] : j == 2 ? sums[i][2] : sums[i][3])
#define PICK(i, j) (i == 0 ? PICK_COLUMN(0, j) : i == 1 ? PICK_COLUMN(1, j) : i == 2 ? PICK_COLUMN(2, j) : PICK_COLUMN(3, j))
)";

// Returns the statements that apply the epilogue to `sum` and store the result. offset_of(name, tensor) must
// add a tensor to the kernel's iteration spaces, and return the expression for its offset.
template <class OffsetOf>
std::string print_epilogue(Kernel& kernel, const Epilogue& epilogue, const Tensor& out, OffsetOf offset_of) {
  kernel.writes("out", out);
  const std::string target = offset_of("out", out);
  const auto element = [&](const std::string& name, const Tensor& t) {
    kernel.reads(name, t);
    return text(name, "(", offset_of(name, t), ")");
  };
  std::vector<std::string> values{
    epilogue.bias.defined() ? text("(sum + ", element("bias", epilogue.bias), ")") : "sum"};
  for (const Tensor& t : epilogue.operands) values.push_back(element(text("in", values.size()), t));
  const std::string statements = print_program(kernel, epilogue.program, values);
  return text(statements, "  set_out(", target, ", ", epilogue.program.empty() ? values[0] : values.back(),
              ");\n");
}

// Defines IS_INSIDE, which is false where `a` reads padding. `along_m` is the expression for an edge's offset
// over m, with # for the edge's number, and `along_k` is the name of the iteration space over k.
void add_edges(Kernel& kernel, const Contraction& c, std::string_view along_m, std::string_view along_k) {
  std::string test = "true";
  for (size_t d = 0; d < c.edges.size(); ++d) {
    kernel.size(text("edge", d, "_start"), c.edges[d].start).size(text("edge", d, "_size"), c.edges[d].size);
    std::string position = text("edge#_start + ", along_m, " + edge#_", along_k);
    for (size_t at = position.find('#'); at != std::string::npos; at = position.find('#'))
      position.replace(at, 1, text(d));
    test += text(" && ", position, " >= 0 && ", position, " < edge", d, "_size");
  }
  kernel.size("a_start", c.a_start).define("IS_INSIDE", text("(", test, ")"));
}

// The iteration space over k, in the memory order of `a`.
Space k_space(const Contraction& c) {
  Space k = Space{c.k}.with("a", c.a_k).with("b", c.b_k);
  for (size_t d = 0; d < c.edges.size(); ++d) k.with(text("edge", d), c.edges[d].k);
  return k.sorted_by();
}

// The number of multiply-adds, limited so that it does not overflow.
int64_t multiply_add_count(const Contraction& c, const Tensor& out) {
  return std::min(out.numel(), INT64_MAX / std::max<int64_t>(product(c.k), 1)) * product(c.k);
}

// Computes each element of the result as a dot product. This suits matrix-vector multiplications and
// depthwise convolutions, which would leave most of a tile empty.
void contract_by_rows(const Contraction& c, const Epilogue& epilogue, const Tensor& out) {
  Kernel kernel(text(c.name, "_rows"), out.device(), compute_type(out.dtype()), multiply_add_count(c, out));
  const auto zero_strides = [](const Shape& shape) { return Shape::filled(shape.size(), 0); };
  Space rows = Space{c.batch + c.m + c.n}
                   .with("a", c.a_batch + c.a_m + zero_strides(c.n))
                   .with("b", c.b_batch + zero_strides(c.m) + c.b_n);
  Space columns = k_space(c);
  for (size_t d = 0; d < c.edges.size(); ++d)
    rows.with(text("edge", d), zero_strides(c.batch) + c.edges[d].m + zero_strides(c.n));
  const size_t out_operand = rows.operands.size();
  const std::string epilogue_code =
      print_epilogue(kernel, epilogue, out, [&](const std::string& name, const Tensor& t) {
        const auto [batch, m, n] = c.split(broadcast_strides(t, out.shape()));
        rows.with(name, batch + m + n);
        return name + "_row";
      });
  kernel.reads("a", c.a).reads("b", c.b);
  add_edges(kernel, c, "edge#_row", "column");
  // The first operand's loads are the coalesced ones, so the larger operand goes first.
  if (c.b.numel() > c.a.numel()) {
    std::swap(rows.operands[0], rows.operands[1]);
    std::swap(columns.operands[0], columns.operands[1]);
  }
  RowSchedule(rows.sorted_by(out_operand), columns, 32)
      .launch(kernel, text(R"(
  T sum = 0;
  FOR_COLUMNS { COLUMN(column) sum = MULTIPLY_ADD(IS_INSIDE ? a(a_start + a_row + a_column) : 0, b(b_row + b_column), sum); }
  FOLD(sum, SUM)
  if (!is_active || lane > 0) return;
)",
                           epilogue_code));
}

// Launches kTiled. If k is split into several parts, `out` has an extra first dimension for their partial
// sums.
void contract_by_tiles(const Contraction& c, const Epilogue& epilogue, const Tensor& out, int64_t tiles,
                       int64_t parts) {
  const Tensor one_part = parts > 1 ? out[0] : out;
  Kernel kernel(c.name, out.device(), compute_type(out.dtype()), multiply_add_count(c, one_part));
  Space batch = Space{c.batch}.with("a", c.a_batch).with("b", c.b_batch);
  Space m = Space{c.m}.with("a", c.a_m);
  Space n = Space{c.n}.with("b", c.b_n);
  const Space k = k_space(c);
  std::string keep_edges;
  for (size_t d = 0; d < c.edges.size(); ++d) {
    m.with(text("edge", d), c.edges[d].m);
    keep_edges += text("edges[i][", d, "] = edge", d, "_m; ");
  }
  const std::string epilogue_code =
      print_epilogue(kernel, epilogue, out, [&](const std::string& name, const Tensor& t) {
        const auto strides = c.split(broadcast_strides(name == "out" ? one_part : t, one_part.shape()));
        batch.with(name, strides[0]);
        m.with(name, strides[1]);
        n.with(name, strides[2]);
        return text(name, "_batch + ", name, "_m + ", name, "_n",
                    name == "out" ? " + part * part_stride" : "");
      });
  kernel.reads("a", c.a)
      .reads("b", c.b)
      .space("batch", batch)
      .space("m", m.sorted_by())
      .space("n", n)
      .space("k", k);
  kernel.size("a_runs_deep", k.smallest_stride(0) <= m.smallest_stride() ? 1 : 0);
  kernel.size("b_runs_deep", k.smallest_stride(1) <= n.smallest_stride() ? 1 : 0);
  kernel.size("part_depth", round_up(ceil_div(k.count(), parts), kTileDepth))
      .size("part_stride", parts > 1 ? out.stride(0) : 0);
  kernel.define("EDGES", std::ssize(c.edges)).define("KEEP_EDGES", keep_edges).helper(kPick);
  add_edges(kernel, c, "edges[i][#]", "k");
  kernel.launch(text(kTiled, epilogue_code, "    }\n  }"), tiles * parts);
}

}  // namespace

void contract(const Contraction& c, const Epilogue& epilogue, const Tensor& out) {
  const int64_t m = product(c.m);
  const int64_t n = product(c.n);
  if (std::min(m, n) <= 4 || m * n <= 64) return contract_by_rows(c, epilogue, out);
  // Split-K: if there are few tiles and k is long, as in a weight's gradient, k is split so that each
  // multiprocessor gets about two blocks. Each part has at least 32 slabs.
  const int64_t tiles = product(c.batch) * ceil_div(m, kTileSide) * ceil_div(n, kTileSide);
  const int64_t multiprocessors = gpu_of(out.device()).driver().properties().multi_processor_count;
  const int64_t parts = std::min(ceil_div(2 * multiprocessors, tiles), product(c.k) / (32 * kTileDepth));
  if (parts < 2 || !epilogue.is_empty()) return contract_by_tiles(c, epilogue, out, tiles, 1);
  const Tensor partial = allocate({Shape{parts} + out.shape(), compute_type(out.dtype())}, out.device());
  contract_by_tiles(c, {}, partial, tiles, parts);
  reduce_into(PointwiseOp::add, partial, out.unsqueeze(0));
}

void apply_epilogue(const Epilogue& epilogue, const Tensor& out) {
  if (epilogue.is_empty()) return;
  Kernel kernel("epilogue", out.device(), compute_type(out.dtype()), out.numel());
  Space space{out.shape()};
  const std::string epilogue_code =
      print_epilogue(kernel, epilogue, out, [&](const std::string& name, const Tensor& t) {
        space.with(name, t);
        return name + "_at";
      });
  kernel.for_each(space.sorted_by(), "  const T sum = out(out_at);\n" + epilogue_code);
}

}  // namespace taper::detail::gpu
