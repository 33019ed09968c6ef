// The options and results of generating text.
#pragma once

#include <taper/text/tokenizer.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace taper::text {

// Options of generating. They have transformers' names and meanings. One that is not set comes from the
// model's generation configuration.
struct GenerateOptions {
  std::optional<int64_t> max_new_tokens = {};
  std::optional<bool> do_sample = {};
  std::optional<double> temperature = {};
  std::optional<int64_t> top_k = {};
  std::optional<double> top_p = {};
  std::optional<double> min_p = {};
  std::optional<double> repetition_penalty = {};
  std::optional<int64_t> num_beams = {};
  std::optional<uint64_t> seed = {};
  std::vector<std::string> stop_strings = {};
};

// Why a generation ended: at an end token or a stop string, or at `max_new_tokens`.
enum class FinishReason : uint8_t { stop, length };

// The whole result for one prompt.
struct Completion {
  // The new text.
  std::string text;
  // The new tokens.
  std::vector<Token> tokens;
  FinishReason finish_reason = FinishReason::stop;
  // The number of tokens in the prompt.
  int64_t prompt_tokens = 0;
};

class GenerationState;

// One prompt's place in the model's running batch. Destroying it cancels the work.
class Stream {
 public:
  // Waits for the next piece of text. It returns nothing at the end.
  std::optional<std::string> next();
  // Waits for the end.
  Completion result();

 private:
  std::shared_ptr<GenerationState> state_;
};

}  // namespace taper::text
