// All samples go through the graph together, and stop before each layer. Each goes twice: through the float
// model, and through the layers that have been rounded so far. So a layer is rounded for the inputs that it
// will really get, and makes up for the errors before it. Only the values that are alive take memory.
#include "quantization/error_feedback.h"

#include <taper/ops.h>

#include <map>
#include <set>

#include "graph/interpreter.h"
#include "graph/node_builder.h"
#include "quantization/constants.h"
#include "quantization/int4_rounding.h"
#include "runtime/modes.h"
#include "runtime/state.h"

namespace taper::detail {
namespace {

// The most memory for the values of all samples. Further samples are left out.
constexpr int64_t kMaxLiveBytes = int64_t{3} << 30;
// In units of the median row's length. A longer row counts only as one of this length.
constexpr double kMaxInputLength = 4;
constexpr double kMaxResidualLength = 2;
// How much of the error in a residual the layer that adds to it tries to make up for.
constexpr double kResidualShare = 0.5;

// The runs of one model on all the samples, which have come to the same node.
class PausedRuns {
 public:
  PausedRuns(const Interpreter& interpreter, const Exported& model, std::span<const Sample> samples)
      : interpreter_(interpreter) {
    const Graph& graph = interpreter.graph();
    const Storages state = find_state(model, graph);
    Values weights;
    for (const Weight& weight : model.weights)
      weights.emplace_back(state.contains(storage_of(weight.tensor)) ? weight.tensor.clone() : weight.tensor);
    for (const Sample& sample : samples) {
      Values inputs = weights;
      for (size_t i = 0; i < sample.size(); ++i) {
        if (!model.signature.inputs[i].is_constant)
          inputs.push_back(sample[i].is<Tensor>() ? sample[i].get<Tensor>().clone() : sample[i]);
      }
      Interpreter::Frame& frame = frames_.emplace_back(graph);
      for (size_t i = 0; i < inputs.size(); ++i) {
        if (const Symbol symbol = symbol_of(graph.inputs.at(i)); symbol != kNoSymbol)
          frame.slots[symbol] = inputs[i];
      }
    }
  }

  size_t size() const { return frames_.size(); }
  Values& values(size_t sample) { return frames_[sample].slots; }

  // Runs the nodes before `node`. If the values outgrow their memory, it drops the last samples.
  void run_until(size_t node, const Storages& weights) {
    int64_t bytes = 0;
    for (size_t sample = 0; sample < frames_.size(); ++sample) {
      for (size_t i = next_; i < node; ++i) interpreter_.run_node(i, frames_[sample]);
      bytes += live_bytes(frames_[sample].slots, weights);
      if (bytes > kMaxLiveBytes / 2) keep_first(sample + 1);
    }
    next_ = node;
  }

  void keep_first(size_t count) {
    while (frames_.size() > count) frames_.pop_back();
  }

 private:
  static int64_t live_bytes(const Values& values, const Storages& weights) {
    Storages counted;
    auto bytes = static_cast<int64_t>(values.size() * sizeof(Value));
    for (const Value& value : values) {
      const Storage* storage = value.is<Tensor>() ? storage_of(value.get<Tensor>()) : nullptr;
      if (storage && !weights.contains(storage) && counted.insert(storage).second) bytes += storage->size;
    }
    return bytes;
  }

  const Interpreter& interpreter_;
  std::vector<Interpreter::Frame> frames_;
  size_t next_ = 0;
};

// Returns a factor for each row that makes it at most `limit` times as long as the median row.
Tensor shrinking_factors(const Tensor& rows, double limit) {
  const Tensor lengths = linalg_vector_norm(rows, 2, Shape{1}, true);
  const Tensor longest = nanmedian(lengths) * limit;
  return where((lengths > longest) & (longest > 0), longest / lengths, ones_like(lengths));
}

// The rows of one or more samples at one layer.
struct LayerRows {
  Tensor inputs;  // In the rounded model.
  Tensor lacks;   // What the rounded model's inputs, or else its results, lack beside the float model's.
};

// Sums the moments of rows, many rows at a time.
class MomentSums {
 public:
  MomentSums(int64_t inputs, int64_t lacks)
      : products_(zeros({inputs, inputs}, DType::float32)), drift_(zeros({lacks, inputs}, DType::float32)) {}

  void add(const LayerRows& rows) {
    constexpr int64_t kRowsAtOnce = 1024;
    inputs_.push_back(rows.inputs);
    lacks_.push_back(rows.lacks);
    rows_ += rows.inputs.size(0);
    if (rows_ - summed_rows_ >= kRowsAtOnce) sum_waiting_rows();
  }

  // Returns the moments, and the sum of the outer products of the lacks with the inputs.
  std::pair<InputMoments, Tensor> finish() {
    sum_waiting_rows();
    return {{triu(products_).add_(triu(products_, 1).t()), rows_}, drift_};
  }

 private:
  void sum_waiting_rows() {
    constexpr int64_t kBand = 192;
    if (inputs_.empty()) return;
    const Tensor inputs = cat(std::exchange(inputs_, {}));
    // The products are symmetric, so each band of rows starts at the diagonal.
    for (int64_t first = 0; first < inputs.size(1); first += kBand) {
      const Tensor band = mm(inputs.slice(1, first, first + kBand).t(), inputs.slice(1, first));
      products_.slice(0, first, first + kBand).slice(1, first).add_(band);
    }
    drift_.add_(mm(cat(std::exchange(lacks_, {})).t(), inputs));
    summed_rows_ = rows_;
  }

  Tensor products_;
  Tensor drift_;
  TensorList inputs_;
  TensorList lacks_;
  int64_t rows_ = 0;
  int64_t summed_rows_ = 0;
};

bool only_reshapes(const Node* node) {
  return node && node->op && has_one_tensor_result(*node) &&
         (calls<nodes::view, nodes::reshape, nodes::dropout>(node) || node->op->has(Tag::identity));
}

class ModelRounder {
 public:
  ModelRounder(const Exported& model, std::span<const Sample> samples, Scheme scheme)
      : model_(model),
        constants_(model),
        interpreter_(graph_in_mode(model, in_eval_mode(model).starts_training.value_or(model.is_training))),
        exact_(interpreter_, model, samples),
        rounded_(interpreter_, model, samples),
        is_uneven_(scheme == Scheme::int4_dynamic) {
    for (const Weight& weight : model.weights) weights_.insert(storage_of(weight.tensor));
    for (const Node& node : model.graph.nodes)
      for_symbols(node.inputs, [&](Symbol symbol) { readers_[symbol].push_back(&node); });
  }

  // The layer must have one use.
  void add(Layer& layer) {
    layers_[symbol_of(node_of(layer.uses[0]).result())] = &layer;
    waiting_[input_key(layer.uses[0])].push_back(&layer);
  }

  void run(FunctionRef<void(size_t, size_t)> progress) {
    const std::vector<Node>& nodes = interpreter_.graph().nodes;
    for (size_t i = 0, done = 0; i < nodes.size() && !waiting_.empty(); ++i) {
      const auto found = layers_.find(nodes[i].outputs.empty() ? kNoSymbol : symbol_of(nodes[i].outputs[0]));
      if (found == layers_.end()) continue;
      progress(done++, layers_.size());
      const Layer& layer = *found->second;
      const WeightUse& use = layer.uses[0];
      exact_.run_until(i, weights_);
      rounded_.keep_first(exact_.size());
      rounded_.run_until(i, weights_);
      exact_.keep_first(rounded_.size());
      if (auto siblings = waiting_.extract(input_key(use))) round_layers(siblings.mapped(), use);
      if (layer.integers.values.defined()) use_rounded_weight(layer, use);
    }
  }

 private:
  // The layers that read one value are rounded together, and share their column scales.
  using InputKey = std::pair<Symbol, int64_t>;

  const Node& node_of(const WeightUse& use) const { return model_.graph.nodes[use.node]; }

  // Returns the weight as [outputs, inputs].
  Tensor matrix_of(const WeightUse& use) const {
    const Tensor matrix = constants_.value_of(use.matrix);
    return use.is_transposed ? matrix.t() : matrix;
  }

  InputKey input_key(const WeightUse& use) const {
    Tensor input = node_of(use).input(use.input).get<Tensor>();
    while (only_reshapes(constants_.producer(input))) input = self_tensor(*constants_.producer(input));
    return {symbol_of(input), use.input_count()};
  }

  // Returns the value to which the layer's result is only added, as in a residual block, or kNoSymbol.
  Symbol residual_of(const WeightUse& use) {
    Symbol result = symbol_of(node_of(use).result());
    while (readers_[result].size() == 1 && only_reshapes(readers_[result][0]))
      result = symbol_of(readers_[result][0]->result());
    const auto sum = match<nodes::add_Tensor>(readers_[result].size() == 1 ? readers_[result][0] : nullptr);
    if (!sum || !is_constant(sum->alpha) || sum->alpha.to<double>() != 1) return kNoSymbol;
    const Tensor& other = symbol_of(sum->self) == result ? sum->other : sum->self;
    const bool has_same_rows = other.shape() == sum->self.shape() && other.shape() == sum->other.shape() &&
                               other.dim() > 0 && other.size(-1) == node_of(use).result().size(-1);
    return has_same_rows ? symbol_of(other) : kNoSymbol;
  }

  // If `weight` is defined, the lacks are those of the results. They then include the residual's.
  LayerRows rows_of(size_t sample, const WeightUse& use, const Tensor& weight, Symbol residual) {
    const auto as_rows = [](const Value& v) {
      return v.get<Tensor>().reshape({-1, v.get<Tensor>().size(-1)}).to(DType::float32);
    };
    const Values& exact = exact_.values(sample);
    const Values& rounded = rounded_.values(sample);
    const Value& input = node_of(use).input(use.input);
    const Tensor inputs = as_rows(substitute(input, rounded));
    const Tensor exact_inputs = as_rows(substitute(input, exact));
    // The two models may route other rows here, as experts do.
    Tensor lacks = exact_inputs.shape() == inputs.shape() ? exact_inputs - inputs : zeros_like(inputs);
    if (weight.defined()) lacks = linear(lacks, weight);
    if (inputs.numel() == 0) return {inputs, lacks};
    // A few tokens of a transformer have huge values, and would leave the others no say.
    Tensor factors = shrinking_factors(inputs, kMaxInputLength);
    if (residual != kNoSymbol && exact[residual].is<Tensor>() && rounded[residual].is<Tensor>()) {
      const Tensor exact_sums = as_rows(exact[residual]);
      const Tensor sums = as_rows(rounded[residual]);
      if (sums.shape() == lacks.shape() && exact_sums.shape() == lacks.shape()) {
        lacks.add_(exact_sums - sums, kResidualShare);
        factors = minimum(factors, shrinking_factors(exact_sums, kMaxResidualLength));
      }
    }
    return {inputs * factors, lacks.mul_(factors)};
  }

  // The runs have come to `use`, which reads the input of all those layers.
  void round_layers(const std::vector<Layer*>& layers, const WeightUse& use) {
    TensorList matrices;
    for (const Layer* layer : layers) matrices.push_back(matrix_of(layer->uses[0]).to(DType::float32));
    const Tensor weight = cat(matrices);
    const Symbol residual = layers.size() == 1 ? residual_of(use) : kNoSymbol;
    // The inputs' lacks can go through the weight before they are summed or after, whichever is less work.
    const bool sums_results = residual != kNoSymbol || 2 * weight.size(0) < weight.size(1);
    MomentSums sums(weight.size(1), weight.size(sums_results ? 0 : 1));
    for (size_t sample = 0; sample < rounded_.size(); ++sample)
      sums.add(rows_of(sample, use, sums_results ? weight : Tensor(), residual));
    const auto [moments, drift] = sums.finish();
    const std::optional<RoundedWeight> rounded = round_with_feedback(
        weight, moments, sums_results ? drift : mm(weight, drift), is_uneven_, use.matrix.dtype());
    if (!rounded) return;
    for (int64_t i = 0, first = 0; i < std::ssize(layers); first += matrices[i++].size(0)) {
      const auto own_rows = [&](const Tensor& t) { return t.narrow(0, first, matrices[i].size(0)); };
      // The scales stay in one storage, so that merging the layers copies none, and a file holds them once.
      layers[i]->integers = {own_rows(rounded->integers.values).clone(), own_rows(rounded->integers.scales)};
      layers[i]->uses[0].column_scales = rounded->column_scales;
    }
  }

  void use_rounded_weight(const Layer& layer, const WeightUse& use) {
    Tensor matrix =
        dequantize_int4(layer.integers.values, layer.integers.scales, use.matrix.dtype(), is_uneven_);
    matrix.mul_(use.column_scales);
    if (use.is_transposed) matrix = matrix.t();
    const Symbol symbol = symbol_of(node_of(use).input(use.weight));
    for (size_t sample = 0; sample < rounded_.size(); ++sample) {
      Value& value = rounded_.values(sample)[symbol];
      value = matrix.expand(value.get<Tensor>().shape());
    }
  }

  const Exported& model_;
  ConstantValues constants_;
  Interpreter interpreter_;
  PausedRuns exact_;
  PausedRuns rounded_;
  bool is_uneven_;
  Storages weights_;
  std::map<Symbol, std::vector<const Node*>> readers_;
  std::map<Symbol, Layer*> layers_;                  // By the result of the node.
  std::map<InputKey, std::vector<Layer*>> waiting_;  // By their input.
};

}  // namespace

void round_on_samples(const Exported& model, std::span<const Sample> samples, std::span<Layer> layers,
                      Scheme scheme, FunctionRef<void(size_t, size_t)> progress) {
  ModelRounder rounder(model, samples, scheme);
  for (Layer& layer : layers) {
    // Feedback that suits one use of a weight would add to the error of another, whose inputs differ.
    if (weight_bits(layer, scheme) == 4 && layer.uses.size() == 1) rounder.add(layer);
  }
  rounder.run(progress);
}

}  // namespace taper::detail
