#include "text/speech/features.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "base/context.h"

namespace taper::text {
namespace {

constexpr double kMinPower = 1e-10;
// How far below the loudest band the features go, in powers of ten.
constexpr double kDynamicRange = 8;
constexpr double kMaxMelHertz = 8000;

void check_extractor_type(const Json& config, std::string_view expected) {
  const std::string_view type = config["feature_extractor_type"].string();
  check(type == expected, "Taper cannot compute the features of {}. For this task it has only those of {}",
        type, expected);
}

int64_t extractor_size(const Json& config, const char* name, int64_t fallback, int64_t min, int64_t max) {
  const std::optional<Json> member = config.find(name);
  const int64_t size = member ? member->integer() : fallback;
  check(size >= min && size <= max, "the feature extractor's {} must be from {} to {}, not {}", name, min,
        max, size);
  return size;
}

int64_t extractor_rate(const Json& config) {
  return extractor_size(config, "sampling_rate", 16000, 1000, 192000);
}

// Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
constexpr double kKneeHertz = 1000;
constexpr double kKneeMels = 15;
double log_hertz_per_mel() { return std::log(6.4) / 27; }

double mels_to_hertz(double mels) {
  return kKneeHertz *
         (mels < kKneeMels ? mels / kKneeMels : std::exp(log_hertz_per_mel() * (mels - kKneeMels)));
}

// Triangles of equal area, whose corners are evenly spaced in mels.
Tensor mel_filters(int64_t mels, int64_t bins, int64_t sampling_rate) {
  const double top = kKneeMels + std::log(kMaxMelHertz / kKneeHertz) / log_hertz_per_mel();
  const auto corner = [&](int64_t i) { return mels_to_hertz(top * i / static_cast<double>(mels + 1)); };
  const int64_t nyquist = sampling_rate / 2;
  std::vector<float> filters;
  for (int64_t mel = 0; mel < mels; ++mel) {
    const double left = corner(mel);
    const double peak = corner(mel + 1);
    const double right = corner(mel + 2);
    for (int64_t bin = 0; bin < bins; ++bin) {
      const double hertz = static_cast<double>(nyquist * bin) / static_cast<double>(bins - 1);
      const double height = std::min((hertz - left) / (peak - left), (right - hertz) / (right - peak));
      filters.push_back(static_cast<float>(std::max(0.0, height) * 2 / (right - left)));
    }
  }
  return tensor(std::move(filters)).view({mels, bins});
}

// Row n - 1 is for the samples n and n_fft - n of a frame. The window is 0 at sample 0.
template <class Wave>
Tensor folded_basis(int64_t n_fft, Wave wave) {
  const double step = 2 * std::numbers::pi / static_cast<double>(n_fft);
  std::vector<double> period(n_fft);
  for (int64_t n = 0; n < n_fft; ++n) period[n] = wave(step * n);
  const int64_t half = n_fft / 2;
  std::vector<float> basis;
  for (int64_t n = 1; n <= half; ++n) {
    // The middle sample is its own mirror image, so it comes twice.
    const double weight = (1 - std::cos(step * n)) / (2 * n == n_fft ? 4 : 2);
    for (int64_t bin = 0; bin <= half; ++bin)
      basis.push_back(static_cast<float>(weight * period[n * bin % n_fft]));
  }
  return tensor(std::move(basis)).view({half, half + 1});
}

}  // namespace

LogMelExtractor::LogMelExtractor(const Json& config) {
  check_extractor_type(config, kType);
  for (const char* name : {"dither", "padding_value"}) {
    const std::optional<Json> value = config.find(name);
    check(!value || value->real() == 0, "Taper cannot compute the features of a {} whose {} is not 0", kType,
          name);
  }
  sampling_rate_ = extractor_rate(config);
  window_samples_ = extractor_size(config, "chunk_length", 30, 1, 600) * sampling_rate_;
  n_fft_ = extractor_size(config, "n_fft", 400, 2, std::min<int64_t>(4096, window_samples_));
  hop_length_ = extractor_size(config, "hop_length", 160, 16, window_samples_ / 2);
  cosines_ = folded_basis(n_fft_, [](double angle) { return std::cos(angle); });
  sines_ = folded_basis(n_fft_, [](double angle) { return std::sin(angle); });
  filters_ = mel_filters(extractor_size(config, "feature_size", 80, 1, 1024), n_fft_ / 2 + 1, sampling_rate_);
}

Tensor LogMelExtractor::log_powers(std::span<const float> samples, int64_t first, int64_t count) const {
  // Frames are centered on their times. The sound is padded with zeros to a window, and reflected at its
  // ends.
  const int64_t half = n_fft_ / 2;
  const int64_t last = std::max(std::ssize(samples), window_samples_) - 1;
  const int64_t origin = first * hop_length_ - half;
  std::vector<float> forwards((count - 1) * hop_length_ + n_fft_);
  for (int64_t i = 0; i < std::ssize(forwards); ++i) {
    const int64_t at = last - std::abs(last - std::abs(origin + i));
    forwards[i] = at < std::ssize(samples) ? samples[at] : 0;
  }

  // With a reversed copy, both samples of a pair lie in rising order, and the loop below vectorizes.
  const std::vector<float> backwards(forwards.rbegin(), forwards.rend());
  const Tensor sums = cosines_.new_empty({count, half});
  const Tensor differences = cosines_.new_empty({count, half});
  float* sum = sums.data<float>();
  float* difference = differences.data<float>();
  for (int64_t frame = 0; frame < count; ++frame, sum += half, difference += half) {
    const float* rising = forwards.data() + frame * hop_length_ + 1;
    const float* falling = backwards.data() + (count - 1 - frame) * hop_length_;
    std::transform(rising, rising + half, falling, sum, std::plus());
    std::transform(rising, rising + half, falling, difference, std::minus());
  }

  const Tensor real = sums.mm(cosines_);
  const Tensor imaginary = differences.mm(sines_);
  const Tensor powers = real.mul_(real).addcmul_(imaginary, imaginary);
  return filters_.mm(powers.t()).clamp_min_(Scalar(kMinPower)).log_();
}

Tensor LogMelExtractor::operator()(std::span<const float> samples) const {
  const int64_t frames = (std::max(std::ssize(samples), window_samples_) - n_fft_ % 2) / hop_length_;
  // The frames after these hold only padding.
  const int64_t sounding = std::min(frames, (std::ssize(samples) + n_fft_) / hop_length_ + 1);
  const Tensor features = filters_.new_empty({filters_.size(0), frames});
  features.narrow(1, sounding, frames - sounding).fill_(Scalar(std::log(kMinPower)));

  constexpr int64_t kBlockFrames = 192;  // A block's spectra stay in the cache.
  const int64_t blocks = (sounding + kBlockFrames - 1) / kBlockFrames;
  Context().parallel_for(blocks, kBlockFrames * n_fft_ * 16, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kBlockFrames; first < end * kBlockFrames; first += kBlockFrames) {
      const int64_t count = std::min(kBlockFrames, sounding - first);
      features.narrow(1, first, count).copy_(log_powers(samples, first, count));
    }
  });

  // The features are (log10(power) + 4) / 4.
  const double floor = features.max().item<double>() - kDynamicRange * std::numbers::ln10;
  return features.clamp_min_(Scalar(floor)).mul_(Scalar(std::numbers::log10e / 4)).add_(Scalar(1));
}

WaveformExtractor::WaveformExtractor(const Json& config) {
  check_extractor_type(config, kType);
  sampling_rate_ = extractor_rate(config);
  const std::optional<Json> normalize = config.find("do_normalize");
  normalizes_ = !normalize || normalize->boolean();
}

Tensor WaveformExtractor::operator()(std::span<const float> samples) const {
  std::vector<float> values(samples.begin(), samples.end());
  if (normalizes_ && !values.empty()) {
    const auto count = static_cast<double>(values.size());
    const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
    double squares = 0;
    for (const float value : values) squares += (value - mean) * (value - mean);
    const double scale = 1 / std::sqrt(squares / count + 1e-7);
    for (float& value : values) value = static_cast<float>((value - mean) * scale);
  }
  return tensor(std::move(values));
}

}  // namespace taper::text
