#include "backends/cpu/kernels/pointwise/evaluator.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "backends/cpu/kernels/kernels.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

constexpr int kMaxValues = FusedProgram::kMaxInputs + FusedProgram::kMaxInstructions;
// The elements of a block. The few blocks that are alive at once fit L1, beside the data that streams
// through.
constexpr int64_t kBlock = 1024;
// The columns of a tile if an input must be transposed, which is fastest for tiles that are nearly square.
constexpr int64_t kTransposedColumns = 64;

int64_t rows_in_block(int64_t columns) { return std::max<int64_t>(1, kBlock / std::max(columns, kSplat)); }
int64_t block_size(int64_t columns) { return std::max(kBlock, round_up(columns, kSplat)); }

// A loop over the result and all inputs of a program.
using ProgramLoop = BasicLoop<FusedProgram::kMaxInputs + 1>;

float reduce_row(PointwiseOp combiner, const float* in, int64_t count) {
  return kernels().reduce(combiner, in, count);
}

double reduce_row(PointwiseOp combiner, const double* in, int64_t count) {
  if (combiner == PointwiseOp::add) return kernels().sum_doubles(in, count);
  return std::reduce(in + 1, in + count, *in, [&](double a, double b) {
    const bool is_better = combiner == PointwiseOp::maximum ? a > b : a < b;
    return std::isnan(a) || is_better ? a : b;
  });
}

template <class T>
StridedOperand splat_constant(double value, std::byte* slot) {
  std::fill_n(reinterpret_cast<T*>(slot), kSplat, static_cast<T>(value));
  return {slot, 0, false};
}

template <class T>
StridedOperand reduce_rows(PointwiseOp op, const StridedOperand& in, std::byte* slot, int64_t rows,
                           int64_t columns) {
  auto* out = reinterpret_cast<T*>(slot);
  for (int64_t row = 0; row < rows; ++row) {
    const T* x = static_cast<const T*>(in.data) + row * in.stride;
    // A row that is not wide stands for `columns` copies of one value.
    const T of_copies = *x * static_cast<T>(op == PointwiseOp::row_sum ? columns : 1);
    std::fill_n(out + row * kSplat, kSplat, in.wide ? reduce_row(combiner_of(op), x, columns) : of_copies);
  }
  return {slot, kSplat, false};
}

// Runs one thread's tiles. A tile is a matrix in the loop's two innermost dimensions. Each operand that does
// not have contiguous rows of the compute type passes through a buffer.
class TileRunner {
 public:
  TileRunner(const Evaluator& evaluator, const ProgramLoop& loop, std::span<const Operand> operands,
             int64_t columns)
      : evaluator_(evaluator),
        operands_(operands),
        column_strides_(loop.strides[0]),
        row_strides_(loop.strides[1]),
        item_bytes_(itemsize(evaluator.compute())),
        block_bytes_(block_size(columns) * item_bytes_),
        buffers_(std::ssize(operands) * block_bytes_) {}

  // `offsets` has each operand's offset to the tile's first element.
  void run(const ProgramLoop::Offsets& offsets, int64_t rows, int64_t columns) {
    std::array<StridedOperand, FusedProgram::kMaxInputs> inputs;
    for (size_t i = 1; i < operands_.size(); ++i) inputs[i - 1] = fetch(i, offsets[i], rows, columns);
    const Operand& out = operands_[0];
    const int64_t out_columns = column_strides_[0] == 0 ? 1 : columns;
    if (out.dtype == evaluator_.compute() && (column_strides_[0] == 1 || out_columns == 1))
      return evaluator_.run(inputs.data(), out.at(offsets[0]), row_strides_[0], rows, columns, out_columns);
    evaluator_.run(inputs.data(), buffers_.data(), out_columns, rows, columns, out_columns);
    for (int64_t row = 0; row < rows; ++row) {
      convert({out.at(offsets[0] + row * row_strides_[0]), out.dtype, column_strides_[0]},
              {buffers_.data() + row * out_columns * item_bytes_, evaluator_.compute()}, out_columns);
    }
  }

 private:
  // Returns the tile of operand `i` as the loops take it.
  StridedOperand fetch(size_t i, int64_t offset, int64_t rows, int64_t columns) {
    const Operand& in = operands_[i];
    const int64_t column_stride = column_strides_[i];
    const int64_t row_stride = row_strides_[i];
    const bool has_compute_type = in.dtype == evaluator_.compute();
    if (has_compute_type && column_stride == 1) return {in.at(offset), row_stride};

    std::byte* buffer = buffers_.data() + i * block_bytes_;
    const bool is_float = has_compute_type && in.dtype == DType::float32;
    const bool is_double = has_compute_type && in.dtype == DType::float64;
    const bool is_wide = column_stride != 0;
    if (is_float && is_wide && row_stride == 1) {
      kernels().transpose(reinterpret_cast<float*>(buffer), columns, reinterpret_cast<float*>(in.at(offset)),
                          column_stride, columns, rows);
      return {buffer, columns};
    }
    const int64_t length = is_wide ? columns : kSplat;
    const int64_t distinct_rows = row_stride == 0 ? 1 : rows;
    for (int64_t row = 0; row < distinct_rows; ++row) {
      std::byte* source = in.at(offset + row * row_stride);
      if (is_float && !is_wide)
        std::fill_n(reinterpret_cast<float*>(buffer) + row * kSplat, kSplat,
                    *reinterpret_cast<float*>(source));
      else if (is_double && !is_wide)
        std::fill_n(reinterpret_cast<double*>(buffer) + row * kSplat, kSplat,
                    *reinterpret_cast<double*>(source));
      else
        convert({buffer + row * length * item_bytes_, evaluator_.compute()},
                {source, in.dtype, column_stride}, length);
    }
    return {buffer, row_stride == 0 ? 0 : length, is_wide};
  }

  const Evaluator& evaluator_;
  std::span<const Operand> operands_;
  ProgramLoop::Offsets column_strides_;
  ProgramLoop::Offsets row_strides_;
  int64_t item_bytes_;
  int64_t block_bytes_;
  Scratch<std::byte> buffers_;
};

// Looks for an input that is contiguous along another dimension than the innermost. If there is one, this
// makes that dimension the second, so that tiles can transpose the input, and returns true.
bool bring_transposed_forward(ProgramLoop& loop, size_t operand_count) {
  for (size_t i = 1; i < operand_count; ++i) {
    if (loop.strides[0][i] <= 1) continue;
    for (int64_t d = 1; d < loop.sizes.size(); ++d) {
      if (loop.strides[d][i] != 1) continue;
      std::swap(loop.sizes[1], loop.sizes[d]);
      std::swap(loop.strides[1], loop.strides[d]);
      return true;
    }
  }
  return false;
}

// If the two innermost dimensions make only a small tile, as the heads and features of one token do, this
// makes the longest other dimension the second.
void bring_longest_forward(ProgramLoop& loop) {
  for (int64_t d = 2; d < loop.sizes.size(); ++d) {
    if (loop.sizes[0] * loop.sizes[1] > kBlock / 2 || loop.sizes[d] <= loop.sizes[1]) continue;
    std::swap(loop.sizes[1], loop.sizes[d]);
    std::swap(loop.strides[1], loop.strides[d]);
  }
}

}  // namespace

void check_program(const FusedProgram& program, int64_t input_count, DType compute) {
  check(program.input_count() == input_count, "the fused program has {} inputs, but is given {}",
        program.input_count(), input_count);
  for (const FusedProgram::Instruction& instruction : program.instructions()) {
    check(instruction.op >= PointwiseOp::constant || pointwise_function(instruction.op, compute),
          "the fused program has the operation {}, which is not defined for {}", name_of(instruction.op),
          compute);
  }
}

Evaluator::Evaluator(PointwiseOp op, const PointwiseConstants& constants, DType compute)
    : compute_(compute), input_count_(arity(op)) {
  const auto input = [&](FusedProgram::ValueId i) { return i < input_count_ ? i : FusedProgram::kNoValue; };
  prepare(op, {input(0), input(1), input(2)}, constants);
}

Evaluator::Evaluator(const FusedProgram& program, DType compute)
    : compute_(compute), input_count_(program.input_count()) {
  for (const FusedProgram::Instruction& instruction : program.instructions())
    prepare(instruction.op, instruction.operands, instruction.constants());
  assign_slots();
}

void Evaluator::prepare(PointwiseOp op, const Operands& operands, const PointwiseConstants& constants) {
  const PointwiseFunction function = op < PointwiseOp::constant ? pointwise_function(op, compute_) : nullptr;
  instructions_[length_++] = {op, operands, constants, function, 0};
  reduces_ = reduces_ || is_reduction(op);
  cost_ += is_transcendental(op) ? 4 : 1;
}

// Gives each intermediate value the lowest buffer that is free, as a register allocator would. A result never
// takes the buffer of its own operand, since one of the two may be wide and the other not.
void Evaluator::assign_slots() {
  std::array<int16_t, kMaxValues> last_use{};
  for (int64_t i = 0; i < length_; ++i) {
    for (const int value : instructions_[i].operands) {
      if (value >= 0) last_use[value] = static_cast<int16_t>(i);
    }
  }
  uint32_t busy_slots = 0;
  for (int64_t i = 0; i + 1 < length_; ++i) {
    PreparedInstruction& instruction = instructions_[i];
    instruction.slot = std::countr_one(busy_slots);
    slot_count_ = std::max(slot_count_, instruction.slot + 1);
    busy_slots |= 1U << instruction.slot;
    for (const int value : instruction.operands) {
      if (value >= input_count_ && last_use[value] == i)
        busy_slots &= ~(1U << instructions_[value - input_count_].slot);
    }
  }
}

StridedOperand Evaluator::execute(const PreparedInstruction& instruction, const StridedOperand* values,
                                  std::byte* slot, int64_t rows, int64_t columns) const {
  const bool is_float = compute_ == DType::float32;
  if (instruction.op == PointwiseOp::constant) {
    const double value = instruction.constants.real[0];
    return is_float ? splat_constant<float>(value, slot) : splat_constant<double>(value, slot);
  }
  if (is_reduction(instruction.op)) {
    const StridedOperand& in = values[instruction.operands[0]];
    return is_float ? reduce_rows<float>(instruction.op, in, slot, rows, columns)
                    : reduce_rows<double>(instruction.op, in, slot, rows, columns);
  }
  // A value that is the same along each row, or in every row, is computed only once.
  PointwiseArgs args{slot, {}, kSplat, instruction.constants};
  bool is_wide = false;
  for (int j = 0; j < 3 && instruction.operands[j] >= 0; ++j) {
    args.in[j] = values[instruction.operands[j]];
    is_wide = is_wide || args.in[j].wide;
    if (args.in[j].stride != 0) args.rows = rows;
  }
  args.count = is_wide ? columns : kSplat;
  args.stride = args.count;
  instruction.function(args);
  return {slot, args.rows == 1 ? 0 : args.stride, is_wide};
}

void Evaluator::run(const StridedOperand* inputs, void* out, int64_t out_stride, int64_t rows,
                    int64_t columns, int64_t out_columns) const {
  const PreparedInstruction& last = instructions_[length_ - 1];
  const int64_t item_bytes = itemsize(compute_);
  const int64_t block_bytes = block_size(columns) * item_bytes;
  // The last instruction writes straight to `out`. But a reduction or a constant needs a buffer and a copy.
  const bool writes_directly = last.function != nullptr;
  const int64_t buffer_count = slot_count_ + (writes_directly ? 0 : 1);
  const Scratch<std::byte> buffers(buffer_count * block_bytes);
  const int64_t block_rows = buffer_count > 0 ? rows_in_block(columns) : rows;
  std::array<StridedOperand, kMaxValues> values;
  for (int64_t row = 0; row < rows; row += block_rows) {
    const int64_t count = std::min(block_rows, rows - row);
    for (int64_t i = 0; i < input_count_; ++i) {
      values[i] = inputs[i];
      values[i].data = static_cast<const std::byte*>(inputs[i].data) + row * inputs[i].stride * item_bytes;
    }
    for (int64_t i = 0; i + 1 < length_; ++i) {
      std::byte* slot = buffers.data() + instructions_[i].slot * block_bytes;
      values[input_count_ + i] = execute(instructions_[i], values.data(), slot, count, columns);
    }
    std::byte* out_rows = static_cast<std::byte*>(out) + row * out_stride * item_bytes;
    PointwiseArgs args{out_rows, {}, out_columns, last.constants, count, out_stride};
    if (writes_directly) {
      for (int j = 0; j < 3 && last.operands[j] >= 0; ++j) args.in[j] = values[last.operands[j]];
      last.function(args);
    } else {
      args.in[0] = execute(last, values.data(), buffers.data() + slot_count_ * block_bytes, count, columns);
      pointwise_function(PointwiseOp::identity, compute_)(args);
    }
  }
}

void evaluate(const Context& context, const Evaluator& evaluator, const Shape& shape,
              std::span<const Operand> operands) {
  ProgramLoop loop(shape, operands, evaluator.reduces());
  if (loop.count == 0) return;
  if (loop.sizes.size() == 1) {
    loop.sizes.push_back(1);
    loop.strides.push_back({});
  }
  // The two innermost dimensions form matrices, which are cut into tiles. A reduction needs whole rows.
  const bool transposes = bring_transposed_forward(loop, operands.size());
  if (!transposes) bring_longest_forward(loop);
  const int64_t columns = loop.sizes[0];
  const int64_t rows = loop.sizes[1];
  const int64_t max_tile_columns = transposes ? kTransposedColumns : kBlock;
  const int64_t tile_columns = evaluator.reduces() ? columns : std::min(columns, max_tile_columns);
  const int64_t tile_rows = rows_in_block(tile_columns);
  const int64_t tiles_across = ceil_div(columns, tile_columns);
  const int64_t tiles_down = ceil_div(rows, tile_rows);
  const int64_t tiles = loop.count / (columns * rows) * tiles_across * tiles_down;
  context.parallel_for(tiles, loop.count / tiles * evaluator.cost(), [&](int64_t begin, int64_t end) {
    TileRunner runner(evaluator, loop, operands, tile_columns);
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t column = tile % tiles_across * tile_columns;
      const int64_t row = tile / tiles_across % tiles_down * tile_rows;
      ProgramLoop::Offsets offsets;
      for (size_t i = 0; i < operands.size(); ++i)
        offsets[i] = column * loop.strides[0][i] + row * loop.strides[1][i];
      int64_t matrix = tile / tiles_across / tiles_down;
      for (int64_t d = 2; d < loop.sizes.size(); ++d) {
        for (size_t i = 0; i < operands.size(); ++i)
          offsets[i] += matrix % loop.sizes[d] * loop.strides[d][i];
        matrix /= loop.sizes[d];
      }
      runner.run(offsets, std::min(tile_rows, rows - row), std::min(tile_columns, columns - column));
    }
  });
}

}  // namespace taper::detail::cpu
