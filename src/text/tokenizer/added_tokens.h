// The added tokens of a tokenizer.json, which are found in a text before the rest is split into words.
#pragma once

#include <array>

#include "text/tokenizer/normalizers.h"
#include "text/tokenizer/vocabulary.h"

namespace taper::text::tokenization {

struct AddedToken {
  Token id;
  std::string name;  // As it is found and decoded: normalized, if the token is.
  bool single_word;
  bool lstrip;
  bool rstrip;
  bool normalized;
  bool special;
};

// Finds some added tokens: the leftmost first, and of those the longest.
class TokenFinder {
 public:
  // Says whether a special token's name is ordinary text in this range.
  using IsLiteral = FunctionRef<bool(size_t begin, size_t end)>;
  // Takes a range and its token, or kNoToken for the text between tokens. It returns false if it wants no
  // more.
  using Visitor = FunctionRef<bool(size_t begin, size_t end, Token id)>;

  explicit TokenFinder(std::vector<AddedToken> tokens = {});

  // Visits ranges that are not empty. Returns false as soon as `visit` does.
  bool split(std::string_view text, IsLiteral is_literal, Visitor visit) const;
  bool has_special_tokens() const;

 private:
  const AddedToken* longest_at(std::string_view text, size_t at, IsLiteral is_literal) const;

  std::vector<AddedToken> tokens_;
  Vocabulary names_;  // Its ids are positions in `tokens_`.
  std::array<bool, 256> first_bytes_{};
};

// The whole vocabulary: the model's tokens and the added ones.
class AddedTokens {
 public:
  AddedTokens(const Json& root, const Vocabulary& model, const Normalizer& normalizer);

  // The tokens to find before normalizing, and those to find afterward.
  const TokenFinder& raw() const { return raw_; }
  const TokenFinder& normalized() const { return normalized_; }

  Token find(std::string_view name) const;
  std::optional<std::string_view> name(Token id) const;
  size_t vocabulary_size() const { return vocabulary_size_; }
  // By id. It ends after the last special token.
  const std::vector<bool>& special() const { return special_; }
  bool is_special(Token id) const { return static_cast<size_t>(id) < special_.size() && special_[id]; }
  // Whether decoding can skip a token, which `tokenizers` does not if normalizing changed its name.
  bool is_skipped(Token id) const;

 private:
  const Vocabulary& model_;
  Vocabulary contents_;  // The names as the file gives them.
  Vocabulary names_;
  size_t vocabulary_size_;
  std::vector<bool> special_;
  TokenFinder raw_;
  TokenFinder normalized_;
};

}  // namespace taper::text::tokenization
