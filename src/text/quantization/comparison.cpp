// Measures what quantizing has cost a text model, in the terms of its task.
#include <taper/autograd.h>
#include <taper/ops.h>
#include <taper/text/quantization.h>

#include <cmath>

#include "quantization/observers.h"
#include "runtime/session.h"
#include "text/quantization/passages.h"
#include "text/quantization/pieces.h"

namespace taper::text {
namespace {

Comparison compare_perplexity(const Model& original, const Model& quantized,
                              const std::vector<std::string>& texts) {
  std::string joined;
  for (const std::string& text : texts) joined += (joined.empty() ? "" : "\n\n") + text;
  const int64_t tokens = std::ssize(original.tokenizer().encode(joined, {}, false));
  const int64_t context = std::min({kMaxPieceTokens, original.max_length(), tokens});
  check(context >= 4, "the text for the comparison has {} tokens, and perplexity needs at least 4", tokens);
  return {"perplexity", original.perplexity(joined, context), quantized.perplexity(joined, context),
          tokens / context * context};
}

double mean_cosine(const Model& original, const Model& quantized, std::span<const TextPiece> pieces) {
  std::vector<std::string> texts;
  for (const TextPiece& piece : pieces) texts.push_back(piece.text);
  return mean(cosine_similarity(original.embed(texts), quantized.embed(texts))).item<double>();
}

double error_of_logits(const Model& original, const Model& quantized, std::span<const TextPiece> pieces) {
  const NoGradGuard no_grad;
  double difference = 0;
  double total = 0;
  for (const TextPiece& piece : pieces) {
    const Sample sample = sample_of_piece(original, piece);
    const auto logits_of = [&](const Model& model) {
      return model.program()
          .session_()
          .run(sample, {}, /*training=*/false)
          .at(0)
          .get<Tensor>()
          .to(DType::float32);
    };
    const Tensor expected = logits_of(original);
    difference += sum(square(logits_of(quantized) - expected)).item<double>();
    total += sum(square(expected)).item<double>();
  }
  return difference == 0 ? 0 : std::sqrt(difference / total);
}

}  // namespace

Comparison compare(const Model& original, const Model& quantized, const std::vector<std::string>& texts) {
  check(reads_text(original.task()), "a model for {} reads no text to be compared on", original.task());
  check(original.task() == quantized.task(), "a model for {} cannot be compared with one for {}",
        original.task(), quantized.task());
  if (texts.empty()) return compare(original, quantized, {std::string(evaluation_passage())});
  if (original.task() == Task::text_generation) return compare_perplexity(original, quantized, texts);
  const std::vector<TextPiece> pieces = cut_into_pieces(original, texts);
  check(!pieces.empty(), "the text for the comparison is empty");
  if (original.task() == Task::embedding)
    return {"cosine", 1, mean_cosine(original, quantized, pieces), count_tokens(pieces)};
  return {"error", 0, error_of_logits(original, quantized, pieces), count_tokens(pieces)};
}

}  // namespace taper::text
