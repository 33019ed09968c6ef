#include "backends/cpu/kernels/axis.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/pointwise/convert.h"
#include "base/limits.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

// The columns that are reduced at a time. Their partial results fit on the stack.
constexpr int64_t kColumns = 256;

// Reduces `length` rows of `count` values to one row. It halves the rows again and again, as in pairwise
// summation, so that the rounding error grows only with the logarithm of the length.
template <class T>
void reduce_rows(PointwiseFunction function, T* out, const T* in, int64_t length, int64_t stride,
                 int64_t count) {
  if (length <= 64) {
    // With an output stride of 0, each further row is combined with `out` in turn.
    std::copy_n(in, count, out);
    return function(
        {out, {StridedOperand(out), StridedOperand(in + stride, stride)}, count, kUnit, length - 1, 0});
  }
  T rest[kColumns];
  reduce_rows(function, out, in, length / 2, stride, count);
  reduce_rows(function, rest, in + length / 2 * stride, length - length / 2, stride, count);
  function({out, {out, rest}, count});
}

// Reduces one contiguous row to a value.
template <class T>
T reduce_row(PointwiseOp op, PointwiseFunction function, const T* in, int64_t length) {
  if constexpr (std::is_same_v<T, float>) {
    if (op != PointwiseOp::mul) return kernels().reduce(op, in, length);
  }
  if constexpr (std::is_same_v<T, double>) {
    if (op == PointwiseOp::add && length < 2 * kColumns) return kernels().sum_doubles(in, length);
  }
  T result{};
  if (length < 2 * kColumns) {
    reduce_rows(function, &result, in, length, 1, 1);
    return result;
  }
  // A long row is taken as a matrix, whose columns can be reduced side by side.
  T partial[kColumns];
  reduce_rows(function, partial, in, length / kColumns, kColumns, kColumns);
  function({partial, {partial, in + length / kColumns * kColumns}, length % kColumns});
  reduce_rows(function, &result, partial, kColumns, 1, 1);
  return result;
}

// Reduces `length` rows of `count` values of any type, which lie `in.stride` apart. A block that is too large
// to convert in cache is halved first.
template <class T>
void reduce_converting(PointwiseOp op, PointwiseFunction function, T* out, const Run& in, int64_t length,
                       int64_t count) {
  constexpr int64_t kMaxConverted = 8192;
  const auto row = [&](int64_t i) { return in.data + i * in.stride * itemsize(in.dtype); };
  const auto reduce_values = [&](const T* values, int64_t stride) {
    if (stride == 1)
      *out = reduce_row(op, function, values, length);
    else
      reduce_rows(function, out, values, length, stride, count);
  };
  if (in.dtype == dtype_of<T>()) return reduce_values(reinterpret_cast<const T*>(in.data), in.stride);
  if (length * count <= kMaxConverted) {
    const Scratch<T> block(length * count);
    const int64_t rows_at_once = in.stride == count ? length : 1;
    for (int64_t i = 0; i < length; i += rows_at_once) {
      convert({reinterpret_cast<std::byte*>(&block[i * count]), dtype_of<T>()}, {row(i), in.dtype},
              rows_at_once * count);
    }
    return reduce_values(block.data(), count);
  }
  const Scratch<T> rest(count);
  reduce_converting(op, function, out, in, length / 2, count);
  reduce_converting(op, function, rest.data(), {row(length / 2), in.dtype, in.stride}, length - length / 2,
                    count);
  function({out, {out, rest.data()}, count});
}

template <class T>
void reduce_typed(const Context& context, PointwiseOp op, Axis axis, T* out, std::byte* in, DType stored) {
  const PointwiseFunction function = pointwise_function(op, dtype_of<T>());
  const auto rows_from = [&](int64_t first) {
    return Run{in + first * itemsize(stored), stored, axis.inner};
  };
  // A few tall matrices are cut into bands of rows, which is also how the threads that wrote them shared
  // them. The number of bands goes by the sizes alone, so the result does not depend on the number of
  // threads.
  constexpr int64_t kFewestParts = 8;
  const int64_t fitting_parts = axis.length / (axis.inner > 1 ? 16 : Context::kGrain);
  if (axis.outer < kFewestParts && fitting_parts >= kFewestParts) {
    const int64_t parts =
        std::clamp<int64_t>(
            std::min(fitting_parts, axis.length * axis.inner / (4 * Context::kGrain)) / kFewestParts, 1, 8) *
        kFewestParts;
    const Scratch<T> partial(axis.outer * parts * axis.inner);
    context.parallel_for(axis.outer * parts, axis.length / parts * axis.inner,
                         [&](int64_t begin, int64_t end) {
                           for (int64_t part = begin; part < end; ++part) {
                             const int64_t first = part * axis.length / parts;
                             const int64_t length = (part + 1) * axis.length / parts - first;
                             for (int64_t column = 0; column < axis.inner; column += kColumns) {
                               reduce_converting(op, function, &partial[part * axis.inner + column],
                                                 rows_from(first * axis.inner + column), length,
                                                 std::min(kColumns, axis.inner - column));
                             }
                           }
                         });
    return reduce_typed(context, op, {axis.outer, parts, axis.inner}, out,
                        reinterpret_cast<std::byte*>(partial.data()), dtype_of<T>());
  }
  context.parallel_for(axis.outer * axis.inner, axis.length, [&](int64_t begin, int64_t end) {
    // With many short rows, the calls of the general case below would take most of the time.
    if (axis.inner == 1 && stored == dtype_of<T>()) {
      for (int64_t i = begin; i < end; ++i)
        out[i] = reduce_row(op, function, reinterpret_cast<const T*>(in) + i * axis.length, axis.length);
      return;
    }
    while (begin < end) {
      const int64_t column = begin % axis.inner;
      const int64_t count = std::min({kColumns, axis.inner - column, end - begin});
      reduce_converting(op, function, out + begin, rows_from((begin - column) * axis.length + column),
                        axis.length, count);
      begin += count;
    }
  });
}

// Returns the value that changes no sum, or no maximum.
template <class T>
T neutral_value(bool is_sum) {
  using Limits = std::numeric_limits<T>;
  if (is_sum) return T{0};
  return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
}

// Computes the `inner` values of one output.
template <class T>
void filter_row(PointwiseOp op, const Taps& taps, int64_t output, T* __restrict out, const T* in,
                int64_t inner) {
  const bool is_sum = op == PointwiseOp::add;
  std::fill_n(out, inner, neutral_value<T>(is_sum));
  for (int64_t tap = taps.first[output]; tap < taps.first[output + 1]; ++tap) {
    const T* x = in + taps.index[tap] * inner;
    if (is_sum) {
      const auto weight = static_cast<T>(taps.weight[tap]);
      for (int64_t j = 0; j < inner; ++j) out[j] += weight * x[j];
    } else {
      // A NaN on either side wins.
      for (int64_t j = 0; j < inner; ++j) out[j] = x[j] <= out[j] || out[j] != out[j] ? out[j] : x[j];
    }
  }
}

// Sums the taps of outputs [begin, end) along the innermost dimension, where each output is a single value.
template <class T>
void filter_line(const Taps& taps, int64_t begin, int64_t end, T* __restrict out, const T* in) {
  for (int64_t output = begin, tap = taps.first[begin]; output < end; ++output) {
    T sum = 0;
    for (; tap < taps.first[output + 1]; ++tap) sum += static_cast<T>(taps.weight[tap]) * in[taps.index[tap]];
    out[output] = sum;
  }
}

}  // namespace

void reduce(const Context& context, PointwiseOp op, DType compute, Axis axis, void* out, std::byte* in,
            DType stored) {
  const auto run = [&]<class T>(T) { reduce_typed(context, op, axis, static_cast<T*>(out), in, stored); };
  if (is_complex(compute) && pointwise_function(op, compute))
    run(std::complex<double>{});
  else
    with_real_type(compute, run);
}

int64_t count_flags(const uint8_t* flags, int64_t length) {
  constexpr int64_t kBlock = 128;  // The count of a block fits in a byte, so the loop vectorizes over bytes.
  int64_t total = 0;
  for (; length >= kBlock; length -= kBlock, flags += kBlock) {
    uint8_t count = 0;
    for (int64_t i = 0; i < kBlock; ++i) count += std::min<uint8_t>(flags[i], 1);
    total += count;
  }
  return total + length - std::count(flags, flags + length, 0);
}

void Taps::add(int64_t input, double factor) {
  // An expanded tensor can be so large that its taps fit in no memory. A tap takes 16 bytes, and the vectors
  // are about to double.
  if (index.size() == index.capacity())
    check_limit(Limit::allocation_bytes, std::ssize(index) * 32,
                "out of memory: the windows take more than {} bytes");
  index.push_back(input);
  weight.push_back(factor);
}

void filter(const Context& context, PointwiseOp op, DType compute, Axis axis, const Taps& taps, void* out,
            const void* in) {
  const int64_t outputs = taps.outputs();
  if (outputs == 0) return;
  const int64_t cost = axis.inner * ceil_div(static_cast<int64_t>(taps.index.size()), outputs);
  const auto run = [&]<class T>(T) {
    context.parallel_for(axis.outer * outputs, cost, [&](int64_t begin, int64_t end) {
      if (op == PointwiseOp::add && axis.inner == 1) {
        for (int64_t line = begin / outputs, first = line * outputs; first < end; ++line, first += outputs) {
          filter_line(taps, std::max(begin, first) - first, std::min(outputs, end - first),
                      static_cast<T*>(out) + first, static_cast<const T*>(in) + line * axis.length);
        }
        return;
      }
      const T* from = static_cast<const T*>(in) + begin / outputs * axis.length * axis.inner;
      for (int64_t row = begin, output = begin % outputs; row < end; ++row) {
        filter_row(op, taps, output, static_cast<T*>(out) + row * axis.inner, from, axis.inner);
        ++output;
        if (output < outputs) continue;
        output = 0;
        from += axis.length * axis.inner;
      }
    });
  };
  if (compute == DType::uint8)
    run(uint8_t{});
  else
    with_real_type(compute, run);
}

bool repays_filtering_pixels(const Taps& rows, const Taps& columns, int64_t channels) {
  if (rows.outputs() == 0 || columns.outputs() == 0 || channels < 8) return false;
  const auto mean_taps = [](const Taps& taps) { return ceil_div(std::ssize(taps.index), taps.outputs()); };
  return mean_taps(rows) * mean_taps(columns) <= 25;
}

void filter_pixels(const Context& context, PointwiseOp op, const ChannelsLastImage& image, const Taps& rows,
                   const Taps& columns) {
  const auto filter_row = op == PointwiseOp::add ? kernels().sum_taps : kernels().maximum_of_taps;
  const int64_t row_size = image.width * image.channels;
  const int64_t taps_in_row = std::ssize(columns.index) * ceil_div(std::ssize(rows.index), rows.outputs());
  context.parallel_for(image.batch * rows.outputs(), taps_in_row * image.channels / 2,
                       [&](int64_t begin, int64_t end) {
                         for (int64_t row = begin; row < end; ++row) {
                           const float* const in = image.in + row / rows.outputs() * image.height * row_size;
                           const int64_t first = rows.first[row % rows.outputs()];
                           const int64_t count = rows.first[row % rows.outputs() + 1] - first;
                           const Scratch<WeightedRow> inputs(count);
                           for (int64_t i = 0; i < count; ++i)
                             inputs[i] = {in + rows.index[first + i] * row_size, rows.weight[first + i]};
                           filter_row({.rows = std::span(inputs.data(), count),
                                       .channels = image.channels,
                                       .first_tap = columns.first.data(),
                                       .tap_pixels = columns.index.data(),
                                       .tap_weights = columns.weight.data(),
                                       .outputs = columns.outputs(),
                                       .out = image.out + row * columns.outputs() * image.out_stride,
                                       .out_stride = image.out_stride});
                         }
                       });
}

}  // namespace taper::detail::cpu
