// Sound, and the options and results of transcribing it.
#pragma once

#include <taper/tensor.h>

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace taper::text {

// One channel of sound.
struct Audio {
  // The default limit of from_bytes(), which is three hours.
  static constexpr double kMaxUploadSeconds = 3 * 3600;

  // Reads a WAV, FLAC, Ogg or MP3 file, and averages its channels. It refuses a sound that is longer than
  // `max_seconds`. Above 48 kHz or 8 channels, a sound counts as longer in proportion, so that the limit also
  // bounds the memory and the work.
  static Audio from_file(const std::string& path,
                         double max_seconds = std::numeric_limits<double>::infinity());
  // Does the same for a file's bytes.
  static Audio from_bytes(std::string_view bytes, double max_seconds = kMaxUploadSeconds);
  // Copies a tensor of [samples], or averages one of [2, samples] or [samples, 2]. Integers are taken as PCM,
  // which fills the range of its type.
  static Audio from_tensor(const Tensor& samples, int64_t sampling_rate = 0);

  // From -1 to 1.
  std::vector<float> samples;
  // In samples a second. 0 means the model's own rate.
  int64_t sampling_rate = 0;
};

// Options of transcribing. One that is not set comes from the model's generation configuration. A CTC model
// takes only `timestamps`.
struct TranscribeOptions {
  // The spoken language, such as "en" or "english". By default it is detected.
  std::string language = {};
  // "transcribe", or "translate" for text in English. By default the model transcribes.
  std::string task = {};
  // Fills Transcript::segments.
  bool timestamps = false;
  // Text that came before the sound, which steers spelling and style. The model reads its last tokens, up to
  // half of its context.
  std::string prompt = {};
  // Above 1, it is the width of a beam search.
  std::optional<int64_t> num_beams = {};
  // The most tokens for one window of sound.
  std::optional<int64_t> max_new_tokens = {};
  // Above 0, tokens are drawn at random with this temperature.
  double temperature = 0;
  // Gives each window of a long sound the text before it as its prompt.
  std::optional<bool> condition_on_prev_tokens = {};
  // A window counts as silent if the probability of no speech is above this, and its tokens' mean
  // log-probability is below `logprob_threshold`. By default no window does.
  std::optional<double> no_speech_threshold = {};
  // See `no_speech_threshold`. The default is -1.
  std::optional<double> logprob_threshold = {};
};

// A stretch of speech: a phrase, or for a CTC model a word.
struct Segment {
  // In seconds from the start of the sound.
  double start = 0;
  // In seconds from the start of the sound.
  double end = 0;
  // It has no white space around it.
  std::string text;
};

// All that transcribing finds.
struct Transcript {
  // It has no white space around it.
  std::string text;
  // The language's code, or empty for a model that knows only one.
  std::string language;
  // The length of the sound in seconds.
  double duration = 0;
  // Empty unless TranscribeOptions::timestamps is set.
  std::vector<Segment> segments;
};

}  // namespace taper::text
