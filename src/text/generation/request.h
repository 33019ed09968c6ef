// One prompt for the scheduler, in tokens.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "text/execution/decoder.h"

namespace taper::text {

// Changes the scores of the next token in place. `tokens` has the prompt and the new tokens so far, of one
// beam under beam search. As in transformers, it runs after the built-in penalties and bans and before the
// temperature, and the scores are logits, or log-probabilities under beam search. Any thread may call it, and
// several at once, so it must keep no state.
using LogitsProcessor = std::function<void(std::span<const Token> tokens, std::span<float> scores)>;

struct Request {
  // The decoder's first tokens. With an encoder, an empty prompt stands for `decoder_start_token_id`.
  std::vector<Token> prompt = {};
  // A model with an encoder needs one of these two: what Scheduler::encode() gave, or the tokens that the
  // encoder reads when the request joins the batch.
  std::shared_ptr<const Source> source = {};
  std::vector<Token> source_tokens = {};
  // Those that are not set come from the model's generation configuration.
  GenerateOptions options = {};
  std::vector<LogitsProcessor> processors = {};
  // Whether to decode the new tokens into Completion::text.
  bool with_text = true;
  // Whether that text goes on from the prompt's, so that a space at its start is kept.
  bool continues_text = false;
};

}  // namespace taper::text
