// Softmax and attention.
#include "backends/cpu/kernels/attention.h"
#include "ops/support/define.h"
#include "ops/support/tuned_matmul.h"

namespace taper::detail {
namespace {

bool suits_row_kernel(const Tensor& t, int64_t dim) {
  return fits_float32(t.dtype()) && t.dim() > 0 && wrap_dim(dim, t.dim()) == t.dim() - 1;
}

void softmax_rows(const Context& c, const Tensor& t, bool log, const Tensor& out) {
  const Tensor in = dense(t, DType::float32);
  const int64_t length = in.size(-1);
  write_as(c, out, DType::float32, row_major_order(out.dim()), [&](const Tensor& result) {
    c.parallel_for(in.numel() / length, 4 * length, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin * length; i < end * length; i += length)
        cpu::kernels().softmax(pointer<float>(result) + i, pointer<float>(in) + i, length, log);
    });
  });
}

template <class Args>
DType softmax_type(const Args& a) {
  check_floating(a.self);
  wrap_dim(a.dim, a.self.dim());
  return a.half_to_float ? wide_type(a.self.dtype()) : a.self.dtype();
}

template <class Args>
Tensor softmax_ref(const Args& a, bool logarithm) {
  const DType dtype = softmax_type(a);
  const Tensor x = widened(a.self).contiguous();
  if (x.numel() == 0) return x.to(dtype, false, true);
  const Tensor shifted = x - amax(x, {a.dim}, true);
  const Tensor exponentials = exp(shifted);
  const Tensor total = sum(exponentials, {a.dim}, true);
  return (logarithm ? shifted - log(total) : exponentials / total).to(dtype);
}

template <class Args>
void check_attention(const Args& a) {
  const bool ranked = a.query.dim() >= 2 && a.key.dim() >= 2 && a.value.dim() >= 2;
  check(ranked && a.query.size(-1) == a.key.size(-1) && a.key.size(-2) == a.value.size(-2),
        "query, key and value of shapes {}, {} and {} do not match", a.query.shape(), a.key.shape(),
        a.value.shape());
  check_floating(a.query);
  same_dtype(a.query, a.key);
  same_dtype(a.query, a.value);
  if (!a.attn_mask.defined()) return;
  const DType mask = a.attn_mask.dtype();
  check(mask == DType::bool_ || mask == DType::float32 || mask == a.query.dtype(),
        "the mask must be bool, float32 or {}, not {}", a.query.dtype(), mask);
}

// Keys or values, with a head for each of the query's.
template <class Args>
Tensor ungrouped(const Args& a, const Tensor& t) {
  if (!a.enable_gqa) return widened(t);
  check(t.size(-3) > 0 && a.query.size(-3) % t.size(-3) == 0,
        "{} query heads cannot share {} key or value heads", a.query.size(-3), t.size(-3));
  return repeat_interleave(widened(t), size_of(a.query, -3) / size_of(t, -3), -3);
}

template <class Args>
Tensor scores_of(const Args& a, const Tensor& keep = {}, double fill = 0) {
  check_attention(a);
  const Scalar scale =
      a.scale ? Scalar(*a.scale) : calculate(Arithmetic::pow, max_size(size_of(a.query, -1), 1), -0.5);
  Tensor scores = matmul(widened(a.query), ungrouped(a, a.key).mT()) * scale;
  const auto bias = [](const Tensor& mask) {
    return mask.dtype() == DType::bool_ ? where(mask, 0.0, -kInfinity) : mask;
  };
  if (a.attn_mask.defined()) scores = scores + bias(a.attn_mask);
  if (keep.defined()) scores = where(keep, scores, fill);
  return a.is_causal ? scores + bias(arange(size_of(a.key, -2)) <= arange(size_of(a.query, -2)).unsqueeze(1))
                     : scores;
}

template <class Args>
Tensor weighted_values(const Args& a, const Tensor& weights) {
  return matmul(weights, ungrouped(a, a.value)).to(a.query.dtype());
}

// The kernel takes [batch, heads, rows, features], or the last two or three of those.
template <class Args>
bool suits_attention_kernel(const Args& a) {
  const int64_t rank = a.query.dim();
  if (!fits_float32(a.query.dtype()) || rank < 2 || rank > 4 || a.key.dim() != rank || a.value.dim() != rank)
    return false;
  if (a.key.numel() == 0 || a.value.numel() == 0 ||
      a.key.shape().slice(0, rank - 2) != a.value.shape().slice(0, rank - 2))
    return false;
  if (rank == 4 && a.key.size(0) != a.query.size(0)) return false;
  return rank == 2 || a.key.size(-3) == a.query.size(-3) || a.key.size(-3) == 1 ||
         (a.enable_gqa && a.query.size(-3) % a.key.size(-3) == 0);
}

Shape padded_to_four(const Shape& list, int64_t with) { return Shape::filled(4 - list.size(), with) + list; }

cpu::Heads heads_of(const Tensor& t) {
  const Shape strides = padded_to_four(t.strides(), 0);
  return {pointer<float>(t), {strides[0], strides[1], strides[2]}};
}

Shape with_last(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

// Heads lie where those of `like` do, so that joining them again is usually a view.
Spec heads_like(const Tensor& like, int64_t features) {
  const Shape shape = with_last(like.shape(), features);
  const Shape order = order_of(like);
  return {shape, like.dtype(), order.back() == shape.size() - 1 ? dense_strides(shape, order) : Shape()};
}

template <class Args>
void check_masks(const Args& a) {
  check_attention(a);
  for (const Tensor* mask : {&a.attn_mask, &a.keep}) {
    if (mask->defined()) broadcast_strides(*mask, with_last(a.query.shape(), a.key.size(-2)));
  }
  check(!a.keep.defined() || a.keep.dtype() == DType::bool_, "keep must be bool");
}

// `out` is the result, or its gradient.
template <class Args, class Body>
void with_kernel_operands(const Args& a, const Tensor& out, Body body) {
  const auto usable = [](const Tensor& t) {
    return t.dtype() == DType::float32 && (t.stride(-1) == 1 || t.size(-1) == 1) ? t
                                                                                 : dense(t, DType::float32);
  };
  const std::array heads{usable(a.query), usable(a.key), usable(a.value), usable(out)};
  const Shape q = padded_to_four(a.query.shape(), 1);
  const Shape v = padded_to_four(a.value.shape(), 1);
  const auto spread = [&](const Tensor& t) {
    return t.defined() ? operand(t, {q[0], q[1], q[2], v[2]}) : cpu::Operand{};
  };
  const Tensor mask = widened(a.attn_mask);
  const std::array masks{spread(mask), spread(a.keep)};
  const auto scale = static_cast<float>(a.scale.value_or(1 / std::sqrt(static_cast<double>(q[3]))));
  body({q[0], q[1], v[1], q[2], v[2], q[3], v[3], heads_of(heads[0]), heads_of(heads[1]), heads_of(heads[2]),
        heads_of(heads[3]), mask.defined() ? &masks[0] : nullptr, a.keep.defined() ? &masks[1] : nullptr,
        static_cast<float>(a.fill), a.is_causal, scale, a.safe});
}

template <class Args>
Tensor attend_plainly(const Args& a) {
  const Tensor scores = scores_of(a, a.keep, a.fill);
  return weighted_values(a, a.safe ? _safe_softmax(scores, -1) : softmax(scores, -1));
}

// Of the query, the key, the value and, `with_mask`, the mask.
template <class Args>
TensorList plain_gradients(const Args& a, const Tensor& grad, bool with_mask) {
  const auto forward = [&](const TensorList& x) {
    return attend_plainly(op_attention::Args{{},
                                             x[0],
                                             x[1],
                                             x[2],
                                             with_mask ? x[3] : a.attn_mask,
                                             a.is_causal,
                                             a.scale,
                                             a.enable_gqa,
                                             a.keep,
                                             a.fill,
                                             a.safe,
                                             false});
  };
  return pull_back(forward, {a.query, a.key, a.value, with_mask ? a.attn_mask : Tensor()}, grad);
}

template <class Args>
void check_no_dropout(const Args& a) {
  check(a.dropout_p == 0, "this form of attention has no dropout");
}

}  // namespace

TAPER_OP(_softmax, "aten::_softmax(Tensor self, int dim, bool half_to_float) -> Tensor"){
  .accepts = [](const Args& a) { return suits_row_kernel(a.self, a.dim); },
  .meta = [](const Args& a) { return Spec{a.self.shape(), softmax_type(a)}; },
  .cpu = [](const Context& c, const Args& a, const Tensor& out) { softmax_rows(c, a.self, false, out); },
  .ref = [](const Args& a) { return softmax_ref(a, false); },
  .vjp = {Arg::self, kResult,
          [](const Args& a, const Back& b) {
            return _softmax_backward_data(b.grad, b.result, a.dim, a.self.dtype());
          }},
};

TAPER_OP(_log_softmax, "aten::_log_softmax(Tensor self, int dim, bool half_to_float) -> Tensor"){
  .accepts = [](const Args& a) { return suits_row_kernel(a.self, a.dim); },
  .meta = [](const Args& a) { return Spec{a.self.shape(), softmax_type(a)}; },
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

TAPER_OP(scaled_dot_product_attention,
         "aten::scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, "
         "float dropout_p=0., bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor"){
  .tags = Tag::autocast_low | Tag::random,
  .ref =
      [](const Args& a) {
        if (a.dropout_p == 0)
          return attention(a.query, a.key, a.value, a.attn_mask, a.is_causal, a.scale, a.enable_gqa, Tensor(),
                           0, true);
        return weighted_values(a, dropout(_safe_softmax(scores_of(a), -1), a.dropout_p, true));
      },
};

// What attention is when spelled in matrix products too: where `keep` is false a score becomes `fill`, and
// unless it is `safe`, a query with every key masked gives NaN. With `may_round`, its products may take
// bfloat16.

TAPER_OP(attention,
         "taper::attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool is_causal, float? "
         "scale, bool enable_gqa, Tensor? keep, float fill, bool safe, bool may_round=False) -> Tensor"){
  .accepts = [](const Args& a) { return suits_attention_kernel(a); },
  .meta =
      [](const Args& a) {
        check_masks(a);
        return heads_like(a.query, a.value.size(-1));
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        write_as(c, out, DType::float32, order_of(out), [&](const Tensor& result) {
          with_kernel_operands(a, result, [&](cpu::Attention attention) {
            attention.may_round = a.may_round;
            cpu::attend(c, attention);
          });
        });
      },
  .ref = [](const Args& a) { return attend_plainly(a); },
  .vjp = {Arg::query | Arg::key | Arg::value | Arg::attn_mask,
          Arg::query | Arg::key | Arg::value | Arg::attn_mask | Arg::keep,
          [](const Args& a, const Back& b) {
            if (b.needs(Arg::attn_mask)) return plain_gradients(a, b.grad, true);
            const auto [query, key, value] =
                attention_backward(b.grad, a.query, a.key, a.value, a.attn_mask, a.is_causal, a.scale,
                                   a.enable_gqa, a.keep, a.fill, a.safe);
            return TensorList{query, key, value, Tensor()};
          }},
  .flops =
      [](const Args& a) {
        return 2 * product(with_last(a.query.shape(), a.key.size(-2))) *
               (a.query.size(-1) + a.value.size(-1));
      },
};

// The scores are computed again, a block of queries at a time, so the forward pass saves none.
TAPER_OP(attention_backward,
         "taper::attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor? attn_mask, "
         "bool is_causal, float? scale, bool enable_gqa, Tensor? keep, float fill, bool safe) -> (Tensor, "
         "Tensor, Tensor)"){
  .accepts =
      [](const Args& a) {
        return suits_attention_kernel(a) && a.query.dtype() == DType::float32 && a.query.numel() > 0;
      },
  .meta =
      [](const Args& a) {
        check_masks(a);
        check(a.grad.shape() == with_last(a.query.shape(), a.value.size(-1)),
              "a gradient of shape {} does not match the result", a.grad.shape());
        return std::array{heads_like(a.query, a.query.size(-1)), heads_like(a.key, a.key.size(-1)),
                          heads_like(a.value, a.value.size(-1))};
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        with_kernel_operands(a, a.grad, [&](const cpu::Attention& attention) {
          cpu::attend_backward(c, attention, {heads_of(out[0]), heads_of(out[1]), heads_of(out[2])});
        });
      },
  .ref =
      [](const Args& a) {
        const TensorList grads = plain_gradients(a, a.grad, false);
        return std::array{grads[0], grads[1], grads[2]};
      },
  .flops =
      [](const Args& a) {
        return 2 * product(with_last(a.query.shape(), a.key.size(-2))) *
               (3 * a.query.size(-1) + 2 * a.value.size(-1));
      },
};

TAPER_OP(_scaled_dot_product_flash_attention_for_cpu,
         "aten::_scaled_dot_product_flash_attention_for_cpu(Tensor query, Tensor key, Tensor value, float "
         "dropout_p=0., bool is_causal=False, *, Tensor? attn_mask=None, float? scale=None) -> (Tensor "
         "output, Tensor logsumexp)"){
  .tags = Tag::autocast_whole,
  .ref =
      [](const Args& a) {
        check_no_dropout(a);
        const Tensor none;
        const Tensor total = logsumexp(
            scores_of(
                op_attention::Args{
                  {}, a.query, a.key, a.value, a.attn_mask, a.is_causal, a.scale, true, none, 0, true, false})
                .detach(),
            {-1});
        return std::array{
          attention(a.query, a.key, a.value, a.attn_mask, a.is_causal, a.scale, true, none, 0, true),
          masked_fill(total, isneginf(total), 0)};
      },
};

TAPER_OP(_scaled_dot_product_flash_attention_for_cpu_backward,
         "aten::_scaled_dot_product_flash_attention_for_cpu_backward(Tensor grad_out, Tensor query, Tensor "
         "key, Tensor value, Tensor out, Tensor logsumexp, float dropout_p, bool is_causal, *, Tensor? "
         "attn_mask=None, float? scale=None) -> (Tensor grad_query, Tensor grad_key, Tensor grad_value)"){
  .ref =
      [](const Args& a) {
        check_no_dropout(a);
        return attention_backward(a.grad_out, a.query, a.key, a.value, a.attn_mask, a.is_causal, a.scale,
                                  true, Tensor(), 0, true);
      },
};

}  // namespace taper::detail
