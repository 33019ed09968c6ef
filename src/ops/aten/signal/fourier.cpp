// Fourier transforms. All are refs over the one complex-to-complex kernel, _fft_c2c.
#include "backends/cpu/kernels/fft.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Translates `norm` to ATen's code: 0 leaves a transform unscaled, 1 divides it by the square root of its
// length, and 2 by its length.
int64_t fft_normalization(std::optional<std::string_view> norm, bool forward) {
  const std::string_view name = norm.value_or("backward");
  check(name == "backward" || name == "forward" || name == "ortho",
        "norm must be 'backward', 'forward' or 'ortho', not '{}'", name);
  if (name == "ortho") return 1;
  // The name says which direction is scaled.
  return (name == "forward") == forward ? 2 : 0;
}

Tensor as_complex(const Tensor& t) {
  check(!is_half(t.dtype()), "{} tensors are not supported", t.dtype());
  return t.to(complex_type(t.dtype()));
}

// Crops a dimension, or pads it with zeros, to the given length.
Tensor crop_or_pad(const Tensor& t, int64_t dim, std::optional<Size> length) {
  if (!length) return t;
  check(length->example_() > 0, "the length must be positive, not {}", length->example_());
  return constant_pad_nd(t.transpose(dim, -1), {0, *length - size_of(t, dim)}).transpose(dim, -1);
}

// The input of fftn and its relatives, with the defaults of `s` and `dim` applied. With `is_onesided`, the
// last dimension holds only the first n / 2 + 1 frequencies of a real signal of length n.
struct FftInput {
  FftInput(Tensor input, const std::optional<SizeList>& sizes, const std::optional<Shape>& chosen,
           bool is_onesided = false)
      : tensor(std::move(input)) {
    const int64_t rank = tensor.dim();
    dims = chosen.value_or(
        row_major_order(rank).slice(sizes ? std::max<int64_t>(rank - sizes->size(), 0) : 0, rank));
    check(!sizes || sizes->size() == dims.size(), "there must be one size for each of the dimensions {}",
          dims);
    for (int64_t i = 0; i < dims.size(); ++i) {
      const bool half = is_onesided && i + 1 == dims.size();
      const bool given = sizes && (*sizes)[i].example_() != -1;
      if (given)
        last_length = (*sizes)[i];
      else if (half)
        last_length = (size_of(tensor, dims[i]) - 1) * 2;
      else
        last_length = size_of(tensor, dims[i]);
      if (given) tensor = crop_or_pad(tensor, dims[i], half ? last_length / 2 + 1 : last_length);
    }
  }
  Tensor tensor;
  Shape dims;
  Size last_length;  // The signal's length along the last transformed dimension.
};

Tensor fft_shift(const Tensor& t, const std::optional<Shape>& chosen, int64_t direction) {
  const Shape dims = chosen.value_or(row_major_order(t.dim()));
  SizeList shifts;
  for (const int64_t dim : dims) shifts.push_back(size_of(t, dim) / 2 * direction);
  return roll(t, shifts, dims);
}

Maybe<SizeList> optional_size_list(std::optional<Size> n) { return n ? Maybe<SizeList>{*n} : kNone; }

// Converts cycles per window of n samples to cycles per unit of the sample spacing d.
template <class Args>
Tensor frequencies(const Args& a, const Tensor& cycles) {
  return (cycles.to(DType::float64) / (static_cast<double>(a.n) * a.d)).to(a.dtype.value_or(DType::float32));
}

}  // namespace

TAPER_OP(_fft_c2c, "aten::_fft_c2c(Tensor self, SymInt[] dim, int normalization, bool forward) -> Tensor"){
  .meta =
      [](const Args& a) {
        check(is_complex(a.self.dtype()), "expected a complex tensor, not {}", a.self.dtype());
        check(a.normalization >= 0 && a.normalization <= 2, "the normalization must be 0, 1 or 2, not {}",
              a.normalization);
        const DimSet distinct(values(a.dim), a.self.dim());  // Refuses a repeated dimension.
        for (const int64_t dim : values(a.dim))
          check(a.self.size(dim) > 0, "dimension {} of shape {} is empty", dim, a.self.shape());
        return Spec{a.self.shape(), a.self.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        // One pass for each dimension, in complex128 with that dimension innermost.
        Tensor x = a.self;
        for (const int64_t dim : values(a.dim)) {
          const Shape order = order_with_last(x.dim(), wrap_dim(dim, x.dim()));
          const Tensor in = as_dense(x, DType::complex128, order);
          x = allocate({x.shape(), DType::complex128, dense_strides(x.shape(), order)});
          const int64_t length = x.size(dim);
          const double scale =
              std::pow(static_cast<double>(length), -0.5 * static_cast<double>(a.normalization));
          c.parallel_for(x.numel() / length, 32 * length, [&](int64_t begin, int64_t end) {
            cpu::Fft plan(length, !a.forward);
            for (int64_t i = begin * length; i < end * length; i += length)
              plan.transform(pointer<Complex>(in) + i, pointer<Complex>(x) + i);
            for (int64_t i = begin * length; i < end * length; ++i) pointer<Complex>(x)[i] *= scale;
          });
        }
        copy_into(c, out, x);
      },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) { return _fft_c2c(b.grad, a.dim, a.normalization, !a.forward); }},
};

TAPER_OP(_fft_r2c, "aten::_fft_r2c(Tensor self, int[] dim, int normalization, bool onesided) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_floating(a.self);
        check(!a.dim.empty(), "there must be a dimension to transform");
        const Tensor whole = _fft_c2c(as_complex(a.self), a.dim, a.normalization, true);
        return a.onesided ? whole.slice(a.dim.back(), 0, size_of(whole, a.dim.back()) / 2 + 1).contiguous()
                          : whole;
      },
};

TAPER_OP(_fft_c2r,
         "aten::_fft_c2r(Tensor self, int[] dim, int normalization, SymInt last_dim_size) -> Tensor"){
  .ref =
      [](const Args& a) {
        check(!a.dim.empty() && a.last_dim_size.example_() > 0,
              "there must be a dimension to transform, and a positive length");
        const int64_t last = a.dim.back();
        const Size length = a.last_dim_size;
        // Transform the other dimensions, and then restore the missing half of the last by conjugate
        // symmetry.
        const Tensor half = crop_or_pad(
            _fft_c2c(a.self, a.dim.slice(0, a.dim.size() - 1), a.normalization, false), last, length / 2 + 1);
        const Tensor whole =
            cat({half, conj_physical(half.slice(last, 1, (length + 1) / 2)).flip({last})}, last);
        return real(_fft_c2c(whole, {last}, a.normalization, false)).contiguous();
      },
};

TAPER_OP(fft_fftn,
         "aten::fft_fftn(Tensor self, SymInt[1]? s=None, int[1]? dim=None, str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const FftInput x(as_complex(a.self), a.s, a.dim);
        return _fft_c2c(x.tensor, x.dims, fft_normalization(a.norm, true), true);
      },
};

TAPER_OP(fft_ifftn,
         "aten::fft_ifftn(Tensor self, SymInt[1]? s=None, int[1]? dim=None, str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const FftInput x(as_complex(a.self), a.s, a.dim);
        return _fft_c2c(x.tensor, x.dims, fft_normalization(a.norm, false), false);
      },
};

TAPER_OP(fft_rfftn,
         "aten::fft_rfftn(Tensor self, SymInt[1]? s=None, int[1]? dim=None, str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const FftInput x(a.self.to(float_type(a.self.dtype())), a.s, a.dim);
        return _fft_r2c(x.tensor, x.dims, fft_normalization(a.norm, true), true);
      },
};

TAPER_OP(fft_irfftn,
         "aten::fft_irfftn(Tensor self, SymInt[1]? s=None, int[1]? dim=None, str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const FftInput x(as_complex(a.self), a.s, a.dim, true);
        return _fft_c2r(x.tensor, x.dims, fft_normalization(a.norm, false), x.last_length);
      },
};

TAPER_OP(fft_fft, "aten::fft_fft(Tensor self, SymInt? n=None, int dim=-1, str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return fft_fftn(a.self, optional_size_list(a.n), {a.dim}, a.norm); },
};

TAPER_OP(fft_ifft, "aten::fft_ifft(Tensor self, SymInt? n=None, int dim=-1, str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return fft_ifftn(a.self, optional_size_list(a.n), {a.dim}, a.norm); },
};

TAPER_OP(fft_rfft, "aten::fft_rfft(Tensor self, SymInt? n=None, int dim=-1, str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return fft_rfftn(a.self, optional_size_list(a.n), {a.dim}, a.norm); },
};

TAPER_OP(fft_irfft, "aten::fft_irfft(Tensor self, SymInt? n=None, int dim=-1, str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return fft_irfftn(a.self, optional_size_list(a.n), {a.dim}, a.norm); },
};

TAPER_OP(fft_fft2,
         "aten::fft_fft2(Tensor self, SymInt[1]? s=None, int[1] dim=[-2, -1], str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return fft_fftn(a.self, a.s, a.dim, a.norm); },
};

TAPER_OP(fft_ifft2,
         "aten::fft_ifft2(Tensor self, SymInt[1]? s=None, int[1] dim=[-2, -1], str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return fft_ifftn(a.self, a.s, a.dim, a.norm); },
};

TAPER_OP(fft_rfft2,
         "aten::fft_rfft2(Tensor self, SymInt[1]? s=None, int[1] dim=[-2, -1], str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return fft_rfftn(a.self, a.s, a.dim, a.norm); },
};

TAPER_OP(fft_irfft2,
         "aten::fft_irfft2(Tensor self, SymInt[1]? s=None, int[1] dim=[-2, -1], str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return fft_irfftn(a.self, a.s, a.dim, a.norm); },
};

TAPER_OP(fft_fftshift, "aten::fft_fftshift(Tensor self, int[1]? dim=None) -> Tensor"){
  .ref = [](const Args& a) { return fft_shift(a.self, a.dim, 1); }};
TAPER_OP(fft_ifftshift, "aten::fft_ifftshift(Tensor self, int[1]? dim=None) -> Tensor"){
  .ref = [](const Args& a) { return fft_shift(a.self, a.dim, -1); }};

TAPER_OP(fft_hfftn,
         "aten::fft_hfftn(Tensor self, SymInt[1]? s=None, int[1]? dim=None, str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const FftInput x(conj_physical(as_complex(a.self)), a.s, a.dim, true);
        return _fft_c2r(x.tensor, x.dims, fft_normalization(a.norm, true), x.last_length);
      },
};

TAPER_OP(fft_ihfftn,
         "aten::fft_ihfftn(Tensor self, SymInt[1]? s=None, int[1]? dim=None, str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const FftInput x(a.self.to(float_type(a.self.dtype())), a.s, a.dim);
        return conj_physical(_fft_r2c(x.tensor, x.dims, fft_normalization(a.norm, false), true));
      },
};

TAPER_OP(fft_hfft, "aten::fft_hfft(Tensor self, SymInt? n=None, int dim=-1, str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return fft_hfftn(a.self, optional_size_list(a.n), {a.dim}, a.norm); },
};
TAPER_OP(fft_ihfft, "aten::fft_ihfft(Tensor self, SymInt? n=None, int dim=-1, str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return fft_ihfftn(a.self, optional_size_list(a.n), {a.dim}, a.norm); },
};
TAPER_OP(fft_hfft2,
         "aten::fft_hfft2(Tensor self, SymInt[1]? s=None, int[1] dim=[-2, -1], str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return fft_hfftn(a.self, a.s, a.dim, a.norm); },
};
TAPER_OP(fft_ihfft2,
         "aten::fft_ihfft2(Tensor self, SymInt[1]? s=None, int[1] dim=[-2, -1], str? norm=None) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return fft_ihfftn(a.self, a.s, a.dim, a.norm); },
};
TAPER_OP(fft_fftfreq,
         "aten::fft_fftfreq(int n, float d=1., *, ScalarType? dtype=None, Layout? layout=None, Device? "
         "device=None, bool? pin_memory=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return frequencies(a, remainder(arange(a.n, kNone, a.layout, a.device) + a.n / 2, a.n) - a.n / 2);
      },
};
TAPER_OP(fft_rfftfreq,
         "aten::fft_rfftfreq(int n, float d=1., *, ScalarType? dtype=None, Layout? layout=None, Device? "
         "device=None, bool? pin_memory=None) -> Tensor"){
  .ref = [](const Args& a) { return frequencies(a, arange(a.n / 2 + 1, kNone, a.layout, a.device)); }};

}  // namespace taper::detail
