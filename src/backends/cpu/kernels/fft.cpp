#include "backends/cpu/kernels/fft.h"

#include <numbers>

namespace taper::detail::cpu {
namespace {

bool is_smooth(int64_t length) {
  for (int64_t factor = 2; factor < 32; ++factor) {
    while (length % factor == 0) length /= factor;
  }
  return length == 1;
}

size_t padded_length(int64_t length) { return std::bit_ceil(2 * static_cast<size_t>(length) - 1); }

}  // namespace

// Bluestein's way: the transform is a convolution with a chirp, which a power of 2 can hold.
Fft::Fft(int64_t length, bool inverse) : plan_(is_smooth(length) ? length : padded_length(length), inverse) {
  if (is_smooth(length)) return;
  const size_t size = padded_length(length);
  filter_ = padded_ = spectrum_ = std::vector<Complex>(size);
  for (int64_t k = 0, square = 0; k < length; square = (square + 2 * k++ + 1) % (2 * length)) {
    chirp_.push_back(std::polar(1.0, (inverse ? 1 : -1) * std::numbers::pi * static_cast<double>(square) /
                                         static_cast<double>(length)));
    padded_[k] = padded_[(size - k) % size] = std::conj(chirp_[k]) / static_cast<double>(size);
  }
  plan_.transform(padded_.data(), filter_.data());
}

void Fft::transform(const Complex* in, Complex* out) {
  if (chirp_.empty()) return plan_.transform(in, out);
  const size_t size = padded_.size();
  for (size_t k = 0; k < size; ++k) padded_[k] = k < chirp_.size() ? in[k] * chirp_[k] : 0;
  plan_.transform(padded_.data(), spectrum_.data());
  for (size_t k = 0; k < size; ++k) spectrum_[k] *= filter_[k];
  plan_.transform(spectrum_.data(),
                  padded_.data());  // The same transform again is its inverse, read backwards.
  for (size_t k = 0; k < chirp_.size(); ++k) out[k] = padded_[(size - k) % size] * chirp_[k];
}

}  // namespace taper::detail::cpu
