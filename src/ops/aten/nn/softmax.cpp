// softmax and log_softmax.
#include "backends/cpu/kernels/kernels.h"
#include "ops/support/define.h"
#include "ops/support/tuned_matmul.h"

namespace taper::detail {
namespace {

bool has_softmax_kernel(const Tensor& t, int64_t dim) {
  return fits_float32(t.dtype()) && t.dim() > 0 && wrap_dim(dim, t.dim()) == t.dim() - 1;
}

void softmax_rows(const Context& c, const Tensor& t, bool log, const Tensor& out) {
  const Tensor in = as_dense(t, DType::float32);
  const int64_t length = in.size(-1);
  fill_as_dense(c, out, DType::float32, row_major_order(out.dim()), [&](const Tensor& result) {
    c.parallel_for(in.numel() / length, 4 * length, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin * length; i < end * length; i += length)
        cpu::kernels().softmax(pointer<float>(result) + i, pointer<float>(in) + i, length, log);
    });
  });
}

template <class Args>
DType checked_softmax_dtype(const Args& a) {
  check_floating(a.self);
  wrap_dim(a.dim, a.self.dim());  // Checks the range.
  return a.half_to_float ? wide_type(a.self.dtype()) : a.self.dtype();
}

template <class Args>
Tensor softmax_ref(const Args& a, bool logarithm) {
  const DType dtype = checked_softmax_dtype(a);
  const Tensor x = upcast_half(a.self).contiguous();
  if (x.numel() == 0) return x.to(dtype, false, true);
  // Subtracting the maximum keeps exp from overflowing.
  const Tensor shifted = x - amax(x, {a.dim}, true);
  const Tensor exponentials = exp(shifted);
  const Tensor total = sum(exponentials, {a.dim}, true);
  return (logarithm ? shifted - log(total) : exponentials / total).to(dtype);
}

}  // namespace

TAPER_OP(_softmax, "aten::_softmax(Tensor self, int dim, bool half_to_float) -> Tensor"){
  .accepts = [](const Args& a) { return has_softmax_kernel(a.self, a.dim); },
  .meta = [](const Args& a) { return Spec{a.self.shape(), checked_softmax_dtype(a)}; },
  .cpu = [](const Context& c, const Args& a, const Tensor& out) { softmax_rows(c, a.self, false, out); },
  .ref = [](const Args& a) { return softmax_ref(a, false); },
  .vjp = {Arg::self, kResult,
          [](const Args& a, const Back& b) {
            return _softmax_backward_data(b.grad, b.result, a.dim, a.self.dtype());
          }},
};

TAPER_OP(_log_softmax, "aten::_log_softmax(Tensor self, int dim, bool half_to_float) -> Tensor"){
  .accepts = [](const Args& a) { return has_softmax_kernel(a.self, a.dim); },
  .meta = [](const Args& a) { return Spec{a.self.shape(), checked_softmax_dtype(a)}; },
  .cpu = [](const Context& c, const Args& a, const Tensor& out) { softmax_rows(c, a.self, true, out); },
  .ref = [](const Args& a) { return softmax_ref(a, true); },
  .vjp = {Arg::self, kResult,
          [](const Args& a, const Back& b) {
            return _log_softmax_backward_data(b.grad, b.result, a.dim, a.self.dtype());
          }},
};

TAPER_OP(softmax_int, "aten::softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor"){
  .ref = [](const Args& a) { return _softmax(a.self.to(a.dtype.value_or(a.self.dtype())), a.dim, false); },
};

TAPER_OP(log_softmax_int, "aten::log_softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor"){
  .ref =
      [](const Args& a) { return _log_softmax(a.self.to(a.dtype.value_or(a.self.dtype())), a.dim, false); },
};

// A softmax that gives zeros, not NaN, for a row in which every score is masked out.
TAPER_OP(_safe_softmax, "aten::_safe_softmax(Tensor self, int dim, ScalarType? dtype=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        return masked_fill(softmax(a.self, a.dim, a.dtype), all(isneginf(a.self), a.dim, true), 0);
      },
  .vjp = {Arg::self, kResult,
          [](const Args& a, const Back& b) {
            return _softmax_backward_data(b.grad, b.result, a.dim, a.self.dtype());
          }},
};

}  // namespace taper::detail
