// The log-densities of the common families of distributions, and the check of their arguments. The arguments
// of each broadcast together.
#include <numbers>

#include "backends/cpu/kernels/pointwise/evaluator.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

constexpr double kLogSqrtTwoPi = 0.91893853320467274178;

// Whether a formula's kernel takes these operands: all are float32, or all float64.
bool share_wide_dtype(std::initializer_list<const Tensor*> operands) {
  const DType dtype = (*operands.begin())->dtype();
  return (dtype == DType::float32 || dtype == DType::float64) &&
         std::ranges::all_of(operands, [&](const Tensor* t) { return t->dtype() == dtype; });
}

Spec formula_spec(std::initializer_list<const Tensor*> operands) {
  Shape shape;
  for (const Tensor* t : operands) shape = broadcast_shapes(shape, t->shape());
  return {shape, (*operands.begin())->dtype(), dense_strides(shape, result_order(shape, operands))};
}

// Computes a pointwise formula in one pass.
void fill_formula(const Context& c, const FusedProgram& formula, std::initializer_list<const Tensor*> inputs,
                  const Tensor& out) {
  std::array<cpu::Operand, FusedProgram::kMaxInputs + 1> operands{operand(out)};
  size_t count = 1;
  for (const Tensor* t : inputs) operands[count++] = operand(*t, out.shape());
  cpu::evaluate(c, cpu::Evaluator(formula, out.dtype()), out.shape(), std::span(operands).first(count));
}

// Returns count * log_p, where no trial of an impossible outcome adds nothing.
Tensor log_chance_of(const Tensor& count, const Tensor& log_p) {
  return count * where((count == 0) & isinf(log_p), 0, log_p);
}

Tensor log_beta(const Tensor& a, const Tensor& b) { return lgamma(a) + lgamma(b) - lgamma(a + b); }

template <class T>
bool is_each_within(const op_all_within::Args& a) {
  const auto low = static_cast<T>(a.low);
  const auto high = static_cast<T>(a.high);
  const Tensor dense = as_dense(a.self, dtype_of<T>());
  const T* values = pointer<T>(dense);
  return std::all_of(values, values + a.self.numel(), [&](T x) {
    return (a.open_low ? x > low : x >= low) && (a.open_high ? x < high : x <= high) &&
           (!a.whole || x - std::floor(x) == 0);
  });
}

}  // namespace

// Whether every element lies from `low` to `high`, and with `whole` is an integer. An open bound is left out
// of the range. NaN lies in no range.
TAPER_OP(all_within,
         "taper::all_within(Tensor self, float low, float high, bool open_low=False, bool open_high=False, "
         "bool whole=False) -> bool"){
  .tags = Tag::data_dependent,
  // The vectorized reductions of the ref are faster for a large tensor.
  .accepts = [](const Args& a) { return a.self.numel() <= 1024 && !is_complex(a.self.dtype()); },
  .direct = [](const Args& a) -> Scalar {
    return a.self.dtype() == DType::float32 ? is_each_within<float>(a) : is_each_within<double>(a);
  },
  .ref = [](const Args& a) -> Scalar {
    check_real(a.self);
    if (a.self.numel() == 0) return true;
    const Tensor lowest = amin(a.self);
    const Tensor highest = amax(a.self);
    Tensor holds = (a.open_low ? lowest > a.low : lowest >= a.low) &
                   (a.open_high ? highest < a.high : highest <= a.high);
    if (a.whole && !is_integral(a.self.dtype())) holds = holds & (amax(a.self - floor(a.self)) == 0);
    return holds.item();
  },
};

TAPER_OP(normal_log_prob, "taper::normal_log_prob(Tensor value, Tensor loc, Tensor scale) -> Tensor"){
  .tags = Tag::widen_half,
  .accepts = [](const Args& a) { return share_wide_dtype({&a.value, &a.loc, &a.scale}); },
  .meta = [](const Args& a) { return formula_spec({&a.value, &a.loc, &a.scale}); },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        static const FusedProgram formula = [] {
          using enum PointwiseOp;
          FusedProgram p(3);
          const auto z = p.append(div, {p.append(add, {0, 1}, -1), 2});
          const auto at_peak =
              p.append(add, {p.append(constant, {}, -kLogSqrtTwoPi), p.append(log, {2})}, -1);
          p.append(mul_add, {at_peak, z, z}, -0.5);
          return p;
        }();
        fill_formula(c, formula, {&a.value, &a.loc, &a.scale}, out);
      },
  .ref =
      [](const Args& a) {
        const Tensor z = (a.value - a.loc) / a.scale;
        return addcmul(-kLogSqrtTwoPi - log(a.scale), z, z, -0.5);
      },
};

// The Kullback-Leibler divergence of the normal distribution p from q.
TAPER_OP(normal_kl, "taper::normal_kl(Tensor p_loc, Tensor p_scale, Tensor q_loc, Tensor q_scale) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor ratio = a.p_scale / a.q_scale;
        const Tensor shift = (a.p_loc - a.q_loc) / a.q_scale;
        return addcmul(addcmul(-0.5 - log(ratio), ratio, ratio, 0.5), shift, shift, 0.5);
      },
};

TAPER_OP(laplace_log_prob, "taper::laplace_log_prob(Tensor value, Tensor loc, Tensor scale) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return addcdiv(-log(a.scale * 2), abs(a.value - a.loc), a.scale, -1); },
};

TAPER_OP(cauchy_log_prob, "taper::cauchy_log_prob(Tensor value, Tensor loc, Tensor scale) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        return -log(a.scale * std::numbers::pi) - log1p(square((a.value - a.loc) / a.scale));
      },
};

TAPER_OP(student_t_log_prob,
         "taper::student_t_log_prob(Tensor value, Tensor df, Tensor loc, Tensor scale) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor power = (a.df + 1) * 0.5;
        const Tensor at_peak =
            lgamma(power) - lgamma(a.df * 0.5) - log(sqrt(a.df * std::numbers::pi) * a.scale);
        return addcmul(at_peak, power, log1p(square((a.value - a.loc) / a.scale) / a.df), -1);
      },
};

TAPER_OP(gamma_log_prob, "taper::gamma_log_prob(Tensor value, Tensor concentration, Tensor rate) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor normalizer = xlogy(a.concentration, a.rate) - lgamma(a.concentration);
        return addcmul(normalizer + xlogy(a.concentration - 1, a.value), a.rate, a.value, -1);
      },
};

TAPER_OP(beta_log_prob,
         "taper::beta_log_prob(Tensor value, Tensor concentration1, Tensor concentration0) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        return xlogy(a.concentration1 - 1, a.value) + special_xlog1py(a.concentration0 - 1, -a.value) -
               log_beta(a.concentration1, a.concentration0);
      },
};

// The last dimension holds the components.
TAPER_OP(dirichlet_log_prob, "taper::dirichlet_log_prob(Tensor value, Tensor concentration) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor normalizer = lgamma(sum(a.concentration, {-1})) - sum(lgamma(a.concentration), {-1});
        return sum(xlogy(a.concentration - 1, a.value), {-1}) + normalizer;
      },
};

TAPER_OP(poisson_log_prob, "taper::poisson_log_prob(Tensor value, Tensor rate) -> Tensor"){
  .tags = Tag::widen_half,
  .ref = [](const Args& a) { return xlogy(a.value, a.rate) - a.rate - lgamma(a.value + 1); },
};

TAPER_OP(binomial_log_prob,
         "taper::binomial_log_prob(Tensor value, Tensor total_count, Tensor logits) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        const Tensor failures = a.total_count - a.value;
        const Tensor log_ways = lgamma(a.total_count + 1) - lgamma(a.value + 1) - lgamma(failures + 1);
        return log_ways + log_chance_of(a.value, log_sigmoid(a.logits)) +
               log_chance_of(failures, log_sigmoid(-a.logits));
      },
};

// `value` counts the successes before `total_count` failures.
TAPER_OP(negative_binomial_log_prob,
         "taper::negative_binomial_log_prob(Tensor value, Tensor total_count, Tensor logits) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        // Waiting for no failure surely gives no success, and there is one way to do that.
        const Tensor failures = where(a.total_count + a.value == 0, 1, a.total_count);
        const Tensor log_ways = lgamma(failures + a.value) - lgamma(a.value + 1) - lgamma(failures);
        return log_ways + log_chance_of(a.value, log_sigmoid(a.logits)) +
               log_chance_of(a.total_count, log_sigmoid(-a.logits));
      },
};

// `logits` are normalized along their last dimension, in which `value` has the indices.
TAPER_OP(categorical_log_prob, "taper::categorical_log_prob(Tensor value, Tensor logits) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.logits, 1, kMaxRank, "logits");
        const TensorList both = broadcast_tensors({a.value.to(DType::int64).unsqueeze(-1), a.logits});
        return gather(both[1], -1, both[0].slice(-1, 0, 1)).squeeze(-1);
      },
};

// The entropy along the last dimension, given the probabilities and their logarithms.
TAPER_OP(categorical_entropy, "taper::categorical_entropy(Tensor probs, Tensor logits) -> Tensor"){
  .tags = Tag::widen_half,
  .ref =
      [](const Args& a) {
        // A class that is masked out adds 0, and not 0 times infinity.
        const double lowest = a.logits.dtype() == DType::float64 ? std::numeric_limits<double>::lowest()
                                                                 : std::numeric_limits<float>::lowest();
        return -sum(a.probs * clamp_min(a.logits, lowest), {-1});
      },
};

}  // namespace taper::detail
