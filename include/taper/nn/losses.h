// Loss layers. A `reduction` is "none", "mean" or "sum". A `weight` or `pos_weight` becomes a buffer.
#pragma once

#include <taper/nn/layer.h>

namespace taper::nn {

struct LossOptions {
  std::string reduction = "mean";

  void declare_(detail::ArgumentBinder& binder) { binder.optional("reduction", &reduction); }
};

// The squared error.
struct MSELoss : Layer<MSELoss, LossOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "MSELoss";
  static constexpr std::array kInputs{"input", "target"};
  Tensor forward(const Tensor& input, const Tensor& target) const;
};

// The absolute error.
struct L1Loss : Layer<L1Loss, LossOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "L1Loss";
  static constexpr std::array kInputs{"input", "target"};
  Tensor forward(const Tensor& input, const Tensor& target) const;
};

struct SmoothL1LossOptions {
  std::string reduction = "mean";
  double beta = 1;

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("reduction", &reduction).optional("beta", &beta);
  }
};

// The absolute error, made quadratic below `beta`.
struct SmoothL1Loss : Layer<SmoothL1Loss, SmoothL1LossOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "SmoothL1Loss";
  static constexpr std::array kInputs{"input", "target"};
  Tensor forward(const Tensor& input, const Tensor& target) const;
};

struct HuberLossOptions {
  std::string reduction = "mean";
  double delta = 1;

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("reduction", &reduction).optional("delta", &delta);
  }
};

// Half the squared error, made linear above `delta`.
struct HuberLoss : Layer<HuberLoss, HuberLossOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "HuberLoss";
  static constexpr std::array kInputs{"input", "target"};
  Tensor forward(const Tensor& input, const Tensor& target) const;
};

struct CrossEntropyLossOptions {
  Tensor weight = {};
  int64_t ignore_index = -100;
  std::string reduction = "mean";
  double label_smoothing = 0;

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("weight", &weight)
        .optional("ignore_index", &ignore_index)
        .optional("reduction", &reduction)
        .optional("label_smoothing", &label_smoothing);
  }
};

// The cross entropy of logits with class indices or class probabilities.
struct CrossEntropyLoss : Layer<CrossEntropyLoss, CrossEntropyLossOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "CrossEntropyLoss";
  static constexpr std::array kInputs{"input", "target"};
  Tensor forward(const Tensor& input, const Tensor& target) const;
  void build_(const Placement& placement) const;
};

struct NLLLossOptions {
  Tensor weight = {};
  int64_t ignore_index = -100;
  std::string reduction = "mean";

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("weight", &weight)
        .optional("ignore_index", &ignore_index)
        .optional("reduction", &reduction);
  }
};

// The negative log likelihood of class indices, given log probabilities.
struct NLLLoss : Layer<NLLLoss, NLLLossOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "NLLLoss";
  static constexpr std::array kInputs{"input", "target"};
  Tensor forward(const Tensor& input, const Tensor& target) const;
  void build_(const Placement& placement) const;
};

struct BCELossOptions {
  Tensor weight = {};
  std::string reduction = "mean";

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("weight", &weight).optional("reduction", &reduction);
  }
};

// The binary cross entropy of probabilities.
struct BCELoss : Layer<BCELoss, BCELossOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "BCELoss";
  static constexpr std::array kInputs{"input", "target"};
  Tensor forward(const Tensor& input, const Tensor& target) const;
  void build_(const Placement& placement) const;
};

struct BCEWithLogitsLossOptions {
  Tensor weight = {};
  std::string reduction = "mean";
  Tensor pos_weight = {};

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("weight", &weight).optional("reduction", &reduction).optional("pos_weight", &pos_weight);
  }
};

// The binary cross entropy of logits.
struct BCEWithLogitsLoss : Layer<BCEWithLogitsLoss, BCEWithLogitsLossOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "BCEWithLogitsLoss";
  static constexpr std::array kInputs{"input", "target"};
  Tensor forward(const Tensor& input, const Tensor& target) const;
  void build_(const Placement& placement) const;
};

struct KLDivLossOptions {
  std::string reduction = "mean";  // This loss also takes "batchmean".
  bool log_target = false;

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("reduction", &reduction).optional("log_target", &log_target);
  }
};

// The Kullback-Leibler divergence. The input is log probabilities.
struct KLDivLoss : Layer<KLDivLoss, KLDivLossOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "KLDivLoss";
  static constexpr std::array kInputs{"input", "target"};
  Tensor forward(const Tensor& input, const Tensor& target) const;
};

struct MarginLossOptions {
  double margin = 0;
  std::string reduction = "mean";

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("margin", &margin).optional("reduction", &reduction);
  }
};

// Asks the first input to exceed the second by a margin where the target is 1, and the reverse where it is
// -1.
struct MarginRankingLoss : Layer<MarginRankingLoss, MarginLossOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "MarginRankingLoss";
  static constexpr std::array kInputs{"input1", "input2", "target"};
  Tensor forward(const Tensor& input1, const Tensor& input2, const Tensor& target) const;
};

// Asks two inputs to be similar where the target is 1, and dissimilar where it is -1.
struct CosineEmbeddingLoss : Layer<CosineEmbeddingLoss, MarginLossOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "CosineEmbeddingLoss";
  static constexpr std::array kInputs{"input1", "input2", "target"};
  Tensor forward(const Tensor& input1, const Tensor& input2, const Tensor& target) const;
};

struct TripletMarginLossOptions {
  double margin = 1;
  double p = 2;
  double eps = 1e-6;
  bool swap = false;
  std::string reduction = "mean";

  void declare_(detail::ArgumentBinder& binder) {
    binder.optional("margin", &margin)
        .optional("p", &p)
        .optional("eps", &eps)
        .optional("swap", &swap)
        .optional("reduction", &reduction);
  }
};

// Asks an anchor to be nearer to a positive example than to a negative one, by a margin.
struct TripletMarginLoss : Layer<TripletMarginLoss, TripletMarginLossOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "TripletMarginLoss";
  static constexpr std::array kInputs{"anchor", "positive", "negative"};
  Tensor forward(const Tensor& anchor, const Tensor& positive, const Tensor& negative) const;
};

struct LinearCrossEntropyLossOptions {
  int64_t in_features = 0;
  int64_t num_classes = 0;
  bool bias = false;
  std::string reduction = "mean";
  Tensor weight = {};
  std::optional<int64_t> ignore_index = {};  // By default, -100.
  double label_smoothing = 0;

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("in_features", &in_features)
        .required("num_classes", &num_classes)
        .optional("bias", &bias)
        .optional("reduction", &reduction)
        .optional("weight", &weight)
        .optional("ignore_index", &ignore_index)
        .optional("label_smoothing", &label_smoothing);
  }
};

// The cross entropy of the logits of a linear layer, which is the submodule "linear".
struct LinearCrossEntropyLoss : Layer<LinearCrossEntropyLoss, LinearCrossEntropyLossOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "LinearCrossEntropyLoss";
  static constexpr std::array kInputs{"input", "target"};
  Tensor forward(const Tensor& input, const Tensor& target) const;
  void build_(const Placement& placement) const;
};

struct AdaptiveLogSoftmaxWithLossOptions {
  int64_t in_features = 0;
  int64_t n_classes = 0;
  Shape cutoffs = {};    // The first class of each cluster. Classes are sorted from the most frequent on.
  double div_value = 4;  // Each cluster has this many times fewer hidden features than the one before.
  bool head_bias = false;

  void declare_(detail::ArgumentBinder& binder) {
    binder.required("in_features", &in_features)
        .required("n_classes", &n_classes)
        .required("cutoffs", &cutoffs)
        .optional("div_value", &div_value)
        .optional("head_bias", &head_bias);
  }
};

// A softmax over many classes, which scores the rare ones in clusters and only where it must.
// The results are the log probability of each target, and the loss.
struct AdaptiveLogSoftmaxWithLoss : Layer<AdaptiveLogSoftmaxWithLoss, AdaptiveLogSoftmaxWithLossOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "AdaptiveLogSoftmaxWithLoss";
  static constexpr std::array kInputs{"input", "target"};
  TensorList forward(const Tensor& input, const Tensor& target) const;
  // Returns the log probabilities of all classes.
  Tensor log_prob(const Tensor& input) const;
  // Returns the likeliest class of each row.
  Tensor predict(const Tensor& input) const;
  void build_(const Placement& placement) const;
};

struct CosineSimilarityOptions {
  int64_t dim = 1;
  double eps = 1e-8;

  void declare_(detail::ArgumentBinder& binder) { binder.optional("dim", &dim).optional("eps", &eps); }
};

// The cosine of the angle between two tensors along `dim`.
struct CosineSimilarity : Layer<CosineSimilarity, CosineSimilarityOptions> {
  using Layer::Layer;
  static constexpr const char* kName = "CosineSimilarity";
  static constexpr std::array kInputs{"x1", "x2"};
  Tensor forward(const Tensor& x1, const Tensor& x2) const;
};

}  // namespace taper::nn
