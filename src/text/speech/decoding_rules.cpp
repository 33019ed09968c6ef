#include "text/speech/decoding_rules.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/kernels/kernels.h"
#include "text/speech/languages.h"

namespace taper::text {
namespace {

constexpr float kNeverScore = -std::numeric_limits<float>::infinity();

Token configured_token(const Json& value) {
  const int64_t id = value.integer();
  check(id >= 0 && id < std::numeric_limits<Token>::max(), "{} is not a token's id: {}", value.name(), id);
  return static_cast<Token>(id);
}

template <class Map>
std::string keys_of_tokens(const Map& tokens) {
  std::vector<std::string_view> keys;
  for (const auto& entry : tokens) keys.push_back(entry.first);
  return join(keys);
}

float highest_score(std::span<const float> scores) {
  return cpu::kernels().reduce(PointwiseOp::maximum, scores.data(), std::ssize(scores));
}

}  // namespace

void TimestampRules::apply(std::span<const Token> written, std::span<float> scores) const {
  const int64_t vocabulary = std::ssize(scores);
  check(first_timestamp < vocabulary, "the model has no timestamp tokens after no_timestamps_token_id");
  const auto ban = [&](int64_t begin, int64_t end) {
    std::fill(scores.begin() + std::min(begin, vocabulary), scores.begin() + std::min(end, vocabulary),
              kNeverScore);
  };
  const auto is_timestamp = [&](Token token) { return token >= first_timestamp; };

  scores[first_timestamp - 1] = kNeverScore;
  if (written.empty()) {
    ban(0, first_timestamp);
    if (max_initial_index) ban(first_timestamp + std::min(*max_initial_index, vocabulary) + 1, vocabulary);
    return;
  }

  const bool follows_timestamp = is_timestamp(written.back());
  const bool ended_phrase = follows_timestamp && written.size() >= 2 && !is_timestamp(written.end()[-2]);
  if (follows_timestamp && !ended_phrase) {
    ban(first_timestamp, vocabulary);
    return;
  }
  if (ended_phrase) ban(0, end_of_text);
  // A phrase may start when the last one ended, but must itself take some time.
  const auto latest = std::find_if(written.rbegin(), written.rend(), is_timestamp);
  if (latest != written.rend()) ban(first_timestamp, *latest + (ended_phrase ? 0 : 1));

  // A timestamp must come if all of them together are likelier than any other token.
  const float best_other = highest_score(scores.first(first_timestamp));
  const std::span<const float> timestamps = scores.subspan(first_timestamp);
  const float best = highest_score(timestamps);
  if (best + std::log(static_cast<float>(timestamps.size())) <= best_other) return;
  double sum = 0;
  for (const float score : timestamps) sum += std::exp(score - best);
  if (best + std::log(sum) > best_other) ban(0, first_timestamp);
}

DecodingRules::DecodingRules(const Json& config) {
  start_of_transcript = configured_token(config["decoder_start_token_id"]);
  const Json end = config["eos_token_id"];
  check(!end.is_list() || end.items().size() == 1, "a decoder of speech must have one eos_token_id");
  end_of_text = configured_token(end.is_list() ? end.items().front() : end);
  if (const auto value = config.find("prev_sot_token_id")) start_of_previous = configured_token(*value);
  if (const auto value = config.find("no_timestamps_token_id")) no_timestamps = configured_token(*value);
  if (const auto value = config.find("max_length")) max_length = value->integer();
  if (const auto value = config.find("max_initial_timestamp_index"))
    max_initial_index_ = std::max<int64_t>(0, value->integer());
  if (const auto value = config.find("is_multilingual")) is_multilingual_ = value->boolean();

  if (const auto ids = config.find("lang_to_id")) {
    for (const Json& id : ids->members()) languages_[language_code(id.name())] = configured_token(id);
  }
  if (const auto ids = config.find("task_to_id")) {
    for (const Json& id : ids->members()) tasks_[std::string(id.name())] = configured_token(id);
  }
  if (const auto forced = config.find("forced_decoder_ids")) {
    for (const Json& entry : forced->items()) {
      const std::vector<Json> pair = entry.items();
      check(pair.size() == 2 && pair[0].integer() == std::ssize(forced_) + 1,
            "forced_decoder_ids must have a position and a token for each position from 1 on");
      forced_.push_back(pair[1].is_null() ? std::nullopt : std::optional(configured_token(pair[1])));
    }
  }

  if (const auto value = config.find("language")) defaults_.language = value->string();
  if (const auto value = config.find("task")) defaults_.task = value->string();
  if (const auto value = config.find("return_timestamps")) defaults_.timestamps = value->boolean();
  if (const auto value = config.find("max_new_tokens")) defaults_.max_new_tokens = value->integer();
  if (const auto value = config.find("condition_on_prev_tokens"))
    defaults_.condition_on_prev_tokens = value->boolean();
  if (const auto value = config.find("no_speech_threshold")) defaults_.no_speech_threshold = value->real();
  if (const auto value = config.find("logprob_threshold")) defaults_.logprob_threshold = value->real();
}

TranscribeOptions DecodingRules::with_defaults(TranscribeOptions options) const {
  if (options.language.empty()) options.language = defaults_.language;
  if (options.task.empty()) options.task = defaults_.task;
  options.timestamps = options.timestamps || defaults_.timestamps;
  if (!options.max_new_tokens) options.max_new_tokens = defaults_.max_new_tokens;
  if (!options.condition_on_prev_tokens)
    options.condition_on_prev_tokens = defaults_.condition_on_prev_tokens;
  if (!options.no_speech_threshold) options.no_speech_threshold = defaults_.no_speech_threshold;
  if (!options.logprob_threshold) options.logprob_threshold = defaults_.logprob_threshold;
  return options;
}

Token DecodingRules::language_token(const std::string& language) const {
  const auto found = languages_.find(language_code(language));
  if (found != languages_.end()) return found->second;
  if (languages_.empty())
    throw RequestError(
        "the model's generation configuration has no lang_to_id, so it cannot take a language");
  throw RequestError(
      format("the model has no language '{}', only: {}", language, keys_of_tokens(languages_)));
}

StartTokens DecodingRules::start_tokens(const TranscribeOptions& options) const {
  std::string language = options.language;
  std::string task = options.task;
  if (!task.empty() && task != "transcribe" && task != "translate")
    throw RequestError(format("the task must be 'transcribe' or 'translate', not '{}'", task));
  if (!is_multilingual_) {
    if ((!language.empty() && language_code(language) != "en") || task == "translate")
      throw RequestError("the model only transcribes English. Another language needs a multilingual model");
    language.clear();
    task.clear();
  }
  if (task == "transcribe" && tasks_.empty()) task.clear();

  std::vector<std::optional<Token>> places{start_of_transcript};
  if (language.empty() && task.empty()) places.insert(places.end(), forced_.begin(), forced_.end());
  if (places.size() == StartTokens::kLanguagePlace) places.emplace_back();

  StartTokens start;
  std::optional<Token>& language_place = places[StartTokens::kLanguagePlace];
  if (!language.empty()) {
    language_place = language_token(language);
    if (task.empty() && !tasks_.empty()) task = "transcribe";
  } else if (!language_place && !languages_.empty()) {
    language_place = languages_.begin()->second;
    start.needs_language = true;
  }
  if (!task.empty()) {
    if (!tasks_.contains(task)) throw RequestError(format("the model has no token for the task '{}'", task));
    places.emplace_back(tasks_.at(task));
  }
  for (const std::optional<Token>& token : places) {
    if (token && token != no_timestamps) start.tokens.push_back(*token);
  }
  return start;
}

Token DecodingRules::likeliest_language(std::span<const float> logits) const {
  Token best = languages_.begin()->second;
  for (const auto& [code, token] : languages_) {
    check(token < std::ssize(logits), "lang_to_id gives '{}' a token that the model lacks", code);
    if (logits[token] > logits[best]) best = token;
  }
  return best;
}

std::string DecodingRules::language_in(std::span<const Token> start) const {
  for (const auto& [code, token] : languages_) {
    if (std::ranges::count(start, token) > 0) return code;
  }
  return {};
}

}  // namespace taper::text
