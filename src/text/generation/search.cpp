// Greedy search and sampling, which commit to one token at a time.
#include "text/generation/search.h"

#include <algorithm>

#include "text/generation/penalties.h"
#include "text/generation/sampling.h"

namespace taper::text {
namespace {

class TokenSearch : public Search {
 public:
  explicit TokenSearch(const Settings& settings) : settings_(settings) {}

  void score(int64_t /*beam*/, std::span<float> logits) override {
    apply_penalties(settings_, beams[0].tokens, logits);
    const int64_t top_k = *settings_.options.top_k;
    const bool draws = settings_.strategy == Strategy::sampling;
    const bool draws_among_best = draws && top_k > 0 && top_k < std::ssize(logits);
    const std::vector<Candidate> best = best_tokens(logits, draws_among_best ? top_k : 1);
    if (best.empty()) fail_with_no_token_left();

    token_ = best[0].token;
    if (draws) {
      std::vector<float> scores(draws_among_best ? best.size() : logits.size());
      if (draws_among_best) {
        std::ranges::transform(best, scores.begin(), &Candidate::score);
      } else {
        std::ranges::copy(logits, scores.begin());
      }
      const Noise noise(*settings_.options.seed, beams[0].tokens.size() - settings_.prompt.size());
      const int64_t index = draw_index(scores, settings_.options, noise);
      token_ = draws_among_best ? best[index].token : static_cast<Token>(index);
    }
    beams[0].log_probability += logits[token_] - log_sum_exp(logits);
  }

  void advance() override { finish_reason = beams[0].add(token_, settings_); }
  bool is_committed() const override { return true; }

 private:
  const Settings& settings_;
  Token token_ = 0;
};

}  // namespace

std::optional<FinishReason> Beam::add(Token token, const Settings& settings) {
  tokens.push_back(token);
  text.add(token);
  const bool is_end = settings.is_end_token(token);
  if (!is_end && !text.has_met_stop_string() && std::ssize(tokens) < settings.max_size) return std::nullopt;
  text.finish();
  return is_end || text.has_met_stop_string() ? FinishReason::stop : FinishReason::length;
}

std::unique_ptr<Search> make_search(const Settings& settings, const ModelTraits& model) {
  std::unique_ptr<Search> search =
      *settings.options.num_beams > 1 ? make_beam_search(settings) : std::make_unique<TokenSearch>(settings);
  search->beams.push_back({.tokens = settings.prompt,
                           .text = TextOutput(settings, model),
                           .sequence = {.source = settings.source}});
  return search;
}

void fail_with_no_token_left() { fail("no token can come next, because the options ban them all"); }

}  // namespace taper::text
