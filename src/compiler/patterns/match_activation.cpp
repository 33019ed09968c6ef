// GELU and its kin have too many spellings to list. So the steps that lead from one tensor to another are
// brought to a normal form, which is compared with those of the activations that have a step of their own.
#include <taper/ops.h>

#include <cmath>
#include <map>
#include <numbers>

#include "compiler/patterns/patterns.h"

namespace taper::detail {
namespace {

constexpr int kMostSteps = 12;
// A spelling whose coefficients leave this range on the way could overflow or underflow where the
// activation does not.
constexpr double kSmallestCoefficient = 1.0 / 32;
constexpr double kLargestCoefficient = 8;
// Constants are written with as many digits as float32 holds, and round a few times when multiplied.
constexpr double kTolerance = 3e-7;

// The coefficients of 1, x, x^2 and x^3.
using Polynomial = std::array<double, 4>;

// plain(x) + gain(x) * gate(argument(x)). A gate that clamps does so into [low, high].
struct Form {
  bool has_gate() const { return gate != PointwiseOp::identity; }

  Polynomial plain = {}, gain = {};
  PointwiseOp gate = PointwiseOp::identity;
  Polynomial argument = {};
  double low = 0, high = 0;
};
using MaybeForm = std::optional<Form>;

// Like terms are never combined, as they could cancel what the spelling rounds.
bool add_term(Polynomial& sum, size_t power, double coefficient) {
  if (power >= sum.size() || sum[power] != 0) return false;
  sum[power] = coefficient;
  return std::abs(coefficient) >= kSmallestCoefficient && std::abs(coefficient) <= kLargestCoefficient;
}

bool add_product(Polynomial& sum, const Polynomial& a, const Polynomial& b) {
  for (size_t i = 0; i < a.size(); ++i) {
    for (size_t j = 0; j < b.size(); ++j) {
      if (a[i] != 0 && b[j] != 0 && !add_term(sum, i + j, a[i] * b[j])) return false;
    }
  }
  return true;
}

MaybeForm constant(double value) {
  Form form;
  return add_term(form.plain, 0, value) ? MaybeForm(form) : std::nullopt;
}

MaybeForm sum_of(const MaybeForm& a, const MaybeForm& b) {
  if (!a || !b || (a->has_gate() && b->has_gate())) return std::nullopt;
  Form sum = a->has_gate() ? *a : *b;
  return add_product(sum.plain, a->has_gate() ? b->plain : a->plain, {1}) ? MaybeForm(sum) : std::nullopt;
}

MaybeForm product_of(const MaybeForm& a, const MaybeForm& b) {
  if (!a || !b || (a->has_gate() && b->has_gate())) return std::nullopt;
  const Form& gated = a->has_gate() ? *a : *b;
  const Polynomial& factor = a->has_gate() ? b->plain : a->plain;
  Form result = gated;
  result.plain = {};
  result.gain = {};
  const bool fits =
      add_product(result.plain, gated.plain, factor) && add_product(result.gain, gated.gain, factor);
  return fits ? MaybeForm(result) : std::nullopt;
}

// Of a constant, or of 1 + exp(u), which gives sigmoid(-u).
MaybeForm reciprocal_of(const Form& a) {
  if (!a.has_gate()) return a.plain == Polynomial{a.plain[0]} ? constant(1 / a.plain[0]) : std::nullopt;
  if (a.gate != PointwiseOp::exp || a.plain != Polynomial{1} || a.gain != Polynomial{1}) return std::nullopt;
  Form result{.gain = {1}, .gate = PointwiseOp::sigmoid};
  return add_product(result.argument, a.argument, {-1}) ? MaybeForm(result) : std::nullopt;
}

MaybeForm gate_of(PointwiseOp gate, const Form& a) {
  return a.has_gate() ? std::nullopt : MaybeForm({.gain = {1}, .gate = gate, .argument = a.plain});
}

// The two limits may come in two steps.
MaybeForm clamp_of(Form a, double low, double high) {
  if (!a.has_gate())
    return Form{.gain = {1}, .gate = PointwiseOp::clamp, .argument = a.plain, .low = low, .high = high};
  if (a.gate != PointwiseOp::clamp || a.plain != Polynomial{} || a.gain != Polynomial{1}) return std::nullopt;
  a.low = std::max(a.low, low);
  a.high = std::min(a.high, high);
  return a;
}

MaybeForm apply_to_forms(const Pointwise& step, const std::vector<Form>& x) {
  switch (step.step) {
    case PointwiseOp::add:
      return sum_of(x[0], product_of(x[1], constant(step.p)));
    case PointwiseOp::mul_add:
      return sum_of(x[0], product_of(product_of(x[1], constant(step.p)), x[2]));
    case PointwiseOp::mul:
      return product_of(x[0], x[1]);
    case PointwiseOp::div:
      return product_of(x[0], reciprocal_of(x[1]));
    case PointwiseOp::reciprocal:
      return reciprocal_of(x[0]);
    case PointwiseOp::neg:
      return product_of(x[0], constant(-1));
    case PointwiseOp::square:
      return product_of(x[0], x[0]);
    case PointwiseOp::cube:
      return product_of(product_of(x[0], x[0]), x[0]);
    case PointwiseOp::clamp:
      return clamp_of(x[0], step.p, step.q);
    default:
      return gate_of(step.step, x[0]);
  }
}

// Not erfc: a GELU is spelled with it to keep the digits of its negative tail, which the gelu step drops.
bool is_gate(PointwiseOp step) {
  constexpr std::array kGates{PointwiseOp::exp,     PointwiseOp::erf,         PointwiseOp::tanh,
                              PointwiseOp::sigmoid, PointwiseOp::hardsigmoid, PointwiseOp::clamp};
  return std::ranges::count(kGates, step) > 0;
}

bool has_form(PointwiseOp step) {
  constexpr std::array kArithmetic{PointwiseOp::add,    PointwiseOp::mul_add,    PointwiseOp::mul,
                                   PointwiseOp::div,    PointwiseOp::reciprocal, PointwiseOp::neg,
                                   PointwiseOp::square, PointwiseOp::cube};
  return is_gate(step) || std::ranges::count(kArithmetic, step) > 0;
}

bool agree(const Form& a, const Form& b) {
  const auto same = [](const Polynomial& found, const Polynomial& exact) {
    return std::ranges::equal(found, exact,
                              [](double x, double y) { return std::abs(x - y) <= kTolerance * std::abs(y); });
  };
  return a.gate == b.gate && a.low == b.low && a.high == b.high && same(a.plain, b.plain) &&
         same(a.gain, b.gain) && same(a.argument, b.argument);
}

// The step that computes `form`, if there is one.
std::optional<PointwiseOp> activation_of(const Form& form) {
  constexpr double kRootHalf = std::numbers::sqrt2 / 2;
  constexpr double kSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr double kCubic = kSlope * 0.044715;
  constexpr Polynomial kX{0, 1};
  constexpr Polynomial kHalfX{0, 0.5};
  constexpr std::pair<PointwiseOp, Form> kActivations[] = {
    {PointwiseOp::gelu, Form{kHalfX, kHalfX, PointwiseOp::erf, {0, kRootHalf}}},
    {PointwiseOp::gelu_tanh, Form{kHalfX, kHalfX, PointwiseOp::tanh, {0, kSlope, 0, kCubic}}},
    {PointwiseOp::gelu_tanh, Form{{}, kX, PointwiseOp::sigmoid, {0, 2 * kSlope, 0, 2 * kCubic}}},
    {PointwiseOp::silu, Form{{}, kX, PointwiseOp::sigmoid, kX}},
    {PointwiseOp::silu, Form{kHalfX, kHalfX, PointwiseOp::tanh, kHalfX}},
    {PointwiseOp::hardswish, Form{{}, kX, PointwiseOp::hardsigmoid, kX}},
    {PointwiseOp::hardswish, Form{{}, {0, 1.0 / 6}, PointwiseOp::clamp, {3, 1}, 0, 6}},
    {PointwiseOp::hardswish, Form{{}, kX, PointwiseOp::clamp, {0.5, 1.0 / 6}, 0, 1}},
  };
  for (const auto& [step, known] : kActivations) {
    if (agree(form, known)) return step;
  }
  return std::nullopt;
}

// Each step with its result, latest first.
using Spelling = std::vector<std::pair<Tensor, Pointwise>>;

// The steps read only `leaf`, numbers and each other.
std::optional<PointwiseOp> identify(const Spelling& spelling, const Tensor& leaf) {
  std::map<Symbol, Form> forms{{symbol_of(leaf), Form{.plain = {0, 1}}}};
  for (auto entry = spelling.rbegin(); entry != spelling.rend(); ++entry) {
    const auto& [result, step] = *entry;
    std::vector<Form> operands;
    for (const Tensor& t : step.operands) {
      const std::optional<double> number = as_number(t);
      const MaybeForm operand = number ? constant(*number) : MaybeForm(forms.at(symbol_of(t)));
      if (!operand) return std::nullopt;
      operands.push_back(*operand);
    }
    const MaybeForm form = apply_to_forms(step, operands);
    if (!form) return std::nullopt;
    forms[symbol_of(result)] = *form;
  }
  return activation_of(forms.at(symbol_of(spelling[0].first)));
}

Tensor activate(PointwiseOp activation, const Tensor& x) {
  if (activation == PointwiseOp::silu) return silu(x);
  if (activation == PointwiseOp::hardswish) return hardswish(x);
  return gelu(x, activation == PointwiseOp::gelu ? "none" : "tanh");
}

}  // namespace

Replacement match_activation(const Matcher& m, const Node& node) {
  Tensor latest = node.result();
  std::optional<Pointwise> step = latest.dtype() == DType::float32 ? as_pointwise(node) : std::nullopt;
  if (!step || (step->step != PointwiseOp::mul && step->step != PointwiseOp::div)) return {};
  // The tensors that the steps so far read, latest first.
  std::map<const Node*, Tensor, std::greater<>> frontier;
  Spelling spelling;
  bool has_gate = false;
  while (step && has_form(step->step) && std::ssize(spelling) < kMostSteps) {
    has_gate = has_gate || is_gate(step->step);
    spelling.emplace_back(latest, *step);
    for (const Tensor& t : step->operands) {
      if (as_number(t)) continue;
      const auto [place, added] = frontier.try_emplace(m.producer(t), t);
      if (t.dtype() != DType::float32 || !is_same_value(place->second, t)) return {};
    }
    if (frontier.empty()) return {};
    latest = frontier.begin()->second;
    const std::optional<PointwiseOp> found =
        frontier.size() == 1 && has_gate ? identify(spelling, latest) : std::nullopt;
    // Each spelling of hardswish has its own gradient at the two corners.
    if (found == PointwiseOp::hardswish && m.keeps_gradients()) return {};
    if (found) return [activation = *found, latest] { return activate(activation, latest); };
    frontier.erase(frontier.begin());
    step = m.step_of(latest);
  }
  return {};
}

}  // namespace taper::detail
