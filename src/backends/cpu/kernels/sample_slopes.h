// Implicit reparameterization gradients: how a sample x moves with a parameter while its quantile stays
// fixed. That slope is -(d cdf / d parameter) / pdf(x). `tolerance` is the relative error at which a series
// stops.
#pragma once

namespace taper::detail::cpu {

// The slope of a sample of Gamma(shape, 1) with respect to the shape.
double gamma_sample_slope(double shape, double x, double tolerance);
// The slope of a sample of Beta(a, b) with respect to `a`, divided by 1 - x.
double beta_sample_slope(double a, double b, double x, double tolerance);

}  // namespace taper::detail::cpu
