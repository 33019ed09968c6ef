#include "backends/cpu/kernels/pointwise/fused_program.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "backends/cpu/kernels/kernels.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

// The few blocks that are alive at once fit L1, beside the data that streams through.
constexpr int64_t kBlock = 1024;

int64_t rows_in_block(int64_t columns) { return std::max<int64_t>(1, kBlock / std::max(columns, kSplat)); }
int64_t block_size(int64_t columns) { return std::max(kBlock, round_up(columns, kSplat)); }

using WideLoop = BasicLoop<FusedProgram::kMaxInputs + 1>;

float reduce_row(PointwiseOp step, const float* in, int64_t count) {
  return kernels().reduce(step, in, count);
}

double reduce_row(PointwiseOp step, const double* in, int64_t count) {
  if (step == PointwiseOp::add) return kernels().sum_doubles(in, count);
  return std::reduce(in + 1, in + count, *in, [&](double a, double b) {
    return std::isnan(a) || (step == PointwiseOp::maximum ? a > b : a < b) ? a : b;
  });
}

// A constant, or a reduction of each row.
template <class T>
StridedOperand make_splats(const Instruction& instruction, const StridedOperand* values, std::byte* slot,
                           int64_t rows, int64_t columns) {
  const auto& [step, operands, constants] = instruction;
  auto* out = reinterpret_cast<T*>(slot);
  if (step == PointwiseOp::constant) {
    std::fill_n(out, kSplat, static_cast<T>(constants.real[0]));
    return {slot, 0, false};
  }
  const StridedOperand& in = values[operands[0]];
  const PointwiseOp combine = step == PointwiseOp::row_sum   ? PointwiseOp::add
                              : step == PointwiseOp::row_max ? PointwiseOp::maximum
                                                             : PointwiseOp::minimum;
  for (int64_t row = 0; row < rows; ++row) {
    const T* x = static_cast<const T*>(in.data) + row * in.stride;
    const T repeated = *x * static_cast<T>(step == PointwiseOp::row_sum ? columns : 1);
    std::fill_n(out + row * kSplat, kSplat, in.wide ? reduce_row(combine, x, columns) : repeated);
  }
  return {slot, kSplat, false};
}

// One thread's part of an evaluation. A tile is some rows of the loop's two innermost dimensions.
class Tiler {
 public:
  Tiler(const FusedProgram& formula, const WideLoop& loop, std::span<const Operand> operands, int64_t columns)
      : formula_(formula),
        operands_(operands),
        along_(loop.strides[0]),
        down_(loop.strides[1]),
        size_(itemsize(formula.compute())),
        block_(block_size(columns) * size_),
        buffers_(std::ssize(operands) * block_) {}

  void run(const WideLoop::Offsets& offsets, int64_t rows, int64_t columns) {
    std::array<StridedOperand, FusedProgram::kMaxInputs> inputs;
    for (size_t i = 1; i < operands_.size(); ++i) inputs[i - 1] = fetch(i, offsets[i], rows, columns);
    const Operand& out = operands_[0];
    const int64_t written = along_[0] == 0 ? 1 : columns;
    if (out.dtype == formula_.compute() && (along_[0] == 1 || written == 1))
      return formula_.run(inputs.data(), out.at(offsets[0]), down_[0], rows, columns, written);
    formula_.run(inputs.data(), buffers_.data(), written, rows, columns, written);
    for (int64_t row = 0; row < rows; ++row) {
      convert({out.at(offsets[0] + row * down_[0]), out.dtype, along_[0]},
              {buffers_.data() + row * written * size_, formula_.compute()}, written);
    }
  }

 private:
  StridedOperand fetch(size_t i, int64_t offset, int64_t rows, int64_t columns) {
    const Operand& in = operands_[i];
    const bool same_type = in.dtype == formula_.compute();
    if (same_type && along_[i] == 1) return {in.at(offset), down_[i]};
    std::byte* buffer = buffers_.data() + i * block_;
    const auto* floats =
        same_type && in.dtype == DType::float32 ? reinterpret_cast<float*>(in.at(offset)) : nullptr;
    if (floats && along_[i] != 0 && down_[i] == 1) {
      kernels().transpose(reinterpret_cast<float*>(buffer), columns, floats, along_[i], columns, rows);
      return {buffer, columns};
    }
    const int64_t length = along_[i] == 0 ? kSplat : columns;
    for (int64_t row = 0; row < (down_[i] == 0 ? 1 : rows); ++row) {
      if (floats && along_[i] == 0)
        std::fill_n(reinterpret_cast<float*>(buffer) + row * kSplat, kSplat, floats[row * down_[i]]);
      else if (same_type && in.dtype == DType::float64 && along_[i] == 0)
        std::fill_n(reinterpret_cast<double*>(buffer) + row * kSplat, kSplat,
                    *reinterpret_cast<double*>(in.at(offset + row * down_[i])));
      else
        convert({buffer + row * length * size_, formula_.compute()},
                {in.at(offset + row * down_[i]), in.dtype, along_[i]}, length);
    }
    return {buffer, down_[i] == 0 ? 0 : length, along_[i] != 0};
  }

  const FusedProgram& formula_;
  std::span<const Operand> operands_;
  WideLoop::Offsets along_, down_;
  int64_t size_, block_;
  Scratch<std::byte> buffers_;
};

// Whether some input runs down the rows. Its dimension then becomes the second, to be transposed by tiles.
bool bring_transposed_forward(WideLoop& loop, size_t operands) {
  for (size_t i = 1; i < operands; ++i) {
    for (int64_t d = 1; loop.strides[0][i] > 1 && d < loop.sizes.size(); ++d) {
      if (loop.strides[d][i] != 1) continue;
      std::swap(loop.sizes[1], loop.sizes[d]);
      std::swap(loop.strides[1], loop.strides[d]);
      return true;
    }
  }
  return false;
}

}  // namespace

void append(Code& code, const Instruction& instruction) {
  code.push_back(static_cast<int>(instruction.step));
  code.insert(code.end(), instruction.operands.begin(), instruction.operands.end());
  code.insert(code.end(), instruction.constants.real.begin(), instruction.constants.real.end());
}

Instruction instruction_at(const Code& code, int64_t index) {
  const double* n = code.data() + 6 * index;
  return {static_cast<PointwiseOp>(static_cast<int>(n[0])),
          {static_cast<int16_t>(n[1]), static_cast<int16_t>(n[2]), static_cast<int16_t>(n[3])},
          {{n[4], n[5]}}};
}

void check_code(const Code& code, int64_t inputs, DType compute) {
  check(code.size() % 6 == 0 && length_of(code) <= FusedProgram::kMaxInstructions &&
            inputs <= FusedProgram::kMaxInputs,
        "a formula has at most {} inputs, and {} instructions of 6 numbers", FusedProgram::kMaxInputs,
        FusedProgram::kMaxInstructions);
  for (int64_t i = 0; i < length_of(code); ++i) {
    const double* n = code.data() + 6 * i;
    bool valid = n[0] >= 0 && n[0] <= static_cast<int>(PointwiseOp::row_min);
    const PointwiseOp step = valid ? static_cast<PointwiseOp>(static_cast<int>(n[0])) : PointwiseOp::identity;
    for (int j = 0; j < 3; ++j)
      valid = valid && (j < arity(step) ? n[1 + j] >= 0 && n[1 + j] < static_cast<double>(inputs + i)
                                        : n[1 + j] == -1);
    check(valid && (step >= PointwiseOp::constant || pointwise_function(step, compute)),
          "instruction {} of the formula is not valid", i);
  }
}

FusedProgram::FusedProgram(PointwiseOp step, const Constants& constants, DType compute)
    : compute_(compute), inputs_(arity(step)) {
  const auto input = [&](int i) { return static_cast<int16_t>(i < inputs_ ? i : -1); };
  add({step, {input(0), input(1), input(2)}, constants});
}

FusedProgram::FusedProgram(const Code& code, int64_t inputs, DType compute)
    : compute_(compute), inputs_(inputs) {
  for (int64_t i = 0; i < length_of(code); ++i) add(instruction_at(code, i));
  std::array<int16_t, kMaxInputs + kMaxInstructions> last_use{};
  for (int64_t i = 0; i < length_; ++i) {
    for (const int value : program_[i].instruction.operands) {
      if (value >= 0) last_use[value] = static_cast<int16_t>(i);
    }
  }
  // A result never takes its operand's slot, since one may be a splat and the other not.
  uint32_t taken = 0;
  for (int64_t i = 0; i + 1 < length_; ++i) {
    program_[i].slot = std::countr_one(taken);
    slots_ = std::max(slots_, program_[i].slot + 1);
    taken |= 1U << program_[i].slot;
    for (const int value : program_[i].instruction.operands) {
      if (value >= inputs_ && last_use[value] == i) taken &= ~(1U << program_[value - inputs_].slot);
    }
  }
}

void FusedProgram::add(const Instruction& instruction) {
  const PointwiseOp step = instruction.step;
  program_[length_++] = {instruction,
                         step < PointwiseOp::constant ? pointwise_function(step, compute_) : nullptr, 0};
  reduces_ = reduces_ || is_reduction(step);
  cost_ += is_transcendental(step) ? 4 : 1;
}

StridedOperand FusedProgram::perform(const Prepared& prepared, const StridedOperand* values, std::byte* slot,
                                     int64_t rows, int64_t columns) const {
  const auto& [step, operands, constants] = prepared.instruction;
  if (step >= PointwiseOp::constant) {
    return compute_ == DType::float32
               ? make_splats<float>(prepared.instruction, values, slot, rows, columns)
               : make_splats<double>(prepared.instruction, values, slot, rows, columns);
  }
  // What is the same along a row, or in every row, is computed once.
  PointwiseArgs args{slot, {}, kSplat, constants};
  bool wide = false;
  for (int j = 0; j < 3 && operands[j] >= 0; ++j) {
    args.in[j] = values[operands[j]];
    wide = wide || args.in[j].wide;
    if (args.in[j].stride != 0) args.rows = rows;
  }
  args.stride = args.count = wide ? columns : kSplat;
  prepared.function(args);
  return {slot, args.rows == 1 ? 0 : args.stride, wide};
}

void FusedProgram::run(const StridedOperand* inputs, void* out, int64_t out_stride, int64_t rows,
                       int64_t columns, int64_t out_columns) const {
  const Prepared& last = program_[length_ - 1];
  const int64_t size = itemsize(compute_);
  const int64_t block = block_size(columns) * size;
  const bool is_direct = last.function != nullptr;
  const Scratch<std::byte> slots((slots_ + (is_direct ? 0 : 1)) * block);
  const int64_t at_once = slots_ > 0 || !is_direct ? rows_in_block(columns) : rows;
  std::array<StridedOperand, kMaxInputs + kMaxInstructions> values;
  for (int64_t row = 0; row < rows; row += at_once) {
    const int64_t count = std::min(at_once, rows - row);
    for (int64_t i = 0; i < inputs_; ++i) {
      values[i] = inputs[i];
      values[i].data = static_cast<const std::byte*>(inputs[i].data) + row * inputs[i].stride * size;
    }
    for (int64_t i = 0; i + 1 < length_; ++i)
      values[inputs_ + i] =
          perform(program_[i], values.data(), slots.data() + program_[i].slot * block, count, columns);
    PointwiseArgs args{static_cast<std::byte*>(out) + row * out_stride * size,
                       {},
                       out_columns,
                       last.instruction.constants,
                       count,
                       out_stride};
    for (int j = 0; j < 3 && last.instruction.operands[j] >= 0; ++j)
      args.in[j] = values[last.instruction.operands[j]];
    if (!is_direct) args.in[0] = perform(last, values.data(), slots.data() + slots_ * block, count, columns);
    (is_direct ? last.function : pointwise_function(PointwiseOp::identity, compute_))(args);
  }
}

void evaluate(const Context& context, const FusedProgram& formula, const Shape& shape,
              std::span<const Operand> operands) {
  WideLoop loop(shape, operands, formula.reduces());
  if (loop.count == 0) return;
  if (loop.sizes.size() == 1) {
    loop.sizes.push_back(1);
    loop.strides.push_back({});
  }
  const int64_t length = loop.sizes[0];
  const int64_t height = loop.sizes[1];
  const bool transposes = bring_transposed_forward(loop, operands.size());
  const int64_t columns = formula.reduces() ? length : std::min(length, transposes ? 64 : kBlock);
  const int64_t rows = rows_in_block(columns);
  const int64_t across = ceil_div(length, columns);
  const int64_t all_rows = transposes ? loop.sizes[1] : height;
  const int64_t down = ceil_div(all_rows, rows);
  const int64_t tiles = loop.count / (length * all_rows) * across * down;
  context.parallel_for(tiles, loop.count / tiles * formula.cost(), [&](int64_t begin, int64_t end) {
    Tiler tiler(formula, loop, operands, columns);
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t column = tile % across * columns;
      const int64_t row = tile / across % down * rows;
      WideLoop::Offsets offsets;
      for (size_t i = 0; i < operands.size(); ++i)
        offsets[i] = column * loop.strides[0][i] + row * loop.strides[1][i];
      for (int64_t d = 2, rest = tile / across / down; d < loop.sizes.size(); rest /= loop.sizes[d++]) {
        for (size_t i = 0; i < operands.size(); ++i) offsets[i] += rest % loop.sizes[d] * loop.strides[d][i];
      }
      tiler.run(offsets, std::min(rows, all_rows - row), std::min(columns, length - column));
    }
  });
}

}  // namespace taper::detail::cpu
