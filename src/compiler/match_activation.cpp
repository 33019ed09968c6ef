// GELU and its kin have too many spellings to list. So a few smooth steps that lead from one tensor to
// another are tried on sample values, and compared with each activation that has a step of its own.
#include <taper/ops.h>

#include <cmath>
#include <map>

#include "compiler/patterns.h"

namespace taper::detail {
namespace {

constexpr int kMostSteps = 12;

// Steps that cannot hide a narrow difference between two samples.
bool is_smooth(Step step) {
  constexpr std::array kSmooth{Step::add,    Step::mul,  Step::div,        Step::mul_add,     Step::neg,
                               Step::square, Step::cube, Step::reciprocal, Step::exp,         Step::erf,
                               Step::erfc,   Step::tanh, Step::sigmoid,    Step::hardsigmoid, Step::clamp};
  return std::ranges::count(kSmooth, step) > 0;
}

// Dense where activations bend, and then every power of two and the values that are not finite.
Tensor samples() {
  std::vector<float> values{0, INFINITY, -INFINITY, NAN};
  for (int i = -128; i < 128; ++i) values.push_back((static_cast<float>(i) + 0.37F) / 16);
  for (int power = -40; power <= 100; ++power)
    values.insert(values.end(), {std::ldexp(1.0F, power), std::ldexp(-1.0F, power)});
  return tensor(values);
}

// To the rounding of a few float32 steps.
bool agree(const Tensor& x, const Tensor& a, const Tensor& b) {
  for (int64_t i = 0; i < x.numel(); ++i) {
    const float left = pointer<float>(a)[i];
    const float right = pointer<float>(b)[i];
    const float input = pointer<float>(x)[i];
    const bool close = std::isfinite(input) && std::abs(left - right) <= 5e-7F * std::abs(input);
    if (!close && left != right && !(std::isnan(left) && std::isnan(right))) return false;
  }
  return true;
}

Replacement identify(const Matcher& m, const Node& node, const Tensor& leaf) {
  const Tensor x = samples();
  Values arguments = node.inputs;
  for (Value& argument : arguments) {
    if (!argument.is<Tensor>()) continue;
    argument = m.probe(argument.get<Tensor>(), leaf, x);
    if (argument.is_none()) return {};
  }
  Values results;
  call(*node.op, arguments, results);
  const Tensor y = results[0].get<Tensor>().contiguous();
  using Activation = Tensor (*)(const Tensor&);
  for (const Activation activation : {Activation([](const Tensor& t) { return gelu(t, "none"); }),
                                      Activation([](const Tensor& t) { return gelu(t, "tanh"); }),
                                      Activation(silu), Activation(hardswish)}) {
    if (y.numel() == x.numel() && agree(x, y, activation(x))) return [=] { return activation(leaf); };
  }
  return {};
}

}  // namespace

Replacement match_activation(const Matcher& m, const Node& node) {
  std::optional<Pointwise> step = node.result().dtype() == DType::float32 ? as_pointwise(node) : std::nullopt;
  if (!step || (step->step != Step::mul && step->step != Step::div)) return {};
  // The tensors that the steps so far read, latest first.
  std::map<const Node*, Tensor, std::greater<>> frontier;
  bool bends = false;
  for (int count = 0; step && is_smooth(step->step) && count < kMostSteps; ++count) {
    bends = bends || (step->step >= Step::exp && step->step <= Step::clamp);
    for (const Tensor& t : step->operands) {
      if (as_number(t)) continue;
      const auto [place, added] = frontier.try_emplace(m.producer(t), t);
      if (t.dtype() != DType::float32 || !is_same_value(place->second, t)) return {};
    }
    if (frontier.empty()) return {};
    const Tensor latest = frontier.begin()->second;
    if (frontier.size() == 1 && bends) {
      if (Replacement found = identify(m, node, latest)) return found;
    }
    frontier.erase(frontier.begin());
    step = m.step_of(latest);
  }
  return {};
}

}  // namespace taper::detail
