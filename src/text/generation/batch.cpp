#include "text/generation/batch.h"

#include <taper/limits.h>
#include <taper/ops.h>

#include <algorithm>

#include "base/cancel.h"
#include "base/context.h"
#include "base/platform/host.h"

namespace taper::text {
namespace {

// The rows of logits in one step for further beams and for guesses, which bounds the logits' memory.
constexpr int64_t kMaxExtraRows = 256;
// An encoder is called once for each prompt, so it takes more tokens at a time than the decoder.
constexpr int64_t kSourceChunk = 4 * kPromptChunk;

int64_t extra_rows_of(const GenerateOptions& options) {
  return *options.num_beams > 1 ? *options.num_beams - 1 : *options.prompt_lookup_num_tokens;
}

// The rows of logits for one beam.
struct BeamRows {
  Conversation* conversation;
  int64_t beam;
  std::span<float> rows;
  std::exception_ptr error = {};
};

}  // namespace

std::exception_ptr failure_of(FunctionRef<void()> body) {
  const CancelGuard* const callers_guard = cancel_guard();
  bool is_interrupted = false;
  const Uninterrupted hide_callers_guard;
  const CancelGuard guard([&] {
    if (!callers_guard || is_interrupted) return is_interrupted;
    is_interrupted = true;  // It stays set if the next line throws.
    is_interrupted = callers_guard->says_stop_();
    return is_interrupted;
  });
  try {
    body();
  } catch (const std::exception&) {
    if (is_interrupted) throw;
    return std::current_exception();
  }
  return nullptr;
}

Batch::Batch(Decoder& decoder, const ModelOptions& options)
    : decoder_(decoder), options_(options), prefixes_(decoder) {
  check(options_.max_cache_bytes >= 0, "max_cache_bytes must be positive, or 0 for the default, not {}",
        options_.max_cache_bytes);
  if (options_.max_cache_bytes == 0)
    options_.max_cache_bytes = std::min(platform::usable_memory(), get_limit(Limit::memory_bytes)) / 4;
}

// The peak counts too, so that a conversation whose memory was taken away returns only when it fits.
int64_t Batch::expected_bytes(const Conversation& conversation) const {
  const int64_t tokens = conversation.context_size() * *conversation.settings().options.num_beams;
  return std::max(conversation.peak_bytes, tokens * bytes_per_token_);
}

// The memory goes first to the members, then to the conversations that wait, and then to finished ones. The
// first conversation is always a member, so that there is progress.
void Batch::admit(std::span<Conversation* const> queue) {
  members_.clear();
  int64_t room = options_.max_cache_bytes;
  int64_t extra_rows = 0;
  for (Conversation* conversation : queue) {
    const int64_t bytes = expected_bytes(*conversation);
    extra_rows += extra_rows_of(conversation->settings().options);
    const bool fits =
        bytes <= room && extra_rows <= kMaxExtraRows && std::ssize(members_) < options_.max_batch;
    if (!fits && !members_.empty()) break;
    members_.push_back(conversation);
    room -= bytes;
  }
  for (Conversation* waiting : queue.subspan(members_.size())) {
    if (waiting->bytes() > room) waiting->drop_sequences();
    room -= waiting->bytes();
  }
  // A member may be about to share a cached sequence, so the cache shrinks only after the step is planned.
  cache_room_ = room;
}

void Batch::share_prefix(Conversation& conversation) {
  if (!options_.share_prefixes || conversation.sequence().source || conversation.search().beams.size() > 1)
    return;
  // The last token is always read, for its logits.
  const std::vector<Token> tokens = conversation.context(0, conversation.context_size() - 1);
  const Sequence* best = nullptr;
  const int64_t own_size = conversation.sequence().size();
  int64_t best_size = own_size;
  const auto consider = [&](const Sequence& sequence) {
    const int64_t size = sequence.source ? 0 : shareable_size(decoder_, sequence, tokens);
    if (size <= best_size) return;
    best = &sequence;
    best_size = size;
  };
  for (const Sequence& sequence : prefixes_.sequences()) consider(sequence);
  for (const Conversation* member : members_) consider(member->sequence());
  if (!best) return;

  Sequence fork = *best;
  if (best_size < fork.size()) decoder_.truncate(fork, best_size);
  conversation.start_from(std::move(fork));
  if (conversation.is_reading_prompt()) {
    conversation.cached_tokens += best_size - own_size;
    work_.cached_tokens += best_size - own_size;
  }
}

void Batch::step(std::span<Conversation* const> queue) {
  admit(queue);

  std::vector<Reading> readings;
  int64_t quota = kSourceChunk;
  for (Conversation* member : members_) {
    if (!member->needs_source() || quota <= 0) continue;
    readings.push_back({member, std::ssize(member->settings().source_tokens)});
    quota -= readings.back().tokens;
  }
  run_isolating_failures(readings, [&](std::span<const Reading> some) { encode(some); });

  readings.clear();
  quota = kPromptChunk;
  for (Conversation* member : members_) {
    if (member->is_over() || member->needs_source()) continue;
    if (member->unread() > 1 && quota > 0) share_prefix(*member);
    const int64_t beams = std::ssize(member->search().beams);
    const int64_t tokens =
        member->unread() == 1 ? 1 : std::min(member->unread(), (quota + beams - 1) / beams);
    if (tokens <= 0) continue;
    if (member->unread() > 1) quota -= tokens * beams;
    readings.push_back({member, tokens});
  }
  prefixes_.shrink(cache_room_);
  run_isolating_failures(readings, [&](std::span<const Reading> some) { decode(some); });
}

// A call that fails changes nothing. So it is repeated for each conversation alone, to find whose fault it
// is.
void Batch::run_isolating_failures(std::span<const Reading> readings,
                                   FunctionRef<void(std::span<const Reading>)> run) {
  if (readings.empty() || !failure_of([&] { run(readings); })) return;
  prefixes_.shrink(0);  // Memory may have run out.
  for (const Reading& reading : readings) {
    if (const std::exception_ptr error = failure_of([&] { run({&reading, 1}); }))
      reading.conversation->error = error;
  }
}

void Batch::encode(std::span<const Reading> readings) {
  TensorList inputs;
  for (const Reading& reading : readings) {
    inputs.push_back(empty({reading.tokens}, DType::int64));
    std::ranges::copy(reading.conversation->settings().source_tokens, inputs.back().data<int64_t>());
  }
  const std::vector<std::shared_ptr<const Source>> sources = decoder_.encode(inputs);
  for (size_t i = 0; i < readings.size(); ++i) {
    readings[i].conversation->start_from({.source = sources.at(i)});
    work_.prompt_tokens += readings[i].tokens;
  }
}

void Batch::decode(std::span<const Reading> readings) {
  std::vector<Feed> feeds;
  for (const Reading& reading : readings) reading.conversation->add_feeds(reading.tokens, feeds);
  const Tensor logits = decoder_.step(feeds);

  // The sequences have changed, so the step can no longer be left or repeated.
  const Uninterrupted uninterrupted;
  ++work_.steps;
  if (const std::exception_ptr error = failure_of([&] { choose_tokens(readings, logits); })) {
    for (const Reading& reading : readings) reading.conversation->error = error;
  }
}

void Batch::choose_tokens(std::span<const Reading> readings, const Tensor& logits) {
  std::vector<BeamRows> parts;
  int64_t row = 0;
  for (const auto& [conversation, tokens] : readings) {
    if (conversation->is_reading_prompt() && conversation->settings().source_tokens.empty())
      work_.prompt_tokens += tokens;
    const Sequence& sequence = conversation->sequence();
    conversation->peak_bytes = std::max(conversation->peak_bytes, conversation->bytes());
    if (sequence.size() > longest_size_) {
      longest_size_ = sequence.size();
      bytes_per_token_ = decoder_.bytes_of(sequence) / longest_size_;
    }
    const int64_t rows = conversation->rows_per_beam();
    for (int64_t beam = 0; rows > 0 && beam < std::ssize(conversation->search().beams); ++beam) {
      check(row + rows <= logits.size(0), "the decoder gave too few rows of logits");
      const int64_t vocabulary = logits.size(1);
      parts.push_back(
          {conversation, beam, std::span(logits.data<float>() + row * vocabulary, rows * vocabulary)});
      row += rows;
    }
  }
  if (parts.empty()) return;

  Context().parallel_for(std::ssize(parts), logits.size(1), [&](int64_t begin, int64_t end) {
    for (BeamRows& part : std::span(parts).subspan(begin, end - begin))
      part.error = failure_of([&] { part.conversation->score(part.beam, part.rows); });
  });
  for (const BeamRows& part : parts) {
    if (part.error) part.conversation->error = part.error;
  }
  for (const BeamRows& part : parts) {
    if (part.beam == 0 && !part.conversation->error)
      part.conversation->error = failure_of([&] { part.conversation->advance(); });
  }
}

void Batch::retire(const Conversation& conversation) {
  std::erase(members_, &conversation);
  const Sequence& sequence = conversation.sequence();
  if (!options_.share_prefixes || conversation.error || sequence.source || sequence.size() == 0) return;
  failure_of([&] { prefixes_.add(sequence); });  // If memory is short, the cache does without it.
  cache_room_ += expected_bytes(conversation);
  prefixes_.shrink(std::min(cache_room_, options_.max_cache_bytes));
}

}  // namespace taper::text
