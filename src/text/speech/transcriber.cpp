#include "text/speech/transcriber.h"

#include <taper/autograd.h>

#include <algorithm>

#include "text/generation/text_output.h"
#include "text/speech/samples.h"

namespace taper::text {
namespace {

bool wants_spaces_cleaned(const Manifest& manifest) {
  const std::optional<Json> tokenizer = manifest.find("tokenizer");
  const std::optional<Json> setting =
      tokenizer ? tokenizer->find("clean_up_tokenization_spaces") : std::nullopt;
  return setting && setting->boolean();
}

// A model may place a segment in the padding after the sound's end.
void tidy_transcript(Transcript& transcript, bool with_segments) {
  transcript.text = std::string(without_outer_space(transcript.text));
  if (!with_segments) transcript.segments.clear();
  for (Segment& segment : transcript.segments) {
    segment.text = std::string(without_outer_space(segment.text));
    segment.start = std::clamp(segment.start, 0.0, transcript.duration);
    segment.end = std::clamp(segment.end, segment.start, transcript.duration);
  }
  std::erase_if(transcript.segments, [](const Segment& segment) { return segment.text.empty(); });
}

}  // namespace

std::string_view without_outer_space(std::string_view text) {
  constexpr std::string_view kSpace = " \t\n\v\f\r";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpace)));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::shared_ptr<const Transcriber> transcriber_of(ModelParts& parts) {
  parts.check_task("transcribe", {Task::speech_to_text, Task::ctc});
  return parts.transcriber.get([&] {
    const std::optional<Json> audio = parts.manifest.find("audio");
    check(audio && parts.tokenizer,
          "the model lacks its feature extractor or its tokenizer. Export it with `python -m taper.export`");
    return parts.manifest.task == Task::ctc ? make_ctc_transcriber(parts, *audio)
                                            : make_windowed_transcriber(parts, *audio);
  });
}

std::vector<Transcript> Model::transcribe(std::span<const Audio> sounds,
                                          const TranscribeOptions& options) const {
  const NoGradGuard no_grad;
  const std::shared_ptr<const Transcriber> transcriber = transcriber_of(parts_());
  const int64_t own_rate = transcriber->sampling_rate();
  const auto rate_of = [&](const Audio& sound) {
    return sound.sampling_rate == 0 ? own_rate : sound.sampling_rate;
  };

  std::vector<Transcript> transcripts(sounds.size());
  for (size_t i = 0; i < sounds.size(); ++i) {
    const auto check_sound = [&] {
      check_sampling_rate(rate_of(sounds[i]));
      check_samples(sounds[i].samples);
    };
    with_error_context(sounds.size() == 1 ? "transcribe" : format("transcribe: sound {}", i), check_sound);
    transcripts[i].duration = static_cast<double>(sounds[i].samples.size()) / rate_of(sounds[i]);
  }

  std::vector<float> resampled;
  const auto samples_of = [&](size_t i) -> std::span<const float> {
    if (rate_of(sounds[i]) == own_rate) return sounds[i].samples;
    resampled = resample(sounds[i].samples, rate_of(sounds[i]), own_rate);
    return resampled;
  };
  transcriber->transcribe(parts_(), samples_of, options, transcripts);
  for (Transcript& transcript : transcripts) {
    if (wants_spaces_cleaned(parts_().manifest)) transcript.text = cleaned_up(std::move(transcript.text));
    tidy_transcript(transcript, options.timestamps);
  }
  return transcripts;
}

Transcript Model::transcribe(const Audio& audio, const TranscribeOptions& options) const {
  return std::move(transcribe(std::span(&audio, 1), options).front());
}

}  // namespace taper::text
