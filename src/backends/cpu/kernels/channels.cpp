#include "backends/cpu/kernels/channels.h"

#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

constexpr int64_t kParts = 8;
// How many values of a channel are summed in float32, before that sum goes into a double.
constexpr int64_t kRun = 128;

// Gives `finish` each channel's sums of a and of a * (b - center). With no center, b is a, and the sums are
// of its distances from the channel's first value and of their squares. Each run is then centered on its own
// first value, so that little cancels.
void sum_centered(const Context& context, Axis axis, const float* a, const float* b, const float* center,
                  FunctionRef<void(int64_t, double, double)> finish) {
  const auto [outer, channels, inner] = axis;
  const int64_t parts = inner > 1 ? 1 : std::clamp<int64_t>(outer / 16, 1, kParts);
  const Scratch<double> sums(2 * parts * channels);
  std::fill_n(sums.data(), 2 * parts * channels, 0.0);
  const auto add = [&](double* to, int64_t c, int64_t count, double total, double product, float shift) {
    const double moved = center ? 0 : static_cast<double>(shift) - a[c * inner];
    to[c] += total + moved * static_cast<double>(count);
    to[channels + c] += product + moved * (2 * total + moved * static_cast<double>(count));
  };
  const auto by_columns = [&](int64_t begin, int64_t end) {
    const Scratch<float> run(2 * channels);
    for (int64_t part = begin; part < end; ++part) {
      for (int64_t row = outer * part / parts, last = outer * (part + 1) / parts; row < last; row += kRun) {
        const int64_t count = std::min(kRun, last - row);
        const float* first = a + row * channels;
        std::fill_n(run.data(), 2 * channels, 0.0F);
        kernels().sum_columns({count, channels, first, channels, b + row * channels, channels,
                               center ? nullptr : first, center ? center : first, run.data(),
                               run.data() + channels});
        for (int64_t c = 0; c < channels; ++c)
          add(sums.data() + 2 * part * channels, c, count, run[c], run[channels + c], first[c]);
      }
    }
  };
  const auto by_rows = [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) {
      for (int64_t n = 0; n < outer; ++n) {
        for (int64_t i = 0; i < inner; i += 4 * kRun) {
          const int64_t at = (n * channels + c) * inner + i;
          const int64_t count = std::min(4 * kRun, inner - i);
          const auto [total, product] =
              kernels().sum_products(a + at, center ? 0 : a[at], b + at, center ? center[c] : a[at], count);
          add(sums.data(), c, count, total, product, a[at]);
        }
      }
    }
  };
  inner > 1 ? context.parallel_for(channels, outer * inner, by_rows)
            : context.parallel_for(parts, outer / parts * channels, by_columns);
  for (int64_t i = 2 * channels; i < 2 * parts * channels; i += 2 * channels) {
    for (int64_t j = 0; j < 2 * channels; ++j) sums[j] += sums[i + j];
  }
  for (int64_t c = 0; c < channels; ++c) finish(c, sums[c], sums[channels + c]);
}

}  // namespace

void channel_moments(const Context& context, Axis axis, const float* in, float* variance, float* mean) {
  const double share = 1 / static_cast<double>(axis.outer * axis.inner);
  sum_centered(context, axis, in, in, nullptr, [&](int64_t c, double total, double squares) {
    variance[c] = static_cast<float>(std::max((squares - total * total * share) * share, 0.0));
    mean[c] = static_cast<float>(in[c * axis.inner] + total * share);
    if (std::isfinite(mean[c])) return;
    float plain = 0;  // Centering on an infinity would turn it into NaN.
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
  // More parts also keep each sum short, and so accurate.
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
  sum_in_parts(
      context, rows.rows, 4 * count, 2 * count, sums.data(), [&](int64_t first, int64_t last, float* to) {
        kernels().normalize_backward({last - first, count, rows.grad + first * count, rows.in + first * count,
                                      rows.mean ? rows.mean + first : nullptr, rows.rstd + first, rows.weight,
                                      rows.out + first * count, to, to + count});
      });
  std::copy_n(sums.data(), count, rows.weight_sums);
  std::copy_n(sums.data() + count, count, rows.bias_sums);
}

void route_to_maxima(const Context& context, const Shape& shape, const std::vector<Taps>& taps, float* out,
                     const float* image, const float* grad) {
  const int64_t channels = shape[1];
  const int64_t plane = shape[2] * shape[3];
  const int64_t windows = taps[0].outputs() * taps[1].outputs();
  // Windows overlap, so threads share out the channels, by cache lines.
  const int64_t lines = ceil_div(channels, kSplat);
  context.parallel_for(shape[0] * lines, 4 * plane * kSplat, [&](int64_t begin, int64_t end) {
    std::vector<int64_t> offsets;
    for (int64_t unit = begin, taken = 0; unit < end; unit += taken) {
      taken = std::min(end - unit, lines - unit % lines);
      const int64_t first = unit % lines * kSplat;
      const int64_t count = std::min(taken * kSplat, channels - first);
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
