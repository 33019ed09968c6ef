// Special functions of single numbers, with PyTorch's values at poles and outside their domains.
#pragma once

#include <cstdint>

namespace taper::detail {

// The constant p of PointwiseOp::special and PointwiseOp::special_of_two.
enum class Special : uint8_t {
  // Functions of one number.
  exponent,  // This and the mantissa are the two results of frexp.
  mantissa,
  lgamma,
  erfinv,
  erfcx,
  ndtri,
  airy_ai,
  j0,
  j1,
  y0,
  y1,
  i0,
  i1,
  i0e,
  i1e,
  k0,
  k1,
  k0e,
  k1e,
  // Functions of two numbers.
  hypot,
  polygamma,  // Takes the number, and then the order.
  zeta,
  igamma,
  igammac,
  beta,
  // Orthogonal polynomials, which take a number and a degree.
  chebyshev_t,
  chebyshev_u,
  chebyshev_v,
  chebyshev_w,
  hermite_h,
  hermite_he,
  laguerre,
  legendre,
};

namespace cpu {

double special(Special function, double x);
double special(Special function, double a, double b);

}  // namespace cpu
}  // namespace taper::detail
