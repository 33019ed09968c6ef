// Quantizing a text model on text, and measuring what that costs.
#pragma once

#include <taper/quantize.h>
#include <taper/text.h>

namespace taper::text {

// Options of quantize().
struct TextQuantizeOptions {
  // Which layers are quantized, and how.
  QuantizeOptions layers = {};
  // The most tokens to calibrate on. 0 calibrates on none. By default it follows from the scheme and the
  // model's width, and is at most 16,384.
  std::optional<int64_t> calibration_tokens = {};
};

// Returns a quantized copy of a model. `scheme` is one that taper::quantize() takes. It calibrates on pieces
// from all over the `calibration` texts. Without any, a model that generates writes its own, and any other
// model that reads text gets some that Taper holds. A model that reads sound or images gets no calibration.
Model quantize(const Model& model, const std::string& scheme,
               const std::vector<std::string>& calibration = {}, const TextQuantizeOptions& options = {});

// How well two models do on the same text.
struct Comparison {
  // "perplexity" for a model that generates, and "cosine" for the mean cosine of an embedding with the
  // original's. For any other model it is "error": the norm of the logits' change over the norm of the
  // logits.
  std::string measure;
  // The measure for the original model.
  double original = 0;
  // The measure for the quantized model.
  double quantized = 0;
  // The number of tokens that each model read.
  int64_t tokens = 0;
};

// Compares a model with its quantized copy, on all of the texts. Without any, it takes an English passage
// that Taper holds, and that quantize() never calibrates on.
Comparison compare(const Model& original, const Model& quantized, const std::vector<std::string>& texts = {});

}  // namespace taper::text
