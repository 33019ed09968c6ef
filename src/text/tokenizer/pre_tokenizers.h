// The pre-tokenizers of a tokenizer.json, which split a text into the words that the model sees one at a
// time.
#pragma once

#include <functional>

#include "text/tokenizer/aligned_text.h"
#include "text/tokenizer/settings.h"

namespace taper::text::tokenization {

// Takes a piece that is not empty, and that lives only during the call. It returns false if it wants no more.
using PieceVisitor = FunctionRef<bool(Piece)>;
// Visits the parts of a piece. It returns false as soon as the visitor does.
using PreTokenizerStep = std::function<bool(Piece, Rewriter&, PieceVisitor)>;

// Where Metaspace puts its mark in front of a piece.
enum class PrependScheme : uint8_t { always, first, never };
PrependScheme prepend_scheme_of(const Json& metaspace);

class PreTokenizer {
 public:
  using Scratch = std::vector<Rewriter>;

  explicit PreTokenizer(const Json& root);

  // Returns false as soon as `visit` does.
  bool for_each_word(Piece piece, Scratch& scratch, PieceVisitor visit) const;

  // Whether each byte of the words is still to become its byte-level character. That is left to the caller,
  // because a word that is found in a cache never needs it.
  bool ends_in_byte_level() const { return ends_in_byte_level_; }
  // Whether the start of the original text is treated apart, so that a piece from there needs its alignment.
  bool marks_first_word() const { return marks_first_word_; }

 private:
  void add(std::string_view type, const Json& settings);
  bool run_from(size_t step, Piece piece, Scratch& scratch, PieceVisitor visit) const;

  std::vector<PreTokenizerStep> steps_;
  bool ends_in_byte_level_ = false;
  bool marks_first_word_ = false;
};

}  // namespace taper::text::tokenization
