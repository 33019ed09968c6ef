// Cutting texts into pieces that a model reads in one call, and making the program's inputs of them.
#pragma once

#include <span>

#include "quantization/observers.h"
#include "text/manifest.h"

namespace taper::text {

// The most tokens in a piece.
inline constexpr int64_t kMaxPieceTokens = 512;

struct TextPiece {
  std::string text;
  int64_t tokens;  // Without those that the tokenizer adds around a text.
};

bool reads_text(Task task);
// Returns the most tokens in a piece for this model.
int64_t longest_piece(const Model& model);
int64_t count_tokens(std::span<const TextPiece> pieces);

// A model that generates gets long pieces. Any other gets pieces of several lengths, as it does in use.
std::vector<TextPiece> cut_into_pieces(const Model& model, std::span<const std::string> texts);

// Returns the inputs of one call on a piece. A reranker gets the piece's start as its query too, and a
// decoder that follows an encoder reads the piece again.
Sample sample_of_piece(const Model& model, const TextPiece& piece);

}  // namespace taper::text
