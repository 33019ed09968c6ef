// Dropout, and other noise that is added only in training.
#include "backends/cpu/kernels/kernels.h"
#include "core/random.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// A bool mask in which each element is dropped (false) with probability `p`.
Tensor keep_mask(const Tensor& like, const SizeList& sizes, double p) {
  return mask_from_key(random_key(like.device()), sizes, 1 - p);
}

double dropout_scale(double p) { return p == 1 ? 0 : 1 / (1 - p); }

// The shape of a mask that drops whole channels: [batch, channels, 1, 1...].
SizeList channel_mask_sizes(const Tensor& t) {
  SizeList sizes = sizes_of(t);
  for (int64_t d = 2; d < t.dim(); ++d) sizes[d] = 1;
  return sizes;
}

// Alpha dropout sets dropped values to SELU's lower limit, and then restores the mean of 0 and the variance
// of 1.
template <class Args>
Tensor alpha_dropout_ref(const Args& a, const SizeList& sizes) {
  if (check_probability(a.p) == 0 || !a.train || a.input.numel() == 0) return a.input;
  if (a.p == 1) return a.input * 0;
  constexpr double kLimit = -1.7580993408473766;
  const double scale = 1 / std::sqrt((1 - a.p) * (1 + a.p * kLimit * kLimit));
  return (where(keep_mask(a.input, sizes, a.p), a.input, kLimit) - a.p * kLimit) * scale;
}

}  // namespace

TAPER_OP(native_dropout, "aten::native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        check_probability(a.p);
        if (a.input.numel() == 0) return std::array{a.input.clone(), empty_like(a.input)};
        if (!a.train.value_or(true)) return std::array{a.input.clone(), ones_like(a.input, DType::bool_)};
        const Tensor mask = keep_mask(a.input, sizes_of(a.input), a.p);
        return std::array{a.input * mask * dropout_scale(a.p), mask};
      },
};

TAPER_OP(dropout, "aten::dropout(Tensor input, float p, bool train) -> Tensor"){
  .tags = Tag::random | Tag::may_alias,
  .ref =
      [](const Args& a) {
        return check_probability(a.p) == 0 || !a.train ? a.input : native_dropout(a.input, a.p, true)[0];
      },
};

TAPER_OP(dropout_, "aten::dropout_(Tensor(a!) self, float p, bool train) -> Tensor(a!)"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        return check_probability(a.p) == 0 || !a.train ? a.self : a.self.copy_(dropout(a.self, a.p, true));
      },
};

TAPER_OP(feature_dropout_, "aten::feature_dropout_(Tensor(a!) self, float p, bool train) -> Tensor(a!)"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        return check_probability(a.p) == 0 || !a.train ? a.self
                                                       : a.self.copy_(feature_dropout(a.self, a.p, true));
      },
};

TAPER_OP(feature_dropout, "aten::feature_dropout(Tensor input, float p, bool train) -> Tensor"){
  .tags = Tag::random | Tag::may_alias,
  .ref =
      [](const Args& a) {
        if (check_probability(a.p) == 0 || !a.train) return a.input;
        if (a.p == 1) return a.input * 0;
        check_rank(a.input, 2, kMaxRank);
        return a.input * keep_mask(a.input, channel_mask_sizes(a.input), a.p) * dropout_scale(a.p);
      },
};

TAPER_OP(alpha_dropout, "aten::alpha_dropout(Tensor input, float p, bool train) -> Tensor"){
  .tags = Tag::random | Tag::may_alias,
  .ref = [](const Args& a) { return alpha_dropout_ref(a, sizes_of(a.input)); },
};

// Draws a random 64-bit key for mask_from_key.
TAPER_OP(random_key, "taper::random_key(Device device) -> Tensor"){
  .tags = Tag::random,
  .meta = [](const Args&) { return Spec{{}, DType::int64}; },
  .cpu = [](const Context&, const Args&,
            const Tensor& out) { *pointer<uint64_t>(out) = Draws(kNone).bits(); },
};

// A mask whose elements are true with probability `p`. Each is a hash of the key and its own index, so
// threads can share the work, and a backward pass can compute the mask again in place of saving it.
TAPER_OP(mask_from_key, "taper::mask_from_key(Tensor key, SymInt[] size, float p) -> Tensor"){
  .meta =
      [](const Args& a) {
        check(a.key.dim() == 0 && a.key.dtype() == DType::int64, "the key must be one int64");
        check_probability(a.p);
        return Spec{values(a.size), DType::bool_};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        c.parallel_for(out.numel(), 1, [&](int64_t begin, int64_t end) {
          cpu::kernels().draw_mask(pointer<uint8_t>(out), begin, end, *pointer<uint64_t>(a.key), a.p);
        });
      },
};

TAPER_OP(feature_alpha_dropout, "aten::feature_alpha_dropout(Tensor input, float p, bool train) -> Tensor"){
  .tags = Tag::random | Tag::may_alias,
  .ref = [](const Args& a) { return alpha_dropout_ref(a, channel_mask_sizes(a.input)); },
};

TAPER_OP(rrelu,
         "aten::rrelu(Tensor self, Scalar lower=0.125, Scalar upper=0.33333333333333331, bool "
         "training=False, Generator? generator=None) -> Tensor"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        return rrelu_with_noise(a.self, empty_like(a.self), a.lower, a.upper, a.training, a.generator);
      },
};

TAPER_OP(rrelu_with_noise,
         "aten::rrelu_with_noise(Tensor self, Tensor(b!) noise, Scalar lower=0.125, Scalar "
         "upper=0.33333333333333331, bool training=False, Generator? generator=None) -> Tensor"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        const auto low = a.lower.to<double>();
        const auto high = a.upper.to<double>();
        check(low <= high && a.noise.shape() == a.self.shape(),
              "expected lower <= upper, and noise of shape {}", a.self.shape());
        if (!a.training) return leaky_relu(a.self, (low + high) / 2);
        const Tensor slopes = where(a.self <= 0, uniform(a.noise, low, high, a.generator), 1);
        a.noise.copy_(slopes);
        return a.self * slopes;
      },
};

}  // namespace taper::detail
