// Loops that move 32-bit values and compute nothing: transposition, copies of rows, and the packing of
// panels.
#include "backends/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// Loads four values from every fourth row, for as many rows as fill the vector.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_quads(Tag tag, const float* in, int64_t ldi) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return hn::LoadU(tag, in);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_quads(half, in + hn::MaxLanes(half) * ldi, ldi), load_quads(half, in, ldi));
  }
}

// Transposes four columns, of as many rows as the vector has lanes. Each 128-bit block of the vectors holds a
// 4 x 4 matrix, so no shuffle crosses a block.
template <class Tag>
HWY_INLINE void transpose_columns(Tag tag, float* out, int64_t ldo, const float* in, int64_t ldi) {
  const auto row0 = load_quads(tag, in, ldi);
  const auto row1 = load_quads(tag, in + ldi, ldi);
  const auto row2 = load_quads(tag, in + 2 * ldi, ldi);
  const auto row3 = load_quads(tag, in + 3 * ldi, ldi);
  const auto low02 = hn::InterleaveLower(tag, row0, row2);
  const auto low13 = hn::InterleaveLower(tag, row1, row3);
  const auto high02 = hn::InterleaveUpper(tag, row0, row2);
  const auto high13 = hn::InterleaveUpper(tag, row1, row3);
  hn::StoreU(hn::InterleaveLower(tag, low02, low13), tag, out);
  hn::StoreU(hn::InterleaveUpper(tag, low02, low13), tag, out + ldo);
  hn::StoreU(hn::InterleaveLower(tag, high02, high13), tag, out + 2 * ldo);
  hn::StoreU(hn::InterleaveUpper(tag, high02, high13), tag, out + 3 * ldo);
}

// Transposes a matrix of at least 4 columns, and at least as many rows as the vector has lanes. The last
// blocks overlap the ones before them.
template <class Tag>
HWY_INLINE void transpose_blocks(Tag tag, float* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows,
                                 int64_t columns) {
  constexpr int64_t kBlockRows = hn::MaxLanes(Tag());
  // A band of input rows fills one cache line in each output row, while that line is in L1.
  constexpr int64_t kBandRows = kCacheLine / sizeof(float);
  for (int64_t band = 0; band < rows; band += kBandRows) {
    for (int64_t column = 0; column < columns; column += 4) {
      const int64_t j = std::min(column, columns - 4);
      for (int64_t row = band; row < std::min(band + kBandRows, rows); row += kBlockRows) {
        const int64_t i = std::min(row, rows - kBlockRows);
        transpose_columns(tag, out + j * ldo + i, ldo, in + i * ldi + j, ldi);
      }
    }
  }
}

void transpose(float* out, int64_t ldo, const float* in, int64_t ldi, int64_t rows, int64_t columns) {
  if (rows >= kLanes && columns >= 4) return transpose_blocks(kF, out, ldo, in, ldi, rows, columns);
  if (rows >= 4 && columns >= 4)
    return transpose_blocks(hn::FixedTag<float, 4>(), out, ldo, in, ldi, rows, columns);
  int64_t done = 0;
  // The three planes of a colour image become its pixels.
  for (; rows == 3 && ldo == 3 && done + kLanes <= columns; done += kLanes)
    hn::StoreInterleaved3(load(in + done), load(in + ldi + done), load(in + 2 * ldi + done), kF,
                          out + 3 * done);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = done; j < columns; ++j) std::memcpy(out + j * ldo + i, in + i * ldi + j, sizeof(float));
  }
}

HWY_FLATTEN void copy_rows(float* out, int64_t width, const float* in, int64_t ldi, int64_t rows,
                           int64_t columns) {
  for (; rows > 0; --rows, out += width, in += ldi) {
    for_vectors(columns, [&](int64_t i, int64_t lanes) { store(load(in + i, lanes), out + i); });
    for (int64_t i = (columns + kLanes - 1) / kLanes * kLanes; i < width; i += kLanes)
      store(splat(0), out + i);
  }
}

HWY_FLATTEN void gather_rows(float* out, int64_t ldo, const float* in, int64_t ldi, const int64_t* offsets,
                             int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row, out += ldo) {
    const float* from = in + (offsets ? offsets[row] : row * ldi);
    for_vectors(columns, [&](int64_t i, int64_t lanes) { store(load(from + i, lanes), out + i, lanes); });
  }
}

HWY_FLATTEN bool copy_finding_subnormals(float* out, const float* in, int64_t count) {
  V found = splat(0);
  for_vectors(count, [&](int64_t i, int64_t lanes) {
    const V x = load(in + i, lanes);
    const V magnitude = hn::Abs(x);
    found =
        hn::Or(found, hn::IfThenElseZero(magnitude < splat(std::numeric_limits<float>::min()), magnitude));
    store(x, out + i, lanes);
  });
  return !hn::AllTrue(kI, hn::BitCast(kI, found) == hn::Zero(kI));
}

}  // namespace

void pack_plain_panel(Word* out, int64_t width, const StridedMatrix& b, int64_t depth, int64_t columns) {
  auto* const floats = reinterpret_cast<float*>(out);
  if (b.column_stride == 1) return copy_rows(floats, width, as_floats(b.data), b.row_stride, depth, columns);
  if (columns < width) std::memset(out, 0, depth * width * sizeof(Word));
  if (b.row_stride == 1) return transpose(floats, width, as_floats(b.data), b.column_stride, columns, depth);
  for (int64_t i = 0; i < depth; ++i) {
    for (int64_t j = 0; j < columns; ++j) std::memcpy(out + i * width + j, b.from(i, j).data, sizeof(Word));
  }
}

void add_copy_loops(Kernels& table) {
  table.transpose = transpose;
  table.copy_rows = copy_rows;
  table.gather_rows = gather_rows;
  table.copy_finding_subnormals = copy_finding_subnormals;
}

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
