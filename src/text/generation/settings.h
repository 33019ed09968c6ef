// Checking a request, and filling in what it leaves to the model.
#pragma once

#include "text/generation/config.h"
#include "text/generation/request.h"

namespace taper::text {

inline constexpr int64_t kMaxBeams = 256;
inline constexpr int64_t kMaxGuessedTokens = 64;
inline constexpr int64_t kMaxStopStrings = 256;
inline constexpr int64_t kMaxStopStringBytes = 1024;

// All that generating needs to know of a model, besides its decoder.
struct ModelTraits {
  int64_t vocabulary = 0;  // The logits in a row.
  int64_t max_length = 0;
  // The most tokens that the encoder reads. It is unset for a model with no encoder.
  std::optional<int64_t> max_source_length = {};
  GenerationConfig config = GenerationConfig();
  std::optional<Tokenizer> tokenizer = {};
  bool clean_up_tokenization_spaces = false;
};

// A request that has been checked. Its prompt is not empty, and of its options only `forced_bos_token_id`
// and the limits of length can be unset.
struct Settings : Request {
  // Throws a RequestError for a bad request.
  Settings(Request request, const ModelTraits& model);

  int64_t prompt_size() const { return std::ssize(prompt); }
  bool is_end_token(Token token) const;

  Strategy strategy;
  // The bounds on the number of tokens, with the prompt's.
  int64_t min_size;
  int64_t max_size;
};

// Throws a RequestError unless `ok`.
template <class... A>
void check_request(bool ok, const char* pattern, const A&... values) {
  if (!ok) [[unlikely]]
    throw RequestError(format(pattern, values...));
}

// Throws a RequestError that names `what` unless the model can read each of the tokens.
void check_readable(const char* what, std::span<const Token> tokens, const ModelTraits& model);

}  // namespace taper::text
