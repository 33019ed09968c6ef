// Scaled dot-product attention and its gradient.
#include "backends/cpu/kernels/attention/attention.h"
#include "ops/support/define.h"
#include "ops/support/tuned_matmul.h"

namespace taper::detail {
namespace {

template <class Args>
void check_attention(const Args& a) {
  const bool are_matrices = a.query.dim() >= 2 && a.key.dim() >= 2 && a.value.dim() >= 2;
  check(are_matrices && a.query.size(-1) == a.key.size(-1) && a.key.size(-2) == a.value.size(-2),
        "query, key and value of shapes {}, {} and {} do not match", a.query.shape(), a.key.shape(),
        a.value.shape());
  check_floating(a.query);
  check_same_dtype(a.query, a.key);
  check_same_dtype(a.query, a.value);
  if (!a.attn_mask.defined()) return;
  const DType mask = a.attn_mask.dtype();
  check(mask == DType::bool_ || mask == DType::float32 || mask == a.query.dtype(),
        "the mask must be bool, float32 or {}, not {}", a.query.dtype(), mask);
}

// For grouped-query attention, repeats the heads of the keys or values until there is one for each query
// head.
template <class Args>
Tensor repeat_kv_heads(const Args& a, const Tensor& t) {
  if (!a.enable_gqa) return upcast_half(t);
  check(t.size(-3) > 0 && a.query.size(-3) % t.size(-3) == 0,
        "{} query heads cannot share {} key or value heads", a.query.size(-3), t.size(-3));
  return repeat_interleave(upcast_half(t), size_of(a.query, -3) / size_of(t, -3), -3);
}

// The scaled and masked scores, before the softmax. Where `keep` is false, a score is replaced by `fill`.
template <class Args>
Tensor attention_scores(const Args& a, const Tensor& keep = {}, double fill = 0, double cap = 0) {
  check_attention(a);
  const Scalar scale =
      a.scale ? Scalar(*a.scale) : scalar_op(Arithmetic::pow, max_size(size_of(a.query, -1), 1), -0.5);
  Tensor scores = matmul(upcast_half(a.query), repeat_kv_heads(a, a.key).mT()) * scale;
  if (cap != 0) scores = tanh(scores / cap) * cap;
  const auto as_additive = [](const Tensor& mask) {
    return mask.dtype() == DType::bool_ ? where(mask, 0.0, -kInfinity) : mask;
  };
  if (a.attn_mask.defined()) scores = scores + as_additive(a.attn_mask);
  if (keep.defined()) scores = where(keep, scores, fill);
  if (!a.is_causal) return scores;
  const Tensor is_visible = arange(size_of(a.key, -2)) <= arange(size_of(a.query, -2)).unsqueeze(1);
  return scores + as_additive(is_visible);
}

template <class Args>
Tensor weighted_values(const Args& a, const Tensor& weights) {
  return matmul(weights, repeat_kv_heads(a, a.value)).to(a.query.dtype());
}

// The kernel takes [batch, heads, rows, features], or the last two or three of those. It can share a key head
// among query heads, but broadcasts nothing else.
template <class Args>
bool has_attention_kernel(const Args& a) {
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

// Whether several dimensions come before the heads, and nothing but the mask broadcasts along them.
template <class Args>
bool has_one_long_batch(const Args& a) {
  const int64_t rank = a.query.dim();
  const auto batch_of = [&](const Tensor& t) { return t.shape().slice(0, rank - 3); };
  return rank > 4 && a.key.dim() == rank && a.value.dim() == rank &&
         (!a.attn_mask.defined() || a.attn_mask.dim() <= 3) && batch_of(a.key) == batch_of(a.query) &&
         batch_of(a.value) == batch_of(a.query);
}

Shape pad_to_rank_4(const Shape& list, int64_t fill) { return Shape::filled(4 - list.size(), fill) + list; }

cpu::Heads heads_of(const Tensor& t) {
  const Shape strides = pad_to_rank_4(t.strides(), 0);
  return {pointer<float>(t), {strides[0], strides[1], strides[2]}};
}

Shape with_last_size(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

// Describes a result in the memory order of `like`. A model usually splits heads by a transposed view, and in
// that order, joining the result's heads again needs no copy.
Spec heads_spec(const Tensor& like, int64_t features) {
  const Shape shape = with_last_size(like.shape(), features);
  const Shape order = order_of(like);
  return {shape, like.dtype(), order.back() == shape.size() - 1 ? dense_strides(shape, order) : Shape()};
}

template <class Args>
void check_masks(const Args& a) {
  check_attention(a);
  // broadcast_strides() checks that a mask broadcasts to the shape of the scores.
  for (const Tensor* mask : {&a.attn_mask, &a.keep}) {
    if (mask->defined()) broadcast_strides(*mask, with_last_size(a.query.shape(), a.key.size(-2)));
  }
  check(!a.keep.defined() || a.keep.dtype() == DType::bool_, "keep must be bool");
}

// Calls body(cpu::Attention) with the arguments converted for the kernel. `out` is the result or, in the
// backward pass, the result's gradient.
template <class Args, class Body>
void with_kernel_operands(const Args& a, const Tensor& out, Body body) {
  const auto with_dense_rows = [](const Tensor& t) {
    const bool is_ready = t.dtype() == DType::float32 && (t.stride(-1) == 1 || t.size(-1) == 1);
    return is_ready ? t : as_dense(t, DType::float32);
  };
  const std::array heads{with_dense_rows(a.query), with_dense_rows(a.key), with_dense_rows(a.value),
                         with_dense_rows(out)};
  const Shape q = pad_to_rank_4(a.query.shape(), 1);
  const Shape v = pad_to_rank_4(a.value.shape(), 1);
  const auto mask_operand = [&](const Tensor& t) {
    return t.defined() ? operand(t, {q[0], q[1], q[2], v[2]}) : cpu::Operand{};
  };
  const Tensor mask = upcast_half(a.attn_mask);
  const std::array masks{mask_operand(mask), mask_operand(a.keep)};
  const auto scale = static_cast<float>(a.scale.value_or(1 / std::sqrt(static_cast<double>(q[3]))));
  body({q[0], q[1], v[1], q[2], v[2], q[3], v[3], heads_of(heads[0]), heads_of(heads[1]), heads_of(heads[2]),
        heads_of(heads[3]), mask.defined() ? &masks[0] : nullptr, a.keep.defined() ? &masks[1] : nullptr,
        static_cast<float>(a.fill), a.is_causal, scale, a.safe});
}

template <class Args>
Tensor attention_ref(const Args& a) {
  const Tensor scores = attention_scores(a, a.keep, a.fill, a.cap);
  return weighted_values(a, a.safe ? _safe_softmax(scores, -1) : softmax(scores, -1));
}

// Differentiates the ref. It returns the gradients of the query, the key, the value and, if asked, the mask.
template <class Args>
TensorList attention_ref_backward(const Args& a, const Tensor& grad, bool with_mask, double cap = 0) {
  const auto forward = [&](const TensorList& x) {
    return attention_ref(op_attention::Args{{},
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
                                            false,
                                            cap});
  };
  return pull_back(forward, {a.query, a.key, a.value, with_mask ? a.attn_mask : Tensor()}, grad);
}

template <class Args>
void check_no_dropout(const Args& a) {
  check(a.dropout_p == 0, "this attention operator has no dropout. Use scaled_dot_product_attention");
}

}  // namespace

TAPER_OP(scaled_dot_product_attention,
         "aten::scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, "
         "float dropout_p=0., bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor"){
  .tags = Tag::autocast_low | Tag::random,
  .ref =
      [](const Args& a) {
        if (a.dropout_p != 0)
          return weighted_values(a, dropout(_safe_softmax(attention_scores(a), -1), a.dropout_p, true));
        const auto attend = [&](const Tensor& query, const Tensor& key, const Tensor& value) {
          return attention(query, key, value, a.attn_mask, a.is_causal, a.scale, a.enable_gqa, Tensor(), 0,
                           true);
        };
        if (!has_one_long_batch(a)) return attend(a.query, a.key, a.value);
        // The kernel has two dimensions for the batch.
        const int64_t last = a.query.dim() - 4;
        return attend(a.query.flatten(0, last), a.key.flatten(0, last), a.value.flatten(0, last))
            .unflatten(0, sizes_of(a.query).slice(0, last + 1));
      },
};

// scaled_dot_product_attention without dropout, widened so that it can also stand for attention that a model
// spells out in matmuls and a softmax:
//   keep, fill  Where `keep` is false, the score is replaced by `fill`.
//   safe        A query whose keys are all masked gives zeros. Otherwise it gives NaN, as a softmax does.
//   may_round   The kernel may round the operands of its matmuls to bfloat16.
//   cap         Unless it is 0, each scaled score becomes cap * tanh(score / cap) before the masks apply.
TAPER_OP(attention,
         "taper::attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool is_causal, float? "
         "scale, bool enable_gqa, Tensor? keep, float fill, bool safe, bool may_round=False, float cap=0.) "
         "-> Tensor"){
  .accepts = [](const Args& a) { return has_attention_kernel(a); },
  .meta =
      [](const Args& a) {
        check_masks(a);
        return heads_spec(a.query, a.value.size(-1));
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        fill_as_dense(c, out, DType::float32, order_of(out), [&](const Tensor& result) {
          with_kernel_operands(a, result, [&](cpu::Attention attention) {
            attention.may_round = a.may_round;
            attention.cap = static_cast<float>(a.cap);
            cpu::attend(c, attention);
          });
        });
      },
  .ref = [](const Args& a) { return attention_ref(a); },
  .vjp = {Arg::query | Arg::key | Arg::value | Arg::attn_mask,
          Arg::query | Arg::key | Arg::value | Arg::attn_mask | Arg::keep,
          [](const Args& a, const Back& b) {
            // The backward kernel gives no gradient for the mask, and knows no cap.
            if (b.needs(Arg::attn_mask) || a.cap != 0)
              return attention_ref_backward(a, b.grad, b.needs(Arg::attn_mask), a.cap);
            const auto [query, key, value] =
                attention_backward(b.grad, a.query, a.key, a.value, a.attn_mask, a.is_causal, a.scale,
                                   a.enable_gqa, a.keep, a.fill, a.safe);
            return TensorList{query, key, value, Tensor()};
          }},
  .flops =
      [](const Args& a) {
        return 2 * product(with_last_size(a.query.shape(), a.key.size(-2))) *
               (a.query.size(-1) + a.value.size(-1));
      },
};

// The kernel computes the scores again, one block of queries at a time, so the forward pass need not save
// them.
TAPER_OP(attention_backward,
         "taper::attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor? attn_mask, "
         "bool is_causal, float? scale, bool enable_gqa, Tensor? keep, float fill, bool safe) -> (Tensor, "
         "Tensor, Tensor)"){
  .accepts =
      [](const Args& a) {
        return has_attention_kernel(a) && a.query.dtype() == DType::float32 && a.query.numel() > 0;
      },
  .meta =
      [](const Args& a) {
        check_masks(a);
        check(a.grad.shape() == with_last_size(a.query.shape(), a.value.size(-1)),
              "a gradient of shape {} does not match the result", a.grad.shape());
        return std::array{heads_spec(a.query, a.query.size(-1)), heads_spec(a.key, a.key.size(-1)),
                          heads_spec(a.value, a.value.size(-1))};
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        with_kernel_operands(a, a.grad, [&](const cpu::Attention& attention) {
          cpu::attend_backward(c, attention, {heads_of(out[0]), heads_of(out[1]), heads_of(out[2])});
        });
      },
  .ref =
      [](const Args& a) {
        const TensorList grads = attention_ref_backward(a, a.grad, false);
        return std::array{grads[0], grads[1], grads[2]};
      },
  .flops =
      [](const Args& a) {
        return 2 * product(with_last_size(a.query.shape(), a.key.size(-2))) *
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
        const op_attention::Args args{
          {}, a.query, a.key, a.value, a.attn_mask, a.is_causal, a.scale, true, none, 0, true, false, 0};
        const Tensor total = logsumexp(attention_scores(args).detach(), {-1});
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
