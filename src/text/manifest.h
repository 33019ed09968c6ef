// The extra file taper/text.json, in which `python -m taper.export` says what a model does and how it is run.
//
//   version      1
//   name         The name under which the model was exported.
//   task         A name that to_string(Task) gives.
//   max_length   The most tokens in one input or conversation. With an encoder and a decoder, the decoder's.
//   max_source_length   For "text2text-generation", the most tokens that the encoder reads.
//   execution    A name of Execution, below. The export has checked that way against transformers.
//   tokenizer    {"special_tokens": {"bos_token": "<s>", ...}, "truncation_side": "left" or "right",
//                 "clean_up_tokenization_spaces": bool, "token_type_ids": whether the model gets them}
//   embedding    {"pooling": a list of "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean" and
//                 "lasttoken", whose results are joined, "normalize": bool,
//                 "prompts": {name: text}, "default_prompt_name": text, "include_prompt": bool,
//                 "dense": a list of {"weight": rows of numbers, "bias": numbers, "activation": "identity",
//                 "tanh", "relu" or "gelu"}}
//   labels       The name of each class.
//   activation   What makes scores of a classifier's logits: "softmax", "sigmoid" or "none".
//   generation   The members of transformers' GenerationConfig that are set.
//   audio        The configuration of transformers' feature extractor.
//   image        For "object-detection", the configuration of transformers' image processor.
//   state        For "stepwise" execution: {"max_tokens": the most new tokens of a sequence in one call,
//                 "batching": which sequences can share a call: "any", "equal_lengths" or "none",
//                 "tensors": a list of {"shape", "dtype", "fill": what one sequence starts with,
//                 "batch_axis", "length_axis": the axis along which keys and values grow, or null}}
//
// Beside it are the extra files tokenizer.json and, for a model that chats, chat_template.jinja.
//
// The program's inputs are int64 [batch, length] unless noted, and it has one result:
//
//   embedding              input_ids, attention_mask, maybe token_type_ids -> [batch, length, features]
//   reranking and classes  The same inputs -> logits [batch, classes] or [batch, length, classes]
//   text-generation        input_ids, attention_mask -> logits [batch, length, vocabulary]
//   text2text-generation   input_ids, attention_mask, decoder_input_ids -> logits
//   speech-to-text         input_features float32 [batch, mels, frames], decoder_input_ids -> logits
//   ctc                    input_values float32 [batch, samples] -> logits [batch, frames, vocabulary]
//
// A detector takes pixel_values float32 [batch, channels, height, width], and returns logits and boxes.
//
// A "stepwise" program takes input_ids and position_ids [batch, new tokens]. If any tensor of its state
// grows, it then takes past_mask [batch, past tokens], which is 0 where a shorter sequence's state is padded
// on the left. The last inputs are the state's tensors. The results are the logits, and then the next state.
#pragma once

#include <taper/text.h>

#include <memory>
#include <optional>
#include <string>

#include "base/check.h"
#include "formats/containers/json.h"

namespace taper::text {

using namespace detail;

inline constexpr const char* kTextManifestFile = "taper/text.json";
inline constexpr const char* kTokenizerFile = "tokenizer.json";
inline constexpr const char* kChatTemplateFile = "chat_template.jinja";

enum class Execution : uint8_t {
  // The tokens of many sequences lie in one row with no padding, and a decoder has a paged cache.
  packed,
  // The program takes its state as inputs and returns the new state. It is for recurrent decoders.
  stepwise,
  // The program is called as it was exported, on whole sequences.
  whole,
};

class Manifest {
 public:
  // Throws an Error that names the export command if the program has no manifest.
  explicit Manifest(const Program& program);

  // Returns a member such as "generation", if the manifest has it.
  std::optional<Json> find(std::string_view member) const { return document_->root().find(member); }

  std::string name;
  Task task;
  int64_t max_length;
  Execution execution;

 private:
  std::shared_ptr<const JsonDocument> document_;
};

}  // namespace taper::text
