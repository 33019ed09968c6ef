// Reranking, and the classification of texts and of tokens, as transformers' pipelines do it.
#include <taper/ops.h>

#include <algorithm>
#include <numeric>

#include "text/encoding/reading.h"

namespace taper::text {
namespace {

// The manifest's members "labels" and "activation".
class Classes {
 public:
  explicit Classes(const Manifest& manifest) {
    if (const std::optional<Json> labels = manifest.find("labels")) names_ = labels->items();
    if (const std::optional<Json> activation = manifest.find("activation"))
      activation_ = activation->string();
    check(activation_ == "softmax" || activation_ == "sigmoid" || activation_ == "none",
          "the activation '{}' is unknown", activation_);
  }

  // Returns contiguous scores for logits of that rank.
  Tensor scores(const Tensor& logits, int64_t rank) const {
    check(logits.dim() == rank && logits.size(-1) == std::ssize(names_) && !names_.empty(),
          "the network gives logits of shape {}, and the model has {} labels", logits.shape(), names_.size());
    if (activation_ == "none") return logits.contiguous();
    return (activation_ == "softmax" ? softmax(logits, -1) : sigmoid(logits)).contiguous();
  }

  // Returns the `count` labels with the highest of one row's scores, or for 0 all of them.
  std::vector<Label> best(const Tensor& scores, int64_t row, int64_t count) const {
    const float* const own = scores.data<const float>() + row * std::ssize(names_);
    std::vector<size_t> order(names_.size());
    std::iota(order.begin(), order.end(), 0);
    const auto end = count == 0 ? order.end() : order.begin() + std::min(count, std::ssize(order));
    const auto rank = [&](size_t i) {
      return std::pair(std::isnan(own[i]) ? -std::numeric_limits<float>::infinity() : -own[i], i);
    };
    std::ranges::partial_sort(order, end, {}, rank);
    std::vector<Label> labels;
    for (const size_t i : std::ranges::subrange(order.begin(), end))
      labels.push_back({std::string(names_[i].string()), own[i]});
    return labels;
  }

 private:
  std::vector<Json> names_;
  std::string_view activation_ = "softmax";
};

// Joins neighbouring tokens of one kind of entity. "B-" begins a new one.
std::vector<Label> join_entities(std::vector<Label> tokens) {
  std::vector<Label> entities;
  int64_t joined = 0;
  for (Label& token : tokens) {
    const bool begins = token.label.starts_with("B-");
    if (begins || token.label.starts_with("I-")) token.label.erase(0, 2);
    if (begins || entities.empty() || entities.back().label != token.label) {
      entities.push_back(std::move(token));
      joined = 1;
      continue;
    }
    Label& entity = entities.back();
    entity.span.end = token.span.end;
    entity.score += (token.score - entity.score) / static_cast<float>(++joined);
  }
  return entities;
}

std::vector<Label> label_tokens(const Classes& classes, const Encoding& tokens, const Tensor& logits,
                                bool joins) {
  const Tensor scores = classes.scores(logits, 2);
  check(scores.size(0) == std::ssize(tokens.ids), "the network gives {} rows for {} tokens", scores.size(0),
        tokens.ids.size());
  std::vector<Label> labels;
  for (int64_t i = 0; i < scores.size(0); ++i) {
    if (tokens.special_tokens_mask[i] != 0) continue;
    labels.push_back(classes.best(scores, i, 1)[0]);
    labels.back().span = tokens.offsets[i];
  }
  if (joins) labels = join_entities(std::move(labels));
  std::erase_if(labels, [](const Label& label) { return label.label == "O"; });  // It is outside any entity.
  return labels;
}

Tensor score_pairs(const Model& model, const Reading& pairs, std::vector<Usage>* usage) {
  model.parts_().check_task("rerank", {Task::reranking});
  std::vector<float> relevance(pairs.count);
  read_texts(model, pairs, usage, [&](size_t i, const Encoding&, const Tensor& logits) {
    check(logits.dim() == 1 && (logits.numel() == 1 || logits.numel() == 2),
          "a reranker must give one logit, or one each for no and yes, but this one gives the shape {}",
          logits.shape());
    relevance[i] = (logits.numel() == 1 ? logits[0] : logits[1] - logits[0]).item<float>();
  });
  return tensor(std::move(relevance));
}

}  // namespace

Tensor Model::rerank(const std::string& query, const std::vector<std::string>& passages,
                     std::vector<Usage>* usage) const {
  return score_pairs(*this, {passages.size(), [&](size_t i) { return TextInput{query, passages[i]}; }},
                     usage);
}

Tensor Model::rerank_pairs(const std::vector<std::string>& queries, const std::vector<std::string>& passages,
                           std::vector<Usage>* usage) const {
  check(queries.size() == passages.size(), "there are {} queries but {} passages", queries.size(),
        passages.size());
  const auto pair = [&](size_t i) { return TextInput{queries[i], passages[i]}; };
  return score_pairs(*this, {passages.size(), pair}, usage);
}

std::vector<std::vector<Label>> Model::classify(const std::vector<std::string>& texts,
                                                std::vector<Usage>* usage) const {
  return classify(texts, {}, usage);
}

std::vector<std::vector<Label>> Model::classify(const std::vector<std::string>& texts,
                                                const ClassifyOptions& options,
                                                std::vector<Usage>* usage) const {
  parts_().check_task("classify", {Task::text_classification, Task::token_classification, Task::reranking});
  const bool is_for_tokens = task() == Task::token_classification;
  const std::vector<std::string>& pairs = options.text_pairs;
  check(pairs.empty() || pairs.size() == texts.size(), "there are {} texts but {} text_pairs", texts.size(),
        pairs.size());
  check(options.top_k >= 0, "top_k must be positive, or 0 for all labels, not {}", options.top_k);
  check(options.aggregation_strategy == "none" || options.aggregation_strategy == "simple",
        "aggregation_strategy must be 'none' or 'simple', not '{}'", options.aggregation_strategy);
  check(!is_for_tokens || (pairs.empty() && options.top_k == 1),
        "text_pairs and top_k are not for a model that classifies tokens");
  check(is_for_tokens || options.aggregation_strategy == "none",
        "aggregation_strategy is for a model that classifies tokens");

  const Classes classes(parts_().manifest);
  std::vector<std::vector<Label>> labels(texts.size());
  const auto input = [&](size_t i) {
    return pairs.empty() ? TextInput{texts[i]} : TextInput{texts[i], pairs[i]};
  };
  read_texts(*this, {.count = texts.size(), .input = input, .with_offsets = is_for_tokens}, usage,
             [&](size_t i, const Encoding& tokens, const Tensor& logits) {
               labels[i] = is_for_tokens ? label_tokens(classes, tokens, logits,
                                                        options.aggregation_strategy == "simple")
                                         : classes.best(classes.scores(logits, 1), 0, options.top_k);
             });
  return labels;
}

}  // namespace taper::text
