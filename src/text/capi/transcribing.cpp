// Speech in the C API.
#include "text/capi/handles.h"

using namespace taper;
using namespace taper::detail;
using namespace taper::detail::capi;

namespace {

struct OwnedTranscript : taper_transcript {
  explicit OwnedTranscript(text::Transcript result) : taper_transcript{}, owned(std::move(result)) {
    for (const text::Segment& one : owned.segments) all.push_back({one.start, one.end, one.text.c_str()});
    text = owned.text.c_str();
    language = owned.language.c_str();
    duration = owned.duration;
    segments = all.data();
    segment_count = all.size();
  }

  text::Transcript owned;
  std::vector<taper_segment> all;
};

taper_status transcribe_sound(const taper_text_model* model, FunctionRef<text::Audio()> read,
                              const taper_transcribe_options* given_options, taper_transcript** transcript) {
  return guarded([&] {
    taper_transcript*& result = cleared(transcript, "transcript");
    const auto options = read_options(given_options, "taper_transcribe_options");
    check_flags(options.flags, TAPER_TRANSCRIBE_TIMESTAMPS | TAPER_TRANSCRIBE_TRANSLATE);
    text::TranscribeOptions transcribe;
    transcribe.language = or_empty(options.language);
    if ((options.flags & TAPER_TRANSCRIBE_TRANSLATE) != 0) transcribe.task = "translate";
    transcribe.timestamps = (options.flags & TAPER_TRANSCRIBE_TIMESTAMPS) != 0;
    transcribe.prompt = or_empty(options.prompt);
    transcribe.num_beams = unless_zero(options.num_beams);
    result = new OwnedTranscript(model_of(model).transcribe(read(), transcribe));
  });
}

}  // namespace

taper_status taper_transcribe(const taper_text_model* model, const float* samples, size_t count,
                              int64_t sampling_rate, const taper_transcribe_options* options,
                              taper_transcript** transcript) {
  const auto read = [&] {
    const std::span all = given(samples, count, "samples");
    return text::Audio{.samples = {all.begin(), all.end()}, .sampling_rate = sampling_rate};
  };
  return transcribe_sound(model, read, options, transcript);
}

taper_status taper_transcribe_file(const taper_text_model* model, const char* path,
                                   const taper_transcribe_options* options, taper_transcript** transcript) {
  return transcribe_sound(
      model, [&] { return text::Audio::from_file(given(path, "path")); }, options, transcript);
}

void taper_transcript_free(taper_transcript* transcript) { delete static_cast<OwnedTranscript*>(transcript); }
