// Window functions, and the short-time Fourier transform and its inverse.
#include <numbers>

#include "ops/support/define.h"

namespace taper::detail {
namespace {

constexpr double kPi = std::numbers::pi;

// Samples curve(x) for x from -1 to 1, in float64. A periodic window leaves out the point at 1.
template <class Args, class Curve>
Tensor make_window(const Args& a, Curve curve) {
  const DType dtype = a.dtype.value_or(DType::float32);
  check(is_floating_point(dtype), "expected a floating-point dtype, not {}", dtype);
  if (a.window_length <= 1) return ones({a.window_length}, dtype, a.layout, a.device);
  const int64_t intervals = a.window_length - (a.periodic ? 0 : 1);
  const Tensor x = arange(a.window_length, DType::float64, a.layout, a.device) * 2 / intervals - 1;
  return curve(x).to(dtype);
}

// The window of stft or istft, centered in n_fft samples. The default is a window of ones.
template <class Args>
Tensor padded_window(const Args& a, DType dtype) {
  const int64_t length = a.win_length.value_or(a.n_fft);
  check(length > 0 && length <= a.n_fft && (!a.window.defined() || a.window.shape() == Shape{length}),
        "the window must have {} elements, and at most n_fft", length);
  const int64_t left = (a.n_fft - length) / 2;
  return constant_pad_nd(a.window.defined() ? a.window : a.self.new_ones({length}, dtype),
                         {left, a.n_fft - length - left});
}

}  // namespace

TAPER_OP(hann_window,
         "aten::hann_window(int window_length, *, ScalarType? dtype=None, Layout? layout=None, Device? "
         "device=None, bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return hann_window(a.window_length, true, a.dtype, a.layout, a.device); }};
TAPER_OP(hann_window_periodic,
         "aten::hann_window.periodic(int window_length, bool periodic, *, ScalarType? dtype=None, Layout? "
         "layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return hamming_window(a.window_length, a.periodic, 0.5, 0.5, a.dtype, a.layout, a.device);
      },
};
TAPER_OP(hamming_window,
         "aten::hamming_window(int window_length, *, ScalarType? dtype=None, Layout? layout=None, Device? "
         "device=None, bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return hamming_window(a.window_length, true, a.dtype, a.layout, a.device); }};
TAPER_OP(hamming_window_periodic,
         "aten::hamming_window.periodic(int window_length, bool periodic, *, ScalarType? dtype=None, "
         "Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return hamming_window(a.window_length, a.periodic, 0.54, a.dtype, a.layout, a.device);
      },
};
TAPER_OP(hamming_window_periodic_alpha,
         "aten::hamming_window.periodic_alpha(int window_length, bool periodic, float alpha, *, "
         "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> "
         "Tensor"){
  .ref =
      [](const Args& a) {
        return hamming_window(a.window_length, a.periodic, a.alpha, 0.46, a.dtype, a.layout, a.device);
      },
};
TAPER_OP(hamming_window_periodic_alpha_beta,
         "aten::hamming_window.periodic_alpha_beta(int window_length, bool periodic, float alpha, float "
         "beta, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? "
         "pin_memory=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return make_window(a, [&](const Tensor& x) { return cos(x * kPi) * a.beta + a.alpha; });
      },
};
TAPER_OP(blackman_window,
         "aten::blackman_window(int window_length, *, ScalarType? dtype=None, Layout? layout=None, Device? "
         "device=None, bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return blackman_window(a.window_length, true, a.dtype, a.layout, a.device); }};
TAPER_OP(blackman_window_periodic,
         "aten::blackman_window.periodic(int window_length, bool periodic, *, ScalarType? dtype=None, "
         "Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return make_window(
            a, [](const Tensor& x) { return cos(x * kPi) * 0.5 + cos(x * (2 * kPi)) * 0.08 + 0.42; });
      },
};
TAPER_OP(bartlett_window,
         "aten::bartlett_window(int window_length, *, ScalarType? dtype=None, Layout? layout=None, Device? "
         "device=None, bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return bartlett_window(a.window_length, true, a.dtype, a.layout, a.device); }};
TAPER_OP(bartlett_window_periodic,
         "aten::bartlett_window.periodic(int window_length, bool periodic, *, ScalarType? dtype=None, "
         "Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return make_window(a, [](const Tensor& x) { return 1 - abs(x); }); }};
TAPER_OP(kaiser_window,
         "aten::kaiser_window(int window_length, *, ScalarType? dtype=None, Layout? layout=None, Device? "
         "device=None, bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return kaiser_window(a.window_length, true, a.dtype, a.layout, a.device); }};
TAPER_OP(kaiser_window_periodic,
         "aten::kaiser_window.periodic(int window_length, bool periodic, *, ScalarType? dtype=None, "
         "Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return kaiser_window(a.window_length, a.periodic, 12.0, a.dtype, a.layout, a.device);
      },
};
TAPER_OP(kaiser_window_beta,
         "aten::kaiser_window.beta(int window_length, bool periodic, float beta, *, ScalarType? "
         "dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return make_window(a, [&](const Tensor& x) {
          return i0(sqrt(1 - square(x)) * a.beta) / i0(x.new_full({}, a.beta));
        });
      },
};
TAPER_OP(stft,
         "aten::stft(Tensor self, int n_fft, int? hop_length=None, int? win_length=None, Tensor? "
         "window=None, bool normalized=False, bool? onesided=None, bool? return_complex=None, bool? "
         "align_to_window=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check_rank(a.self, 1, 2);
        check_floating_or_complex(a.self);
        const Tensor window = padded_window(a, a.self.dtype());
        const int64_t left = (a.n_fft - a.win_length.value_or(a.n_fft)) / 2;
        const Tensor signal =
            a.align_to_window.value_or(false) ? constant_pad_nd(a.self, {left, left}) : a.self;
        const Tensor frames = signal.unfold(-1, a.n_fft, a.hop_length.value_or(a.n_fft / 4)) * window;
        const int64_t normalization = a.normalized ? 1 : 0;
        const bool is_real = !is_complex(frames.dtype());
        check(is_real ? a.return_complex.has_value() : !a.onesided.value_or(false),
              "real input needs return_complex, and complex input cannot be one-sided");
        const Tensor spectrum = (is_real ? _fft_r2c(frames, {-1}, normalization, a.onesided.value_or(true))
                                         : _fft_c2c(frames, {-1}, normalization, true))
                                    .mT();
        return a.return_complex.value_or(true) ? spectrum : view_as_real(spectrum);
      },
};

TAPER_OP(stft_center,
         "aten::stft.center(Tensor self, int n_fft, int? hop_length=None, int? win_length=None, Tensor? "
         "window=None, bool center=True, str pad_mode=\"reflect\", bool normalized=False, bool? "
         "onesided=None, bool? return_complex=None, bool? align_to_window=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check_rank(a.self, 1, 2);
        const Tensor signal =
            a.center ? pad(a.self.unsqueeze(-2), SizeList::filled(2, a.n_fft / 2), a.pad_mode).squeeze(-2)
                     : a.self;
        return stft(signal, a.n_fft, a.hop_length, a.win_length, a.window, a.normalized, a.onesided,
                    a.return_complex, a.align_to_window);
      },
};

TAPER_OP(istft,
         "aten::istft(Tensor self, int n_fft, int? hop_length=None, int? win_length=None, Tensor? "
         "window=None, bool center=True, bool normalized=False, bool? onesided=None, int? length=None, bool "
         "return_complex=False) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        check_rank(a.self, 2, 3);
        check(is_complex(a.self.dtype()), "expected a complex tensor, not {}", a.self.dtype());
        const bool onesided = a.onesided.value_or(a.self.size(-2) != a.n_fft);
        const int64_t hop = a.hop_length.value_or(a.n_fft / 4);
        check(a.self.size(-2) == (onesided ? a.n_fft / 2 + 1 : a.n_fft) && a.self.numel() > 0 &&
                  !(onesided && a.return_complex),
              "shape {} is no {} transform of {} points", a.self.shape(),
              onesided ? "one-sided, real" : "two-sided", a.n_fft);
        check(hop > 0 && hop <= a.win_length.value_or(a.n_fft),
              "the hop must be from 1 to the window's length, not {}", hop);
        const Tensor window = padded_window(a, real_type(a.self.dtype()));
        const int64_t normalization = a.normalized ? 1 : 2;
        const Tensor frames = a.return_complex ? _fft_c2c(a.self.mT(), {-1}, normalization, false)
                                               : _fft_c2r(a.self.mT(), {-1}, normalization, a.n_fft);
        const Size count = size_of(a.self, -1);
        const Size full_length = (count - 1) * hop + a.n_fft;
        const int64_t start = a.center ? a.n_fft / 2 : 0;
        const Size end = a.length ? Size(start + *a.length) : full_length - start;
        // Summing overlapping frames into a signal is exactly the gradient of unfold.
        const auto overlap_add = [&](const Tensor& t) {
          return unfold_backward(t, sizes_of(t).slice(0, t.dim() - 2) + SizeList{full_length}, -1, a.n_fft,
                                 hop)
              .slice(-1, start, end);
        };
        // The window was applied twice, in stft and here, so divide by the sum of its squares.
        const Tensor envelope = overlap_add(square(window).expand({count, -1}));
        _assert_async(all(abs(envelope) > 1e-11),
                      "the windows leave gaps, so the signal cannot be recovered");
        return constant_pad_nd(overlap_add(frames * window) / envelope, {0, max_size(end - full_length, 0)});
      },
};

}  // namespace taper::detail
