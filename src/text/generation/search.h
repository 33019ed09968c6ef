// A search turns the logits for one request into its tokens.
#pragma once

#include "text/generation/text_output.h"

namespace taper::text {

// One way in which the text may go on. Only beam search has more than one.
struct Beam {
  // Adds a token and its text, and returns why that ends the text, if it does.
  std::optional<FinishReason> add(Token token, const Settings& settings);

  std::vector<Token> tokens;  // With the prompt's.
  TextOutput text;
  double log_probability = 0;
  Sequence sequence = {};  // What the decoder has read so far. A search only copies it.
};

// Each new token takes a call of score() for each beam, which may run in parallel, and then one of advance().
class Search {
 public:
  virtual ~Search() = default;

  // Takes the logits of the token after a beam's tokens, and overwrites them.
  virtual void score(int64_t beam, std::span<float> logits) = 0;
  // Makes the beams one token longer, or ends the search.
  virtual void advance() = 0;
  // Whether the first beam is a start of the result even before the end.
  virtual bool is_committed() const = 0;

  // They all have as many tokens. At the end, the only beam is the result.
  std::vector<Beam> beams;
  std::optional<FinishReason> finish_reason;
};

// The arguments must outlive the search.
std::unique_ptr<Search> make_search(const Settings& settings, const ModelTraits& model);
std::unique_ptr<Search> make_beam_search(const Settings& settings);

[[noreturn]] void fail_with_no_token_left();

}  // namespace taper::text
