#include "text/generation/settings.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/text.h"
#include "core/random.h"
#include "text/generation/options.h"

namespace taper::text {
namespace {

// No count of tokens comes near this, and sums of such counts cannot overflow.
constexpr int64_t kMaxCount = int64_t{1} << 40;
// A logit stays finite when it is changed by this much, or by this factor.
constexpr double kMaxPenalty = 1e9;

template <class... A>
void check_context(bool ok, const char* pattern, const A&... values) {
  if (!ok) throw RequestError(format(pattern, values...), true);
}

void check_ids(const char* name, std::span<const Token> tokens, int64_t vocabulary) {
  for (const Token token : tokens) {
    check_request(token >= 0 && token < vocabulary,
                  "{} has the token id {}, but the model's ids are from 0 to {}", name, token,
                  vocabulary - 1);
  }
}

// Only the caller's ids are checked. A configuration may name ids that the model never gives.
void check_option_ids(const GenerateOptions& options, int64_t vocabulary) {
  const auto check_list = [&](const char* name, const std::optional<std::vector<Token>>& tokens) {
    if (tokens) check_ids(name, *tokens, vocabulary);
  };
  check_list("eos_token_id", options.eos_token_id);
  check_list("suppress_tokens", options.suppress_tokens);
  check_list("begin_suppress_tokens", options.begin_suppress_tokens);
  check_list("forced_eos_token_id", options.forced_eos_token_id);
  if (options.forced_bos_token_id)
    check_ids("forced_bos_token_id", {&*options.forced_bos_token_id, 1}, vocabulary);
  if (options.bad_words_ids) {
    for (const std::vector<Token>& word : *options.bad_words_ids)
      check_ids("bad_words_ids", word, vocabulary);
  }
  for (const auto& [token, bias] : options.logit_bias) {
    check_ids("logit_bias", {&token, 1}, vocabulary);
    check_request(bias <= kMaxPenalty, "logit_bias must be at most {}, not {}", kMaxPenalty, bias);
  }
}

void check_ranges(const GenerateOptions& options) {
  const auto check_count = [](const char* name, std::optional<int64_t> value, int64_t min,
                              int64_t max = kMaxCount) {
    if (!value) return;
    check_request(*value >= min, "{} must be at least {}, not {}", name, min, *value);
    check_request(*value <= max, "{} must be at most {}, not {}", name, max, *value);
  };
  check_count("max_new_tokens", options.max_new_tokens, 1);
  check_count("max_length", options.max_length, 1);
  check_count("min_new_tokens", options.min_new_tokens, 0);
  check_count("min_length", options.min_length, 0);
  check_count("top_k", options.top_k, 0);
  check_count("num_beams", options.num_beams, 1, kMaxBeams);
  check_count("no_repeat_ngram_size", options.no_repeat_ngram_size, 0);
  check_count("encoder_no_repeat_ngram_size", options.encoder_no_repeat_ngram_size, 0);
  check_count("prompt_lookup_num_tokens", options.prompt_lookup_num_tokens, 0, kMaxGuessedTokens);
  check_count("max_matching_ngram_size", options.max_matching_ngram_size, 1, kMaxGuessedTokens);

  const auto check_number = [](const char* name, double value, double min, double max) {
    check_request(value >= min && value <= max, "{} must be from {} to {}, not {}", name, show_digits(min, 6),
                  show_digits(max, 6), value);
  };
  check_number("temperature", *options.temperature, 0, kMaxPenalty);
  check_number("top_p", *options.top_p, 0, 1);
  check_number("min_p", *options.min_p, 0, 1);
  check_number("repetition_penalty", *options.repetition_penalty, 1 / kMaxPenalty, kMaxPenalty);
  check_number("length_penalty", *options.length_penalty, -kMaxPenalty, kMaxPenalty);
  check_number("presence_penalty", options.presence_penalty, -kMaxPenalty, kMaxPenalty);
  check_number("frequency_penalty", options.frequency_penalty, -kMaxPenalty, kMaxPenalty);

  for (const std::vector<Token>& word : *options.bad_words_ids)
    check_request(!word.empty(), "bad_words_ids has an empty list");
  check_count("the number of stop_strings", std::ssize(*options.stop_strings), 0, kMaxStopStrings);
  for (const std::string& stop : *options.stop_strings) {
    check_count("the number of bytes in each of the stop_strings", std::ssize(stop), 1, kMaxStopStringBytes);
    check_request(to_valid_utf8(stop) == stop, "stop_strings must be valid UTF-8");
  }
}

void start_prompt(Request& request, const ModelTraits& model) {
  const GenerationConfig& config = model.config;
  if (model.max_source_length) {
    check_request(request.source || !request.source_tokens.empty(), "the prompt has no tokens");
    check_context(std::ssize(request.source_tokens) <= *model.max_source_length,
                  "the prompt has {} tokens, but the model's encoder reads at most {}. Shorten the prompt",
                  request.source_tokens.size(), *model.max_source_length);
    check_readable("the prompt", request.source_tokens, model);
  }
  if (request.prompt.empty()) {
    const bool has_own_start = model.max_source_length && config.decoder_start_token_id;
    const std::optional<Token> start = has_own_start ? config.decoder_start_token_id : config.bos_token_id;
    check(start || !model.max_source_length,
          "the model's generation configuration has no decoder_start_token_id");
    check_request(start.has_value(),
                  "the prompt has no tokens, and the model has no bos_token_id to start from");
    request.prompt = {*start};
  }
  check_readable("the prompt", request.prompt, model);
}

// A limit from the caller must fit in the context, and one from the configuration shrinks to fit.
int64_t max_size_of(const GenerateOptions& given, const ModelTraits& model, int64_t prompt_size) {
  const int64_t context = model.max_length;
  const bool is_given = given.max_new_tokens || given.max_length;
  const GenerateOptions& limits = is_given ? given : model.config.options;
  int64_t size = prompt_size + context;
  if (limits.max_new_tokens) {
    size = prompt_size + *limits.max_new_tokens;
  } else if (limits.max_length) {
    size = *limits.max_length;
  }
  if (!given.slide_context) {
    check_context(prompt_size < context,
                  "the prompt has {} tokens, which leaves no room in the model's context of {}. Shorten the "
                  "prompt, or set slide_context",
                  prompt_size, context);
    const bool fits = !is_given || size <= context;
    check_context(fits || !model.max_source_length,
                  "{} new tokens do not fit in the decoder's context of {}. Ask for at most {}",
                  size - prompt_size, context, context - prompt_size);
    check_context(
        fits,
        "the prompt's {} tokens and {} new ones do not fit in the model's context of {}. Shorten the "
        "prompt, ask for at most {} new tokens, or set slide_context",
        prompt_size, size - prompt_size, context, context - prompt_size);
    size = std::min(size, context);
  }
  check_request(size > prompt_size, "the prompt has {} tokens, and max_length is {}. Set max_new_tokens",
                prompt_size, size);
  return size;
}

Strategy strategy_of(const GenerateOptions& options) {
  // A logit divided by less than this could overflow, and the likeliest token wins anyway.
  constexpr double kMinTemperature = 1e-9;
  const bool draws = *options.do_sample && *options.temperature >= kMinTemperature;
  if (*options.num_beams > 1) return draws ? Strategy::beam_sampling : Strategy::beam_search;
  return draws ? Strategy::sampling : Strategy::greedy;
}

}  // namespace

void check_readable(const char* what, std::span<const Token> tokens, const ModelTraits& model) {
  // A few models read more kinds of token than they write.
  const auto known = static_cast<int64_t>(model.tokenizer ? model.tokenizer->get_vocab_size() : 0);
  check_ids(what, tokens, std::max(model.vocabulary, known));
}

Settings::Settings(Request request, const ModelTraits& model) : Request(std::move(request)) {
  check_option_ids(options, model.vocabulary);
  const GenerateOptions given = options;
  for_each_config_option([&](const char*, auto member) {
    if (!(options.*member)) options.*member = model.config.options.*member;
  });
  check_ranges(options);
  strategy = strategy_of(options);
  model.config.check_supported(strategy);
  start_prompt(*this, model);
  max_size = max_size_of(given, model, prompt_size());
  const bool counts_new_tokens = given.min_new_tokens || (options.min_new_tokens && !given.min_length);
  min_size = counts_new_tokens ? prompt_size() + *options.min_new_tokens : *options.min_length;

  with_text = with_text || !options.stop_strings->empty();
  check(!with_text || model.tokenizer, "the model has no tokenizer");
  // As in transformers, an end token is never a bad word.
  std::erase_if(*options.bad_words_ids,
                [&](const std::vector<Token>& word) { return word.size() == 1 && is_end_token(word[0]); });
  const bool draws = strategy == Strategy::sampling || strategy == Strategy::beam_sampling;
  if (!options.seed) options.seed = draws ? Draws(std::nullopt).bits() : 0;
}

bool Settings::is_end_token(Token token) const {
  return std::ranges::count(*options.eos_token_id, token) > 0;
}

}  // namespace taper::text
