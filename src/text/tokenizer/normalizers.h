// The normalizers of a tokenizer.json, which rewrite a text before it is split.
#pragma once

#include <array>
#include <functional>

#include "text/tokenizer/aligned_text.h"
#include "text/tokenizer/settings.h"

namespace taper::text::tokenization {

// One pass over a piece that is not empty. It returns a part of that piece, or the rewriter's result.
using NormalizerStep = std::function<Piece(Piece, Rewriter&)>;

class Normalizer {
 public:
  // Each step reads from one of these and writes to the other.
  using Scratch = std::array<Rewriter, 2>;

  explicit Normalizer(const Json& root);

  // The result lives until `scratch` is used again.
  Piece normalize(Piece piece, Scratch& scratch) const;

 private:
  void add(std::string_view type, const Json& settings);

  std::vector<NormalizerStep> steps_;
};

// NFC, NFD, NFKC or NFKD.
NormalizerStep normal_form_step(bool compatibility, bool compose);
// SentencePiece's table of replacements, from its text in base64.
NormalizerStep precompiled_step(std::string_view base64);

}  // namespace taper::text::tokenization
