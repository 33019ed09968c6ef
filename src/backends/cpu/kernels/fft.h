// The discrete Fourier transform of one length, built on KISS FFT. Neither direction scales its result.
#pragma once

#include <kissfft/kissfft.hh>
#include <vector>

#include "base/numbers.h"

namespace taper::detail::cpu {

// An Fft holds scratch memory, so each thread needs its own.
class Fft {
 public:
  Fft(int64_t length, bool inverse);
  void transform(const Complex* in, Complex* out);

 private:
  kissfft<double> plan_;
  // KISS FFT takes quadratic time on a length with a large prime factor. Only such a length fills these, for
  // Bluestein's algorithm.
  std::vector<Complex> chirp_;
  std::vector<Complex> filter_;  // The transform of the chirp's conjugate.
  std::vector<Complex> padded_;
  std::vector<Complex> spectrum_;
};

}  // namespace taper::detail::cpu
