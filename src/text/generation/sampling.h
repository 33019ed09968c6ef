// Finding and drawing tokens in a row of scores.
#pragma once

#include <taper/text/generation.h>

#include <limits>
#include <span>
#include <vector>

namespace taper::text {

// The score of a token that cannot come.
inline constexpr float kBanned = -std::numeric_limits<float>::infinity();

struct Candidate {
  Token token;
  float score;
};

// Random numbers that depend only on a seed and a place in the text. So a draw is the same whatever the
// batch, and whether or not its token was guessed.
class Noise {
 public:
  Noise(uint64_t seed, uint64_t place);
  // Returns a number between 0 and 1, which is neither.
  double uniform();

 private:
  uint64_t state_;
};

// Returns the `count` best tokens and those that tie with the last of them, in the order of their ids. It
// leaves out banned tokens, and throws if a score is NaN or positive infinity.
std::vector<Candidate> best_tokens(std::span<const float> scores, int64_t count);

// Returns the logarithm of the sum of the scores' exponentials.
double log_sum_exp(std::span<const float> scores);

// Draws an index with the probability softmax(scores / temperature), among those that `top_p` and `min_p`
// leave. The best score must be finite. The scores are overwritten.
int64_t draw_index(std::span<float> scores, const GenerateOptions& options, Noise noise);

// Returns the tokens that `top_k`, `top_p` and `min_p` leave, but at least `min_count`, with their scores
// divided by the temperature. It is for beam sampling, and unlike draw_index() it may sort.
std::vector<Candidate> filter_for_drawing(std::span<const float> scores, const GenerateOptions& options,
                                          int64_t min_count);

}  // namespace taper::text
