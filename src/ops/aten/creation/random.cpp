// Uniform and normal random numbers, and the operators built directly on them. The distributions are
// PyTorch's, but the sequence for a given seed is not.
#include <numbers>
#include <numeric>

#include "base/cancel.h"
#include "core/random.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Fills `self` in row-major order, so that the values do not depend on its strides or on the number of
// threads. fill(draws, destination, count) writes one block of elements of `dtype`.
template <class Args, class Fill>
Tensor fill_blocks(const Args& a, DType dtype, Fill fill) {
  const Tensor& t = a.self;
  const Write write = begin_write(t);
  if (a.meta) return t;
  fill_as_dense(Context(), t, dtype, row_major_order(t.dim()), [&](const Tensor& out) {
    Draws draws(a.generator);
    for (int64_t done = 0; done < out.numel(); done += Draws::kBlock) {
      if (done > 0 && done % (Draws::kBlock << 10) == 0) stop_if_cancelled();
      fill(draws, pointer(out) + done * itemsize(dtype), std::min(Draws::kBlock, out.numel() - done));
    }
  });
  return t;
}

// Sets each element to draw(draws), which returns a T.
template <class T, class Args, class Draw>
Tensor fill_randomly(const Args& a, Draw draw) {
  return fill_blocks(a, dtype_of<T>(), [&](Draws& draws, std::byte* destination, int64_t count) {
    std::generate_n(reinterpret_cast<T*>(destination), count, [&] { return draw(draws); });
  });
}

// Sets each element to offset + scale * x, where draw(draws, block) fills a block with values of x.
template <class Args, class Draw>
Tensor fill_scaled(const Args& a, double offset, double scale, Draw draw) {
  return fill_blocks(a, a.self.dtype(), [&](Draws& draws, std::byte* destination, int64_t count) {
    std::array<double, Draws::kBlock> numbers;
    const std::span block(numbers.data(), count);
    draw(draws, block);
    for (double& x : block) x = offset + scale * x;
    cpu::convert({destination, a.self.dtype()}, {reinterpret_cast<std::byte*>(block.data()), DType::float64},
                 count);
  });
}

// A vectorized Draws::normal(). It is the Box-Muller transform: sqrt(-2 log(1 - u)) * cos(2 pi v) for uniform
// u and v.
void fill_normal(Draws& draws, std::span<double> out) {
  constexpr int64_t kPairs = Draws::kBlock / 2;
  std::array<double, Draws::kBlock> pairs;
  std::array<double, kPairs> angles;
  for (int64_t done = 0; done < std::ssize(out); done += kPairs) {
    const int64_t count = std::min(kPairs, std::ssize(out) - done);
    const auto apply = [&](PointwiseOp step, double* x) {
      cpu::pointwise_function(step, DType::float64)({x, {x}, count});
    };
    double* radii = &out[done];
    draws.fill_uniform(std::span(pairs).first(2 * count));
    for (int64_t i = 0; i < count; ++i) {
      radii[i] = 1 - pairs[2 * i];
      angles[i] = 2 * std::numbers::pi * pairs[2 * i + 1];
    }
    apply(PointwiseOp::log, radii);
    for (int64_t i = 0; i < count; ++i) radii[i] *= -2;
    apply(PointwiseOp::sqrt, radii);
    apply(PointwiseOp::cos, angles.data());
    for (int64_t i = 0; i < count; ++i) radii[i] *= angles[i];
  }
}

int significand_bits(DType dtype) {
  switch (dtype) {
    case DType::bfloat16:
      return 8;
    case DType::float16:
      return 11;
    case DType::float32:
      return 24;
    default:
      return 53;
  }
}

// The Fisher-Yates shuffle.
void permute_randomly(const Context& c, const Tensor& out, const std::optional<Generator>& generator) {
  check_fits(out.numel() - 1, out.dtype());
  fill_as_dense(c, out, DType::int64, {0}, [&](const Tensor& t) {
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
        if (is_complex(a.self.dtype())) {
          view_as_real(a.self).uniform_(a.from, a.to, a.generator);
          return a.self;
        }
        check_floating(a.self);
        check(a.from <= a.to, "the range from {} to {} is empty", a.from, a.to);
        // Drawing only as many bits as the dtype holds keeps a value from rounding up to 1.
        return fill_scaled(a, a.from, a.to - a.from, [&](Draws& d, std::span<double> block) {
          d.fill_uniform(block, significand_bits(a.self.dtype()));
        });
      },
  .vjp = {Arg::self, kNothing, [](const Args&, const Back& b) { return zeros_like(b.grad); }},
};

TAPER_OP(normal_,
         "aten::normal_(Tensor(a!) self, float mean=0., float std=1., *, Generator? generator=None) -> "
         "Tensor(a!)"){
  .tags = Tag::random,
  .direct =
      [](const Args& a) {
        if (is_complex(a.self.dtype())) {
          view_as_real(a.self).normal_(a.mean, a.std / std::numbers::sqrt2, a.generator);
          return a.self;
        }
        check_floating(a.self);
        check(a.std >= 0, "the standard deviation is negative: {}", a.std);
        return fill_scaled(a, a.mean, a.std, fill_normal);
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
        return fill_scaled(a, 0, -1 / a.lambd, [](Draws& d, std::span<double> block) {
          d.fill_uniform(block);
          for (double& x : block) x = 1 - x;  // This is exact.
          cpu::pointwise_function(PointwiseOp::log,
                                  DType::float64)({block.data(), {block.data()}, std::ssize(block)});
        });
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
        // Without `to`, the range ends at the dtype's largest value, or where a float stops holding every
        // integer.
        const int64_t to =
            a.to.value_or(is_integral(a.self.dtype()) ? 0 : int64_t{1} << significand_bits(a.self.dtype()));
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

TAPER_OP(multinomial,
         "aten::multinomial(Tensor self, SymInt num_samples, bool replacement=False, *, Generator? "
         "generator=None) -> Tensor"){
  .tags = Tag::writes_exact | Tag::random,
  .ref =
      [](const Args& a) {
        check_rank(a.self, 1, 2);
        check_floating(a.self);
        check(a.num_samples.example_() > 0, "there must be a sample to draw, not {}",
              a.num_samples.example_());
        _assert_async(all(isfinite(a.self) & (a.self >= 0)) & all(sum(a.self, {-1}) > 0),
                      "the weights must be finite, not negative and not all 0");
        const Tensor weights = a.self.to(DType::float64);
        // The largest of weight / Exp(1) falls on each class with a probability in proportion to its weight.
        if (!a.replacement)
          return topk(weights / empty_like(weights).exponential_(1, a.generator), a.num_samples)[1];
        // With replacement, look up uniform draws in the cumulative weights.
        const Tensor bounds = cumsum(weights, -1);
        const Tensor draws =
            bounds.new_empty(sizes_of(bounds).slice(0, bounds.dim() - 1) + SizeList{a.num_samples})
                .uniform_(0, 1, a.generator);
        return searchsorted(bounds, draws * bounds.slice(-1, -1), false, true);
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

TAPER_OP(random__to, "aten::random_.to(Tensor(a!) self, int to, *, Generator? generator=None) -> Tensor(a!)"){
  .tags = Tag::random,
  .ref = [](const Args& a) { return a.self.random_(0, a.to, a.generator); },
};
TAPER_OP(random_, "aten::random_(Tensor(a!) self, *, Generator? generator=None) -> Tensor(a!)"){
  .tags = Tag::random,
  .ref = [](const Args& a) { return a.self.random_(0, kNone, a.generator); },
};
TAPER_OP(randint_like,
         "aten::randint_like(Tensor self, SymInt high, *, ScalarType? dtype=None, Layout? layout=None, "
         "Device? device=None, bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor"){
  .tags = Tag::random | Tag::no_gradient,
  .ref =
      [](const Args& a) {
        return randint_like(a.self, 0, a.high, a.dtype, a.layout, a.device, kNone, a.memory_format);
      },
};
TAPER_OP(randint_like_low_dtype,
         "aten::randint_like.low_dtype(Tensor self, SymInt low, SymInt high, *, ScalarType? dtype=None, "
         "Layout? layout=None, Device? device=None, bool? pin_memory=None, MemoryFormat? memory_format=None) "
         "-> Tensor"){
  .tags = Tag::random | Tag::no_gradient,
  .ref =
      [](const Args& a) {
        return empty_like(a.self, a.dtype, a.layout, a.device, kNone, a.memory_format)
            .random_(a.low.value(), a.high.value());
      },
};

}  // namespace taper::detail
