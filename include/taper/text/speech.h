// Sound, and the options and results of transcribing it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace taper::text {

// One channel of sound.
struct Audio {
  // Reads a WAV, FLAC or Ogg file, and averages its channels.
  static Audio from_file(const std::string& path);
  // Does the same for a file's bytes.
  static Audio from_bytes(std::string_view bytes);

  // From -1 to 1.
  std::vector<float> samples;
  // In samples a second. 0 means the model's own rate.
  int64_t sampling_rate = 0;
};

// Options of transcribing.
struct TranscribeOptions {
  // The code of the spoken language, such as "en". By default it is detected.
  std::string language = {};
  // "transcribe" or "translate".
  std::string task = "transcribe";
  // Fills Transcript::segments.
  bool timestamps = false;
  // Text that came before the sound, which steers spelling and style.
  std::string prompt = {};
  std::optional<int64_t> num_beams = {};
};

// A stretch of speech. The times are in seconds.
struct Segment {
  double start = 0;
  double end = 0;
  std::string text;
};

// All that transcribing finds.
struct Transcript {
  std::string text;
  // The language's code, or empty for a model that knows only one.
  std::string language;
  // The length of the sound in seconds.
  double duration = 0;
  std::vector<Segment> segments;
};

}  // namespace taper::text
