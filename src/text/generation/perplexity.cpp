// Perplexity, as llama.cpp measures it.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/context.h"
#include "text/generation/sampling.h"
#include "text/generation/scheduler.h"
#include "text/model_parts.h"

namespace taper::text {
namespace {

// The most logits in one step.
constexpr int64_t kMaxScoredLogits = int64_t{1} << 24;

// The token that the tokenizer puts before every text, if there is one.
std::optional<Token> start_token_of(const Tokenizer& tokenizer) {
  const Encoding encoding = tokenizer.encode_fully("a");
  const bool has_start = encoding.ids.size() > 1 && encoding.special_tokens_mask.at(0) != 0;
  return has_start ? std::optional(encoding.ids[0]) : std::nullopt;
}

// The sum of the negative log-probabilities of the targets, each under its row of logits.
double loss_of(const Tensor& logits, std::span<const Token> targets) {
  const int64_t vocabulary = logits.size(1);
  const float* const data = logits.data<float>();
  std::vector<double> losses(targets.size());
  Context().parallel_for(std::ssize(targets), vocabulary, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const std::span<const float> row(data + i * vocabulary, vocabulary);
      check(targets[i] < vocabulary, "the text has the token {}, which the model cannot give", targets[i]);
      losses[i] = log_sum_exp(row) - row[targets[i]];
    }
  });
  return std::accumulate(losses.begin(), losses.end(), 0.0);
}

// The loss of the tokens after the one at `first`.
double loss_of_chunk(Scheduler& scheduler, std::span<const Token> chunk, int64_t first) {
  const int64_t max_rows =
      std::max<int64_t>(1, kMaxScoredLogits / std::max<int64_t>(1, scheduler.model().vocabulary));
  const int64_t last = std::ssize(chunk) - 1;
  Sequence sequence;
  double loss = 0;
  for (int64_t begin = 0; begin < last; begin = sequence.size()) {
    const int64_t first_row = std::max(begin, first);
    const int64_t end = std::min({begin + kPromptChunk, first_row + max_rows, last});
    const Feed feed{&sequence, chunk.subspan(begin, end - begin), std::max<int64_t>(0, end - first_row)};
    const Tensor logits = scheduler.step({&feed, 1});
    const ThreadScope threads(scheduler.threads());
    if (feed.logits > 0) loss += loss_of(logits, chunk.subspan(first_row + 1, feed.logits));
  }
  return loss;
}

}  // namespace

double Model::perplexity(const std::string& text, int64_t context) const {
  parts_().check_task("measure perplexity", {Task::text_generation});
  return perplexity(tokenizer().encode(text), context);
}

double Model::perplexity(std::span<const Token> tokens, int64_t context) const {
  parts_().check_task("measure perplexity", {Task::text_generation});
  check_request(context >= 3 && context <= max_length(), "context must be from 3 to the model's {}, not {}",
                max_length(), context);
  const int64_t chunks = std::ssize(tokens) / context;
  check_request(chunks > 0,
                "the text has {} tokens, and a context of {} needs at least as many. Give more text, or "
                "lower context",
                tokens.size(), context);
  const std::shared_ptr<Scheduler> scheduler = scheduler_of(parts_());
  check_readable("the text", tokens, scheduler->model());

  const std::optional<Token> start = start_token_of(tokenizer());
  const int64_t first = context / 2;
  double loss = 0;
  for (int64_t i = 0; i < chunks; ++i) {
    std::vector<Token> chunk(tokens.begin() + i * context, tokens.begin() + (i + 1) * context);
    if (start) chunk[0] = *start;
    loss += loss_of_chunk(*scheduler, chunk, first);
  }
  return std::exp(loss / static_cast<double>(chunks * (context - first - 1)));
}

}  // namespace taper::text
