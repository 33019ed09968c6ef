#include "cpu/recurrence.h"

#include <limits>

#include "base/memory.h"
#include "cpu/gemm.h"

namespace taper::detail::cpu {
namespace {

// Runs the whole sequence for some rows of the batch.
void recur_rows(const Context& context, const Recurrence& r, int64_t first, int64_t rows) {
  const int64_t n = r.features;
  const int64_t width = gate_count(r.cell) * n;
  const Scratch<float> sums(rows * width);
  const auto apply = [&](Step step, float* out, int64_t ldo, int64_t count, std::array<Place, 3> in,
                         Constants constants = kUnit) {
    kernels().step(step)({out, in, count, constants, rows, ldo});
  };
  const auto gate = [&](int64_t index) { return Place(sums.data() + index * n, width); };
  // Changes `count` gates in place.
  const auto update = [&](Step step, int64_t index, int64_t count, Place b = {}, Place c = {}) {
    apply(step, sums.data() + index * n, width, count * n, {gate(index), b, c});
  };
  const float* hidden = r.initial + first * n;
  for (int64_t i = 0; i < r.steps; ++i) {
    const int64_t row = (r.reverse ? r.steps - 1 - i : i) * r.batch + first;
    const float* x = r.gates + row * width;
    float* out = r.out + row * n;
    Epilogue epilogue(r.bias);
    if (r.cell != Cell::gru) epilogue.tail.residual = x, epilogue.tail.ldr = width;
    gemm(context, {rows, width, n}, [&](int64_t) {
      return GemmOperands{hidden,      n,     RightMatrix::packed(r.weight, panel_width(width)),
                          sums.data(), width, &epilogue};
    });
    if (r.cell == Cell::lstm) {
      float* memory = r.memory + first * n;
      update(Step::sigmoid, 0, 2);
      update(Step::tanh, 2, 1);
      update(Step::sigmoid, 3, 1);
      update(Step::mul, 1, 1, {memory, n});
      apply(Step::mul_add, memory, n, n, {gate(1), gate(0), gate(2)});
      apply(Step::tanh, out, n, n, {Place(memory, n)});
      apply(Step::mul, out, n, n, {Place(out, n), gate(3)});
    } else if (r.cell == Cell::gru) {
      update(Step::add, 0, 2, {x, width});
      update(Step::sigmoid, 0, 2);
      apply(Step::mul_add, sums.data() + 2 * n, width, n, {Place(x + 2 * n, width), gate(0), gate(2)});
      update(Step::tanh, 2, 1);
      apply(Step::add, out, n, n, {Place(hidden, n), gate(2)}, {{-1}});
      apply(Step::mul_add, out, n, n, {gate(2), gate(1), Place(out, n)});
    } else {
      apply(r.cell == Cell::tanh ? Step::tanh : Step::clamp, out, n, n, {gate(0)},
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
