// The bindings of sound and of transcribing.
#include "text/speech/samples.h"
#include "text/speech/transcriber.h"
#include "text_bindings.h"

namespace taper::python {
namespace {

// Each sound is an Audio, whose samples this takes.
nb::list transcribe_sounds(const text::Model& model, const std::vector<text::Audio*>& given,
                           const text::TranscribeOptions& options) {
  std::vector<text::Audio> sounds;
  for (text::Audio* sound : given) sounds.push_back(std::move(*sound));
  std::vector<text::Transcript> transcripts;
  interruptibly([&] { transcripts = model.transcribe(sounds, options); });

  nb::list results;
  for (const text::Transcript& transcript : transcripts) {
    nb::list segments;
    for (const text::Segment& segment : transcript.segments)
      segments.append(nb::make_tuple(segment.start, segment.end, to_str(segment.text)));
    results.append(
        nb::make_tuple(to_str(transcript.text), to_str(transcript.language), transcript.duration, segments));
  }
  return results;
}

Tensor audio_features(const text::Model& model, const Tensor& samples, int64_t sampling_rate) {
  const std::shared_ptr<const text::Transcriber> transcriber = text::transcriber_of(model.parts_());
  const std::vector<float> sound = text::Audio::from_tensor(samples).samples;
  if (sampling_rate == 0) return transcriber->features(sound);
  text::check_sampling_rate(sampling_rate);
  return transcriber->features(text::resample(sound, sampling_rate, transcriber->sampling_rate()));
}

}  // namespace

void bind_speech(nb::module_& module, ModelClass& model) {
  using namespace nb::literals;
  using text::Audio;
  using Options = text::TranscribeOptions;

  nb::class_<Audio>(module, "Audio")
      .def_static(
          "from_file",
          [](const nb::bytes& path, std::optional<double> max_seconds) {
            const std::string name(path.c_str(), path.size());
            return maybe_interruptibly(true, [&] {
              return max_seconds ? Audio::from_file(name, *max_seconds) : Audio::from_file(name);
            });
          },
          "path"_a, "max_seconds"_a.none())
      .def_static(
          "from_bytes",
          [](const nb::bytes& bytes, std::optional<double> max_seconds) {
            const std::string_view view(bytes.c_str(), bytes.size());
            return maybe_interruptibly(true, [&] {
              return Audio::from_bytes(view, max_seconds.value_or(Audio::kMaxUploadSeconds));
            });
          },
          "bytes"_a, "max_seconds"_a.none())
      .def_static("from_tensor", &Audio::from_tensor)
      .def_prop_ro("samples", [](const Audio& audio) { return tensor(audio.samples); })
      .def_ro("sampling_rate", &Audio::sampling_rate);

  model
      .def(
          "transcribe",
          [](const text::Model& self, const std::vector<Audio*>& sounds, bool timestamps,
             const std::optional<std::string>& language, const std::optional<std::string>& task,
             const std::optional<std::string>& prompt, std::optional<int64_t> num_beams,
             std::optional<int64_t> max_new_tokens, double temperature, std::optional<bool> condition,
             std::optional<double> no_speech_threshold, std::optional<double> logprob_threshold) {
            return transcribe_sounds(
                self, sounds,
                Options{language.value_or(""), task.value_or(""), timestamps, prompt.value_or(""), num_beams,
                        max_new_tokens, temperature, condition, no_speech_threshold, logprob_threshold});
          },
          "sounds"_a, "timestamps"_a, "language"_a = nb::none(), "task"_a = nb::none(),
          "prompt"_a = nb::none(), "num_beams"_a = nb::none(), "max_new_tokens"_a = nb::none(),
          "temperature"_a = 0.0, "condition_on_prev_tokens"_a = nb::none(),
          "no_speech_threshold"_a = nb::none(), "logprob_threshold"_a = nb::none())
      // The program's input for one sound, without the axis of the batch.
      .def("_audio_features", &audio_features, "samples"_a, "sampling_rate"_a = 0);
}

}  // namespace taper::python
