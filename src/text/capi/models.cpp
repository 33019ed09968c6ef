// Text models and tokenizers in the C API, and the jobs that read a text once: embedding, reranking and
// classifying.
#include "text/capi/handles.h"

using namespace taper;
using namespace taper::detail;
using namespace taper::detail::capi;

struct taper_tokenizer {
  text::Tokenizer tokenizer;
};

namespace {

// A result that C sees is the base of an object that owns what the result points to.
struct OwnedString : taper_string {
  explicit OwnedString(std::string value) : taper_string{}, owned(std::move(value)) {
    text = owned.c_str();
    size = owned.size();
  }

  std::string owned;
};

struct OwnedLabels : taper_labels {
  explicit OwnedLabels(std::vector<std::vector<text::Label>> result)
      : taper_labels{}, by_text(std::move(result)) {
    for (size_t i = 0; i < by_text.size(); ++i) {
      for (const auto& [name, score, span] : by_text[i])
        all.push_back({i, name.c_str(), span.begin, span.end, score});
    }
    labels = all.data();
    count = all.size();
  }

  std::vector<std::vector<text::Label>> by_text;
  std::vector<taper_label> all;
};

text::ModelOptions to_model_options(const taper_text_options* given_options) {
  const auto options = read_options(given_options, "taper_text_options");
  check_flags(options.flags, TAPER_TEXT_NO_SHARED_PREFIXES);
  text::ModelOptions result;
  result.max_length = options.max_length;
  if (options.max_batch != 0) result.max_batch = options.max_batch;
  result.share_prefixes = (options.flags & TAPER_TEXT_NO_SHARED_PREFIXES) == 0;
  result.max_cache_bytes = options.max_cache_bytes;
  return result;
}

void return_usage(const std::vector<text::Usage>& usage, taper_usage* slots) {
  for (size_t i = 0; slots && i < usage.size(); ++i) slots[i] = {usage[i].tokens, usage[i].truncated};
}

}  // namespace

taper_status taper_text_load(const char* path, const taper_load_options* load_options,
                             const taper_text_options* options, taper_text_model** model) {
  return guarded([&] {
    taper_text_model*& result = cleared(model, "model");
    result = new taper_text_model{
      text::load(given(path, "path"), to_load_options(load_options), to_model_options(options))};
  });
}

void taper_text_model_free(taper_text_model* model) { delete model; }

const char* taper_text_model_name(const taper_text_model* model) {
  return model ? model->model.name().c_str() : nullptr;
}

const char* taper_text_model_task(const taper_text_model* model) {
  return model ? model->task.c_str() : nullptr;
}

int64_t taper_text_model_max_length(const taper_text_model* model) {
  return model ? model->model.max_length() : 0;
}

void taper_string_free(taper_string* string) { delete static_cast<OwnedString*>(string); }

taper_status taper_text_model_tokenizer(const taper_text_model* model, taper_tokenizer** tokenizer) {
  return guarded([&] {
    taper_tokenizer*& result = cleared(tokenizer, "tokenizer");
    result = new taper_tokenizer{model_of(model).tokenizer()};
  });
}

taper_status taper_tokenizer_load(const char* path, taper_tokenizer** tokenizer) {
  return guarded([&] {
    taper_tokenizer*& result = cleared(tokenizer, "tokenizer");
    result = new taper_tokenizer{text::Tokenizer::from_file(given(path, "path"))};
  });
}

void taper_tokenizer_free(taper_tokenizer* tokenizer) { delete tokenizer; }

taper_status taper_tokenizer_encode(const taper_tokenizer* tokenizer, const char* text, const char* pair,
                                    int32_t add_special_tokens, taper_tensor** ids) {
  return guarded([&] {
    const std::span slot = cleared(ids, 1, "ids");
    const auto second = pair ? std::optional<std::string_view>(pair) : std::nullopt;
    std::vector<text::Token> tokens =
        given(tokenizer, "tokenizer")->tokenizer.encode(given(text, "text"), second, add_special_tokens != 0);
    return_dense({from_blob(tokens.data(), {std::ssize(tokens)}).clone()}, slot);
  });
}

taper_status taper_tokenizer_decode(const taper_tokenizer* tokenizer, const int32_t* ids, size_t count,
                                    int32_t skip_special_tokens, taper_string** text) {
  return guarded([&] {
    taper_string*& result = cleared(text, "text");
    result = new OwnedString(
        given(tokenizer, "tokenizer")->tokenizer.decode(given(ids, count, "ids"), skip_special_tokens != 0));
  });
}

taper_status taper_embed(const taper_text_model* model, const char* const* texts, size_t count,
                         const taper_embed_options* options, taper_tensor** vectors, taper_usage* usage) {
  return guarded([&] {
    const std::span slot = cleared(vectors, 1, "vectors");
    text::EmbedOptions embed;
    if (const char* name = read_options(options, "taper_embed_options").prompt_name) embed.prompt_name = name;
    std::vector<text::Usage> used;
    return_dense({model_of(model).embed(to_strings(texts, count, "texts"), embed, &used)}, slot);
    return_usage(used, usage);
  });
}

taper_status taper_rerank(const taper_text_model* model, const char* query, const char* const* passages,
                          size_t count, taper_tensor** logits, taper_usage* usage) {
  return guarded([&] {
    const std::span slot = cleared(logits, 1, "logits");
    std::vector<text::Usage> used;
    return_dense(
        {model_of(model).rerank(given(query, "query"), to_strings(passages, count, "passages"), &used)},
        slot);
    return_usage(used, usage);
  });
}

taper_status taper_classify(const taper_text_model* model, const char* const* texts, size_t count,
                            const taper_classify_options* options, taper_labels** labels,
                            taper_usage* usage) {
  return guarded([&] {
    taper_labels*& result = cleared(labels, "labels");
    const auto asked = read_options(options, "taper_classify_options");
    text::ClassifyOptions classify;
    if (asked.top_k != 0) classify.top_k = asked.top_k == -1 ? 0 : asked.top_k;
    if (asked.text_pairs) classify.text_pairs = to_strings(asked.text_pairs, count, "text_pairs");
    if (asked.aggregation_strategy) classify.aggregation_strategy = asked.aggregation_strategy;
    std::vector<text::Usage> used;
    result = new OwnedLabels(model_of(model).classify(to_strings(texts, count, "texts"), classify, &used));
    return_usage(used, usage);
  });
}

void taper_labels_free(taper_labels* labels) { delete static_cast<OwnedLabels*>(labels); }
