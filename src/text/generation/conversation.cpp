#include "text/generation/conversation.h"

#include <algorithm>

namespace taper::text {
namespace {

// Many heads park their attention on the first tokens, so a model does badly without them.
constexpr int64_t kAnchoredTokens = 4;

// Guesses `count` next tokens: those that followed the latest place where most of the last `max_match` tokens
// stood before. It returns nothing if even the last token is new.
std::vector<Token> guess_by_lookup(std::span<const Token> tokens, int64_t max_match, int64_t count) {
  const int64_t size = std::ssize(tokens);
  int64_t best_end = 0;
  int64_t best_match = 0;
  for (int64_t end = size - 1; end > 0 && best_match < max_match; --end) {
    int64_t match = 0;
    while (match < std::min(max_match, end) && tokens[end - 1 - match] == tokens[size - 1 - match]) ++match;
    if (match > best_match) {
      best_match = match;
      best_end = end;
    }
  }
  std::vector<Token> guesses;
  // A guess that reaches the end of the tokens goes on repeating.
  for (int64_t i = 0; best_match > 0 && i < count; ++i)
    guesses.push_back(tokens[best_end + i % (size - best_end)]);
  return guesses;
}

}  // namespace

Conversation::Conversation(Request request, const Decoder& decoder, const ModelTraits& model)
    : settings_(std::move(request), model),
      decoder_(decoder),
      max_length_(model.max_length),
      search_(make_search(settings_, model)),
      anchored_(std::min(kAnchoredTokens, max_length_ / 4)) {
  slide_if_full();
}

int64_t Conversation::bytes() const {
  if (sequence().size() == 0) return 0;
  return decoder_.bytes_of(sequence()) * std::ssize(search_->beams);
}

std::vector<Token> Conversation::context_of(const Beam& beam, int64_t begin, int64_t end) const {
  std::vector<Token> tokens;
  tokens.reserve(end - begin);
  for (int64_t i = begin; i < end; ++i) tokens.push_back(beam.tokens[i < anchored_ ? i : i + forgotten_]);
  return tokens;
}

void Conversation::start_from(Sequence sequence) { search_->beams[0].sequence = std::move(sequence); }

void Conversation::truncate_to(int64_t size) {
  for (Beam& beam : search_->beams) {
    if (beam.sequence.size() <= size) continue;
    if (size > 0 && decoder_.can_truncate()) {
      decoder_.truncate(beam.sequence, size);
    } else {
      beam.sequence = {.source = beam.sequence.source};
    }
  }
}

// The keys of the tokens that stay depend on their positions and on the forgotten tokens, so they are
// computed again. Forgetting half at once makes that cost one more reading of each token.
void Conversation::slide_if_full() {
  if (context_size() <= max_length_) return;
  const int64_t recent = (max_length_ - anchored_ + 1) / 2;
  forgotten_ = std::ssize(first().tokens) - anchored_ - recent;
  truncate_to(anchored_);
}

void Conversation::add_feeds(int64_t count, std::vector<Feed>& feeds) {
  std::vector<Beam>& beams = search_->beams;
  const int64_t begin = sequence().size();
  const int64_t end = std::min(begin + count, context_size());
  fed_.clear();
  for (const Beam& beam : beams) fed_.push_back(context_of(beam, begin, end));
  rows_per_beam_ = end == context_size() ? 1 : 0;

  const GenerateOptions& options = settings_.options;
  const int64_t max_guesses = std::min({*options.prompt_lookup_num_tokens, max_length_ - end,
                                        settings_.max_size - std::ssize(first().tokens) - 1});
  if (rows_per_beam_ > 0 && max_guesses > 0 && search_->is_committed() && decoder_.can_truncate()) {
    const std::vector<Token> guesses =
        guess_by_lookup(first().tokens, *options.max_matching_ngram_size, max_guesses);
    fed_[0].insert(fed_[0].end(), guesses.begin(), guesses.end());
    rows_per_beam_ += std::ssize(guesses);
  }
  for (size_t i = 0; i < beams.size(); ++i) feeds.push_back({&beams[i].sequence, fed_[i], rows_per_beam_});
}

// Each token is chosen as it would be without guesses. While it is the one that was guessed, the next row
// of logits is right too.
void Conversation::score(int64_t beam, std::span<float> rows) {
  const size_t vocabulary = rows.size() / rows_per_beam_;
  if (!search_->is_committed()) return search_->score(beam, rows);
  const std::span<const Token> guesses = std::span(fed_[0]).last(rows_per_beam_ - 1);
  for (size_t row = 0;; ++row) {
    search_->score(0, rows.subspan(row * vocabulary, vocabulary));
    search_->advance();
    if (search_->finish_reason || row == guesses.size() || first().tokens.back() != guesses[row]) break;
  }
}

void Conversation::advance() {
  if (search_->is_committed()) {
    truncate_to(context_size() - 1);
  } else {
    search_->advance();
  }
  if (!search_->finish_reason) slide_if_full();
}

}  // namespace taper::text
