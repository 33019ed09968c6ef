#include "backends/cpu/kernels/channels.h"

#include <algorithm>
#include <cmath>

#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

// Rows are cut into this many parts for the threads, however many threads there are.
constexpr int64_t kParts = 8;
// How many values of a channel are summed in float32, before that sum goes into a double.
constexpr int64_t kRun = 128;

// Calls finish(channel, total, product) with each channel's sums of a and of a * (b - center).
//
// With a null `center`, `b` must be `a`. The sums are then of the distances from the channel's first value,
// and of their squares. Each run of values is centered on its own first value, so that little cancels, and
// its sums are moved to the channel's center in double.
void sum_centered(const Context& context, Axis axis, const float* a, const float* b, const float* center,
                  FunctionRef<void(int64_t, double, double)> finish) {
  const auto [outer, channels, inner] = axis;
  const int64_t parts = inner > 1 ? 1 : std::clamp<int64_t>(outer / 16, 1, kParts);
  const Scratch<double> sums(2 * parts * channels);
  std::fill_n(sums.data(), 2 * parts * channels, 0.0);
  // Adds the sums of a run of `count` values, which were centered on `shift`.
  const auto add = [&](double* to, int64_t c, int64_t count, double total, double product, float shift) {
    const double moved = center ? 0 : static_cast<double>(shift) - a[c * inner];
    to[c] += total + moved * static_cast<double>(count);
    to[channels + c] += product + moved * (2 * total + moved * static_cast<double>(count));
  };
  // With the channels innermost, a vector holds several channels.
  const auto sum_channels_last = [&](int64_t begin, int64_t end) {
    const Scratch<float> run(2 * channels);
    for (int64_t part = begin; part < end; ++part) {
      const int64_t end_row = outer * (part + 1) / parts;
      for (int64_t row = outer * part / parts; row < end_row; row += kRun) {
        const int64_t count = std::min(kRun, end_row - row);
        const float* first = a + row * channels;
        std::fill_n(run.data(), 2 * channels, 0.0F);
        kernels().sum_columns({.rows = count,
                               .columns = channels,
                               .a = first,
                               .lda = channels,
                               .b = b + row * channels,
                               .ldb = channels,
                               .center_a = center ? nullptr : first,
                               .center_b = center ? center : first,
                               .total = run.data(),
                               .product = run.data() + channels});
        for (int64_t c = 0; c < channels; ++c)
          add(sums.data() + 2 * part * channels, c, count, run[c], run[channels + c], first[c]);
      }
    }
  };
  // Otherwise a vector holds values of one channel, and each lane sums only a share of a run.
  const auto sum_channels_first = [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) {
      for (int64_t n = 0; n < outer; ++n) {
        for (int64_t i = 0; i < inner; i += 4 * kRun) {
          const int64_t start = (n * channels + c) * inner + i;
          const int64_t count = std::min(4 * kRun, inner - i);
          const auto [total, product] = kernels().sum_products(a + start, center ? 0 : a[start], b + start,
                                                               center ? center[c] : a[start], count);
          add(sums.data(), c, count, total, product, a[start]);
        }
      }
    }
  };
  if (inner > 1)
    context.parallel_for(channels, outer * inner, sum_channels_first);
  else
    context.parallel_for(parts, outer / parts * channels, sum_channels_last);
  for (int64_t i = 2 * channels; i < 2 * parts * channels; i += 2 * channels) {
    for (int64_t j = 0; j < 2 * channels; ++j) sums[j] += sums[i + j];
  }
  for (int64_t c = 0; c < channels; ++c) finish(c, sums[c], sums[channels + c]);
}

}  // namespace

void channel_moments(const Context& context, Axis axis, const float* in, float* variance, float* mean) {
  const double inverse_count = 1 / static_cast<double>(axis.outer * axis.inner);
  sum_centered(context, axis, in, in, nullptr, [&](int64_t c, double total, double squares) {
    variance[c] =
        static_cast<float>(std::max((squares - total * total * inverse_count) * inverse_count, 0.0));
    mean[c] = static_cast<float>(in[c * axis.inner] + total * inverse_count);
    if (std::isfinite(mean[c])) return;
    // Centering on an infinity turns it into NaN, so a mean that is not finite comes from a plain sum.
    float plain = 0;
    for (int64_t i = 0; i < axis.outer * axis.inner; ++i)
      plain += in[(i / axis.inner * axis.length + c) * axis.inner + i % axis.inner];
    mean[c] = plain;
  });
}

void channel_sums(const Context& context, Axis axis, const float* a, const float* b, const float* center,
                  float* total, float* product) {
  sum_centered(context, axis, a, b, center, [&](int64_t c, double first, double second) {
    total[c] = static_cast<float>(first);
    product[c] = static_cast<float>(second);
  });
}

void sum_in_parts(const Context& context, int64_t rows, int64_t cost, int64_t width, float* out,
                  FunctionRef<void(int64_t, int64_t, float*)> add) {
  // Many rows get more parts, which keeps each float32 sum short and so accurate.
  const int64_t parts = std::min(rows, std::clamp<int64_t>(rows / (4 * kRun), 1, 8) * kParts);
  const Scratch<float> partial(parts * width);
  context.parallel_for(parts, rows / parts * cost, [&](int64_t begin, int64_t end) {
    std::fill_n(partial.data() + begin * width, (end - begin) * width, 0.0F);
    for (int64_t part = begin; part < end; ++part)
      add(rows * part / parts, rows * (part + 1) / parts, partial.data() + part * width);
  });
  reduce(context, PointwiseOp::add, DType::float32, {1, parts, width}, out,
         reinterpret_cast<std::byte*>(partial.data()), DType::float32);
}

void normalize_backward(const Context& context, const NormGradient& rows) {
  const int64_t count = rows.count;
  const Scratch<float> sums(2 * count);
  const auto add_rows = [&](int64_t begin, int64_t end, float* to) {
    kernels().normalize_backward({.rows = end - begin,
                                  .count = count,
                                  .grad = rows.grad + begin * count,
                                  .in = rows.in + begin * count,
                                  .mean = rows.mean ? rows.mean + begin : nullptr,
                                  .rstd = rows.rstd + begin,
                                  .weight = rows.weight,
                                  .out = rows.out + begin * count,
                                  .weight_sums = to,
                                  .bias_sums = to + count});
  };
  sum_in_parts(context, rows.rows, 4 * count, 2 * count, sums.data(), add_rows);
  std::copy_n(sums.data(), count, rows.weight_sums);
  std::copy_n(sums.data() + count, count, rows.bias_sums);
}

void route_to_maxima(const Context& context, const Shape& shape, const std::vector<Taps>& taps, float* out,
                     const float* image, const float* grad) {
  const int64_t channels = shape[1];
  const int64_t plane = shape[2] * shape[3];
  const int64_t windows = taps[0].outputs() * taps[1].outputs();
  // Windows overlap, so the threads share out the channels instead. The unit of work is one cache line of
  // channels in one image.
  const int64_t lines = ceil_div(channels, kSplat);
  context.parallel_for(shape[0] * lines, 4 * plane * kSplat, [&](int64_t begin, int64_t end) {
    std::vector<int64_t> offsets;
    int64_t taken_lines = 0;
    for (int64_t unit = begin; unit < end; unit += taken_lines) {
      taken_lines = std::min(end - unit, lines - unit % lines);
      const int64_t first = unit % lines * kSplat;
      const int64_t count = std::min(taken_lines * kSplat, channels - first);
      const int64_t start = unit / lines * plane * channels + first;
      for (int64_t i = 0; i < plane; ++i) std::fill_n(out + start + i * channels, count, 0.0F);
      const float* next = grad + unit / lines * windows * channels + first;
      for (int64_t y = 0; y < taps[0].outputs(); ++y) {
        for (int64_t x = 0; x < taps[1].outputs(); ++x, next += channels) {
          offsets.clear();
          for (int64_t i = taps[0].first[y]; i < taps[0].first[y + 1]; ++i) {
            for (int64_t j = taps[1].first[x]; j < taps[1].first[x + 1]; ++j)
              offsets.push_back((taps[0].index[i] * shape[3] + taps[1].index[j]) * channels);
          }
          if (!offsets.empty()) kernels().add_at_maximum(out + start, image + start, offsets, next, count);
        }
      }
    }
  });
}

}  // namespace taper::detail::cpu
