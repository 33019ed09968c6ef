#include "text/generation/penalties.h"

#include <algorithm>

#include "text/generation/sampling.h"

namespace taper::text {
namespace {

bool has_score(Token token, std::span<const float> scores) {
  return token >= 0 && token < std::ssize(scores);
}

void set_scores(std::span<const Token> tokens, float value, std::span<float> scores) {
  for (const Token token : tokens) {
    if (has_score(token, scores)) scores[token] = value;
  }
}

void ban(std::span<const Token> tokens, std::span<float> scores) { set_scores(tokens, kBanned, scores); }

void allow_only(std::span<const Token> tokens, std::span<float> scores) {
  std::ranges::fill(scores, kBanned);
  set_scores(tokens, 0, scores);
}

// Changes each token's score once, however often the token comes.
template <class Change>
void change_once(std::span<const Token> tokens, std::span<float> scores, Change change) {
  std::vector<Candidate> changed;
  changed.reserve(tokens.size());
  for (const Token token : tokens) {
    if (has_score(token, scores)) changed.push_back({token, change(scores[token])});
  }
  for (const Candidate& candidate : changed) scores[candidate.token] = candidate.score;
}

// Bans each token that would complete a run of `size` tokens which `earlier` has.
void ban_repeats(std::span<const Token> earlier, int64_t size, std::span<const Token> tokens,
                 std::span<float> scores) {
  if (size == 0 || std::ssize(tokens) < size - 1) return;
  const std::span<const Token> start = tokens.last(size - 1);
  for (int64_t i = 0; i + size <= std::ssize(earlier); ++i) {
    if (std::ranges::equal(start, earlier.subspan(i, size - 1)))
      ban(earlier.subspan(i + size - 1, 1), scores);
  }
}

void ban_word(std::span<const Token> word, std::span<const Token> tokens, std::span<float> scores) {
  const std::span<const Token> start = word.first(word.size() - 1);
  if (start.size() <= tokens.size() && std::ranges::equal(start, tokens.last(start.size())))
    ban(word.last(1), scores);
}

void apply_openai_penalties(const GenerateOptions& options, std::span<const Token> new_tokens,
                            std::span<float> scores) {
  if (const auto penalty = static_cast<float>(options.presence_penalty); penalty != 0)
    change_once(new_tokens, scores, [&](float score) { return score - penalty; });
  if (const auto penalty = static_cast<float>(options.frequency_penalty); penalty != 0) {
    for (const Token token : new_tokens) scores[token] -= penalty;
  }
}

}  // namespace

void apply_penalties(const Settings& settings, std::span<const Token> tokens, std::span<float> scores) {
  const GenerateOptions& options = settings.options;
  const int64_t size = std::ssize(tokens);

  for (const auto& [token, bias] : options.logit_bias) {
    if (has_score(token, scores)) scores[token] += static_cast<float>(bias);
  }
  if (const auto penalty = static_cast<float>(*options.repetition_penalty); penalty != 1)
    change_once(tokens, scores, [&](float score) { return score < 0 ? score * penalty : score / penalty; });
  apply_openai_penalties(options, tokens.subspan(settings.prompt.size()), scores);

  ban_repeats(tokens, *options.no_repeat_ngram_size, tokens, scores);
  const std::vector<Token>& input = settings.source_tokens.empty() ? settings.prompt : settings.source_tokens;
  ban_repeats(input, *options.encoder_no_repeat_ngram_size, tokens, scores);
  for (const std::vector<Token>& word : *options.bad_words_ids) ban_word(word, tokens, scores);
  if (size < settings.min_size) ban(*options.eos_token_id, scores);

  const bool forces_first = options.forced_bos_token_id && settings.prompt_size() == 1;
  if (forces_first && size == 1) allow_only({&*options.forced_bos_token_id, 1}, scores);
  if (!options.forced_eos_token_id->empty() && size == settings.max_size - 1)
    allow_only(*options.forced_eos_token_id, scores);
  ban(*options.suppress_tokens, scores);
  if (size == settings.prompt_size() + (forces_first ? 1 : 0)) ban(*options.begin_suppress_tokens, scores);

  for (const LogitsProcessor& processor : settings.processors) processor(tokens, scores);
}

}  // namespace taper::text
