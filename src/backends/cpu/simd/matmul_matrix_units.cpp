// The micro-kernels for instructions that multiply whole matrices of bytes or of bfloat16: Intel's AMX, and
// Arm's USMMLA and BFMMLA. They read the same plain panels as the dot product kernels, so a packed weight
// serves a CPU with or without them.
#include "backends/cpu/simd/tile.h"

#if TAPER_HAS_MATRIX_UNITS
HWY_BEFORE_NAMESPACE();
namespace taper::detail::cpu::TAPER_ISA {
namespace {

// The strip's block of B, in chunks of kMatrixChunk rows. A last chunk that is not full is a copy with rows
// of zeros, since what follows the block may be a NaN or unreadable.
class ChunksOfB {
 public:
  explicit ChunksOfB(const Strip& strip)
      : b_(strip.b), ldb_(strip.ldb), depth_(strip.segments[0].length), whole_chunks_(depth_ / kMatrixChunk) {
    if (count() == whole_chunks_) return;
    const int64_t words = (depth_ - whole_chunks_ * kMatrixChunk) * ldb_;
    std::copy_n(b_ + whole_chunks_ * kMatrixChunk * ldb_, words, last_);
    std::fill(last_ + words, last_ + kMatrixChunk * ldb_, Word{});
  }

  int64_t count() const { return (depth_ + kMatrixChunk - 1) / kMatrixChunk; }
  const Word* operator[](int64_t chunk) const {
    return chunk < whole_chunks_ ? b_ + chunk * kMatrixChunk * ldb_ : last_;
  }

 private:
  alignas(kCacheLine) Word last_[kMatrixChunk * kTileColumns];
  const Word* b_;
  int64_t ldb_;
  int64_t depth_;
  int64_t whole_chunks_;
};

#if HWY_TARGET == HWY_AVX3
// AMX has eight registers of 16 rows by 16 words. Registers 0 to 3 hold a tile of 32 by 32 sums, 4 and 5 hold
// A, and 6 and 7 hold B.
constexpr int kUnitRows = 16;
constexpr int kUnitColumns = 16;

// Gives the registers their shapes while it lives. Another library on this thread may set other shapes
// between two calls, and a thread that has released the registers is cheaper to switch out.
class UnitScope {
 public:
  UnitScope() {
    struct alignas(kCacheLine) Configuration {
      uint8_t palette = 1;
      uint8_t reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration kConfiguration;
    asm volatile("ldtilecfg %0" : : "m"(kConfiguration));
  }
  UnitScope(const UnitScope&) = delete;
  UnitScope& operator=(const UnitScope&) = delete;
  ~UnitScope() { asm volatile("tilerelease"); }
};

// The strides count words.
template <int kRegister>
HWY_INLINE void load_register(const Word* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kRegister) : "memory");
}
template <int kRegister>
HWY_INLINE void store_register(float* to, int64_t stride) {  // NOLINT(readability-non-const-parameter)
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(kRegister) : "memory");
}
template <int kRegister>
HWY_INLINE void clear_register() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kRegister));
}
template <NumberFormat kFormat, int kSums, int kLeft, int kRight>
HWY_INLINE void add_product() {
  if constexpr (kFormat == NumberFormat::bfloat16)  // NOLINT(bugprone-branch-clone): the instructions differ.
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
  else
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

// Writes the sums of kDown by kAcross registers. The rows of `sums` are kTileColumns apart.
template <NumberFormat kFormat, int kDown, int kAcross>
HWY_FLATTEN HWY_NOINLINE void sum_tile(const Strip& strip, const Word* a, const ChunksOfB& b, int64_t column,
                                       float* sums) {
  constexpr bool kIsTall = kDown == 2;
  constexpr bool kIsWide = kAcross == 2;
  for_tile_vectors<kDown, kAcross>([](auto r, auto c) { clear_register<2 * r + c>(); });
  const int64_t chunk_stride = strip.chunk_stride;
  const int64_t ldb = strip.ldb;
  for (int64_t chunk = 0, chunks = b.count(); chunk < chunks; ++chunk, a += chunk_stride) {
    const Word* const right = b[chunk] + column;
    // The registers are not renamed, so each load comes as late as it can.
    load_register<4>(a, kMatrixChunk);
    load_register<6>(right, ldb);
    add_product<kFormat, 0, 4, 6>();
    if constexpr (kIsWide) {
      load_register<7>(right + kUnitColumns, ldb);
      add_product<kFormat, 1, 4, 7>();
    }
    if constexpr (kIsTall) {
      load_register<5>(a + kUnitRows * kMatrixChunk, kMatrixChunk);
      add_product<kFormat, 2, 5, 6>();
    }
    if constexpr (kIsTall && kIsWide) add_product<kFormat, 3, 5, 7>();
  }
  for_tile_vectors<kDown, kAcross>([sums](auto r, auto c) {
    store_register<2 * r + c>(sums + r * kUnitRows * kTileColumns + c * kUnitColumns, kTileColumns);
  });
}
#else
// One instruction multiplies two rows of A by two columns of B, each two words deep, into 2 by 2 sums.
// Interleaving two rows of the panel gives it those columns, four at a time.
constexpr int kUnitRows = 2;
constexpr int kUnitColumns = 4;

// These instructions have no state to set up.
struct UnitScope {};

template <NumberFormat kFormat>
HWY_INLINE void add_product(float32x4_t& sums, float32x4_t a, float32x4_t b) {
  if constexpr (kFormat == NumberFormat::bfloat16)
    asm volatile(".arch armv8.6-a\n bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));
  else
    asm volatile(".arch armv8.6-a\n usmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
}

// Writes the sums of kDown pairs of rows by kAcross vectors. The rows of `sums` are kTileColumns apart.
template <NumberFormat kFormat, int kDown, int kAcross>
HWY_FLATTEN HWY_NOINLINE void sum_tile(const Strip& strip, const Word* a, const ChunksOfB& b, int64_t column,
                                       float* sums) {
  float32x4_t blocks[kDown][2 * kAcross];
  TAPER_UNROLLED_FOR (r, kDown) {
    TAPER_UNROLLED_FOR (c, 2 * kAcross) blocks[r][c] = vdupq_n_f32(0);
  }
  const int64_t chunk_stride = strip.chunk_stride;
  const int64_t ldb = strip.ldb;
  for (int64_t chunk = 0, chunks = b.count(); chunk < chunks; ++chunk, a += chunk_stride) {
    const float* const right = as_floats(b[chunk]) + column;
    float32x4_t columns[2 * kAcross];
    TAPER_UNROLLED_FOR (v, kAcross) {
      const float32x4_t first = vld1q_f32(right + v * kLanes);
      const float32x4_t second = vld1q_f32(right + ldb + v * kLanes);
      columns[2 * v] = vzip1q_f32(first, second);
      columns[2 * v + 1] = vzip2q_f32(first, second);
    }
    TAPER_UNROLLED_FOR (r, kDown) {
      const float32x4_t rows = vld1q_f32(as_floats(a) + r * kLanes);
      TAPER_UNROLLED_FOR (c, 2 * kAcross) add_product<kFormat>(blocks[r][c], rows, columns[c]);
    }
  }
  TAPER_UNROLLED_FOR (r, kDown) {
    TAPER_UNROLLED_FOR (c, 2 * kAcross) {
      vst1_f32(sums + 2 * r * kTileColumns + 2 * c, vget_low_f32(blocks[r][c]));
      vst1_f32(sums + (2 * r + 1) * kTileColumns + 2 * c, vget_high_f32(blocks[r][c]));
    }
  }
}
#endif

// A tile is up to kMaxDown instructions tall, and one or two wide.
constexpr int kMaxDown = kMatrixTileRows / kUnitRows;

template <NumberFormat kFormat, int... kIndex>
constexpr auto sum_tiles(std::integer_sequence<int, kIndex...> /*unused*/) {
  return std::array{sum_tile<kFormat, kIndex / 2 + 1, kIndex % 2 + 1>...};
}

// Adds the sums of the earlier blocks of K, and stores the totals in `out`.
template <NumberFormat kFormat>
HWY_INLINE void add_partial_sums(const Strip& strip, int64_t first_row, int64_t rows, const float* sums,
                                 float* out, int64_t ldo) {
  using Sum = std::conditional_t<kFormat == NumberFormat::bfloat16, float, int32_t>;
  const auto load_sums = [](const float* from) { return hn::BitCast(hn::ScalableTag<Sum>(), load(from)); };
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < strip.columns; column += kLanes) {
      auto total = load_sums(sums + row * kTileColumns + column);
      if (strip.partial) total += load_sums(strip.partial + (first_row + row) * strip.ldp + column);
      store(hn::BitCast(kF, total), out + row * ldo + column);
    }
  }
}

template <NumberFormat kFormat>
void multiply_matrices(const Strip& strip) {
  static constexpr auto kTiles = sum_tiles<kFormat>(std::make_integer_sequence<int, 2 * kMaxDown>());
  [[maybe_unused]] const UnitScope scope;
  const ChunksOfB b(strip);
  const int64_t tiles = (strip.rows + kMatrixTileRows - 1) / kMatrixTileRows;
  const auto ahead = reinterpret_cast<uintptr_t>(strip.prefetch.data());
  const int64_t lines = static_cast<int64_t>(strip.prefetch.size_bytes()) / kCacheLine;
  for (int64_t tile = 0; tile < tiles; ++tile) {
    for (int64_t line = lines * tile / tiles; line < lines * (tile + 1) / tiles; ++line)
      prefetch_to_l2(ahead + line * kCacheLine);
    const int64_t first_row = tile * kMatrixTileRows;
    const int64_t rows = std::min<int64_t>(kMatrixTileRows, strip.rows - first_row);
    alignas(kCacheLine) float sums[kMatrixTileRows * kTileColumns];
    for (int64_t column = 0; column < strip.columns; column += 2 * kUnitColumns) {
      const int64_t index = (rows - 1) / kUnitRows * 2 + (strip.columns - column > kUnitColumns ? 1 : 0);
      kTiles[index](strip, strip.a + first_row * kMatrixChunk, b, column, sums + column);
    }
    if (strip.raw_sums) {
      add_partial_sums<kFormat>(strip, first_row, rows, sums, strip.c + first_row * strip.ldc, strip.ldc);
      continue;
    }
    if (strip.partial) add_partial_sums<kFormat>(strip, first_row, rows, sums, sums, kTileColumns);
    finish_word_sums(strip, first_row, rows, sums);
  }
}

}  // namespace

void multiply_bytes_by_matrices(const Strip& strip) { multiply_matrices<NumberFormat::int8>(strip); }

void multiply_bfloat16_by_matrices(const Strip& strip) { multiply_matrices<NumberFormat::bfloat16>(strip); }

HWY_FLATTEN void pack_chunks(const PackedLeft& out, const Strip& strip) {
  const hn::FixedTag<float, kMatrixChunk> chunk;
  for (int64_t row = 0; row < strip.rows; ++row) {
    Word* to = out.data + row * kMatrixChunk;
    int64_t filled = 0;  // The words that the chunk at `to` has.
    for (const Segment& segment : strip.segments) {
      const float* from = as_floats(strip.row_of_a(row) + segment.offset);
      for (int64_t rest = segment.length; rest > 0;) {
        const int64_t count = std::min(rest, kMatrixChunk - filled);
        if (count == kMatrixChunk)
          hn::StoreU(hn::LoadU(chunk, from), chunk, reinterpret_cast<float*>(to));
        else
          store(load(from, count), reinterpret_cast<float*>(to + filled), count);
        from += count;
        rest -= count;
        filled = (filled + count) % kMatrixChunk;
        if (filled == 0) to += out.chunk_stride;
      }
    }
    if (filled > 0) std::fill(to + filled, to + kMatrixChunk, Word{});
  }
}

// With fewer rows, reading B takes all the time. With a shorter K or fewer columns, packing A does.
bool suits_matrix_units(const GemmShape& shape) { return shape.m >= 8 && shape.k >= 8 && shape.n >= 16; }

}  // namespace taper::detail::cpu::TAPER_ISA
HWY_AFTER_NAMESPACE();
#endif
