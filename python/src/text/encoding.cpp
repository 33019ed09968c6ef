// Embedding, reranking and classifying, and the raw results that the export's check compares.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "text/execution/encoder.h"
#include "text/model_parts.h"
#include "text_bindings.h"

namespace taper::python {
namespace {

using Texts = std::vector<std::string>;
using Counts = std::vector<std::pair<int64_t, int64_t>>;

// Returns the result of job(usage), with the tokens that each text had and lost.
template <class Job>
auto with_usage(const Job& job) {
  std::vector<text::Usage> usage;
  auto result = maybe_interruptibly(true, [&] { return job(&usage); });
  Counts counts;
  for (const text::Usage& each : usage) counts.emplace_back(each.tokens, each.truncated);
  return std::pair(std::move(result), std::move(counts));
}

auto classify(const text::Model& model, const Texts& texts, const Texts& pairs, int64_t top_k,
              const std::string& strategy) {
  return with_usage([&](std::vector<text::Usage>* usage) {
    std::vector<std::vector<std::tuple<std::string, float, size_t, size_t>>> all;
    for (const std::vector<text::Label>& labels : model.classify(texts, {pairs, top_k, strategy}, usage)) {
      all.emplace_back();
      for (const text::Label& each : labels)
        all.back().emplace_back(each.label, each.score, each.span.begin, each.span.end);
    }
    return all;
  });
}

// Returns the network's result for each list of ids.
TensorList encode_ids(const text::Model& model, const std::vector<std::vector<text::Token>>& sequences) {
  std::vector<text::Encoding> texts(sequences.size());
  for (size_t i = 0; i < texts.size(); ++i) {
    check(!sequences[i].empty(), "a sequence is empty");
    texts[i].ids = sequences[i];
  }
  TensorList results;
  text::make_encoder(model.program(), model.parts_().manifest)
      ->run(texts, false, [&](size_t, const Tensor& result) { results.push_back(result.clone()); });
  return results;
}

// Feeds the sequences to the decoder in one batch, `chunk` tokens at a time, and returns all their logits.
TensorList step_logits(const text::Model& model, const std::vector<std::vector<text::Token>>& tokens,
                       size_t chunk, const TensorList& inputs) {
  check(chunk > 0 && (inputs.empty() || inputs.size() == tokens.size()),
        "the chunk is empty, or a source is missing");
  const std::shared_ptr<text::Decoder> decoder = text::make_decoder(model.program(), model.parts_().manifest);
  std::vector<text::Sequence> sequences(tokens.size());
  if (!inputs.empty()) {
    const std::vector<std::shared_ptr<const text::Source>> sources = decoder->encode(inputs);
    for (size_t i = 0; i < sources.size(); ++i) sequences[i].source = sources[i];
  }
  std::vector<TensorList> rows(tokens.size());
  for (size_t start = 0;; start += chunk) {
    std::vector<text::Feed> feeds;
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (start >= tokens[i].size()) continue;
      const std::span part = std::span(tokens[i]).subspan(start, std::min(chunk, tokens[i].size() - start));
      feeds.push_back({&sequences[i], part, std::ssize(part)});
    }
    if (feeds.empty()) break;
    const Tensor logits = decoder->step(feeds);
    int64_t row = 0;
    for (const text::Feed& feed : feeds) {
      rows[feed.sequence - sequences.data()].push_back(logits.narrow(0, row, feed.logits));
      row += feed.logits;
    }
  }
  TensorList results;
  for (const TensorList& own : rows) results.push_back(cat(own));
  return results;
}

}  // namespace

void bind_encoding(nb::module_& /*module*/, ModelClass& model) {
  using namespace nb::literals;
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  model
      .def(
          "embed",
          [](const text::Model& m, const Texts& texts, const std::optional<std::string>& prompt_name) {
            return with_usage(
                [&](std::vector<text::Usage>* usage) { return m.embed(texts, {prompt_name}, usage); });
          },
          "texts"_a, "prompt_name"_a.none())
      .def("rerank",
           [](const text::Model& m, const std::string& query, const Texts& passages) {
             return with_usage(
                 [&](std::vector<text::Usage>* usage) { return m.rerank(query, passages, usage); });
           })
      .def("classify", classify)
      .def("_encode", encode_ids, unlocked)
      .def("_step_logits", step_logits, "sequences"_a, "chunk"_a, "sources"_a = nb::list(), unlocked);
}

}  // namespace taper::python
