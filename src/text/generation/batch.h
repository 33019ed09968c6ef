// One step of the running batch: who takes part, within which limits, and the call of the decoder.
#pragma once

#include "base/function_ref.h"
#include "text/generation/conversation.h"
#include "text/generation/prefix_cache.h"

namespace taper::text {

// The most tokens of prompts in one step. It bounds the pause that a long prompt causes in others' text.
inline constexpr int64_t kPromptChunk = 512;

// Runs `body`, and returns what it throws. But if the cause is this thread's CancelGuard, which may throw any
// type, the exception goes on to the caller.
std::exception_ptr failure_of(FunctionRef<void()> body);

// It is for one thread at a time.
class Batch {
 public:
  // The decoder must outlive the batch.
  Batch(Decoder& decoder, const ModelOptions& options);

  // Advances the first conversations of `queue`, as many as the limits allow. A conversation that fails gets
  // its `error`. If the calling thread is cancelled, this throws, and no conversation is harmed.
  void step(std::span<Conversation* const> queue);
  // Takes what later prompts can share from a conversation that has left.
  void retire(const Conversation& conversation);

  // The conversations of the last step.
  const std::vector<Conversation*>& members() const { return members_; }
  int64_t cached_bytes() const { return prefixes_.bytes(); }
  // Its members that count work are kept up to date.
  const GenerationStatistics& work() const { return work_; }

 private:
  // A conversation with the number of tokens that it reads in this step.
  struct Reading {
    Conversation* conversation;
    int64_t tokens;
  };

  int64_t expected_bytes(const Conversation& conversation) const;
  void admit(std::span<Conversation* const> queue);
  void share_prefix(Conversation& conversation);
  void run_isolating_failures(std::span<const Reading> readings,
                              FunctionRef<void(std::span<const Reading>)> run);
  void encode(std::span<const Reading> readings);
  void decode(std::span<const Reading> readings);
  void choose_tokens(std::span<const Reading> readings, const Tensor& logits);

  Decoder& decoder_;
  ModelOptions options_;
  PrefixCache prefixes_;
  int64_t cache_room_ = 0;  // The memory that the conversations leave to `prefixes_`.
  std::vector<Conversation*> members_;
  // The longest sequence so far gives the best estimate of a token's memory.
  int64_t longest_size_ = 0;
  int64_t bytes_per_token_ = 0;
  GenerationStatistics work_;
};

}  // namespace taper::text
