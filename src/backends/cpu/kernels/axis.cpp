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

constexpr int64_t kColumns = 256;

// Folds `length` rows of `count` values by halves, so that rounding error grows with its logarithm.
template <class T>
void fold_rows(PointwiseFunction function, T* out, const T* in, int64_t length, int64_t stride,
               int64_t count) {
  if (length <= 64) {
    std::copy_n(in, count, out);
    return function(
        {out, {StridedOperand(out), StridedOperand(in + stride, stride)}, count, kUnit, length - 1, 0});
  }
  T rest[kColumns];
  fold_rows(function, out, in, length / 2, stride, count);
  fold_rows(function, rest, in + length / 2 * stride, length - length / 2, stride, count);
  function({out, {out, rest}, count});
}

template <class T>
T fold_row(PointwiseOp step, PointwiseFunction function, const T* in, int64_t length) {
  if constexpr (std::is_same_v<T, float>) {
    if (step != PointwiseOp::mul) return kernels().reduce(step, in, length);
  }
  if constexpr (std::is_same_v<T, double>) {
    if (step == PointwiseOp::add && length < 2 * kColumns) return kernels().sum_doubles(in, length);
  }
  T result{};
  if (length < 2 * kColumns) {
    fold_rows(function, &result, in, length, 1, 1);
    return result;
  }
  T partial[kColumns];
  fold_rows(function, partial, in, length / kColumns, kColumns, kColumns);
  function({partial, {partial, in + length / kColumns * kColumns}, length % kColumns});
  fold_rows(function, &result, partial, kColumns, 1, 1);
  return result;
}

// Folds `length` rows of `count` values of any type. The rows lie `in.stride` apart.
template <class T>
void fold(PointwiseOp step, PointwiseFunction function, T* out, const Run& in, int64_t length,
          int64_t count) {
  constexpr int64_t kMostConverted = 8192;
  const auto row = [&](int64_t i) { return in.data + i * in.stride * itemsize(in.dtype); };
  const auto fold_values = [&](const T* values, int64_t stride) {
    if (stride == 1)
      *out = fold_row(step, function, values, length);
    else
      fold_rows(function, out, values, length, stride, count);
  };
  if (in.dtype == dtype_of<T>()) return fold_values(reinterpret_cast<const T*>(in.data), in.stride);
  if (length * count <= kMostConverted) {
    const Scratch<T> block(length * count);
    const int64_t together = in.stride == count ? length : 1;
    for (int64_t i = 0; i < length; i += together) {
      convert({reinterpret_cast<std::byte*>(&block[i * count]), dtype_of<T>()}, {row(i), in.dtype},
              together * count);
    }
    return fold_values(block.data(), count);
  }
  const Scratch<T> rest(count);
  fold(step, function, out, in, length / 2, count);
  fold(step, function, rest.data(), {row(length / 2), in.dtype, in.stride}, length - length / 2, count);
  function({out, {out, rest.data()}, count});
}

template <class T>
void reduce_typed(const Context& context, PointwiseOp step, Axis axis, T* out, std::byte* in, DType stored) {
  const PointwiseFunction function = pointwise_function(step, dtype_of<T>());
  const auto rows_from = [&](int64_t first) {
    return Run{in + first * itemsize(stored), stored, axis.inner};
  };
  // A few tall matrices are cut across, which is how the threads that wrote them share them.
  constexpr int64_t kParts = 8;
  if (axis.outer < kParts && axis.length >= (axis.inner > 1 ? 16 : Context::kGrain) * kParts) {
    const Scratch<T> partial(axis.outer * kParts * axis.inner);
    context.parallel_for(
        axis.outer * kParts, axis.length / kParts * axis.inner, [&](int64_t begin, int64_t end) {
          for (int64_t part = begin; part < end; ++part) {
            const int64_t first = part * axis.length / kParts;
            const int64_t length = (part + 1) * axis.length / kParts - first;
            for (int64_t column = 0; column < axis.inner; column += kColumns) {
              fold(step, function, &partial[part * axis.inner + column],
                   rows_from(first * axis.inner + column), length, std::min(kColumns, axis.inner - column));
            }
          }
        });
    return reduce_typed(context, step, {axis.outer, kParts, axis.inner}, out,
                        reinterpret_cast<std::byte*>(partial.data()), dtype_of<T>());
  }
  context.parallel_for(axis.outer * axis.inner, axis.length, [&](int64_t begin, int64_t end) {
    // Many short rows would pay for the general way's calls.
    if (axis.inner == 1 && stored == dtype_of<T>()) {
      for (int64_t i = begin; i < end; ++i)
        out[i] = fold_row(step, function, reinterpret_cast<const T*>(in) + i * axis.length, axis.length);
      return;
    }
    while (begin < end) {
      const int64_t column = begin % axis.inner;
      const int64_t count = std::min({kColumns, axis.inner - column, end - begin});
      fold(step, function, out + begin, rows_from((begin - column) * axis.length + column), axis.length,
           count);
      begin += count;
    }
  });
}

template <class T>
void filter_row(PointwiseOp step, const Taps& taps, int64_t output, T* __restrict out, const T* in,
                int64_t inner) {
  using Limits = std::numeric_limits<T>;
  const bool is_sum = step == PointwiseOp::add;
  std::fill_n(out, inner, is_sum ? T{0} : Limits::has_infinity ? -Limits::infinity() : Limits::lowest());
  for (int64_t tap = taps.first[output]; tap < taps.first[output + 1]; ++tap) {
    const T* x = in + taps.index[tap] * inner;
    if (is_sum) {
      const auto weight = static_cast<T>(taps.weight[tap]);
      for (int64_t j = 0; j < inner; ++j) out[j] += weight * x[j];
    } else {
      for (int64_t j = 0; j < inner; ++j) out[j] = x[j] <= out[j] || out[j] != out[j] ? out[j] : x[j];
    }
  }
}

// Along the innermost dimension, where an output is one number.
template <class T>
void filter_line(const Taps& taps, int64_t begin, int64_t end, T* __restrict out, const T* in) {
  for (int64_t output = begin, tap = taps.first[begin]; output < end; ++output) {
    T sum = 0;
    for (; tap < taps.first[output + 1]; ++tap) sum += static_cast<T>(taps.weight[tap]) * in[taps.index[tap]];
    out[output] = sum;
  }
}

}  // namespace

void reduce(const Context& context, PointwiseOp step, DType compute, Axis axis, void* out, std::byte* in,
            DType stored) {
  const auto run = [&]<class T>(T) { reduce_typed(context, step, axis, static_cast<T*>(out), in, stored); };
  is_complex(compute) && pointwise_function(step, compute) ? run(std::complex<double>{})
                                                           : with_real_type(compute, run);
}

int64_t count_flags(const uint8_t* flags, int64_t length) {
  constexpr int64_t kBlock = 128;  // A byte holds its count.
  int64_t total = 0;
  for (; length >= kBlock; length -= kBlock, flags += kBlock) {
    uint8_t count = 0;
    for (int64_t i = 0; i < kBlock; ++i) count += std::min<uint8_t>(flags[i], 1);
    total += count;
  }
  return total + length - std::count(flags, flags + length, 0);
}

// An expanded image can ask for more than any memory holds.
void Taps::add(int64_t input, double by) {
  if (index.size() == index.capacity())
    check_limit(Limit::allocation_bytes, std::ssize(index) * 32,
                "out of memory: the windows take more than {} bytes");
  index.push_back(input);
  weight.push_back(by);
}

void filter(const Context& context, PointwiseOp step, DType compute, Axis axis, const Taps& taps, void* out,
            const void* in) {
  const int64_t outputs = taps.outputs();
  if (outputs == 0) return;
  const int64_t cost = axis.inner * ceil_div(static_cast<int64_t>(taps.index.size()), outputs);
  const auto run = [&]<class T>(T) {
    context.parallel_for(axis.outer * outputs, cost, [&](int64_t begin, int64_t end) {
      if (step == PointwiseOp::add && axis.inner == 1) {
        for (int64_t line = begin / outputs, first = line * outputs; first < end; ++line, first += outputs) {
          filter_line(taps, std::max(begin, first) - first, std::min(outputs, end - first),
                      static_cast<T*>(out) + first, static_cast<const T*>(in) + line * axis.length);
        }
        return;
      }
      const T* from = static_cast<const T*>(in) + begin / outputs * axis.length * axis.inner;
      for (int64_t row = begin, output = begin % outputs; row < end; ++row) {
        filter_row(step, taps, output, static_cast<T*>(out) + row * axis.inner, from, axis.inner);
        if (++output < outputs) continue;
        output = 0;
        from += axis.length * axis.inner;
      }
    });
  };
  compute == DType::uint8 ? run(uint8_t{}) : with_real_type(compute, run);
}

}  // namespace taper::detail::cpu
