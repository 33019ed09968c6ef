// Random numbers and dropout. The distributions are PyTorch's; the sequence for a seed is not.
#include <numeric>

#include "core/random.h"
#include "cpu/kernels.h"
#include "ops/define.h"

namespace taper::detail {
namespace {

// Fills `self` in row-major order, whatever its strides and the number of threads.
template <class T, class Args, class Draw>
Tensor fill_randomly(const Args& a, Draw draw) {
  const Tensor& t = a.self;
  begin_write(t);
  if (a.meta) return t;
  write_as(Context(), t, dtype_of<T>(), row_major_order(t.dim()), [&](const Tensor& out) {
    Draws draws(a.generator);
    std::generate_n(pointer<T>(out), out.numel(), [&] { return draw(draws); });
  });
  return t;
}

int precision(DType dtype) {
  return dtype == DType::bfloat16 ? 8 : dtype == DType::float16 ? 11 : dtype == DType::float32 ? 24 : 53;
}

double check_probability(double p) {
  check(p >= 0 && p <= 1, "a probability must be from 0 to 1, not {}", p);
  return p;
}

Tensor keep_mask(const Tensor& like, const SizeList& sizes, double p) {
  return mask_from_key(random_key(like.device()), sizes, 1 - p);
}
double survivor_scale(double p) { return p == 1 ? 0 : 1 / (1 - p); }

void permute_randomly(const Context& c, const Tensor& out, const std::optional<Generator>& generator) {
  check_fits(out.numel() - 1, out.dtype());
  write_as(c, out, DType::int64, {0}, [&](const Tensor& t) {
    auto* order = pointer<int64_t>(t);
    std::iota(order, order + t.numel(), 0);
    Draws draws(generator);
    for (int64_t i = t.numel() - 1; i > 0; --i) std::swap(order[i], order[draws.below(i + 1)]);
  });
}

}  // namespace

TAPER_OP(uniform_,
         "aten::uniform_(Tensor(a!) self, float from=0., float to=1., *, Generator? generator=None) -> "
         "Tensor(a!)"){
  .tags = Tag::random,
  .direct =
      [](const Args& a) {
        check_floating(a.self);
        check(a.from <= a.to, "the range from {} to {} is empty", a.from, a.to);
        return fill_randomly<double>(
            a, [&](Draws& d) { return a.from + (a.to - a.from) * d.uniform(precision(a.self.dtype())); });
      },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return zeros_like(b.grad); }},
};

TAPER_OP(normal_,
         "aten::normal_(Tensor(a!) self, float mean=0., float std=1., *, Generator? generator=None) -> "
         "Tensor(a!)"){
  .tags = Tag::random,
  .direct =
      [](const Args& a) {
        check_floating(a.self);
        check(a.std >= 0, "the standard deviation is negative: {}", a.std);
        return fill_randomly<double>(a, [&](Draws& d) { return a.mean + a.std * d.normal(); });
      },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return zeros_like(b.grad); }},
};

TAPER_OP(exponential_,
         "aten::exponential_(Tensor(a!) self, float lambd=1., *, Generator? generator=None) -> Tensor(a!)"){
  .tags = Tag::random,
  .direct =
      [](const Args& a) {
        check_floating(a.self);
        check(a.lambd > 0, "the rate must be positive, not {}", a.lambd);
        return fill_randomly<double>(a, [&](Draws& d) { return -std::log1p(-d.uniform()) / a.lambd; });
      },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return zeros_like(b.grad); }},
};

TAPER_OP(bernoulli__float,
         "aten::bernoulli_.float(Tensor(a!) self, float p=0.5, *, Generator? generator=None) -> Tensor(a!)"){
  .tags = Tag::random,
  .direct =
      [](const Args& a) {
        return fill_randomly<bool>(a, [p = check_probability(a.p)](Draws& d) { return d.uniform() < p; });
      },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return zeros_like(b.grad); }},
};

TAPER_OP(
        random__from,
        "aten::random_.from(Tensor(a!) self, int from, int? to, *, Generator? generator=None) -> Tensor(a!)"){
  .tags = Tag::random,
  .direct =
      [](const Args& a) {
        const int64_t to =
            a.to.value_or(is_integral(a.self.dtype()) ? 0 : int64_t{1} << precision(a.self.dtype()));
        const int64_t last =
            a.to || !is_integral(a.self.dtype()) ? to - 1 : highest_value(a.self.dtype()).to<int64_t>();
        check(a.from <= last && last - a.from != -1, "the range from {} to {} is empty or too wide", a.from,
              to);
        check_fits(last, a.self.dtype());
        return fill_randomly<int64_t>(
            a, [&](Draws& d) { return a.from + static_cast<int64_t>(d.below(last - a.from + 1)); });
      },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return zeros_like(b.grad); }},
};

TAPER_OP(rand,
         "aten::rand(SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
         "bool? pin_memory=None) -> Tensor"){
  .tags = Tag::random,
  .ref = [](const Args& a) { return empty(a.size, a.dtype, a.layout, a.device).uniform_(); },
};

TAPER_OP(randn,
         "aten::randn(SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
         "bool? pin_memory=None) -> Tensor"){
  .tags = Tag::random,
  .ref = [](const Args& a) { return empty(a.size, a.dtype, a.layout, a.device).normal_(); },
};

TAPER_OP(randint,
         "aten::randint(SymInt high, SymInt[] size, *, ScalarType? dtype=4, Layout? layout=None, Device? "
         "device=None, bool? pin_memory=None) -> Tensor"){
  .tags = Tag::random,
  .ref = [](const Args& a) { return randint(0, a.high, a.size, a.dtype, a.layout, a.device); },
};

TAPER_OP(randint_low,
         "aten::randint.low(SymInt low, SymInt high, SymInt[] size, *, ScalarType? dtype=4, Layout? "
         "layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        return empty(a.size, a.dtype.value_or(DType::int64), a.layout, a.device)
            .random_(a.low.value(), a.high.value());
      },
};

TAPER_OP(rand_like,
         "aten::rand_like(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
         "bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        return empty_like(a.self, a.dtype, a.layout, a.device, kNone, a.memory_format).uniform_();
      },
};

TAPER_OP(randn_like,
         "aten::randn_like(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
         "bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        return empty_like(a.self, a.dtype, a.layout, a.device, kNone, a.memory_format).normal_();
      },
};

TAPER_OP(bernoulli, "aten::bernoulli(Tensor self, *, Generator? generator=None) -> Tensor"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        return (empty_like(a.self, DType::float64).uniform_(0, 1, a.generator) < a.self).to(a.self.dtype());
      },
};

TAPER_OP(bernoulli_p, "aten::bernoulli.p(Tensor self, float p, *, Generator? generator=None) -> Tensor"){
  .tags = Tag::random,
  .ref = [](const Args& a) { return empty_like(a.self).bernoulli_(a.p, a.generator); },
};

TAPER_OP(uniform,
         "aten::uniform(Tensor self, float from=0., float to=1., *, Generator? generator=None) -> Tensor"){
  .tags = Tag::random,
  .ref = [](const Args& a) { return empty_like(a.self).uniform_(a.from, a.to, a.generator); },
};

TAPER_OP(randperm,
         "aten::randperm(SymInt n, *, ScalarType? dtype=4, Layout? layout=None, Device? device=None, bool? "
         "pin_memory=None) -> Tensor"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        return randperm(a.n, std::optional<Generator>(), a.dtype, a.layout, a.device, kNone);
      },
};

TAPER_OP(native_dropout, "aten::native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        check_probability(a.p);
        if (a.input.numel() == 0) return std::array{a.input.clone(), empty_like(a.input)};
        if (!a.train.value_or(true)) return std::array{a.input.clone(), ones_like(a.input, DType::bool_)};
        const Tensor mask = keep_mask(a.input, sizes_of(a.input), a.p);
        return std::array{a.input * mask * survivor_scale(a.p), mask};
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
        const SizeList sizes = sizes_of(a.input).slice(0, 2) + SizeList::filled(a.input.dim() - 2, 1);
        return a.input * keep_mask(a.input, sizes, a.p) * survivor_scale(a.p);
      },
};

// Dropped values become SELU's lower limit, and the result is rescaled to keep its mean and variance.

TAPER_OP(alpha_dropout, "aten::alpha_dropout(Tensor input, float p, bool train) -> Tensor"){
  .tags = Tag::random | Tag::may_alias,
  .ref =
      [](const Args& a) {
        if (check_probability(a.p) == 0 || !a.train) return a.input;
        if (a.p == 1) return a.input * 0;
        constexpr double kLimit = -1.7580993408473766;
        const double scale = 1 / std::sqrt((1 - a.p) * (1 + a.p * kLimit * kLimit));
        return (where(keep_mask(a.input, sizes_of(a.input), a.p), a.input, kLimit) - a.p * kLimit) * scale;
      },
};

// The largest of weight / Exp(1) falls on each class with a chance in proportion to its weight.

TAPER_OP(multinomial,
         "aten::multinomial(Tensor self, SymInt num_samples, bool replacement=False, *, Generator? "
         "generator=None) -> Tensor"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        check_rank(a.self, 1, 2);
        check_floating(a.self);
        _assert_async(all(isfinite(a.self) & (a.self >= 0)) & all(sum(a.self, {-1}) > 0),
                      "the weights must be finite, not negative and not all 0");
        const Tensor weights = a.self.to(DType::float64);
        if (!a.replacement)
          return topk(weights / empty_like(weights).exponential_(1, a.generator), a.num_samples)[1];
        const Tensor bounds = cumsum(weights, -1);
        const Tensor draws =
            bounds.new_empty(sizes_of(bounds).slice(0, bounds.dim() - 1) + SizeList{a.num_samples})
                .uniform_(0, 1, a.generator);
        return searchsorted(bounds, draws * bounds.slice(-1, -1), false, true);
      },
};

TAPER_OP(random_key, "taper::random_key(Device device) -> Tensor"){
  .tags = Tag::random,
  .meta = [](const Args&) { return Spec{{}, DType::int64}; },
  .cpu = [](const Context&, const Args&,
            const Tensor& out) { *pointer<uint64_t>(out) = Draws(kNone).bits(); },
};

// True with chance `p`. Each element is a hash of the key and its place, so threads share the work, and a
// backward pass can make the mask again.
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

TAPER_OP(rand_generator,
         "aten::rand.generator(SymInt[] size, *, Generator? generator, ScalarType? dtype=None, Layout? "
         "layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .tags = Tag::random,
  .ref = [](const Args& a) { return empty(a.size, a.dtype, a.layout, a.device).uniform_(0, 1, a.generator); },
};

TAPER_OP(randn_generator,
         "aten::randn.generator(SymInt[] size, *, Generator? generator, ScalarType? dtype=None, Layout? "
         "layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .tags = Tag::random,
  .ref = [](const Args& a) { return empty(a.size, a.dtype, a.layout, a.device).normal_(0, 1, a.generator); },
};

TAPER_OP(randint_generator,
         "aten::randint.generator(SymInt high, SymInt[] size, *, Generator? generator, ScalarType? dtype=4, "
         "Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .tags = Tag::random,
  .ref = [](const Args& a) { return randint(0, a.high, a.size, a.generator, a.dtype, a.layout, a.device); },
};

TAPER_OP(randint_low_generator,
         "aten::randint.low_generator(SymInt low, SymInt high, SymInt[] size, *, Generator? generator, "
         "ScalarType? dtype=4, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        return empty(a.size, a.dtype.value_or(DType::int64), a.layout, a.device)
            .random_(a.low.value(), a.high.value(), a.generator);
      },
};

TAPER_OP(
        normal_float_float,
        "aten::normal.float_float(float mean, float std, SymInt[] size, *, Generator? generator=None, "
        "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .tags = Tag::random,
  .ref =
      [](const Args& a) {
        return empty(a.size, a.dtype, a.layout, a.device).normal_(a.mean, a.std, a.generator);
      },
};

TAPER_OP(randperm_generator,
         "aten::randperm.generator(SymInt n, *, Generator? generator, ScalarType? dtype=4, Layout? "
         "layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"){
  .tags = Tag::random,
  .meta = [](const Args& a) { return Spec{{a.n.value()}, a.dtype.value_or(DType::int64)}; },
  .cpu = [](const Context& c, const Args& a, const Tensor& out) { permute_randomly(c, out, a.generator); },
};

}  // namespace taper::detail
