// The special tokens of a decoder of speech and the rules for them, from the generation configuration. They
// are those of transformers' WhisperGenerationMixin.
#pragma once

#include <map>
#include <span>

#include "text/manifest.h"

namespace taper::text {

// Which tokens may follow which, where the decoder writes timestamps. They come in pairs around each phrase,
// and never go back.
struct TimestampRules {
  // Bans tokens, given the new tokens so far.
  void apply(std::span<const Token> written, std::span<float> scores) const;

  Token end_of_text;  // The tokens before it are text.
  Token first_timestamp;
  std::optional<int64_t> max_initial_index;
};

// The decoder's first tokens, apart from the one that turns timestamps off.
struct StartTokens {
  static constexpr size_t kLanguagePlace = 1;

  std::vector<Token> tokens;
  // If it is true, the detected language's token must replace the one at kLanguagePlace.
  bool needs_language = false;
};

class DecodingRules {
 public:
  // `config` is the manifest's `generation`.
  explicit DecodingRules(const Json& config);

  // Fills the options that the caller has not set from the configuration.
  TranscribeOptions with_defaults(TranscribeOptions options) const;
  // Throws a RequestError for a language or a task that the model lacks.
  StartTokens start_tokens(const TranscribeOptions& options) const;

  // Returns the token of the likeliest language, given the logits after the first token.
  Token likeliest_language(std::span<const float> logits) const;
  // Returns the code of the language among these first tokens, or an empty string.
  std::string language_in(std::span<const Token> start) const;

  bool is_timestamp(Token token) const { return no_timestamps && token > *no_timestamps; }
  // It needs `no_timestamps`.
  TimestampRules timestamp_rules() const { return {end_of_text, *no_timestamps + 1, max_initial_index_}; }

  Token start_of_transcript;
  Token end_of_text;
  std::optional<Token> start_of_previous;  // It comes before a prompt.
  std::optional<Token> no_timestamps;  // The timestamps follow it, and the token for no speech precedes it.
  std::optional<int64_t> max_length;

 private:
  Token language_token(const std::string& language) const;

  std::map<std::string, Token> languages_;  // By their codes.
  std::map<std::string, Token> tasks_;
  std::vector<std::optional<Token>> forced_;  // The tokens after the first, if no language or task is given.
  std::optional<int64_t> max_initial_index_;
  bool is_multilingual_ = true;
  TranscribeOptions defaults_;
};

}  // namespace taper::text
