// The work on one request: what the decoder must read next, and what to make of the logits. Its tokens are
// the truth and its sequences only a cache of them, so a step that fails can simply be planned again.
#pragma once

#include <exception>

#include "text/generation/search.h"

namespace taper::text {

class Conversation {
 public:
  // Throws a RequestError for a bad request. The decoder and the model must outlive the conversation.
  Conversation(Request request, const Decoder& decoder, const ModelTraits& model);
  Conversation(const Conversation&) = delete;
  Conversation& operator=(const Conversation&) = delete;

  const Settings& settings() const { return settings_; }
  const Search& search() const { return *search_; }
  bool is_over() const { return error || search_->finish_reason; }
  bool is_reading_prompt() const { return first().tokens.size() == settings_.prompt.size(); }

  // The number of tokens that each beam must have read before the next token can be chosen.
  int64_t context_size() const { return std::ssize(first().tokens) - forgotten_; }
  // How many of those are still to be read. It is 1 while the conversation decodes.
  int64_t unread() const { return context_size() - sequence().size(); }
  // The first beam's.
  const Sequence& sequence() const { return first().sequence; }
  // The tokens of the first beam's context from `begin` up to `end`.
  std::vector<Token> context(int64_t begin, int64_t end) const { return context_of(first(), begin, end); }
  // The memory that the sequences hold.
  int64_t bytes() const;

  bool needs_source() const { return !settings_.source_tokens.empty() && !sequence().source; }
  // Replaces the sequence of a conversation with one beam, by one that has a start of its context.
  void start_from(Sequence sequence);
  // Frees the sequences, so that the context must be read again.
  void drop_sequences() { truncate_to(0); }

  // Adds a feed for each beam, with at most `count` unread tokens. If those are all, it asks for logits.
  void add_feeds(int64_t count, std::vector<Feed>& feeds);
  // The rows of logits that those feeds ask for, for each beam.
  int64_t rows_per_beam() const { return rows_per_beam_; }
  // After the step, these take the logits. Calls of score() for different beams may run in parallel.
  void score(int64_t beam, std::span<float> rows);
  void advance();

  std::exception_ptr error;   // Set if the conversation has failed.
  int64_t cached_tokens = 0;  // The prompt's tokens that another sequence had read.
  int64_t peak_bytes = 0;

 private:
  const Beam& first() const { return search_->beams[0]; }
  std::vector<Token> context_of(const Beam& beam, int64_t begin, int64_t end) const;
  void truncate_to(int64_t size);
  void slide_if_full();

  const Settings settings_;
  const Decoder& decoder_;
  int64_t max_length_;
  std::unique_ptr<Search> search_;
  // Once the context has slid, it is the first `anchored_` tokens, and those after the next `forgotten_`.
  int64_t anchored_;
  int64_t forgotten_ = 0;
  std::vector<std::vector<Token>> fed_;  // For each beam, the tokens of its feed. Guesses come last.
  int64_t rows_per_beam_ = 0;
};

}  // namespace taper::text
