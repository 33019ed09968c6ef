// The micro-kernels of matrix multiplication, and the operands that they read.
//
// In C = A * B, A is M by K and B is K by N. A micro-kernel keeps a tile of C in registers while it walks
// along K. It reads B from a panel: a block of a few vectors' width whose rows follow each other in memory.
// As in BLAS, `lda` is the distance between two rows of A, and so on for the other matrices.
//
// The table of micro-kernels is in simd/table.cpp, and docs/adding-a-micro-kernel.md shows how to add a row.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "backends/cpu/kernels/inner_loops/epilogue_parts.h"
#include "base/machine.h"

namespace taper::detail::cpu {

// Thirty-two bits of an operand: one float32, or several narrower values that follow each other along K. A
// word fills one lane of a vector, so blocking and packing count words and need not know what a word holds.
enum class Word : uint32_t {};

// `data` must be aligned to four bytes.
inline const Word* as_words(const void* data) { return static_cast<const Word*>(data); }
inline Word* as_words(void* data) { return static_cast<Word*>(data); }

// The type of the values in a word.
enum class NumberFormat : uint8_t { float32, bfloat16, float16, uint8, int8, int4 };

constexpr int values_per_word(NumberFormat format) {
  switch (format) {
    case NumberFormat::float32:
      return 1;
    case NumberFormat::bfloat16:
    case NumberFormat::float16:
      return 2;
    case NumberFormat::uint8:
    case NumberFormat::int8:
      return 4;
    case NumberFormat::int4:
      return 8;
  }
  return 1;
}

// A matrix that is read where it lies. Its strides count words.
struct StridedMatrix {
  // Returns the part of the matrix from that row and column on.
  StridedMatrix from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride, format};
  }

  const Word* data;
  int64_t row_stride;
  int64_t column_stride;
  NumberFormat format = NumberFormat::float32;
};

// A run of consecutive words in each row of A, at `offset` from the row's start. A plain matrix has one
// segment. A convolution has one for each tap, or for each run of taps that are neighbours in memory.
struct Segment {
  int64_t offset;
  int64_t length;
};

// The sizes of a batch of matmuls. K counts words of A.
struct GemmShape {
  int64_t m;
  int64_t n;
  int64_t k;
  int64_t batch = 1;
  // A convolution reads A out of an image. These say where each row of A starts, and which segments make up
  // its K words. The offsets may be null if the rows are evenly spaced.
  const int64_t* row_offsets = nullptr;
  std::span<const Segment> segments = {};
};

// The work of one call to a micro-kernel: C = epilogue(A * B + partial), for any number of rows and for one
// panel of B. With a few rows it may be for several full panels; see MicroKernel::panels_at_once.
struct Strip {
  // Returns the start of a row of A. The offsets of the segments count from there.
  const Word* row_of_a(int64_t row) const { return a + (row_offsets ? row_offsets[row] : row * lda); }

  int64_t rows;
  int64_t columns;

  const Word* a;
  int64_t lda;
  const int64_t* row_offsets = nullptr;  // If not null, these take the place of the multiples of `lda`.
  std::span<const Segment> segments;
  // For a kernel that packs A, `a` is the first chunk of the block, and there is one segment. See PackedLeft.
  int64_t chunk_stride = 0;
  const Word* row_headers = nullptr;

  const Word* b;  // Each row must be readable up to a whole number of vectors.
  int64_t ldb;
  int64_t panel_stride = 0;              // The distance to the next panel, if the strip has several.
  const Word* column_headers = nullptr;  // The start of the panel, if its packer writes a header.

  float* c;
  int64_t ldc;

  // Null, or the raw sums over the earlier blocks of K. It may be C.
  const float* partial = nullptr;
  int64_t ldp = 0;
  // Asks for the raw sums, which a later call may take as `partial`, and so comes with no epilogue. C must
  // have room for whole vectors. A kernel for bytes then stores the bits of int32 sums.
  bool raw_sums = false;

  // Null, or a factor for each column that comes before the epilogue. Only low-precision kernels read it.
  const float* column_scales = nullptr;
  TileEpilogue epilogue = {};
  QuantizedEpilogue quantized = {};  // Only kernels for bytes read it.

  // Memory that the next call will read. The kernel prefetches it evenly through its work.
  std::span<const Word> prefetch = {};
  // If C only waits for a program: where the results go after it, and an operand that it reads.
  UpcomingRows final_c = {};
  UpcomingRows program_operand = {};
};

// The block of C that a micro-kernel keeps in registers, and its step along K.
struct TileShape {
  int64_t rows;
  int64_t columns;  // A whole number of vectors. No panel is wider.
  // The driver cuts K only at multiples of this. It is also the length of a chunk of a packed A.
  int64_t depth = 1;
};

// Copies an operand into the order in which a micro-kernel reads it.
//
// A packer may also write a header of some words for each row of A or column of B, such as a scale. A header
// describes a whole row or column, so such a packer is always given all of K.
template <class Function>
struct Packer {
  Function* pack = nullptr;
  int64_t header_words = 0;
};

// The memory of a packed A, which is [chunks, rows, TileShape::depth]. Any run of its rows is a packed A too.
// A kernel may read a whole tile of rows, however few of them it stores.
struct PackedLeft {
  Word* data;
  int64_t chunk_stride;
  Word* headers;  // [rows, header_words]
};

// Packs the rows and segments of A that `strip` names.
using PackLeft = void(const PackedLeft& out, const Strip& strip);
// Packs the first `depth` rows and `columns` columns of `b` as one panel of [header_words + depth, width].
// The columns past `columns` must become zeros.
using PackRight = void(Word* out, int64_t width, const StridedMatrix& b, int64_t depth, int64_t columns);

// One row of the table: a kernel, with all that the driver must know to use it.
struct MicroKernel {
  // A default kernel serves any sizes. It reads A in place, and its panels are plain: [K, width]. Attention,
  // Winograd's method and others that do their own blocking call it directly.
  bool is_default() const { return suits == nullptr; }
  bool runs_on(const CpuFeatures& cpu) const { return needs == nullptr || cpu.*needs; }

  std::string_view name;
  NumberFormat left;   // The format of A.
  NumberFormat right;  // The format of B.
  TileShape tile;
  void (*multiply)(const Strip&);
  Packer<PackLeft> left_packer = {};  // With no function, the kernel reads A in place.
  Packer<PackRight> right_packer;
  // The most bytes in a block of B. With 0, the driver sizes the blocks for L2.
  int64_t block_bytes = 0;
  // Whether this is the paired kernel, which some rows and panels may not take. See paired.h.
  bool is_paired = false;
  // Whether it must check itself before it is used. See matrix_units.h.
  bool is_matrix_unit = false;
  // For a bfloat16 kernel, about how many times as fast it is as the default float32 one.
  int speed = 1;
  // The feature that the CPU must have beyond the instruction set, or null.
  bool CpuFeatures::* needs = nullptr;
  // Says whether the kernel should take a matmul of these sizes. It is null for a default kernel.
  bool (*suits)(const GemmShape&) = nullptr;
  // Returns how many full panels a strip of that many rows may have. Null stands for one.
  int64_t (*panels_at_once)(int64_t rows) = nullptr;
};

}  // namespace taper::detail::cpu
