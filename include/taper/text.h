// Models that take text or sound and give the answer. This is the optional library taper::text.
#pragma once

#include <taper/program.h>
#include <taper/text/chat.h>
#include <taper/text/generation.h>
#include <taper/text/speech.h>
#include <taper/text/tokenizer.h>

namespace taper::text {

// What a model was exported for.
enum class Task : uint8_t {
  embedding,
  reranking,
  text_classification,
  token_classification,
  text_generation,
  text2text_generation,
  speech_to_text,
  ctc,
  object_detection,
};
// Returns the task's name as `python -m taper.export --task` takes it.
std::string to_string(Task task);

// How much of one input a model read.
struct Usage {
  // The number of tokens that it read.
  int64_t tokens = 0;
  // The number of tokens that were cut off, because the input was longer than Model::max_length().
  int64_t truncated = 0;
};

// Options of Model::embed().
struct EmbedOptions {
  // The name of one of the model's prompts, such as "query". By default it is the model's default prompt.
  std::optional<std::string> prompt_name = {};
};

// Options of Model::classify().
struct ClassifyOptions {
  // A second text for each text, as a model of entailment takes, or empty.
  std::vector<std::string> text_pairs = {};
  // How many of the likeliest labels each text gets. 0 means all.
  int64_t top_k = 1;
  // For a model of tokens: "none" labels each token, and "simple" joins the tokens of each entity.
  std::string aggregation_strategy = "none";
};

// A class that a model finds.
struct Label {
  // The class's name.
  std::string label;
  // Its probability, or for a regression its value.
  float score = 0;
  // For a model of tokens, the bytes of the text that it applies to.
  Offsets span = {};
};

// Options of load(), besides those of the program.
struct ModelOptions {
  // The most tokens in one conversation or input. 0 means as many as the model allows.
  int64_t max_length = 0;
  // The most conversations in one step. Further ones wait.
  int64_t max_batch = 32;
  // Lets a prompt that starts like an earlier one reuse its keys and values.
  bool share_prefixes = true;
  // The most memory for keys and values. Past it, conversations wait. 0 means a quarter of the machine's.
  int64_t max_cache_bytes = 0;
};

struct ModelParts;

// A model with its tokenizer and its settings. Copies refer to the same model, and any number of threads may
// call it at once. All text is UTF-8.
class Model {
 public:
  // Takes a program that `python -m taper.export` wrote, which may since have been trained or quantized.
  explicit Model(const Program& program, const ModelOptions& options = {});

  // Returns the network. A change to its weights changes the model's later answers.
  const Program& program() const;
  // Returns the model's tokenizer.
  const Tokenizer& tokenizer() const;
  // Returns what the model was exported for.
  Task task() const;
  // Returns the name under which the model was exported.
  const std::string& name() const;
  // Returns the most tokens in one input or conversation.
  int64_t max_length() const;

  // Returns a row for each text, pooled and normalized as the model's configuration says. If `usage` is
  // given, it gets an entry for each text.
  Tensor embed(const std::vector<std::string>& texts, const EmbedOptions& options = {},
               std::vector<Usage>* usage = nullptr) const;
  // Returns a logit for each passage. A higher one means a better answer to the query.
  Tensor rerank(const std::string& query, const std::vector<std::string>& passages,
                std::vector<Usage>* usage = nullptr) const;
  // Does the same with a query of its own for each passage.
  Tensor rerank_pairs(const std::vector<std::string>& queries, const std::vector<std::string>& passages,
                      std::vector<Usage>* usage = nullptr) const;
  // Returns each text's likeliest label, or for a model of tokens, the labelled spans of each text.
  std::vector<std::vector<Label>> classify(const std::vector<std::string>& texts,
                                           std::vector<Usage>* usage = nullptr) const;
  // Does the same with options.
  std::vector<std::vector<Label>> classify(const std::vector<std::string>& texts,
                                           const ClassifyOptions& options,
                                           std::vector<Usage>* usage = nullptr) const;

  // Returns the new text for each prompt. The prompts run as one batch.
  std::vector<std::string> generate(const std::vector<std::string>& prompts,
                                    const GenerateOptions& options = {}) const;
  // Does the same, and also gives the tokens and the reason for each text's end.
  std::vector<Completion> complete(const std::vector<std::string>& prompts,
                                   const GenerateOptions& options = {}) const;
  // Does the same for prompts that are token ids. If the model has an encoder, the encoder reads them.
  std::vector<Completion> complete_tokens(const std::vector<std::vector<Token>>& prompts,
                                          const GenerateOptions& options = {}) const;
  // Returns the assistant's next message.
  std::string chat(const std::vector<Message>& messages, const GenerateOptions& options = {},
                   const ChatOptions& chat_options = {}) const;
  // These add a prompt or a conversation to the running batch, and return at once.
  Stream stream(const std::string& prompt, const GenerateOptions& options = {}) const;
  Stream stream(const std::vector<Message>& messages, const GenerateOptions& options = {},
                const ChatOptions& chat_options = {}) const;
  // Does the same for a prompt that is token ids.
  Stream stream_tokens(std::vector<Token> prompt, const GenerateOptions& options = {}) const;
  // Returns the state of the running batch. It does not wait for a step to end.
  GenerationStatistics generation_statistics() const;
  // Returns the text that the model's chat template makes of a conversation.
  std::string apply_chat_template(const std::vector<Message>& messages,
                                  const ChatOptions& options = {}) const;
  // Returns the perplexity over the second half of each whole chunk of `context` tokens.
  double perplexity(const std::string& text, int64_t context = 512) const;
  // Does the same for the ids that Tokenizer::encode() gives.
  double perplexity(std::span<const Token> tokens, int64_t context = 512) const;

  // Returns what is said in a sound of any length and rate.
  Transcript transcribe(const Audio& audio, const TranscribeOptions& options = {}) const;
  // Does the same for several sounds, which share a batch.
  std::vector<Transcript> transcribe(std::span<const Audio> sounds,
                                     const TranscribeOptions& options = {}) const;

  // For Taper's own use.
  ModelParts& parts_() const { return *parts_of_model_; }

 private:
  std::shared_ptr<ModelParts> parts_of_model_;
};

// Loads a .pt2 or .taper file that `python -m taper.export` wrote.
Model load(const std::string& path, const LoadOptions& load_options = {}, const ModelOptions& options = {});

}  // namespace taper::text
