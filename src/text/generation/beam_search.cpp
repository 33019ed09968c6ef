// Beam search and beam sampling, with the same beams, scores and end as in transformers.
#include <algorithm>
#include <cmath>

#include "text/generation/penalties.h"
#include "text/generation/sampling.h"
#include "text/generation/search.h"

namespace taper::text {
namespace {

// A beam with one more token.
struct Continuation {
  int64_t beam;
  Token token;
  float score;  // The whole log-probability. It is summed in float32, as near ties would otherwise differ.
  double rank;  // The score, with Gumbel noise if the continuations are drawn.
};

struct FinishedBeam {
  Beam beam;
  FinishReason reason;
  float score;  // With the length penalty.
};

void keep_best(std::vector<Continuation>& continuations, int64_t count) {
  std::ranges::stable_sort(continuations, std::greater(), &Continuation::rank);
  continuations.resize(std::min<size_t>(continuations.size(), count));
}

class BeamSearch : public Search {
 public:
  explicit BeamSearch(const Settings& settings)
      : settings_(settings),
        options_(settings.options),
        width_(*options_.num_beams),
        choices_(std::max<int64_t>(2, std::ssize(*options_.eos_token_id) + 1)),
        continuations_(width_) {}

  void score(int64_t beam, std::span<float> logits) override {
    const auto total = static_cast<float>(log_sum_exp(logits));
    for (float& logit : logits) logit -= total;
    apply_penalties(settings_, beams[beam].tokens, logits);

    const bool draws = settings_.strategy == Strategy::beam_sampling;
    const std::vector<Candidate> candidates =
        draws ? filter_for_drawing(logits, options_, choices_) : best_tokens(logits, choices_ * width_);
    float shift = 0;
    if (*options_.renormalize_logits) {
      std::vector<float> kept(candidates.size());
      std::ranges::transform(candidates, kept.begin(), &Candidate::score);
      shift = static_cast<float>(log_sum_exp(draws ? std::span(kept) : logits));
    }
    std::vector<Continuation>& continuations = continuations_[beam];
    continuations.clear();
    for (const Candidate& candidate : candidates) {
      const float score = candidate.score - shift + static_cast<float>(beams[beam].log_probability);
      const double rank = draws ? score + gumbel_noise(beam, candidate.token) : score;
      continuations.push_back({beam, candidate.token, score, rank});
    }
    keep_best(continuations, choices_ * width_);
  }

  void advance() override {
    const int64_t length = new_tokens() + 1;
    std::vector<Beam> running;
    int64_t place = 0;
    for (const Continuation& continuation : best_continuations()) {
      if (std::ssize(running) == width_) break;
      Beam beam = beams[continuation.beam];
      beam.log_probability = continuation.score;
      if (const std::optional<FinishReason> reason = beam.add(continuation.token, settings_)) {
        // The later continuations are only spares for the running beams.
        if (place < width_) add_finished({std::move(beam), *reason, penalized(continuation.score, length)});
      } else {
        running.push_back(std::move(beam));
      }
      ++place;
    }
    if (!running.empty() && can_improve(running[0], length)) {
      beams = std::move(running);
      return;
    }
    if (finished_.empty()) fail_with_no_token_left();
    // The result takes over a sequence, which a later prompt may share.
    finished_[0].beam.sequence = std::move(beams[0].sequence);
    beams = {std::move(finished_[0].beam)};
    finish_reason = finished_[0].reason;
  }

  bool is_committed() const override { return false; }

 private:
  int64_t new_tokens() const { return std::ssize(beams[0].tokens) - settings_.prompt_size(); }

  // Taking the best after adding this is the same as drawing without replacement.
  double gumbel_noise(int64_t beam, Token token) const {
    const uint64_t place = static_cast<uint64_t>(new_tokens() * kMaxBeams + beam) << 32 | token;
    return -std::log(-std::log(Noise(*options_.seed, place).uniform()));
  }

  // Enough of them that `width_` go on even if every beam's end tokens are among them. The best comes first.
  std::vector<Continuation> best_continuations() const {
    std::vector<Continuation> all;
    for (size_t beam = 0; beam < beams.size(); ++beam)
      all.insert(all.end(), continuations_[beam].begin(), continuations_[beam].end());
    keep_best(all, choices_ * width_);
    std::ranges::stable_sort(all, std::greater(), &Continuation::score);
    return all;
  }

  float penalized(double score, int64_t length) const {
    return static_cast<float>(score) / static_cast<float>(std::pow(length, *options_.length_penalty));
  }

  void add_finished(FinishedBeam finished) {
    finished.beam.sequence = {};
    const auto worse =
        std::ranges::find_if(finished_, [&](const auto& f) { return f.score < finished.score; });
    finished_.insert(worse, std::move(finished));
    if (std::ssize(finished_) > width_) finished_.pop_back();
  }

  bool can_improve(const Beam& best, int64_t length) const {
    if (std::ssize(finished_) < width_) return true;
    if (*options_.early_stopping == EarlyStopping::once_full) return false;
    if (*options_.early_stopping == EarlyStopping::never && *options_.length_penalty > 0)
      length = settings_.max_size - settings_.prompt_size();
    return penalized(best.log_probability, length) > finished_.back().score;
  }

  const Settings& settings_;
  const GenerateOptions& options_;
  int64_t width_;
  int64_t choices_;                                       // One more than the end tokens, and at least 2.
  std::vector<std::vector<Continuation>> continuations_;  // The best of each beam.
  std::vector<FinishedBeam> finished_;                    // The best comes first.
};

}  // namespace

std::unique_ptr<Search> make_beam_search(const Settings& settings) {
  return std::make_unique<BeamSearch>(settings);
}

}  // namespace taper::text
