// Sentence embedding: the pooling, dense layers and normalization of sentence-transformers.
#include <taper/ops.h>

#include <algorithm>
#include <cmath>

#include "text/encoding/reading.h"
#include "text/execution/network.h"

namespace taper::text {

// The manifest's member "embedding".
class Pooling {
 public:
  explicit Pooling(const Json& settings)
      : normalizes_(flag(settings, "normalize", false)),
        includes_prompt_(flag(settings, "include_prompt", true)) {
    for (const Json& mode : settings["pooling"].items()) modes_.emplace_back(mode.string());
    check(!modes_.empty(), "the model has no pooling");
    const std::optional<Json> dense = settings.find("dense");
    for (const Json& layer : dense ? dense->items() : std::vector<Json>()) {
      TensorList rows;
      for (const Json& row : layer["weight"].items()) rows.push_back(numbers(row));
      const std::optional<Json> bias = layer.find("bias");
      dense_.push_back(
          {stack(rows), bias ? numbers(*bias) : Tensor(), std::string(layer["activation"].string())});
    }
  }

  bool includes_prompt() const { return includes_prompt_; }
  bool reads_first_token_only() const { return modes_ == std::vector<std::string>{"cls"}; }

  // Makes one vector of a text's [tokens, features], leaving out the first `skipped` tokens.
  Tensor pool(const Tensor& tokens, int64_t skipped) const {
    check(tokens.dim() == 2, "the network gives a text a result of shape {}, and not a row for each token",
          tokens.shape());
    const int64_t length = tokens.size(0);
    skipped = std::min(skipped, length - 1);
    const Tensor rows = tokens.narrow(0, skipped, length - skipped);
    TensorList parts;
    for (const std::string& mode : modes_) parts.push_back(pool_by(mode, rows, skipped));
    return parts.size() == 1 ? parts[0] : cat(parts);
  }

  Tensor finish(Tensor vectors) const {
    for (const auto& [weight, bias, activation] : dense_)
      vectors = activate(activation, linear(vectors, weight, bias));
    if (!normalizes_) return vectors;
    constexpr double kLeastNorm = 1e-12;
    return vectors / clamp_min(sqrt(sum(vectors * vectors, {1}, true)), kLeastNorm);
  }

 private:
  struct Dense {
    Tensor weight;
    Tensor bias;
    std::string activation;
  };

  static bool flag(const Json& settings, std::string_view name, bool otherwise) {
    const std::optional<Json> value = settings.find(name);
    return value ? value->boolean() : otherwise;
  }

  static Tensor numbers(const Json& list) {
    std::vector<float> values;
    for (const Json& item : list.items()) values.push_back(static_cast<float>(item.real()));
    return tensor(std::move(values));
  }

  static Tensor pool_by(const std::string& mode, const Tensor& rows, int64_t first_position) {
    const int64_t count = rows.size(0);
    if (mode == "mean") return sum(rows, {0}) / count;
    if (mode == "cls") return rows[0].clone();
    if (mode == "lasttoken") return rows[count - 1].clone();
    if (mode == "max") return amax(rows, {0});
    if (mode == "mean_sqrt_len_tokens") return sum(rows, {0}) / std::sqrt(static_cast<double>(count));
    check(mode == "weightedmean", "the pooling '{}' is unknown", mode);
    const Tensor weights = arange(first_position + 1, first_position + 1 + count).to(DType::float32);
    return matmul(weights, rows) / sum(weights);
  }

  static Tensor activate(const std::string& name, const Tensor& x) {
    if (name == "tanh") return tanh(x);
    if (name == "relu") return relu(x);
    if (name == "gelu") return gelu(x);
    check(name == "identity", "the activation '{}' is unknown", name);
    return x;
  }

  std::vector<std::string> modes_;
  std::vector<Dense> dense_;
  bool normalizes_;
  bool includes_prompt_;
};

namespace {

std::string_view prompt_named(const Json& settings, std::optional<std::string_view> name) {
  if (const std::optional<Json> usual = settings.find("default_prompt_name"); usual && !name)
    name = usual->string();
  if (!name) return "";
  std::string known;
  if (const std::optional<Json> prompts = settings.find("prompts")) {
    for (const Json& prompt : prompts->members()) {
      if (prompt.name() == *name) return prompt.string();
      known += format("{}'{}'", known.empty() ? "" : ", ", prompt.name());
    }
  }
  fail("the model has no prompt named '{}'. It has {}", *name, known.empty() ? "none" : known);
}

// The tokens at the start of a text that belong to its prompt.
int64_t prompt_tokens(const Tokenizer& tokenizer, std::string_view prompt) {
  const std::vector<Token> ids = prompt.empty() ? std::vector<Token>() : tokenizer.encode(prompt);
  return std::ssize(ids) - (!ids.empty() && tokenizer.is_special(ids.back()) ? 1 : 0);
}

}  // namespace

Tensor Model::embed(const std::vector<std::string>& texts, const EmbedOptions& options,
                    std::vector<Usage>* usage) const {
  ModelParts& parts = parts_();
  parts.check_task("embed", {Task::embedding});
  if (texts.empty()) {
    if (usage) usage->clear();
    return embed({"a"}, options).narrow(0, 0, 0).clone();  // Only a run tells the number of features.
  }
  const InferenceScope scope(parts.program);
  const std::optional<Json> settings = parts.manifest.find("embedding");
  check(settings.has_value(), "{} has no member 'embedding'", kTextManifestFile);
  const std::shared_ptr<const Pooling> pooling =
      parts.pooling.get([&] { return std::make_shared<Pooling>(*settings); });
  const std::string_view prompt = prompt_named(*settings, options.prompt_name);
  const int64_t skipped = pooling->includes_prompt() ? 0 : prompt_tokens(tokenizer(), prompt);

  Tensor vectors;
  read_texts(*this,
             {.count = texts.size(),
              .input = [&](size_t i) { return TextInput{texts[i]}; },
              .prefix = prompt,
              .first_token_only = skipped == 0 && pooling->reads_first_token_only()},
             usage, [&](size_t i, const Encoding&, const Tensor& tokens) {
               const Tensor pooled = pooling->pool(tokens, skipped);
               if (!vectors.defined()) vectors = empty({std::ssize(texts), pooled.numel()});
               vectors[static_cast<int64_t>(i)].copy_(pooled);
             });
  return pooling->finish(vectors);
}

}  // namespace taper::text
