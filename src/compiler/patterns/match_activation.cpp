// Recognizes GELU, SiLU and hardswish where a model spells them out in arithmetic.
//
// There are too many spellings to list. So the pointwise calls that lead from one tensor x to another are
// evaluated symbolically into a normal form, p(x) + q(x) * gate(r(x)), where p, q and r are polynomials and
// the gate is a function such as tanh. That form is then compared with those of the known activations.
#include <taper/ops.h>

#include <cmath>
#include <map>
#include <numbers>

#include "compiler/patterns/patterns.h"

namespace taper::detail {
namespace {

constexpr int kMaxActivationCalls = 12;
// If a coefficient leaves this range on the way, the spelling could overflow or underflow where the
// activation does not.
constexpr double kMinCoefficient = 1.0 / 32;
constexpr double kMaxCoefficient = 8;
// Models write constants with as many digits as float32 holds, and those round a few times when multiplied.
constexpr double kCoefficientTolerance = 3e-7;

// The coefficients of 1, x, x^2 and x^3.
using Polynomial = std::array<double, 4>;

// plain(x) + gain(x) * gate(argument(x)). If the gate is `clamp`, its limits are `low` and `high`.
struct NormalForm {
  bool has_gate() const { return gate != PointwiseOp::identity; }

  Polynomial plain = {};
  Polynomial gain = {};
  PointwiseOp gate = PointwiseOp::identity;
  Polynomial argument = {};
  double low = 0;
  double high = 0;
};
// It is empty if the expression has no normal form. The functions below pass that on.
using MaybeForm = std::optional<NormalForm>;

// Fails if `sum` already has a term of that power. Combining the two could cancel what the spelling rounds.
bool add_term(Polynomial& sum, size_t power, double coefficient) {
  if (power >= sum.size() || sum[power] != 0) return false;
  sum[power] = coefficient;
  return std::abs(coefficient) >= kMinCoefficient && std::abs(coefficient) <= kMaxCoefficient;
}

// Adds a * b to `sum`, on the terms of add_term().
bool add_product(Polynomial& sum, const Polynomial& a, const Polynomial& b) {
  for (size_t i = 0; i < a.size(); ++i) {
    for (size_t j = 0; j < b.size(); ++j) {
      if (a[i] != 0 && b[j] != 0 && !add_term(sum, i + j, a[i] * b[j])) return false;
    }
  }
  return true;
}

MaybeForm constant_form(double value) {
  NormalForm form;
  if (!add_term(form.plain, 0, value)) return std::nullopt;
  return form;
}

MaybeForm add_forms(const MaybeForm& a, const MaybeForm& b) {
  if (!a || !b || (a->has_gate() && b->has_gate())) return std::nullopt;
  NormalForm sum = a->has_gate() ? *a : *b;
  const Polynomial& addend = a->has_gate() ? b->plain : a->plain;
  if (!add_product(sum.plain, addend, {1})) return std::nullopt;
  return sum;
}

MaybeForm multiply_forms(const MaybeForm& a, const MaybeForm& b) {
  if (!a || !b || (a->has_gate() && b->has_gate())) return std::nullopt;
  const NormalForm& gated = a->has_gate() ? *a : *b;
  const Polynomial& factor = a->has_gate() ? b->plain : a->plain;
  NormalForm result = gated;
  result.plain = {};
  result.gain = {};
  if (!add_product(result.plain, gated.plain, factor) || !add_product(result.gain, gated.gain, factor))
    return std::nullopt;
  return result;
}

// Only a constant has a reciprocal, and 1 + exp(u), whose reciprocal is sigmoid(-u).
MaybeForm reciprocal_form(const NormalForm& a) {
  if (!a.has_gate()) return a.plain == Polynomial{a.plain[0]} ? constant_form(1 / a.plain[0]) : std::nullopt;
  if (a.gate != PointwiseOp::exp || a.plain != Polynomial{1} || a.gain != Polynomial{1}) return std::nullopt;
  NormalForm result{.gain = {1}, .gate = PointwiseOp::sigmoid};
  if (!add_product(result.argument, a.argument, {-1})) return std::nullopt;
  return result;
}

MaybeForm gated_form(PointwiseOp gate, const NormalForm& a) {
  if (a.has_gate()) return std::nullopt;
  return NormalForm{.gain = {1}, .gate = gate, .argument = a.plain};
}

// A model may apply the two limits in two calls, so a clamp of a clamp is one clamp.
MaybeForm clamped_form(NormalForm a, double low, double high) {
  if (!a.has_gate())
    return NormalForm{.gain = {1}, .gate = PointwiseOp::clamp, .argument = a.plain, .low = low, .high = high};
  if (a.gate != PointwiseOp::clamp || a.plain != Polynomial{} || a.gain != Polynomial{1}) return std::nullopt;
  a.low = std::max(a.low, low);
  a.high = std::min(a.high, high);
  return a;
}

// Returns the form of the call's result, given the forms `x` of its operands.
MaybeForm apply_to_forms(const PointwiseCall& call, const std::vector<NormalForm>& x) {
  switch (call.op) {
    case PointwiseOp::add:
      return add_forms(x[0], multiply_forms(x[1], constant_form(call.p)));
    case PointwiseOp::mul_add:
      return add_forms(x[0], multiply_forms(multiply_forms(x[1], constant_form(call.p)), x[2]));
    case PointwiseOp::mul:
      return multiply_forms(x[0], x[1]);
    case PointwiseOp::div:
      return multiply_forms(x[0], reciprocal_form(x[1]));
    case PointwiseOp::reciprocal:
      return reciprocal_form(x[0]);
    case PointwiseOp::neg:
      return multiply_forms(x[0], constant_form(-1));
    case PointwiseOp::square:
      return multiply_forms(x[0], x[0]);
    case PointwiseOp::cube:
      return multiply_forms(multiply_forms(x[0], x[0]), x[0]);
    case PointwiseOp::clamp:
      return clamped_form(x[0], call.p, call.q);
    default:
      return gated_form(call.op, x[0]);
  }
}

// erfc is left out. A model spells GELU with it to keep the digits of the negative tail, which `gelu` drops.
bool is_gate(PointwiseOp op) {
  using enum PointwiseOp;
  constexpr std::array kGates{exp, erf, tanh, sigmoid, hardsigmoid, clamp};
  return std::ranges::count(kGates, op) > 0;
}

// Whether apply_to_forms() knows the operation.
bool has_form_rule(PointwiseOp op) {
  using enum PointwiseOp;
  constexpr std::array kArithmetic{add, mul_add, mul, div, reciprocal, neg, square, cube};
  return is_gate(op) || std::ranges::count(kArithmetic, op) > 0;
}

bool forms_agree(const NormalForm& found, const NormalForm& exact) {
  const auto are_close = [](const Polynomial& a, const Polynomial& b) {
    return std::ranges::equal(
        a, b, [](double x, double y) { return std::abs(x - y) <= kCoefficientTolerance * std::abs(y); });
  };
  return found.gate == exact.gate && found.low == exact.low && found.high == exact.high &&
         are_close(found.plain, exact.plain) && are_close(found.gain, exact.gain) &&
         are_close(found.argument, exact.argument);
}

// Returns the activation that computes `form`, if there is one.
std::optional<PointwiseOp> activation_of(const NormalForm& form) {
  constexpr double kRootHalf = std::numbers::sqrt2 / 2;
  constexpr double kSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr double kCubic = kSlope * 0.044715;
  constexpr Polynomial kX{0, 1};
  constexpr Polynomial kHalfX{0, 0.5};
  // Some have two forms, since 1 + tanh(u) = 2 * sigmoid(2u).
  constexpr std::pair<PointwiseOp, NormalForm> kActivations[] = {
    {PointwiseOp::gelu, NormalForm{kHalfX, kHalfX, PointwiseOp::erf, {0, kRootHalf}}},
    {PointwiseOp::gelu_tanh, NormalForm{kHalfX, kHalfX, PointwiseOp::tanh, {0, kSlope, 0, kCubic}}},
    {PointwiseOp::gelu_tanh, NormalForm{{}, kX, PointwiseOp::sigmoid, {0, 2 * kSlope, 0, 2 * kCubic}}},
    {PointwiseOp::silu, NormalForm{{}, kX, PointwiseOp::sigmoid, kX}},
    {PointwiseOp::silu, NormalForm{kHalfX, kHalfX, PointwiseOp::tanh, kHalfX}},
    {PointwiseOp::hardswish, NormalForm{{}, kX, PointwiseOp::hardsigmoid, kX}},
    {PointwiseOp::hardswish, NormalForm{{}, {0, 1.0 / 6}, PointwiseOp::clamp, {3, 1}, 0, 6}},
    {PointwiseOp::hardswish, NormalForm{{}, kX, PointwiseOp::clamp, {0.5, 1.0 / 6}, 0, 1}},
  };
  for (const auto& [activation, known] : kActivations) {
    if (forms_agree(form, known)) return activation;
  }
  return std::nullopt;
}

// The calls of a candidate, each with its result, latest first.
using Spelling = std::vector<std::pair<Tensor, PointwiseCall>>;

// The calls must read only `x`, numbers and each other.
std::optional<PointwiseOp> identify_activation(const Spelling& spelling, const Tensor& x) {
  std::map<Symbol, NormalForm> forms{{symbol_of(x), NormalForm{.plain = {0, 1}}}};
  for (auto entry = spelling.rbegin(); entry != spelling.rend(); ++entry) {
    const auto& [result, call] = *entry;
    std::vector<NormalForm> operands;
    for (const Tensor& t : call.operands) {
      const std::optional<double> number = as_number(t);
      const MaybeForm operand = number ? constant_form(*number) : MaybeForm(forms.at(symbol_of(t)));
      if (!operand) return std::nullopt;
      operands.push_back(*operand);
    }
    const MaybeForm form = apply_to_forms(call, operands);
    if (!form) return std::nullopt;
    forms[symbol_of(result)] = *form;
  }
  return activation_of(forms.at(symbol_of(spelling[0].first)));
}

Tensor call_activation(PointwiseOp activation, const Tensor& x) {
  if (activation == PointwiseOp::silu) return silu(x);
  if (activation == PointwiseOp::hardswish) return hardswish(x);
  return gelu(x, activation == PointwiseOp::gelu ? "none" : "tanh");
}

}  // namespace

// Walks back from the node, always to the latest call that it has not yet seen. Whenever the calls so far
// read only one tensor, that tensor may be the activation's input.
Replacement match_activation(const Matcher& m, const Node& node) {
  std::optional<PointwiseCall> call = match_float32_pointwise(node);
  if (!call || (call->op != PointwiseOp::mul && call->op != PointwiseOp::div)) return {};
  Tensor latest = node.result();
  // The tensors that the calls so far read, by their producers, latest first.
  std::map<const Node*, Tensor, std::greater<>> frontier;
  Spelling spelling;
  bool has_gate = false;
  while (call && has_form_rule(call->op) && std::ssize(spelling) < kMaxActivationCalls) {
    has_gate = has_gate || is_gate(call->op);
    spelling.emplace_back(latest, *call);
    for (const Tensor& t : call->operands) {
      if (as_number(t)) continue;
      // All tensors without a producer share one entry, so this also gives up on a second such tensor.
      const Tensor& known = frontier.try_emplace(m.producer(t), t).first->second;
      if (t.dtype() != DType::float32 || !is_same_value(known, t)) return {};
    }
    if (frontier.empty()) return {};
    latest = frontier.begin()->second;
    const std::optional<PointwiseOp> found =
        frontier.size() == 1 && has_gate ? identify_activation(spelling, latest) : std::nullopt;
    // Each spelling of hardswish has its own gradient at the two corners.
    if (found == PointwiseOp::hardswish && m.keeps_gradients()) return {};
    if (found) return [activation = *found, latest] { return call_activation(activation, latest); };
    frontier.erase(frontier.begin());
    call = m.pointwise_of(latest);
  }
  return {};
}

}  // namespace taper::detail
