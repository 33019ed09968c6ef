// The scheduler and the searches, on a decoder whose logits are a hash of the tokens that it has read.
#include <gtest/gtest.h>
#include <taper/cancel.h>
#include <taper/ops.h>

#include <cmath>
#include <numeric>
#include <thread>

#include "base/cancel.h"
#include "text/generation/sampling.h"
#include "text/generation/scheduler.h"

namespace taper::text {
namespace {

using Tokens = std::vector<Token>;

constexpr int64_t kVocabulary = 300;
constexpr int64_t kBytesPerToken = 1000;
// A step fails if a prompt has the first, and the logits after the second are NaN. Neither is ever chosen.
constexpr Token kPoison = 298;
constexpr Token kNan = 299;

struct HashDecoder : Decoder {
  std::vector<float> logits_after(std::span<const Token> tokens) const {
    uint64_t hash = 0;
    for (const Token token : tokens.last(std::min(tokens.size(), memory))) hash = hash * 1009 + token + 1;
    Noise noise(hash, 0);
    std::vector<float> logits(kVocabulary, -100);
    for (float& logit : std::span(logits).first(kPoison)) logit = static_cast<float>(noise.uniform() * 8);
    if (tokens.back() == kNan) logits[7] = NAN;
    return logits;
  }

  std::vector<std::shared_ptr<const Source>> encode(const TensorList& inputs) override {
    encoded += std::ssize(inputs);
    return {inputs.size(), std::make_shared<Source>()};
  }

  Tensor step(std::span<const Feed> feeds) override {
    EXPECT_FALSE(is_stepping.exchange(true));
    std::this_thread::yield();
    is_stepping = false;
    stop_if_cancelled();
    int64_t rows = 0;
    int64_t tokens = 0;
    for (const Feed& feed : feeds) {
      check(std::ranges::count(feed.tokens, kPoison) == 0, "the token is poison");
      rows += feed.logits;
      tokens += std::ssize(feed.tokens);
    }
    Tensor logits = empty({rows, kVocabulary});
    float* out = logits.data<float>();
    int64_t held = 0;
    for (const Feed& feed : feeds) {
      Tokens& read = feed.sequence->tokens;
      read.insert(read.end(), feed.tokens.begin(), feed.tokens.end());
      for (int64_t i = feed.logits - 1; i >= 0; --i)
        out = std::ranges::copy(logits_after(std::span(read).first(read.size() - i)), out).out;
      held += std::ssize(read);
      longest = std::max(longest, std::ssize(read));
    }
    most_feeds = std::max(most_feeds, std::ssize(feeds));
    most_tokens = std::max(most_tokens, tokens);
    most_held = std::max(most_held, held);
    all_rows += rows;
    return logits;
  }

  bool can_truncate() const override { return truncates; }
  void truncate(Sequence& sequence, int64_t size) const override {
    EXPECT_TRUE(truncates);
    Decoder::truncate(sequence, size);
  }
  int64_t bytes_of(const Sequence& sequence) const override { return sequence.size() * kBytesPerToken; }

  size_t memory = 10000;  // How many last tokens the logits depend on.
  bool truncates = true;
  std::atomic<bool> is_stepping = false;
  int64_t most_feeds = 0;
  int64_t most_tokens = 0;
  int64_t most_held = 0;
  int64_t longest = 0;
  int64_t all_rows = 0;
  int64_t encoded = 0;
};

template <class Kind = Error>
void expect_error(FunctionRef<void()> body, const char* part) {
  try {
    body();
    ADD_FAILURE() << "there was no error with " << part;
  } catch (const Kind& error) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, part, error.what());
  }
}

Tokens prompt_of(int64_t size, int seed) {
  Noise noise(seed, 1);
  Tokens tokens(size);
  for (Token& token : tokens) token = static_cast<Token>(noise.uniform() * kPoison);
  return tokens;
}

Request request_of(Tokens prompt, GenerateOptions options) {
  return {.prompt = std::move(prompt), .options = std::move(options), .with_text = false};
}

// Requests of every strategy, with a common start.
std::vector<Request> mixed_requests(int count) {
  std::vector<Request> requests;
  for (int i = 0; i < count; ++i) {
    Tokens prompt = prompt_of(10, 0);
    std::ranges::copy(prompt_of(i % 7 * 5, i), std::back_inserter(prompt));
    requests.push_back(request_of(prompt, {.max_new_tokens = 5 + i % 5 * 6,
                                           .do_sample = i % 2 == 1,
                                           .num_beams = i % 3 == 2 ? 3 : 1,
                                           .seed = i,
                                           .prompt_lookup_num_tokens = i % 4}));
  }
  return requests;
}

class Generation : public testing::Test {
 protected:
  std::shared_ptr<Scheduler> make(const ModelOptions& options = {}) const {
    return std::make_shared<Scheduler>(decoder, model, options);
  }

  Tokens greedy(Tokens tokens, int64_t count) const {
    for (int64_t i = 0; i < count; ++i) {
      const std::vector<float> logits = decoder->logits_after(tokens);
      tokens.push_back(static_cast<Token>(std::ranges::max_element(logits) - logits.begin()));
    }
    return {tokens.end() - count, tokens.end()};
  }

  // Each request runs by itself, with no sharing and no guesses.
  std::vector<Tokens> alone(std::vector<Request> requests) const {
    const auto scheduler = std::make_shared<Scheduler>(std::make_shared<HashDecoder>(), model,
                                                       ModelOptions{.share_prefixes = false});
    std::vector<Tokens> results;
    for (Request& request : requests) {
      request.options.prompt_lookup_num_tokens = 0;
      results.push_back(scheduler->submit(request).result().tokens);
    }
    return results;
  }

  void expect_same_as_alone(Scheduler& scheduler, const std::vector<Request>& requests) const {
    std::vector<Tokens> results;
    for (const Completion& completion : scheduler.run(requests)) results.push_back(completion.tokens);
    EXPECT_EQ(results, alone(requests));
  }

  std::shared_ptr<HashDecoder> decoder = std::make_shared<HashDecoder>();
  ModelTraits model{.vocabulary = kVocabulary, .max_length = 2000};
};

TEST_F(Generation, LongPromptsAreReadInChunksWithLogitsOnlyAtTheirEnds) {
  const Tokens prompt = prompt_of(1300, 1);
  const auto scheduler = make();
  const std::vector<Completion> results =
      scheduler->run({request_of({1}, {.max_new_tokens = 9}), request_of(prompt, {.max_new_tokens = 4})});
  EXPECT_EQ(results[0].tokens, greedy({1}, 9));
  EXPECT_EQ(results[1].tokens, greedy(prompt, 4));
  EXPECT_EQ(results[1].finish_reason, FinishReason::length);
  EXPECT_EQ(decoder->most_tokens, kPromptChunk + 1);
  EXPECT_EQ(decoder->all_rows, 13);
  const GenerationStatistics statistics = scheduler->statistics();
  EXPECT_EQ(statistics.steps, 9);
  EXPECT_EQ(statistics.prompt_tokens, 1301);
  EXPECT_EQ(statistics.generated_tokens, 13);
  EXPECT_EQ(statistics.running + statistics.waiting, 0);
}

TEST_F(Generation, AResultDoesNotDependOnTheBatch) {
  for (const bool truncates : {true, false}) {
    decoder->truncates = truncates;
    expect_same_as_alone(*make({.max_batch = 5}), mixed_requests(40));
  }
}

TEST_F(Generation, TheBatchKeepsToItsSize) {
  make({.max_batch = 3})->run(std::vector(10, request_of({1, 2}, {.max_new_tokens = 5})));
  EXPECT_EQ(decoder->most_feeds, 3);
}

TEST_F(Generation, ConversationsWaitOrStartAgainWhenMemoryIsShort) {
  const auto scheduler = make({.max_cache_bytes = 200 * kBytesPerToken});
  expect_same_as_alone(*scheduler, mixed_requests(30));
  EXPECT_LE(scheduler->statistics().cache_bytes, 200 * kBytesPerToken);

  decoder->most_held = 0;
  expect_same_as_alone(*scheduler, std::vector(8, request_of({1, 2}, {.max_new_tokens = 150})));
  EXPECT_LE(decoder->most_held, 200);
}

TEST_F(Generation, APromptForksTheSequenceWithTheLongestCommonStart) {
  struct Case {
    bool truncates;
    bool shares;
    int64_t for_a_branch;
    int64_t for_the_next_turn;
  };
  for (const Case& c : {Case{true, true, 30, 54}, {false, true, 0, 54}, {true, false, 0, 0}}) {
    decoder->truncates = c.truncates;
    const auto scheduler = make({.share_prefixes = c.shares});
    const auto cached_tokens_of = [&](const Tokens& prompt) {
      const Completion result = scheduler->submit(request_of(prompt, {.max_new_tokens = 5})).result();
      EXPECT_EQ(result.tokens, greedy(prompt, 5));
      return result.cached_tokens;
    };
    Tokens prompt = prompt_of(50, 1);
    EXPECT_EQ(cached_tokens_of(prompt), 0);
    Tokens branch = prompt;
    branch[30] ^= 1;
    EXPECT_EQ(cached_tokens_of(branch), c.for_a_branch);
    std::ranges::copy(greedy(prompt, 5), std::back_inserter(prompt));
    EXPECT_EQ(cached_tokens_of(prompt), c.for_the_next_turn);
  }
}

TEST_F(Generation, PromptsThatComeTogetherShareToo) {
  const auto scheduler = make();
  scheduler->run(std::vector(8, request_of(prompt_of(1000, 1), {.max_new_tokens = 3})));
  EXPECT_LT(scheduler->statistics().prompt_tokens, 1100);
}

TEST_F(Generation, GuessesSaveStepsAndChangeNothing) {
  decoder->memory = 1;  // The text soon repeats.
  const auto scheduler = make();
  const Request request = request_of({5}, {.max_new_tokens = 300, .prompt_lookup_num_tokens = 7});
  EXPECT_EQ(scheduler->submit(request).result().tokens, greedy({5}, 300));
  EXPECT_LT(scheduler->statistics().steps, 100);
}

TEST_F(Generation, AFullContextIsAnErrorOrSlides) {
  model.max_length = 20;
  const auto scheduler = make();
  for (const Request& request :
       {request_of(prompt_of(20, 1), {}), request_of({1, 2}, {.max_new_tokens = 19})}) {
    try {
      scheduler->submit(request);
      ADD_FAILURE();
    } catch (const RequestError& error) {
      EXPECT_TRUE(error.is_context_full());
      EXPECT_PRED_FORMAT2(testing::IsSubstring, "context of 20", error.what());
    }
  }
  EXPECT_EQ(scheduler->submit(request_of({1, 2}, {})).result().tokens, greedy({1, 2}, 18));

  for (const int64_t prompt_size : {3, 45}) {
    Tokens context = prompt_of(prompt_size, 2);
    const Request request =
        request_of(context, {.max_new_tokens = 70, .prompt_lookup_num_tokens = 3, .slide_context = true});
    Tokens expected;
    while (expected.size() < 70) {
      if (context.size() > 20) context.erase(context.begin() + 4, context.end() - 8);
      context.push_back(greedy(context, 1)[0]);
      expected.push_back(context.back());
    }
    for (const bool truncates : {true, false}) {
      decoder->truncates = truncates;
      EXPECT_EQ(scheduler->submit(request).result().tokens, expected);
    }
  }
  EXPECT_EQ(decoder->longest, 20);
}

TEST_F(Generation, ARequestThatFailsLeavesTheOthersAlone) {
  const auto scheduler = make();
  const GenerateOptions options{.max_new_tokens = 6};
  Request throwing = request_of({1}, options);
  throwing.processors = {[](auto, auto) { throw Error("the processor failed"); }};
  Request banning = request_of({1}, {.max_new_tokens = 6, .num_beams = 2});
  banning.processors = {[](auto, std::span<float> scores) { std::ranges::fill(scores, kBanned); }};
  std::vector<std::pair<Stream, const char*>> bad;
  bad.emplace_back(scheduler->submit(request_of({1, kPoison}, options)), "poison");
  bad.emplace_back(scheduler->submit(request_of({1, kNan}, options)), "logit of nan");
  bad.emplace_back(scheduler->submit(throwing), "the processor failed");
  bad.emplace_back(scheduler->submit(banning), "ban them all");
  EXPECT_EQ(scheduler->submit(request_of({3}, options)).result().tokens, greedy({3}, 6));
  for (auto& each : bad) {
    expect_error([&] { each.first.next(); }, each.second);
    expect_error([&] { each.first.result(); }, each.second);
  }
}

TEST_F(Generation, ACancelledWaitHarmsNoStream) {
  const auto scheduler = make();
  const std::vector<Request> requests = mixed_requests(6);
  std::vector<Stream> streams;
  for (const Request& request : requests) streams.push_back(scheduler->submit(request));
  for (int limit = 1; limit < 6; ++limit) {
    int calls = 0;
    // Python's guard throws, where others return true.
    const CancelGuard guard([&] {
      ++calls;
      if (calls == limit && limit % 2 == 1) throw std::range_error("interrupted");
      return calls == limit;
    });
    EXPECT_ANY_THROW(streams[4].result());
  }
  const std::vector<Tokens> expected = alone(requests);
  for (size_t i = 0; i < streams.size(); ++i) EXPECT_EQ(streams[i].result().tokens, expected[i]);
}

TEST_F(Generation, CancellingEndsTheWorkAndTheWait) {
  const auto scheduler = make({.share_prefixes = false});
  const Request endless = request_of({1}, {.max_new_tokens = int64_t{1} << 30, .slide_context = true});
  Stream stream = scheduler->submit(endless);
  std::thread reader([&] { EXPECT_EQ(stream.result().finish_reason, FinishReason::cancelled); });
  while (scheduler->statistics().generated_tokens < 5) std::this_thread::yield();
  stream.cancel();
  reader.join();
  EXPECT_GE(stream.result().tokens.size(), 5U);
  EXPECT_EQ(stream.next(), std::nullopt);

  stream = scheduler->submit(endless);
  EXPECT_EQ(scheduler->statistics().waiting, 1);
  stream = scheduler->submit(request_of({1}, {.max_new_tokens = 1}));
  stream.result();
  {
    const CancelGuard guard([&] { return scheduler->statistics().running > 0; });
    EXPECT_THROW(scheduler->run({endless, endless}), Error);
  }
  const GenerationStatistics statistics = scheduler->statistics();
  EXPECT_EQ(statistics.running + statistics.waiting + statistics.cache_bytes, 0);
}

TEST_F(Generation, StreamsThatNobodyReadsGiveUpTheirPlaces) {
  const auto scheduler = make({.max_batch = 2});
  std::vector<Stream> unread;
  for (Token i = 0; i < 4; ++i) unread.push_back(scheduler->submit(request_of({i}, {.max_new_tokens = 200})));
  EXPECT_EQ(scheduler->submit(request_of({9}, {.max_new_tokens = 5})).result().tokens, greedy({9}, 5));
  EXPECT_LT(scheduler->statistics().steps, 30);
  for (Token i = 0; i < 4; ++i) EXPECT_EQ(unread[i].result().tokens, greedy({i}, 200));
}

TEST_F(Generation, ThreadsJoinAndLeaveBesideDirectSteps) {
  const auto scheduler = make({.max_batch = 4});
  const std::vector<Request> requests = mixed_requests(120);
  const std::vector<Tokens> expected = alone(requests);
  std::vector<std::jthread> threads;
  for (size_t first = 0; first < 6; ++first) {
    threads.emplace_back([&, first] {
      for (size_t i = first; i < requests.size(); i += 6) {
        const Stream abandoned = scheduler->submit(requests[i / 2]);
        EXPECT_EQ(scheduler->submit(requests[i]).result().tokens, expected[i]);
        Sequence sequence;
        const Feed feed{&sequence, requests[i].prompt};
        EXPECT_EQ(scheduler->step({&feed, 1}).data<float>()[0], decoder->logits_after(feed.tokens)[0]);
      }
    });
  }
}

TEST_F(Generation, ASourceIsEncodedOnceAndNeverShared) {
  model.max_source_length = 10;
  model.config.decoder_start_token_id = 7;
  const auto scheduler = make();
  const Request request{.source_tokens = {1, 2, 3}, .options = {.max_new_tokens = 4}, .with_text = false};
  for (int i = 0; i < 2; ++i) {
    const Completion result = scheduler->submit(request).result();
    EXPECT_EQ(result.tokens, greedy({7}, 4));
    EXPECT_EQ(result.prompt_tokens, 3);
    EXPECT_EQ(scheduler->statistics().cache_bytes, 0);
  }
  EXPECT_EQ(decoder->encoded, 2);
  expect_error<RequestError>([&] { scheduler->submit({.source_tokens = prompt_of(11, 1)}); }, "at most 10");
}

TEST_F(Generation, ASettingThatIsMissingIsRefusedWhereItWouldMatter) {
  const auto configure = [&](const char* json) {
    model.config = GenerationConfig(JsonDocument(json).root());
  };
  const Request plain = request_of({1}, {.max_new_tokens = 1});
  configure(R"({"typical_p": 0.5, "guidance_scale": 1, "token_healing": false, "use_cache": true})");
  EXPECT_EQ(make()->submit(plain).result().tokens, greedy({1}, 1));
  expect_error([&] { make()->submit(request_of({1}, {.do_sample = true})); }, "sets typical_p");
  configure(R"({"sequence_bias": [[[1], 2.0]]})");
  expect_error([&] { make()->submit(plain); }, "sets sequence_bias");
  expect_error([&] { configure(R"({"top_k": "many"})"); }, "top_k");
}

TEST(Sampling, TheBestTokensAreThoseOfAFullSort) {
  for (const int64_t size : {1, 127, 129, 5000}) {
    Noise noise(size, 0);
    std::vector<float> scores(size);
    for (float& score : scores) score = noise.uniform() < 0.2 ? kBanned : std::round(noise.uniform() * 3000);
    std::vector<float> sorted = scores;
    std::ranges::sort(sorted, std::greater());
    for (const int64_t count : {1, 2, 39, 50, 4500, 9999}) {
      Tokens expected;
      for (Token i = 0; i < size; ++i) {
        if (scores[i] != kBanned && scores[i] >= sorted[std::min(count, size) - 1]) expected.push_back(i);
      }
      Tokens found;
      for (const Candidate& candidate : best_tokens(scores, count)) found.push_back(candidate.token);
      EXPECT_EQ(found, expected) << size << " " << count;
    }
  }
}

TEST(Sampling, ALongRowWithBannedPartsHasTheRightSum) {
  std::vector<float> scores(9000, kBanned);
  double sum = 0;
  for (int i = 3000; i < 6500; ++i) {
    scores[i] = std::sin(i) + i / 500.0F;
    sum += std::exp(static_cast<double>(scores[i]));
  }
  EXPECT_NEAR(log_sum_exp(scores), std::log(sum), 1e-5);
}

}  // namespace
}  // namespace taper::text
