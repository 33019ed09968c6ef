// Differences, numerical derivatives and integrals of sampled functions.
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// The area of each trapezoid under `y`. `x` holds the samples' coordinates, or is the constant spacing.
Tensor trapezoid_areas(const Tensor& y, const Tensor& x, int64_t dim) {
  check(y.dtype() != DType::bool_ && x.dtype() != DType::bool_, "bool tensors are not supported");
  dim = wrap_dim(dim, y.dim());
  const Tensor heights = y.slice(dim, 0, -1) + y.slice(dim, 1);
  if (is_wrapped(x)) return heights * x / 2;
  check(x.dim() != 1 || x.size(0) == y.size(dim), "there are {} coordinates for {} values", x.numel(),
        y.size(dim));
  Tensor coordinates = x.dim() == 1 ? broadcast_along(x, dim, y.dim()) : x;
  while (coordinates.dim() < y.dim()) coordinates = coordinates.unsqueeze(0);
  return heights * diff(coordinates, 1, dim) / 2;
}

// One result of torch.gradient: the slope, at each point, of the parabola through it and its two neighbors.
// `spacing` holds the points' coordinates, or is the constant distance between them.
Tensor finite_difference(const Tensor& y, const Tensor& spacing, int64_t dim, int64_t edge_order) {
  check(y.size(dim) > edge_order && (is_wrapped(spacing) || spacing.shape() == Shape{y.size(dim)}),
        "dimension {} of shape {} needs more than {} points, and a coordinate for each", dim, y.shape(),
        edge_order);
  const bool is_uniform = is_wrapped(spacing);
  const Tensor gaps = is_uniform ? spacing : broadcast_along(diff(spacing), dim, y.dim());
  // Slices along `dim`, counting from the last dimension because `gaps` may have fewer dimensions than `y`.
  const auto part = [&](const Tensor& t, int64_t start, std::optional<Size> end) {
    return is_wrapped(t) ? t : t.slice(dim - y.dim(), start, end);
  };
  // Newton's divided differences of first and second order.
  const Tensor first = diff(y, 1, dim) / gaps;
  const Tensor span = is_uniform ? wrap(scalar_op(Arithmetic::mul, spacing.item(), 2))
                                 : part(gaps, 0, -1) + part(gaps, 1, kNone);
  const Tensor second = diff(first, 1, dim) / span;
  // An end point takes the slope of the nearest line segment, or of the nearest parabola.
  const auto edge = [&](int64_t start, std::optional<Size> end, int sign) {
    if (edge_order == 1) return part(first, start, end);
    return add(part(first, start, end), part(second, start, end) * part(gaps, start, end), sign);
  };
  const Tensor interior = part(first, 0, -1) + second * part(gaps, 0, -1);
  return cat({edge(0, 1, -1), interior, edge(-1, kNone, 1)}, dim);
}

// The body of every overload of torch.gradient. With `is_shared`, one spacing serves all the dimensions.
template <class Args>
TensorList gradient_along_dims(const Args& a, const Shape& dims, const TensorList& spacings, bool is_shared) {
  check(a.edge_order == 1 || a.edge_order == 2, "edge_order must be 1 or 2, not {}", a.edge_order);
  check(a.self.dtype() != DType::uint8 && a.self.dtype() != DType::bool_, "{} tensors are not supported",
        a.self.dtype());
  check(is_shared || std::ssize(spacings) == dims.size(),
        "there must be a spacing for each of the dimensions {}", dims);
  const DimSet distinct(dims, a.self.dim());  // Refuses a repeated dimension.
  TensorList results;
  for (int64_t i = 0; i < dims.size(); ++i) {
    const Tensor& spacing = spacings[is_shared ? 0 : i];
    const Tensor result =
        finite_difference(upcast_half(a.self), spacing, wrap_dim(dims[i], a.self.dim()), a.edge_order);
    results.push_back(is_half(a.self.dtype()) ? result.to(a.self.dtype()) : result);
  }
  return results;
}

template <class Args>
Shape given_dim_or_all(const Args& a) {
  return a.dim ? Shape{*a.dim} : row_major_order(a.self.dim());
}

TensorList wrap_each(const std::vector<double>& numbers) {
  TensorList result;
  for (const double number : numbers) result.push_back(wrap(number));
  return result;
}

}  // namespace

TAPER_OP(diff,
         "aten::diff(Tensor self, int n=1, int dim=-1, Tensor? prepend=None, Tensor? append=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        check(a.n >= 0, "the order is negative: {}", a.n);
        TensorList parts{a.prepend, a.self, a.append};
        std::erase_if(parts, [](const Tensor& t) { return !t.defined(); });
        if (a.n == 0) return a.self.clone();
        Tensor x = cat(parts, a.dim);
        for (int64_t i = 0; i < a.n && (i == 0 || x.size(a.dim) > 0); ++i) {
          const Tensor next = x.slice(a.dim, 1);
          const Tensor previous = x.slice(a.dim, 0, -1);
          x = x.dtype() == DType::bool_ ? next != previous : next - previous;
        }
        return x;
      },
};

TAPER_OP(trapezoid_x, "aten::trapezoid.x(Tensor y, Tensor x, *, int dim=-1) -> Tensor"){
  .ref = [](const Args& a) { return sum(trapezoid_areas(a.y, a.x, a.dim), {a.dim}); }};
TAPER_OP(trapezoid_dx, "aten::trapezoid.dx(Tensor y, *, Scalar dx=1, int dim=-1) -> Tensor"){
  .ref = [](const Args& a) { return sum(trapezoid_areas(a.y, wrap(a.dx), a.dim), {a.dim}); }};
TAPER_OP(cumulative_trapezoid_x, "aten::cumulative_trapezoid.x(Tensor y, Tensor x, *, int dim=-1) -> Tensor"){
  .ref = [](const Args& a) { return cumsum(trapezoid_areas(a.y, a.x, a.dim), a.dim); }};
TAPER_OP(cumulative_trapezoid_dx,
         "aten::cumulative_trapezoid.dx(Tensor y, *, Scalar dx=1, int dim=-1) -> Tensor"){
  .ref = [](const Args& a) { return cumsum(trapezoid_areas(a.y, wrap(a.dx), a.dim), a.dim); }};
TAPER_OP(gradient_scalarint,
         "aten::gradient.scalarint(Tensor self, *, Scalar? spacing=None, int? dim=None, int edge_order=1) "
         "-> Tensor[]"){
  .ref =
      [](const Args& a) {
        return gradient_along_dims(a, given_dim_or_all(a), {wrap(a.spacing.value_or(1))}, true);
      },
};
TAPER_OP(gradient_scalararray,
         "aten::gradient.scalararray(Tensor self, *, Scalar spacing, int[] dim, int edge_order=1) -> "
         "Tensor[]"){
  .ref = [](const Args& a) { return gradient_along_dims(a, a.dim, {wrap(a.spacing)}, true); },
};
TAPER_OP(gradient_array, "aten::gradient.array(Tensor self, *, int[] dim, int edge_order=1) -> Tensor[]"){
  .ref = [](const Args& a) { return gradient_along_dims(a, a.dim, {wrap(1)}, true); }};
TAPER_OP(gradient_scalarrayint,
         "aten::gradient.scalarrayint(Tensor self, *, Scalar[] spacing, int? dim=None, int edge_order=1) "
         "-> Tensor[]"){
  .ref =
      [](const Args& a) { return gradient_along_dims(a, given_dim_or_all(a), wrap_each(a.spacing), false); },
};
TAPER_OP(gradient_scalarrayarray,
         "aten::gradient.scalarrayarray(Tensor self, *, Scalar[] spacing, int[] dim, int edge_order=1) -> "
         "Tensor[]"){
  .ref = [](const Args& a) { return gradient_along_dims(a, a.dim, wrap_each(a.spacing), false); }};
TAPER_OP(gradient_tensorarrayint,
         "aten::gradient.tensorarrayint(Tensor self, *, Tensor[] spacing, int? dim=None, int edge_order=1) "
         "-> Tensor[]"){
  .ref = [](const Args& a) { return gradient_along_dims(a, given_dim_or_all(a), a.spacing, false); }};
TAPER_OP(gradient_tensorarray,
         "aten::gradient.tensorarray(Tensor self, *, Tensor[] spacing, int[] dim, int edge_order=1) -> "
         "Tensor[]"){.ref = [](const Args& a) { return gradient_along_dims(a, a.dim, a.spacing, false); }};

}  // namespace taper::detail
