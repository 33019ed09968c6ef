#include "backends/gpu/codegen/kernels/contraction.h"

#include "backends/gpu/codegen/kernels/pointwise_ops.h"
#include "backends/gpu/codegen/kernels/rows.h"
#include "backends/gpu/codegen/kernels/table.h"

namespace taper::detail::gpu {
namespace {

constexpr int64_t kSide = 64, kDepth = 16;

// A block makes a tile of 64 by 64, and each thread 4 by 4 of it. The operands pass through shared memory, 16
// deep, and the next slab is read while this one is multiplied. Rows past the end repeat the last.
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

// Indexing by a variable would put the sums in memory.
constexpr std::string_view kPick =
    R"(#define PICK_COLUMN(i, j) (j == 0 ? sums[i][0] : j == 1 ? sums[i][1] : j == 2 ? sums[i][2] : sums[i][3])
#define PICK(i, j) (i == 0 ? PICK_COLUMN(0, j) : i == 1 ? PICK_COLUMN(1, j) : i == 2 ? PICK_COLUMN(2, j) : PICK_COLUMN(3, j))
)";

// The statements that take `sum` to the result. `place` has each tensor's strides added to the kernel's
// spaces, and returns its offset.
template <class Locate>
std::string print_epilogue(Kernel& kernel, const Epilogue& epilogue, const Tensor& out, Locate place) {
  kernel.writes("out", out);
  const std::string target = place("out", out);
  const auto element = [&](const std::string& name, const Tensor& t) {
    kernel.reads(name, t);
    return text(name, "(", place(name, t), ")");
  };
  std::vector<std::string> values{
    epilogue.bias.defined() ? text("(sum + ", element("bias", epilogue.bias), ")") : "sum"};
  for (const Tensor& t : epilogue.operands) values.push_back(element(text("in", values.size()), t));
  const std::string statements = print_formula(kernel, epilogue.program, values);
  return text(statements, "  set_out(", target, ", ", epilogue.program.empty() ? values[0] : values.back(),
              ");\n");
}

// Defines IS_INSIDE. `along_m` is an expression in which # stands for an edge's number.
void add_edges(Kernel& kernel, const Contraction& c, std::string_view along_m, std::string_view along_k) {
  std::string test = "true";
  for (size_t d = 0; d < c.edges.size(); ++d) {
    kernel.size(text("edge", d, "_start"), c.edges[d].start).size(text("edge", d, "_size"), c.edges[d].size);
    std::string place = text("edge#_start + ", along_m, " + edge#_", along_k);
    for (size_t at = place.find('#'); at != std::string::npos; at = place.find('#'))
      place.replace(at, 1, text(d));
    test += text(" && ", place, " >= 0 && ", place, " < edge", d, "_size");
  }
  kernel.size("a_start", c.a_start).define("IS_INSIDE", text("(", test, ")"));
}

Space depth_of(const Contraction& c) {
  Space k = Space{c.k}.with("a", c.a_k).with("b", c.b_k);
  for (size_t d = 0; d < c.edges.size(); ++d) k.with(text("edge", d), c.edges[d].k);
  return k.sorted_by();
}

int64_t work_of(const Contraction& c, const Tensor& out) {
  return std::min(out.numel(), INT64_MAX / std::max<int64_t>(product(c.k), 1)) * product(c.k);
}

// For a matrix times a vector and for depthwise convolutions, which would fill little of a tile.
void contract_by_rows(const Contraction& c, const Epilogue& epilogue, const Tensor& out) {
  Kernel kernel(text(c.name, "_rows"), out.device(), compute_type(out.dtype()), work_of(c, out));
  const auto none = [](const Shape& shape) { return Shape::filled(shape.size(), 0); };
  Space rows = Space{c.batch + c.m + c.n}
                   .with("a", c.a_batch + c.a_m + none(c.n))
                   .with("b", c.b_batch + none(c.m) + c.b_n);
  Space columns = depth_of(c);
  for (size_t d = 0; d < c.edges.size(); ++d)
    rows.with(text("edge", d), none(c.batch) + c.edges[d].m + none(c.n));
  const size_t out_place = rows.operands.size();
  const std::string finish =
      print_epilogue(kernel, epilogue, out, [&](const std::string& name, const Tensor& t) {
        const auto [batch, m, n] = c.split(broadcast_strides(t, out.shape()));
        rows.with(name, batch + m + n);
        return name + "_row";
      });
  kernel.reads("a", c.a).reads("b", c.b);
  add_edges(kernel, c, "edge#_row", "column");
  if (c.b.numel() > c.a.numel())  // The larger is the one to read in order.
  {
    std::swap(rows.operands[0], rows.operands[1]);
    std::swap(columns.operands[0], columns.operands[1]);
  }
  Rows(rows.sorted_by(out_place), columns, 32)
      .launch(kernel, text(R"(
  T sum = 0;
  FOR_COLUMNS { COLUMN(column) sum = MULTIPLY_ADD(IS_INSIDE ? a(a_start + a_row + a_column) : 0, b(b_row + b_column), sum); }
  FOLD(sum, SUM)
  if (!is_active || lane > 0) return;
)",
                           finish));
}

// With several parts, `out` has a first dimension for them.
void contract_by_tiles(const Contraction& c, const Epilogue& epilogue, const Tensor& out, int64_t tiles,
                       int64_t parts) {
  const Tensor one = parts > 1 ? out[0] : out;
  Kernel kernel(c.name, out.device(), compute_type(out.dtype()), work_of(c, one));
  Space batch = Space{c.batch}.with("a", c.a_batch).with("b", c.b_batch);
  Space m = Space{c.m}.with("a", c.a_m);
  Space n = Space{c.n}.with("b", c.b_n);
  const Space k = depth_of(c);
  std::string keep_edges;
  for (size_t d = 0; d < c.edges.size(); ++d) {
    m.with(text("edge", d), c.edges[d].m);
    keep_edges += text("edges[i][", d, "] = edge", d, "_m; ");
  }
  const std::string finish =
      print_epilogue(kernel, epilogue, out, [&](const std::string& name, const Tensor& t) {
        const auto strides = c.split(broadcast_strides(name == "out" ? one : t, one.shape()));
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
  kernel.size("a_runs_deep", k.finest_stride(0) <= m.finest_stride() ? 1 : 0);
  kernel.size("b_runs_deep", k.finest_stride(1) <= n.finest_stride() ? 1 : 0);
  kernel.size("part_depth", round_up(ceil_div(k.count(), parts), kDepth))
      .size("part_stride", parts > 1 ? out.stride(0) : 0);
  kernel.define("EDGES", std::ssize(c.edges)).define("KEEP_EDGES", keep_edges).helper(kPick);
  add_edges(kernel, c, "edges[i][#]", "k");
  kernel.launch(text(kTiled, finish, "    }\n  }"), tiles * parts);
}

}  // namespace

void contract(const Contraction& c, const Epilogue& epilogue, const Tensor& out) {
  const int64_t m = product(c.m);
  const int64_t n = product(c.n);
  if (std::min(m, n) <= 4 || m * n <= 64) return contract_by_rows(c, epilogue, out);
  // A few deep tiles, as in a weight's gradient, are cut along k so that the whole device works on them.
  const int64_t tiles = product(c.batch) * ceil_div(m, kSide) * ceil_div(n, kSide);
  const int64_t units = gpu_of(out.device()).driver().properties().multi_processor_count;
  const int64_t parts = std::min(ceil_div(2 * units, tiles), product(c.k) / (32 * kDepth));
  if (parts < 2 || !epilogue.is_empty()) return contract_by_tiles(c, epilogue, out, tiles, 1);
  const Tensor partial = allocate({Shape{parts} + out.shape(), compute_type(out.dtype())}, out.device());
  contract_by_tiles(c, {}, partial, tiles, parts);
  reduce_into(PointwiseOp::add, partial, out.unsqueeze(0));
}

void apply_epilogue(const Epilogue& epilogue, const Tensor& out) {
  if (epilogue.is_empty()) return;
  Kernel kernel("epilogue", out.device(), compute_type(out.dtype()), out.numel());
  Space space{out.shape()};
  const std::string finish =
      print_epilogue(kernel, epilogue, out, [&](const std::string& name, const Tensor& t) {
        space.with(name, t);
        return name + "_at";
      });
  kernel.for_each(space.sorted_by(), "  const T sum = out(out_at);\n" + finish);
}

}  // namespace taper::detail::gpu
