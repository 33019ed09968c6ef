#include "text/generation/sampling.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cpu/kernels/kernels.h"
#include "base/check.h"

namespace taper::text {

using namespace detail;

namespace {

// SIMD loops sum up each block of a row, so that scalar code reads only the few blocks that matter.
constexpr int64_t kScoreBlock = 128;
constexpr int64_t kMinScoreBlock = 8;

std::span<const float> block_of(std::span<const float> row, int64_t block, int64_t size = kScoreBlock) {
  return row.subspan(block * size, std::min(size, std::ssize(row) - block * size));
}

int64_t blocks_in(std::span<const float> row, int64_t size = kScoreBlock) {
  return (std::ssize(row) + size - 1) / size;
}

// The count-th greatest of the values, or kBanned if there are fewer.
float greatest(std::vector<float> values, int64_t count) {
  if (count > std::ssize(values)) return kBanned;
  std::ranges::nth_element(values, values.begin() + count - 1, std::greater());
  return values[count - 1];
}

// The sum of the weights that reach `floor`, in each block and in all.
struct Masses {
  Masses(std::span<const float> weights, float floor) : floor(floor), of_blocks(blocks_in(weights)) {
    const cpu::Kernels& loops = cpu::kernels();
    std::array<float, kScoreBlock> kept;
    for (int64_t block = 0; block < std::ssize(of_blocks); ++block) {
      const std::span<const float> part = block_of(weights, block);
      const int64_t count = std::ssize(part);
      if (floor > 0 && loops.reduce(PointwiseOp::maximum, part.data(), count) < floor) continue;
      if (floor > 0) std::ranges::transform(part, kept.begin(), [&](float w) { return w >= floor ? w : 0; });
      of_blocks[block] = loops.reduce(PointwiseOp::add, floor > 0 ? kept.data() : part.data(), count);
      total += of_blocks[block];
    }
  }

  float floor;
  std::vector<float> of_blocks;
  double total = 0;
};

// Walks along the weights that are positive and reach `floor`, and takes each from `rest` until one exceeds
// it. If rounding leaves a rest, the result is the last of them.
int64_t walk(std::span<const float> weights, float floor, double& rest) {
  int64_t last = 0;
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    if (weights[i] <= 0 || weights[i] < floor) continue;
    if (rest < weights[i]) return i;
    rest -= weights[i];
    last = i;
  }
  rest += weights[last];
  return last;
}

int64_t draw_among(std::span<const float> weights, const Masses& masses, Noise& noise) {
  double rest = noise.uniform() * masses.total;
  const int64_t block = walk(masses.of_blocks, 0, rest);
  return block * kScoreBlock + walk(block_of(weights, block), masses.floor, rest);
}

// The finalizer of SplitMix64.
uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;

}  // namespace

Noise::Noise(uint64_t seed, uint64_t place) : state_(scramble(scramble(seed + kGoldenRatio) + place)) {}

double Noise::uniform() {
  state_ += kGoldenRatio;
  return (static_cast<double>(scramble(state_) >> 12) + 0.5) * 0x1p-52;
}

std::vector<Candidate> best_tokens(std::span<const float> scores, int64_t count) {
  const cpu::Kernels& loops = cpu::kernels();
  // The bound below is tight only if there are several times more blocks than wanted tokens.
  const int64_t size = std::clamp(std::ssize(scores) / (4 * count), kMinScoreBlock, kScoreBlock);
  std::vector<float> maxima(blocks_in(scores, size));
  for (int64_t block = 0; block < std::ssize(maxima); ++block) {
    const std::span<const float> part = block_of(scores, block, size);
    maxima[block] = loops.reduce(PointwiseOp::maximum, part.data(), std::ssize(part));
    check(maxima[block] < -kBanned, "the model gave a logit of {}. Its weights may be damaged",
          maxima[block]);
  }
  // At least `count` tokens reach this bound, one in each of the best blocks.
  const float bound = std::max(greatest(maxima, count), std::numeric_limits<float>::lowest());
  std::vector<Candidate> found;
  for (int64_t block = 0; block < std::ssize(maxima); ++block) {
    if (maxima[block] < bound) continue;
    auto token = static_cast<Token>(block * size);
    for (const float score : block_of(scores, block, size)) {
      if (score >= bound) found.push_back({token, score});
      ++token;
    }
  }
  std::vector<float> values(found.size());
  std::ranges::transform(found, values.begin(), &Candidate::score);
  const float last = greatest(std::move(values), count);
  std::erase_if(found, [&](const Candidate& candidate) { return candidate.score < last; });
  return found;
}

double log_sum_exp(std::span<const float> scores) {
  std::array<float, 2048> part;
  double max = kBanned;
  double sum = 0;
  for (size_t begin = 0; begin < scores.size(); begin += part.size()) {
    const auto count = static_cast<int64_t>(std::min(part.size(), scores.size() - begin));
    std::copy_n(&scores[begin], count, part.begin());
    cpu::RunningSoftmax state{.max = static_cast<float>(max), .sum = 0, .rescale = 1};
    cpu::kernels().softmax_block(part.data(), count, count, 1, {&state, 1});
    sum = sum * state.rescale + state.sum;
    max = state.max;
  }
  return max + std::log(sum);
}

// `top_p` needs no order. A token is in the nucleus if the likelier ones have less than `top_p` of the mass.
// One that is not is rejected, and so is every token that is no likelier, which halves the rest on average.
int64_t draw_index(std::span<float> scores, const GenerateOptions& options, Noise noise) {
  // The scores become weights, of which the greatest is 1.
  cpu::RunningSoftmax state{.max = kBanned, .sum = 0, .rescale = 1};
  const int64_t count = std::ssize(scores);
  cpu::kernels().softmax_block(scores.data(), count, count, static_cast<float>(1 / *options.temperature),
                               {&state, 1});
  const std::span<const float> weights = scores;
  Masses masses(weights, static_cast<float>(*options.min_p));
  if (*options.top_p == 1) return draw_among(weights, masses, noise);

  const double nucleus = *options.top_p * (masses.floor == 0 ? masses.total : Masses(weights, 0).total);
  while (true) {
    const int64_t index = draw_among(weights, masses, noise);
    masses = Masses(weights, std::nextafter(weights[index], 2.0F));
    if (masses.total == 0 || masses.total < nucleus) return index;
  }
}

std::vector<Candidate> filter_for_drawing(std::span<const float> scores, const GenerateOptions& options,
                                          int64_t min_count) {
  const int64_t top_k = *options.top_k == 0 ? std::ssize(scores) : std::max(*options.top_k, min_count);
  std::vector<Candidate> kept = best_tokens(scores, top_k);
  for (Candidate& candidate : kept) candidate.score /= static_cast<float>(*options.temperature);
  if (kept.empty() || (*options.top_p == 1 && *options.min_p == 0)) return kept;

  std::vector<float> probabilities(kept.size());
  std::ranges::stable_sort(kept, std::greater(), &Candidate::score);
  std::ranges::transform(kept, probabilities.begin(), &Candidate::score);
  cpu::kernels().softmax(probabilities.data(), probabilities.data(), std::ssize(kept), false);
  double likelier = 0;
  int64_t count = 0;
  for (const float probability : probabilities) {
    const bool is_kept = likelier < *options.top_p && probability >= *options.min_p * probabilities[0];
    if (!is_kept && count >= min_count) break;
    likelier += probability;
    ++count;
  }
  kept.resize(count);
  return kept;
}

}  // namespace taper::text
