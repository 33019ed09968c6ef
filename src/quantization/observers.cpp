#include "quantization/observers.h"

#include <taper/ops.h>

#include <cmath>
#include <set>

#include "runtime/files/loading.h"
#include "runtime/modes.h"
#include "runtime/session.h"

namespace taper::detail {
namespace {

// The distribution of one activation. A first pass over the samples finds the range, and a second may fill a
// histogram over that range.
class RangeObserver {
 public:
  void widen(const Tensor& t) {
    const auto low = amin(t).item<float>();
    const auto high = amax(t).item<float>();
    check(std::isfinite(low) && std::isfinite(high),
          "the input is not finite on the calibration data. Mend that, or exclude this module");
    range_.low = std::min(range_.low, low);
    range_.high = std::max(range_.high, high);
  }

  // Zeros are not counted, as every range represents them exactly.
  void count(const Tensor& t) {
    if (range_.low == range_.high) return;
    const Tensor values = t.to(DType::float32).contiguous();
    const double bins_per_unit = kBins / (double{range_.high} - range_.low);
    counts_.resize(kBins);
    for (const float x : std::span(pointer<const float>(values), values.numel())) {
      if (x == 0 || !(x >= range_.low && x <= range_.high)) continue;
      const auto bin = static_cast<int64_t>((x - double{range_.low}) * bins_per_unit);
      ++counts_[std::min(bin, kBins - 1)];
    }
  }

  // Without a histogram it is the whole range. Otherwise each end is searched in turn while the other stays,
  // twice.
  ValueRange best_range() const {
    if (counts_.empty()) return range_;
    const auto zero_bin = static_cast<int64_t>(-range_.low / bin_width());
    int64_t first = 0;
    int64_t last = kBins;
    double min_error = squared_error(first, last);
    const auto keep_if_better = [&](int64_t tried_first, int64_t tried_last) {
      const double error = squared_error(tried_first, tried_last);
      if (error >= min_error) return;
      min_error = error;
      first = tried_first;
      last = tried_last;
    };
    for (int round = 0; round < 2; ++round) {
      for (int64_t end = kBins; end > zero_bin + kSearchStep; end -= kSearchStep) keep_if_better(first, end);
      for (int64_t start = 0; start < zero_bin - kSearchStep; start += kSearchStep)
        keep_if_better(start, last);
    }
    return {edge_of(first), edge_of(last)};
  }

 private:
  static constexpr int64_t kBins = 2048;
  static constexpr int64_t kSearchStep = 8;  // In bins.

  double bin_width() const { return (double{range_.high} - range_.low) / kBins; }
  float edge_of(int64_t bin) const {
    return static_cast<float>(range_.low + bin_width() * static_cast<double>(bin));
  }

  // Estimates the error of quantizing to the range of bins [first, last). Rounding costs each value step^2 /
  // 12 on average, and a value outside the range is also off by its distance from it.
  double squared_error(int64_t first, int64_t last) const {
    const double width = bin_width();
    const double step = width * static_cast<double>(last - first) / 255;
    double total = 0;
    for (int64_t i = 0; i < kBins; ++i) {
      const double outside = width * (static_cast<double>(std::max(first - i, i + 1 - last)) - 0.5);
      total += counts_[i] * (step * step / 12 + (outside > 0 ? outside * outside : 0));
    }
    return total;
  }

  ValueRange range_;
  std::vector<double> counts_;
};

// Runs the samples in turn on a copy of the model's state, in eval mode if there is one. Before each node, it
// calls `visit` with the node and the values that are alive, indexed by symbol.
void run_and_visit(const Exported& model, std::span<const Sample> samples,
                   FunctionRef<void(const Node&, const Values&)> visit) {
  const Program program = make_program(in_eval_mode(model), "", {.optimize = false});
  const ProgramSession& session = program.session_();
  const Interpreter interpreter(graph_in_mode(model, session.is_training()));
  for (const Sample& sample : samples) {
    Values inputs(session.weights().begin(), session.weights().end());
    for (size_t i = 0; i < sample.size(); ++i) {
      if (!model.signature.inputs[i].is_constant)
        inputs.push_back(sample[i].is<Tensor>() ? sample[i].get<Tensor>().clone() : sample[i]);
    }
    Interpreter::Frame frame(interpreter.graph());
    interpreter.run(inputs, frame, [&](size_t index) {
      visit(interpreter.graph().nodes[index], frame.slots);
      return index;
    });
  }
}

// Returns "a.b" for "a.b.c", and "" for "a".
std::string parent_module(const std::string& path) {
  const size_t dot = path.rfind('.');
  return dot == std::string::npos ? std::string() : path.substr(0, dot);
}

}  // namespace

Exported in_eval_mode(Exported model) {
  try {
    graph_in_mode(model, false);
    model.starts_training = false;
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
  }
  return model;
}

void observe_ranges(const Exported& model, std::span<const Sample> samples, std::span<Layer> layers,
                    bool clip) {
  struct ObservedUse {
    WeightUse* use = nullptr;
    RangeObserver observer;
  };
  std::map<Symbol, ObservedUse> by_result;
  for (Layer& layer : layers) {
    for (WeightUse& use : layer.uses) {
      if (use.kind != WeightUse::Kind::embedding)
        by_result[symbol_of(model.graph.nodes[use.node].result())].use = &use;
    }
  }
  const auto for_each_input = [&](FunctionRef<void(RangeObserver&, const Tensor&)> body) {
    run_and_visit(model, samples, [&](const Node& node, const Values& alive) {
      const auto found = by_result.find(node.outputs.empty() ? kNoSymbol : symbol_of(node.outputs[0]));
      if (found == by_result.end()) return;
      const WeightUse& use = *found->second.use;
      Tensor input = substitute(node.input(use.input), alive).get<Tensor>();
      if (use.column_scales.defined()) input = input * use.column_scales;
      if (input.numel() > 0) on_behalf_of(node, [&] { body(found->second.observer, input); });
    });
  };
  for_each_input([](RangeObserver& observer, const Tensor& input) { observer.widen(input); });
  if (clip) for_each_input([](RangeObserver& observer, const Tensor& input) { observer.count(input); });
  for (auto& [symbol, observed] : by_result) observed.use->input_range = observed.observer.best_range();
}

void observe_outliers(const Exported& model, std::span<const Sample> samples, std::span<Layer> layers) {
  // Groups take longer, so they must leave this many times less squared error.
  constexpr double kMinGain = 2.5;
  constexpr size_t kMaxSamples = 4;
  struct Errors {
    WeightUse* use = nullptr;
    double by_rows = 0;
    double by_groups = 0;
  };
  std::map<Symbol, Errors> by_result;
  for (Layer& layer : layers) {
    for (WeightUse& use : layer.uses) {
      if (use.has_whole_groups()) by_result[symbol_of(model.graph.nodes[use.node].result())].use = &use;
    }
  }
  run_and_visit(
      model, samples.first(std::min(samples.size(), kMaxSamples)),
      [&](const Node& node, const Values& alive) {
        const auto found = by_result.find(node.outputs.empty() ? kNoSymbol : symbol_of(node.outputs[0]));
        if (found == by_result.end()) return;
        Errors& errors = found->second;
        Tensor input = substitute(node.input(errors.use->input), alive).get<Tensor>().to(DType::float32);
        if (errors.use->column_scales.defined()) input = input * errors.use->column_scales;
        // Each row counts alike, however long it is.
        input = input /
                clamp_min(linalg_vector_norm(input, 2, Shape{-1}, true), std::numeric_limits<float>::min());
        errors.by_rows += sum(square(fake_quantize_rows(input) - input)).item<double>();
        errors.by_groups += sum(square(fake_quantize_groups(input) - input)).item<double>();
      });
  for (auto& [symbol, errors] : by_result)
    errors.use->has_outliers = errors.by_rows > kMinGain * errors.by_groups;
}

std::map<std::string, TensorList> inputs_by_module(const Exported& model, const Sample& sample) {
  // For each value that depends on the model's inputs, the module that made it.
  std::map<Symbol, std::string> makers;
  for (const Value& input : std::span(model.graph.inputs).subspan(model.weights.size()))
    for_symbols(input, [&](Symbol symbol) { makers[symbol] = ""; });

  std::map<std::string, TensorList> inputs;
  std::set<std::pair<std::string, Symbol>> seen;
  run_and_visit(model, {&sample, 1}, [&](const Node& node, const Values& alive) {
    bool depends_on_input = false;
    for_symbols(node.inputs, [&](Symbol symbol) {
      const auto maker = makers.find(symbol);
      if (maker == makers.end()) return;
      depends_on_input = true;
      if (!alive[symbol].is<Tensor>()) return;
      // The value enters each module around this node, from the innermost out, that does not contain its
      // maker.
      std::string module = node.module;
      for (; !module.empty() && !is_inside(maker->second, module); module = parent_module(module)) {
        const bool is_new = seen.emplace(module, symbol).second;
        if (is_new) inputs[module].push_back(alive[symbol].get<Tensor>().clone());
      }
    });
    if (depends_on_input) for_symbols(node.outputs, [&](Symbol symbol) { makers[symbol] = node.module; });
  });
  for (const Value& input : sample) for_tensors(input, [&](const Tensor& t) { inputs[""].push_back(t); });
  return inputs;
}

}  // namespace taper::detail
