// Special functions of single numbers, with PyTorch's values at poles and outside their domains.
#pragma once

#include <cstdint>

namespace taper::detail {

enum class Special : uint8_t {
  // Of one number.
  exponent,  // As frexp gives it.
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
  // Of two.
  hypot,
  polygamma,  // The number, and then the order.
  zeta,
  igamma,
  igammac,
  beta,
  // Of a number and a degree.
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
