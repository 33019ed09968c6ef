#include "backends/cpu/kernels/recurrence.h"

#include <limits>

#include "backends/cpu/kernels/matmul/gemm.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

// Runs the whole sequence for some rows of the batch.
void recur_rows(const Context& context, const Recurrence& r, int64_t first, int64_t rows) {
  const int64_t n = r.features;
  const int64_t width = gate_count(r.cell) * n;
  const Scratch<float> sums(rows * width);
  const auto apply = [&](PointwiseOp step, float* out, int64_t ldo, int64_t count,
                         std::array<StridedOperand, 3> in, PointwiseConstants constants = kUnit) {
    kernels().step(step)({out, in, count, constants, rows, ldo});
  };
  const auto gate = [&](int64_t index) { return StridedOperand(sums.data() + index * n, width); };
  // Changes `count` gates in place.
  const auto update = [&](PointwiseOp step, int64_t index, int64_t count, StridedOperand b = {},
                          StridedOperand c = {}) {
    apply(step, sums.data() + index * n, width, count * n, {gate(index), b, c});
  };
  const float* hidden = r.initial + first * n;
  for (int64_t i = 0; i < r.steps; ++i) {
    const int64_t row = (r.reverse ? r.steps - 1 - i : i) * r.batch + first;
    const float* x = r.gates + row * width;
    float* out = r.out + row * n;
    Epilogue epilogue(r.bias);
    if (r.cell != Cell::gru) {
      epilogue.tail.residual = x;
      epilogue.tail.ldr = width;
    }
    gemm(context, {rows, width, n}, [&](int64_t) {
      return GemmOperands{hidden,      n,     RightMatrix::packed(r.weight, panel_width(width)),
                          sums.data(), width, &epilogue};
    });
    if (r.cell == Cell::lstm) {
      float* memory = r.memory + first * n;
      update(PointwiseOp::sigmoid, 0, 2);
      update(PointwiseOp::tanh, 2, 1);
      update(PointwiseOp::sigmoid, 3, 1);
      update(PointwiseOp::mul, 1, 1, {memory, n});
      apply(PointwiseOp::mul_add, memory, n, n, {gate(1), gate(0), gate(2)});
      apply(PointwiseOp::tanh, out, n, n, {StridedOperand(memory, n)});
      apply(PointwiseOp::mul, out, n, n, {StridedOperand(out, n), gate(3)});
    } else if (r.cell == Cell::gru) {
      update(PointwiseOp::add, 0, 2, {x, width});
      update(PointwiseOp::sigmoid, 0, 2);
      apply(PointwiseOp::mul_add, sums.data() + 2 * n, width, n,
            {StridedOperand(x + 2 * n, width), gate(0), gate(2)});
      update(PointwiseOp::tanh, 2, 1);
      apply(PointwiseOp::add, out, n, n, {StridedOperand(hidden, n), gate(2)}, {{-1}});
      apply(PointwiseOp::mul_add, out, n, n, {gate(2), gate(1), StridedOperand(out, n)});
    } else {
      apply(r.cell == Cell::tanh ? PointwiseOp::tanh : PointwiseOp::clamp, out, n, n, {gate(0)},
            {{0, std::numeric_limits<double>::infinity()}});
    }
    hidden = out;
  }
}

}  // namespace

void recur(const Context& context, const Recurrence& r) {
  // A batch that fills a tile on every thread is shared out once, with no barrier between steps.
  const int64_t parts = context.threads();
  if (r.batch < parts * kernels().max_tile_rows) return recur_rows(context, r, 0, r.batch);
  context.parallel_for(parts, r.steps * r.features * r.features, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * r.batch / parts;
    recur_rows(Context::serial(), r, first, end * r.batch / parts - first);
  });
}

}  // namespace taper::detail::cpu
