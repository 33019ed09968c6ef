// The discrete Fourier transform of one length, unscaled, on KISS FFT.
#pragma once

#include <kissfft/kissfft.hh>
#include <vector>

#include "base/numbers.h"

namespace taper::detail::cpu {

// It holds scratch memory, so each thread needs its own.
class Fft {
 public:
  Fft(int64_t length, bool inverse);
  void transform(const Complex* in, Complex* out);

 private:
  kissfft<double> plan_;
  // Only for a length with a large prime factor, which KISS FFT would take quadratic time over.
  std::vector<Complex> chirp_, filter_, padded_, spectrum_;
};

}  // namespace taper::detail::cpu
