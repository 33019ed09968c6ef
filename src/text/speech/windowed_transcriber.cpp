// Transcribing with an encoder and a decoder, by transformers' sequential algorithm: each window of a sound
// starts where the last whole phrase of the window before it ended.
#include <algorithm>
#include <cmath>
#include <list>

#include "text/generation/scheduler.h"
#include "text/speech/decoding_rules.h"
#include "text/speech/features.h"
#include "text/speech/transcriber.h"

namespace taper::text {
namespace {

// One step of the timestamp tokens, in frames of features.
constexpr int64_t kFramesPerTimestamp = 2;
// The most sounds of one call that are decoded at once. Each holds the keys and values of a whole window.
constexpr int64_t kMaxSoundsInBatch = 16;
// A sound may take this many windows, and one more for each second that it has advanced. After that, a model
// that hardly advances is moved on by whole windows.
constexpr int64_t kSpareWindows = 32;

// A phrase's tokens with its timestamps, and its times in frames from the start of the sound.
struct Phrase {
  std::vector<Token> tokens;
  int64_t start;
  int64_t end;
};

// One sound on its way through the windows.
struct SoundInProgress {
  int64_t frames() const { return features.size(1); }

  Transcript* transcript;
  Tensor features;
  StartTokens start;
  bool with_timestamps;
  int64_t max_length;  // Of a prompt and its new tokens.
  int64_t seek = 0;    // The frame at which the present window starts.
  int64_t windows = 0;
  std::shared_ptr<const Source> source = {};  // The present window, encoded.
  std::vector<Phrase> phrases = {};
};

// One call of transcribe().
class WindowedCall {
 public:
  WindowedCall(ModelParts& parts, const LogMelExtractor& extractor, const DecodingRules& rules,
               const TranscribeOptions& options)
      : extractor_(extractor),
        rules_(rules),
        tokenizer_(*parts.tokenizer),
        context_(parts.max_length),
        batch_size_(std::min(parts.options.max_batch, kMaxSoundsInBatch)),
        options_(rules.with_defaults(options)),
        start_(rules.start_tokens(options_)),
        scheduler_(scheduler_of(parts)) {
    if (!(options_.temperature >= 0))
      throw RequestError(format("temperature must be 0 or more, not {}", options_.temperature));
    if (options.logprob_threshold && !options_.no_speech_threshold)
      throw RequestError("logprob_threshold has no effect without no_speech_threshold");
    if (options_.timestamps) require_timestamps("timestamps");
    if (options_.no_speech_threshold) require_timestamps("no_speech_threshold");
    prompt_ = encode_prompt();
  }

  void run(Transcriber::SamplesOf samples_of, std::span<Transcript> transcripts) const {
    std::list<SoundInProgress> batch;
    for (size_t next = 0; next < transcripts.size() || !batch.empty();) {
      for (; next < transcripts.size() && std::ssize(batch) < batch_size_; ++next) {
        const std::span<const float> samples = samples_of(next);
        if (!samples.empty()) batch.push_back(begin_sound(samples, transcripts[next]));
      }
      if (!batch.empty()) decode_windows(batch);
      for (const SoundInProgress& sound : batch) {
        if (is_finished(sound)) write_transcript(sound);
      }
      batch.remove_if(is_finished);
    }
  }

 private:
  static bool is_finished(const SoundInProgress& sound) { return sound.seek >= sound.frames(); }

  // The most tokens of earlier text before a window.
  int64_t max_previous() const { return std::max<int64_t>(0, context_ / 2 - 1); }
  double seconds_of(int64_t frames) const {
    return static_cast<double>(frames * extractor_.hop_length()) / extractor_.sampling_rate();
  }
  int64_t frames_in_window(const SoundInProgress& sound) const {
    return std::min(extractor_.window_frames(), sound.frames() - sound.seek);
  }

  void require_timestamps(const char* subject) const {
    if (!rules_.no_timestamps)
      throw RequestError(
          format("{} needs no_timestamps_token_id in the model's generation configuration", subject));
  }

  std::vector<Token> encode_prompt() const {
    const std::string_view text = without_outer_space(options_.prompt);
    if (text.empty()) return {};
    std::vector<Token> tokens = tokenizer_.encode(format(" {}", text), {}, false);
    for (const Token token : tokens) {
      if (tokenizer_.is_special(token) || rules_.is_timestamp(token))
        throw RequestError(
            format("the prompt must be plain text, but it has the token {}", *tokenizer_.id_to_token(token)));
    }
    return tokens;
  }

  SoundInProgress begin_sound(std::span<const float> samples, Transcript& transcript) const {
    Tensor features = extractor_(samples);
    const bool is_long = features.size(1) > extractor_.window_frames();
    if (is_long) require_timestamps("a sound that is longer than one window");
    return {&transcript, std::move(features), start_, options_.timestamps || is_long,
            std::clamp<int64_t>(rules_.max_length.value_or(context_), 0, context_)};
  }

  // Decodes the present window of each sound, and moves each sound on.
  void decode_windows(std::list<SoundInProgress>& batch) const {
    // One window fills the machine, so a batch would only hold up the other callers' steps for longer.
    for (SoundInProgress& sound : batch) {
      Tensor window = sound.features.narrow(1, sound.seek, frames_in_window(sound));
      const int64_t missing = extractor_.window_frames() - window.size(1);
      window = missing > 0 ? window.constant_pad_nd({0, missing}) : window.contiguous();
      sound.source = scheduler_->encode({window}).at(0);
    }
    detect_languages(batch);

    std::vector<Request> requests;
    for (SoundInProgress& sound : batch) requests.push_back(request_for(sound));
    std::vector<Completion> completions = scheduler_->run(std::move(requests));
    auto completion = completions.begin();
    for (SoundInProgress& sound : batch) {
      const int64_t whole = frames_in_window(sound);
      const int64_t advance = is_silent(sound, *completion) ? whole : take_phrases(sound, completion->tokens);
      const bool is_stuck = advance <= 0 || ++sound.windows > kSpareWindows + seconds_of(sound.seek);
      sound.seek += is_stuck ? whole : advance;
      sound.source.reset();
      ++completion;
    }
  }

  void detect_languages(std::list<SoundInProgress>& batch) const {
    std::list<Sequence> sequences;
    std::vector<Feed> feeds;
    std::vector<StartTokens*> starts;
    for (SoundInProgress& sound : batch) {
      if (!sound.start.needs_language) continue;
      sequences.push_back({sound.source});
      feeds.push_back({&sequences.back(), std::span(&rules_.start_of_transcript, 1)});
      starts.push_back(&sound.start);
    }
    if (feeds.empty()) return;
    const Tensor logits = scheduler_->step(feeds);
    const auto vocabulary = static_cast<size_t>(logits.size(1));
    for (size_t i = 0; i < starts.size(); ++i) {
      const std::span row(logits.data<const float>() + i * vocabulary, vocabulary);
      starts[i]->tokens[StartTokens::kLanguagePlace] = rules_.likeliest_language(row);
      starts[i]->needs_language = false;
    }
  }

  // Returns what the decoder reads before the start of the transcript.
  std::vector<Token> previous_text(const SoundInProgress& sound) const {
    std::vector<Token> tokens = prompt_;
    if (options_.condition_on_prev_tokens.value_or(false) && options_.temperature < 0.5) {
      for (const Phrase& phrase : sound.phrases) {
        // A window's last phrase also holds the start of the phrase that was cut off.
        const bool has_next_start = phrase.tokens.size() > 2 && rules_.is_timestamp(phrase.tokens.end()[-2]);
        tokens.insert(tokens.end(), phrase.tokens.begin(), phrase.tokens.end() - (has_next_start ? 1 : 0));
      }
    }
    if (tokens.empty()) return tokens;
    const std::optional<Token> marker =
        rules_.start_of_previous ? rules_.start_of_previous : tokenizer_.token_to_id("<|startofprev|>");
    if (!marker)
      throw RequestError("a prompt needs prev_sot_token_id in the model's generation configuration");
    if (std::ssize(tokens) > max_previous()) tokens.erase(tokens.begin(), tokens.end() - max_previous());
    tokens.insert(tokens.begin(), *marker);
    return tokens;
  }

  Request request_for(SoundInProgress& sound) const {
    Request request{.prompt = previous_text(sound), .source = sound.source, .with_text = false};
    request.prompt.insert(request.prompt.end(), sound.start.tokens.begin(), sound.start.tokens.end());
    if (!sound.with_timestamps && rules_.no_timestamps) request.prompt.push_back(*rules_.no_timestamps);
    const int64_t length = std::ssize(request.prompt);
    if (sound.with_timestamps) {
      request.processors.emplace_back(
          [rules = rules_.timestamp_rules(), length](std::span<const Token> tokens, std::span<float> scores) {
            rules.apply(tokens.subspan(length), scores);
          });
    }

    // As in transformers, the configuration's limit grows by the prompt of each window.
    sound.max_length = std::min(context_, sound.max_length + std::min(max_previous(), length));
    request.options.max_new_tokens =
        options_.max_new_tokens.value_or(std::max<int64_t>(1, sound.max_length - length));
    request.options.num_beams = options_.num_beams;
    request.options.do_sample = options_.temperature > 0;
    if (options_.temperature > 0) {
      request.options.temperature = options_.temperature;
      request.options.num_beams = options_.num_beams.value_or(1);
    }
    return request;
  }

  bool is_silent(const SoundInProgress& sound, const Completion& completion) const {
    if (!options_.no_speech_threshold) return false;
    const double mean = completion.log_probability / static_cast<double>(completion.tokens.size());
    if (!(mean < options_.logprob_threshold.value_or(-1))) return false;
    std::vector<Token> tokens = previous_text(sound);
    tokens.push_back(rules_.start_of_transcript);
    Sequence sequence{sound.source};
    const Feed feed{&sequence, tokens};
    const Tensor probabilities = scheduler_->step(std::span(&feed, 1)).select(0, 0).softmax(0);
    return probabilities.select(0, *rules_.no_timestamps - 1).item<double>() > *options_.no_speech_threshold;
  }

  // Adds a window's whole phrases to the sound, and returns how many frames those cover.
  int64_t take_phrases(SoundInProgress& sound, std::span<const Token> tokens) const {
    if (!tokens.empty() && tokens.back() == rules_.end_of_text) tokens = tokens.first(tokens.size() - 1);
    const size_t count = tokens.size();
    const auto is_timestamp = [&](size_t i) { return rules_.is_timestamp(tokens[i]); };
    const auto frame_at = [&](size_t i) {
      return is_timestamp(i) ? (tokens[i] - *rules_.no_timestamps - 1) * kFramesPerTimestamp : 0;
    };
    const auto add_phrase = [&](size_t begin, size_t end, int64_t first_frame, int64_t last_frame) {
      sound.phrases.push_back({{tokens.begin() + begin, tokens.begin() + end},
                               sound.seek + first_frame,
                               sound.seek + last_frame});
    };
    const int64_t whole = frames_in_window(sound);

    // Two timestamps in a row end one phrase and start the next.
    size_t begin = 0;
    for (size_t i = 1; i < count; ++i) {
      if (!is_timestamp(i - 1) || !is_timestamp(i)) continue;
      add_phrase(begin, i, frame_at(begin), frame_at(i - 1));
      begin = i;
    }
    if (begin == 0) {
      int64_t end = 0;
      for (size_t i = 0; i < count; ++i) end = is_timestamp(i) ? frame_at(i) : end;
      add_phrase(0, count, 0, end > 0 ? end : whole - whole % kFramesPerTimestamp);
      return whole;
    }
    // A single timestamp at the end says that nothing more is spoken in this window.
    if (is_timestamp(count - 1) && !is_timestamp(count - 2)) {
      add_phrase(begin, count, frame_at(begin), frame_at(count - 1));
      return whole;
    }
    // The window's end cut a phrase off, so the next window reads that phrase again.
    sound.phrases.back().tokens.push_back(tokens[begin]);
    return frame_at(begin - 1);
  }

  // As in transformers, a character's bytes do not join across a timestamp.
  std::string text_of(std::span<const Token> tokens) const {
    std::string text;
    while (!tokens.empty()) {
      const auto end = std::ranges::find_if(tokens, [&](Token token) { return rules_.is_timestamp(token); });
      text += tokenizer_.decode({tokens.begin(), end});
      tokens = {end == tokens.end() ? end : end + 1, tokens.end()};
    }
    return text;
  }

  void write_transcript(const SoundInProgress& sound) const {
    Transcript& transcript = *sound.transcript;
    for (const Phrase& phrase : sound.phrases) {
      transcript.segments.push_back(
          {seconds_of(phrase.start), seconds_of(phrase.end), text_of(phrase.tokens)});
      transcript.text += transcript.segments.back().text;
    }
    transcript.language = rules_.language_in(sound.start.tokens);
  }

  const LogMelExtractor& extractor_;
  const DecodingRules& rules_;
  const Tokenizer& tokenizer_;
  int64_t context_;
  int64_t batch_size_;
  TranscribeOptions options_;
  StartTokens start_;
  std::shared_ptr<Scheduler> scheduler_;
  std::vector<Token> prompt_;
};

class WindowedTranscriber : public Transcriber {
 public:
  WindowedTranscriber(const Json& audio, const Json& generation) : extractor_(audio), rules_(generation) {}

  int64_t sampling_rate() const override { return extractor_.sampling_rate(); }
  Tensor features(std::span<const float> samples) const override { return extractor_(samples); }

  void transcribe(ModelParts& parts, SamplesOf samples_of, const TranscribeOptions& options,
                  std::span<Transcript> transcripts) const override {
    WindowedCall(parts, extractor_, rules_, options).run(samples_of, transcripts);
  }

 private:
  LogMelExtractor extractor_;
  DecodingRules rules_;
};

}  // namespace

std::shared_ptr<const Transcriber> make_windowed_transcriber(const ModelParts& parts, const Json& audio) {
  const std::optional<Json> generation = parts.manifest.find("generation");
  check(generation.has_value(), "the model lacks its generation configuration. Export it again");
  return std::make_shared<WindowedTranscriber>(audio, *generation);
}

}  // namespace taper::text
