// `taper embed`, `taper rerank` and `taper classify`.
#include <algorithm>

#include "cli/progress.h"
#include "cli/report.h"
#include "cli/text/input.h"
#include "formats/tensors/tensor_files.h"
#include "text/server/result_formats.h"

namespace taper::cli {
namespace {

using namespace detail;
using text::server::json_float;

void warn_of_cut_texts(const text::Model& model, const std::vector<text::Usage>& usage) {
  const auto was_cut = [](const text::Usage& one) { return one.truncated > 0; };
  const auto first = std::ranges::find_if(usage, was_cut);
  if (first == usage.end()) return;
  print_line(stderr,
             format("warning: {} of {} texts had over {} tokens, and only those were read. The first is "
                    "text {}",
                    std::ranges::count_if(usage, was_cut), usage.size(), model.max_length(),
                    first - usage.begin() + 1));
}

JsonObject usage_json(const std::vector<text::Usage>& usage) {
  return JsonObject()
      .encoded("tokens", json_array(usage, [](const text::Usage& one) { return json_integer(one.tokens); }))
      .encoded("truncated_tokens",
               json_array(usage, [](const text::Usage& one) { return json_integer(one.truncated); }));
}

Tensor as_floats(const Tensor& tensor) { return tensor.cpu().to(DType::float32).contiguous(); }

std::string_view text_in_span(const std::string& text, const text::Label& label) {
  return std::string_view(text).substr(label.span.begin, label.span.end - label.span.begin);
}

}  // namespace

int embed(const Options& options, const TextOptions& text_options) {
  const bool saves = !options.output.empty();
  if (saves) with_error_context(options.output, [&] { check_tensor_file_name(options.output); });
  const text::Model model = open_text_model(options, text_options, "embed", {text::Task::embedding});
  const std::vector<std::string> texts = read_texts(options, text_options);
  std::vector<text::Usage> usage;
  std::vector<float> kept;  // All rows, unless they are printed as they come.
  int64_t width = 0;
  ProgressLine progress;
  constexpr int64_t kPartSize = 2048;
  for (int64_t first = 0; first < std::ssize(texts); first += kPartSize) {
    const std::vector part(texts.begin() + first,
                           texts.begin() + std::min(first + kPartSize, std::ssize(texts)));
    progress.show_fraction(static_cast<double>(first) / static_cast<double>(texts.size()));
    std::vector<text::Usage> part_usage;
    const Tensor rows = as_floats(model.embed(part, text_options.embed, &part_usage));
    usage.insert(usage.end(), part_usage.begin(), part_usage.end());
    progress.clear();
    width = rows.shape()[1];
    const std::span values(rows.data<const float>(), rows.numel());
    if (saves || options.json) {
      kept.insert(kept.end(), values.begin(), values.end());
      continue;
    }
    for (size_t i = 0; i < part.size(); ++i)
      print_json(text::server::json_floats(values.subspan(i * width, width)));
  }
  warn_of_cut_texts(model, usage);
  const Shape shape{std::ssize(texts), width};
  if (saves) save_tensors({{"embeddings", from_blob(kept.data(), shape)}}, options.output);
  if (options.json) {
    JsonObject report = usage_json(usage).encoded("shape", json_integers(shape));
    std::vector<std::string> rows;
    for (size_t i = 0; i < texts.size() && !saves; ++i)
      rows.push_back(text::server::json_floats(std::span(kept).subspan(i * width, width)));
    if (!saves) report.encoded("embeddings", json_list(rows));
    print_json(report.text());
  } else if (saves) {
    print_line(stdout, format("embeddings: float32 {}", shape));
  }
  return 0;
}

int rerank(const Options& options, const TextOptions& text_options) {
  const text::Model model = open_text_model(options, text_options, "rerank", {text::Task::reranking});
  const std::vector<std::string> passages = read_texts(options, text_options);
  std::vector<text::Usage> usage;
  const Tensor result = as_floats(model.rerank(text_options.query, passages, &usage));
  warn_of_cut_texts(model, usage);
  const std::span logits(result.data<const float>(), passages.size());
  std::vector<std::string> entries;
  for (const size_t i : text::server::best_first(logits, text_options.top)) {
    if (options.json) {
      entries.push_back(JsonObject()
                            .add("index", i)
                            .encoded("logit", json_float(logits[i]))
                            .add("text", passages[i])
                            .text());
    } else {
      print_line(stdout, format("{:>8}  {}", show_fixed(logits[i], 4), passages[i]));
    }
  }
  if (options.json)
    print_json(JsonObject().encoded("results", json_list(entries)).add_members(usage_json(usage)).text());
  return 0;
}

int classify(const Options& options, const TextOptions& text_options) {
  const text::Model model = open_text_model(
      options, text_options, "classify", {text::Task::text_classification, text::Task::token_classification});
  const bool has_spans = model.task() == text::Task::token_classification;
  const std::vector<std::string> texts = read_texts(options, text_options);
  std::vector<text::Usage> usage;
  const std::vector<std::vector<text::Label>> labels = model.classify(texts, text_options.classify, &usage);
  warn_of_cut_texts(model, usage);
  std::vector<std::string> results;
  for (size_t i = 0; i < texts.size(); ++i) {
    std::vector<std::string> entries;
    for (const text::Label& label : labels[i]) {
      const std::string_view words = has_spans ? text_in_span(texts[i], label) : "";
      JsonObject entry;
      entry.add("label", label.label).encoded("score", json_float(label.score));
      if (has_spans) entry.add("word", words).add("begin", label.span.begin).add("end", label.span.end);
      const std::string shown = format("{} {}", label.label, show_fixed(label.score, 4));
      entries.push_back(options.json ? entry.text()
                        : has_spans  ? format("{} {}", shown, json_string(words))
                                     : shown);
    }
    if (options.json) {
      results.push_back(json_list(entries));
    } else {
      print_line(stdout, join(entries));
    }
  }
  if (options.json)
    print_json(JsonObject().encoded("results", json_list(results)).add_members(usage_json(usage)).text());
  return 0;
}

}  // namespace taper::cli
