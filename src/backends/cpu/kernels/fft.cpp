#include "backends/cpu/kernels/fft.h"

#include <bit>
#include <numbers>

namespace taper::detail::cpu {
namespace {

bool has_only_small_factors(int64_t length) {
  for (int64_t factor = 2; factor < 32; ++factor) {
    while (length % factor == 0) length /= factor;
  }
  return length == 1;
}

size_t padded_length(int64_t length) { return std::bit_ceil(2 * static_cast<size_t>(length) - 1); }

}  // namespace

// Bluestein's algorithm writes the transform as a convolution with the chirp exp(i * pi * k^2 / length). The
// convolution can be padded to a power of 2, whose transforms are fast.
Fft::Fft(int64_t length, bool inverse)
    : plan_(has_only_small_factors(length) ? length : padded_length(length), inverse) {
  if (has_only_small_factors(length)) return;
  const size_t size = padded_length(length);
  filter_.resize(size);
  padded_.resize(size);
  spectrum_.resize(size);
  const double sign = inverse ? 1 : -1;
  int64_t square = 0;  // k^2 modulo the chirp's period, which keeps the angle small and exact.
  for (int64_t k = 0; k < length; ++k) {
    chirp_.push_back(
        std::polar(1.0, sign * std::numbers::pi * static_cast<double>(square) / static_cast<double>(length)));
    square = (square + 2 * k + 1) % (2 * length);
    padded_[k] = std::conj(chirp_[k]) / static_cast<double>(size);
    padded_[(size - k) % size] = padded_[k];
  }
  plan_.transform(padded_.data(), filter_.data());
}

void Fft::transform(const Complex* in, Complex* out) {
  if (chirp_.empty()) return plan_.transform(in, out);
  const size_t size = padded_.size();
  for (size_t k = 0; k < size; ++k) padded_[k] = k < chirp_.size() ? in[k] * chirp_[k] : 0;
  plan_.transform(padded_.data(), spectrum_.data());
  for (size_t k = 0; k < size; ++k) spectrum_[k] *= filter_[k];
  // The same transform again, read backwards, is its inverse.
  plan_.transform(spectrum_.data(), padded_.data());
  for (size_t k = 0; k < chirp_.size(); ++k) out[k] = padded_[(size - k) % size] * chirp_[k];
}

}  // namespace taper::detail::cpu
