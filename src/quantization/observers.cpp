#include "quantization/observers.h"

#include <taper/ops.h>

#include <cmath>

#include "runtime/instance.h"
#include "runtime/modes.h"

namespace taper::detail {
namespace {

constexpr int64_t kBins = 2048;

struct Observer {
  // A value inside the range is off by a step over the root of 12, but for 0, which is exact. One outside is
  // off by its distance. Each end is moved in turn.
  std::pair<float, float> best_range() const {
    const double width = (double{high} - low) / kBins;
    const auto error = [&](int64_t first, int64_t last) {
      const double step = width * static_cast<double>(last - first) / 255;
      double total = 0;
      for (int64_t i = 0; i < kBins; ++i) {
        const double outside = width * (static_cast<double>(std::max(first - i, i + 1 - last)) - 0.5);
        total += counts[i] * (step * step / 12 + (outside > 0 ? outside * outside : 0));
      }
      return total;
    };
    const auto zero = static_cast<int64_t>(-low / width);
    std::array<int64_t, 2> ends{0, kBins};
    double least = error(0, kBins);
    for (const int side : {1, 0, 1, 0}) {
      std::array tried = ends;
      for (tried[side] = side * kBins; side == 1 ? tried[1] > zero + 8 : tried[0] < zero - 8;
           tried[side] += side == 1 ? -8 : 8) {
        if (const double e = error(tried[0], tried[1]); e < least) {
          least = e;
          ends = tried;
        }
      }
    }
    return {static_cast<float>(low + width * static_cast<double>(ends[0])),
            static_cast<float>(low + width * static_cast<double>(ends[1]))};
  }

  void count(const Tensor& t) {
    const Tensor values = t.to(DType::float32).contiguous();
    const double factor = kBins / (double{high} - low);
    counts.resize(kBins);
    for (const float x : std::span(pointer<const float>(values), values.numel())) {
      if (x != 0 && x >= low && x <= high)
        ++counts[std::min(static_cast<int64_t>((x - double{low}) * factor), kBins - 1)];
    }
  }

  Product* product = nullptr;
  float low = 0, high = 0;
  std::vector<double> counts;
};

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

void watch(const Exported& model, std::span<const Sample> samples,
           FunctionRef<void(const Node&, const Values&)> visit) {
  const Instance instance(in_eval_mode(model), "", {.optimize = false});
  const Interpreter interpreter(graph_in_mode(model, instance.is_training()));
  for (const Sample& sample : samples) {
    Values inputs(instance.weights().begin(), instance.weights().end());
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

void observe_ranges(const Exported& model, std::span<const Sample> samples, std::span<Layer> layers,
                    bool clip) {
  std::map<Symbol, Observer> observers;  // By the product's result.
  for (Layer& layer : layers) {
    for (Product& product : layer.products) {
      if (product.kind != Product::Kind::table)
        observers[symbol_of(model.graph.nodes[product.node].result())].product = &product;
    }
  }
  const auto each_input = [&](auto body) {
    watch(model, samples, [&](const Node& node, const Values& alive) {
      const auto found = observers.find(node.outputs.empty() ? kNoSymbol : symbol_of(node.outputs[0]));
      if (found == observers.end()) return;
      Tensor x = substitute(node.inputs[found->second.product->input], alive).get<Tensor>();
      if (const Tensor& balance = found->second.product->balance; balance.defined()) x = x * balance;
      if (x.numel() > 0) on_behalf_of(node, [&] { body(found->second, x); });
    });
  };
  each_input([](Observer& o, const Tensor& x) {
    const auto low = amin(x).item<float>();
    const auto high = amax(x).item<float>();
    check(std::isfinite(low) && std::isfinite(high),
          "the input is not finite on the calibration data. Mend that, or exclude this module");
    o.low = std::min(o.low, low);
    o.high = std::max(o.high, high);
  });
  if (clip) each_input([](Observer& o, const Tensor& x) { o.low < o.high ? o.count(x) : void(); });
  for (auto& [symbol, o] : observers)
    o.product->range = o.counts.empty() ? std::pair(o.low, o.high) : o.best_range();
}

std::map<std::string, TensorList> inputs_by_module(const Exported& model, const Sample& sample) {
  std::map<std::string, TensorList> inputs;
  std::set<std::pair<std::string, Symbol>> seen;
  std::map<Symbol, std::string> makers;  // Of the values that come from the model's inputs.
  for_symbols(Values(model.graph.inputs.begin() + std::ssize(model.weights), model.graph.inputs.end()),
              [&](Symbol symbol) { makers[symbol]; });
  watch(model, {&sample, 1}, [&](const Node& node, const Values& alive) {
    bool reads_input = false;
    for_symbols(node.inputs, [&](Symbol symbol) {
      const auto maker = makers.find(symbol);
      if (maker == makers.end()) return;
      reads_input = true;
      // From the innermost module out, up to the one in which the value was made.
      for (std::string module = node.module;
           !module.empty() && alive[symbol].is<Tensor>() && !is_inside(maker->second, module);
           module.resize(module.find('.') == std::string::npos ? 0 : module.rfind('.'))) {
        if (seen.emplace(module, symbol).second)
          inputs[module].push_back(alive[symbol].get<Tensor>().clone());
      }
    });
    if (reads_input) for_symbols(node.outputs, [&](Symbol symbol) { makers[symbol] = node.module; });
  });
  for (const Value& input : sample) for_tensors(input, [&](const Tensor& t) { inputs[""].push_back(t); });
  return inputs;
}

}  // namespace taper::detail
