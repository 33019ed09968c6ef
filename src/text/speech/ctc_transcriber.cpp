// Transcribing with a CTC model. A long sound is cut into chunks that overlap, as in transformers' pipeline.
#include <algorithm>
#include <cmath>

#include "text/execution/network.h"
#include "text/speech/features.h"
#include "text/speech/transcriber.h"

namespace taper::text {
namespace {

constexpr double kChunkSeconds = 30;
// This much at each inner end of a chunk is only context, and its tokens come from the next chunk.
constexpr double kOverlapSeconds = 5;
// A shorter sound is padded, since the first convolutions need some hundreds of samples.
constexpr double kShortestSeconds = 0.1;

// Rounds as Python does, with ties to even.
int64_t round_to_even(double value) { return static_cast<int64_t>(std::nearbyint(value)); }

void check_ctc_options(const TranscribeOptions& options) {
  const std::initializer_list<std::pair<const char*, bool>> others = {
    {"language", !options.language.empty()},
    {"task", !options.task.empty() && options.task != "transcribe"},
    {"prompt", !options.prompt.empty()},
    {"num_beams", options.num_beams.value_or(1) != 1},
    {"max_new_tokens", options.max_new_tokens.has_value()},
    {"temperature", options.temperature != 0},
    {"condition_on_prev_tokens", options.condition_on_prev_tokens.value_or(false)},
    {"no_speech_threshold", options.no_speech_threshold.has_value()},
    {"logprob_threshold", options.logprob_threshold.has_value()},
  };
  for (const auto& [name, is_set] : others)
    check(!is_set, "a CTC model has no decoder, so it cannot take the option {}. Leave that out", name);
}

class CtcTranscriber : public Transcriber {
 public:
  CtcTranscriber(const ModelParts& parts, const Json& audio)
      : extractor_(audio),
        program_(parts.program),
        tokenizer_(*parts.tokenizer),
        samples_per_frame_(measure_samples_per_frame()) {}

  int64_t sampling_rate() const override { return extractor_.sampling_rate(); }
  Tensor features(std::span<const float> samples) const override { return extractor_(samples); }

  void transcribe(ModelParts& /*parts*/, SamplesOf samples_of, const TranscribeOptions& options,
                  std::span<Transcript> transcripts) const override {
    check_ctc_options(options);
    for (size_t i = 0; i < transcripts.size(); ++i) spell(frames_of_sound(samples_of(i)), transcripts[i]);
  }

 private:
  // Returns the likeliest token of each frame.
  std::vector<Token> frames_of_chunk(std::span<const float> samples) const {
    Tensor input = extractor_(samples);
    const int64_t missing = round_to_even(kShortestSeconds * sampling_rate()) - input.numel();
    if (missing > 0) input = input.constant_pad_nd({0, missing});
    const Tensor logits = run_in_eval_mode(program_, {{"input_values", input.unsqueeze(0)}}).at(0);
    return logits.select(0, 0).argmax(-1).to_vector<Token>();
  }

  // The program's stride shows in the frames that it gives for two lengths. The usual strides divide both.
  int64_t measure_samples_per_frame() const {
    const std::vector<float> silence(10240);
    const std::span<const float> shorter = std::span(silence).first(2560);
    const int64_t more_frames = std::ssize(frames_of_chunk(silence)) - std::ssize(frames_of_chunk(shorter));
    const int64_t more_samples = std::ssize(silence) - std::ssize(shorter);
    check(more_frames > 0 && more_frames <= more_samples,
          "the model's frames do not follow the sound's length");
    return round_to_even(static_cast<double>(more_samples) / more_frames);
  }

  std::vector<Token> frames_of_sound(std::span<const float> samples) const {
    const auto in_whole_frames = [&](double seconds) {
      return round_to_even(seconds * sampling_rate() / samples_per_frame_) * samples_per_frame_;
    };
    const int64_t chunk = in_whole_frames(kChunkSeconds);
    const int64_t overlap = in_whole_frames(kOverlapSeconds);
    std::vector<Token> frames;
    for (int64_t start = 0; start < std::ssize(samples); start += chunk - 2 * overlap) {
      const int64_t length = std::min(chunk, std::ssize(samples) - start);
      const bool is_last = start + length == std::ssize(samples);
      const std::vector<Token> tokens = frames_of_chunk(samples.subspan(start, length));
      const int64_t nominal = round_to_even(static_cast<double>(length) / samples_per_frame_);
      const int64_t margin = round_to_even(static_cast<double>(overlap) / length * nominal);
      const int64_t end = std::clamp<int64_t>(is_last ? nominal : nominal - margin, 0, std::ssize(tokens));
      const int64_t begin = start == 0 ? 0 : std::min(margin, end);
      frames.insert(frames.end(), tokens.begin() + begin, tokens.begin() + end);
      if (is_last) break;
    }
    return frames;
  }

  // A run of equal tokens stands for one. The tokenizer decodes the blank to nothing, and the delimiter of
  // words to a space.
  void spell(std::span<const Token> frames, Transcript& transcript) const {
    const auto seconds = [&](size_t frame) {
      return static_cast<double>(frame * samples_per_frame_) / sampling_rate();
    };
    bool is_in_word = false;
    for (size_t begin = 0, end = 0; begin < frames.size(); begin = end) {
      while (end < frames.size() && frames[end] == frames[begin]) ++end;
      const std::string piece = tokenizer_.decode(frames.subspan(begin, 1), false);
      if (piece.empty()) continue;
      transcript.text += piece;
      const bool starts_word = !is_in_word;
      is_in_word = piece != " ";
      if (!is_in_word) continue;
      if (starts_word) transcript.segments.push_back({seconds(begin), 0, ""});
      transcript.segments.back().end = seconds(end);
      transcript.segments.back().text += piece;
    }
  }

  WaveformExtractor extractor_;
  Program program_;
  Tokenizer tokenizer_;
  int64_t samples_per_frame_;
};

}  // namespace

std::shared_ptr<const Transcriber> make_ctc_transcriber(const ModelParts& parts, const Json& audio) {
  return std::make_shared<CtcTranscriber>(parts, audio);
}

}  // namespace taper::text
