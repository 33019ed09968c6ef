// The options and results of generating text.
#pragma once

#include <taper/error.h>
#include <taper/text/tokenizer.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace taper::text {

// When beam search ends. These are transformers' `early_stopping` values False, True and "never".
enum class EarlyStopping : uint8_t { heuristic, once_full, never };

// Options of generating. They have transformers' names and meanings. One that is not set comes from the
// model's generation configuration, or else has transformers' default.
struct GenerateOptions {
  // The most new tokens. If the configuration has no limit either, only a full context ends the text.
  std::optional<int64_t> max_new_tokens = {};
  // Draws each token at random, instead of taking the likeliest. The next four apply only to draws.
  std::optional<bool> do_sample = {};
  // Divides the logits before a draw. 0 takes the likeliest token.
  std::optional<double> temperature = {};
  // Draws only among that many likeliest tokens. The default is 50, and 0 keeps all.
  std::optional<int64_t> top_k = {};
  // Draws only among the fewest likeliest tokens whose probabilities add up to this.
  std::optional<double> top_p = {};
  // Draws only among the tokens that have at least this share of the likeliest one's probability.
  std::optional<double> min_p = {};
  // Above 1, it makes the tokens of the prompt and of the text so far less likely.
  std::optional<double> repetition_penalty = {};
  // Above 1, it is the width of a beam search.
  std::optional<int64_t> num_beams = {};
  // Makes the draws repeatable, whatever else is in the batch. By default each prompt gets a fresh seed.
  std::optional<uint64_t> seed = {};
  // The text ends before the first of these strings.
  std::optional<std::vector<std::string>> stop_strings = {};
  // Keeps the stop string at the end of the text.
  bool include_stop_string = false;

  // The most tokens, with the prompt's. `max_new_tokens` overrides it.
  std::optional<int64_t> max_length = {};
  // The fewest new tokens before an end token.
  std::optional<int64_t> min_new_tokens = {};
  // The same, counting the prompt's tokens too. `min_new_tokens` overrides it.
  std::optional<int64_t> min_length = {};
  // A finished beam's score is its log-probability over its length to this power.
  std::optional<double> length_penalty = {};
  // When beam search ends.
  std::optional<EarlyStopping> early_stopping = {};
  // Makes beam search's probabilities add up to 1 again after penalties and bans.
  std::optional<bool> renormalize_logits = {};
  // No run of this many tokens comes twice.
  std::optional<int64_t> no_repeat_ngram_size = {};
  // No run of this many tokens is copied from the prompt.
  std::optional<int64_t> encoder_no_repeat_ngram_size = {};
  // The tokens that end the text. With an empty list, none does.
  std::optional<std::vector<Token>> eos_token_id = {};
  // Runs of tokens that never come.
  std::optional<std::vector<std::vector<Token>>> bad_words_ids = {};
  // Tokens that never come.
  std::optional<std::vector<Token>> suppress_tokens = {};
  // Tokens that do not come first.
  std::optional<std::vector<Token>> begin_suppress_tokens = {};
  // The token that follows a prompt of one token, such as the target language of a translation.
  std::optional<Token> forced_bos_token_id = {};
  // The last token is one of these, if the text reaches its limit.
  std::optional<std::vector<Token>> forced_eos_token_id = {};

  // As in OpenAI's API: this is taken once from the logit of each token that the new text has.
  double presence_penalty = 0;
  // As in OpenAI's API: this is taken from a token's logit for each time that the new text has it.
  double frequency_penalty = 0;
  // As in OpenAI's API: these are added to the tokens' logits.
  std::map<Token, double> logit_bias = {};

  // Guesses up to that many next tokens from an earlier place where the last tokens stood, and checks them
  // in one step. It changes only the speed.
  std::optional<int64_t> prompt_lookup_num_tokens = {};
  // The most last tokens that such a guess looks for. The default is 2.
  std::optional<int64_t> max_matching_ngram_size = {};
  // Lets a full context forget its older half, except for its first four tokens. Without it, a prompt and a
  // `max_new_tokens` that do not fit in the context are an error.
  bool slide_context = false;
  // Leaves special tokens out of the text.
  bool skip_special_tokens = true;
};

// What generating throws for a bad option, a bad token id or a prompt that is too long. It is thrown when the
// prompt is submitted, before any work is done.
class RequestError : public Error {
 public:
  // Makes an error.
  explicit RequestError(const std::string& message, bool is_context_full = false)
      : Error(message), is_context_full_(is_context_full) {}
  // Returns whether the cause is that the tokens do not fit in the model's context.
  bool is_context_full() const noexcept { return is_context_full_; }

 private:
  bool is_context_full_;
};

// Why a generation ended: at an end token or a stop string, at the limit of its length, or by
// Stream::cancel().
enum class FinishReason : uint8_t { stop, length, cancelled };
// Returns "stop", "length" or "cancelled".
std::string to_string(FinishReason reason);

// The whole result for one prompt.
struct Completion {
  // The new text.
  std::string text;
  // The new tokens, with the end token or the tokens of the stop string.
  std::vector<Token> tokens;
  // Why the text ended.
  FinishReason finish_reason = FinishReason::stop;
  // The number of tokens in the prompt.
  int64_t prompt_tokens = 0;
  // How many of those were not read again, because an earlier prompt started with them too.
  int64_t cached_tokens = 0;
  // The sum of the new tokens' log-probabilities, after penalties and bans and before the temperature.
  double log_probability = 0;
};

// The state of a model's running batch, and its work since the model's weights last changed.
struct GenerationStatistics {
  // The conversations in the batch.
  int64_t running = 0;
  // The conversations that wait for a place in the batch.
  int64_t waiting = 0;
  // The calls of the decoder.
  int64_t steps = 0;
  // The tokens of prompts that were read.
  int64_t prompt_tokens = 0;
  // The tokens of prompts that were found in the cache instead.
  int64_t cached_tokens = 0;
  // The new tokens.
  int64_t generated_tokens = 0;
  // The memory of all keys and values. A shared part counts once for each conversation that has it.
  int64_t cache_bytes = 0;
};

class Job;
class Scheduler;

// One prompt's place in the model's running batch. There is no background thread: a thread that waits in
// next() or result() takes turns at running the whole batch. If a CancelGuard ends the wait, the stream
// stays usable. Destroying a stream cancels its work.
class Stream {
 public:
  // For Taper's own use.
  Stream(std::shared_ptr<Scheduler> scheduler, std::shared_ptr<Job> job);
  // A stream can be moved, but not copied.
  Stream(Stream&& other) noexcept = default;
  // Cancels this stream's work, and takes over the other's.
  Stream& operator=(Stream&& other) noexcept;
  // Cancels the work.
  ~Stream();

  // Waits for the next piece of text, which is valid UTF-8 and not empty. It returns nothing at the end.
  // Beam search gives its whole text as one piece.
  std::optional<std::string> next();
  // Waits for the end. The result has the whole text, with the pieces that next() gave.
  Completion result();
  // Ends the work, and any wait for it. Any thread may call it at any time.
  void cancel() noexcept;

 private:
  std::shared_ptr<Scheduler> scheduler_;
  std::shared_ptr<Job> job_;
};

}  // namespace taper::text
