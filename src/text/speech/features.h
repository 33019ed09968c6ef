// What a model reads of a sound, as transformers' feature extractors compute it.
#pragma once

#include <span>

#include "text/manifest.h"

namespace taper::text {

// The log-mel spectrogram of WhisperFeatureExtractor.
class LogMelExtractor {
 public:
  static constexpr std::string_view kType = "WhisperFeatureExtractor";

  // `config` is the manifest's `audio`.
  explicit LogMelExtractor(const Json& config);

  // Returns float32 [mels, frames]. A sound that is shorter than a window is padded to one.
  Tensor operator()(std::span<const float> samples) const;

  int64_t sampling_rate() const { return sampling_rate_; }
  int64_t hop_length() const { return hop_length_; }
  // The number of frames that the encoder reads at once.
  int64_t window_frames() const { return window_samples_ / hop_length_; }

 private:
  // Returns the natural logarithm of each mel band's power, for `count` frames from `first` on.
  Tensor log_powers(std::span<const float> samples, int64_t first, int64_t count) const;

  int64_t sampling_rate_;
  int64_t hop_length_;
  int64_t n_fft_;
  int64_t window_samples_;
  // The Fourier basis times the Hann window, as [n_fft / 2, bins]. Both are symmetric about a frame's middle,
  // so the sums and the differences of a frame's mirrored samples need only half of each.
  Tensor cosines_;
  Tensor sines_;
  Tensor filters_;  // [mels, bins]
};

// The waveform of Wav2Vec2FeatureExtractor.
class WaveformExtractor {
 public:
  static constexpr std::string_view kType = "Wav2Vec2FeatureExtractor";

  explicit WaveformExtractor(const Json& config);

  // Returns float32 [samples].
  Tensor operator()(std::span<const float> samples) const;

  int64_t sampling_rate() const { return sampling_rate_; }

 private:
  int64_t sampling_rate_;
  bool normalizes_;
};

}  // namespace taper::text
