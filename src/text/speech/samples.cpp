#include "text/speech/samples.h"

#include <soxr.h>

#include <algorithm>
#include <cmath>
#include <memory>

#include "base/cancel.h"
#include "base/limits.h"
#include "base/mutex.h"
#include "text/speech/sound_library.h"

namespace taper::text {

using namespace detail;

namespace {

constexpr int64_t kMinSamplingRate = 100;
constexpr int64_t kMaxSamplingRate = 10'000'000;
// Floats that were cast from 32-bit PCM without scaling are below this.
constexpr float kMaxSample = 0x1p32F;

struct Soxr {
  SoundLibrary library{{"changing a sound's rate", "libsoxr.so.0", "TAPER_SOXR", "libsoxr0", "soxr"}};
  decltype(&soxr_create) create = library.function<decltype(soxr_create)>("soxr_create");
  decltype(&soxr_process) process = library.function<decltype(soxr_process)>("soxr_process");
  decltype(&soxr_delete) destroy = library.function<decltype(soxr_delete)>("soxr_delete");
  // The resamplers share tables, which not every build of soxr guards.
  Mutex mutex;
};

// The samples of PCM are fractions of their type's range.
Tensor as_fractions(const Tensor& samples) {
  Tensor floats = samples.to(DType::float32);
  switch (samples.dtype()) {
    case DType::uint8:
      return (floats - 128) / 128;
    case DType::int8:
      return floats / 128;
    case DType::int16:
      return floats / 0x1p15;
    case DType::int32:
      return floats / 0x1p31;
    default:
      return floats;
  }
}

Tensor as_one_channel(const Tensor& samples) {
  if (samples.dim() == 1) return samples;
  check(samples.dim() == 2 && std::min(samples.size(0), samples.size(1)) <= 2,
        "samples must have the shape [samples], [2, samples] or [samples, 2], not {}. Average more channels "
        "first, and pass several sounds as a list",
        samples.shape());
  if (samples.numel() == 0) return samples.flatten();
  return samples.mean(Shape{samples.size(0) < samples.size(1) ? 0 : 1});
}

}  // namespace

void check_sampling_rate(int64_t rate) {
  check(rate >= kMinSamplingRate && rate <= kMaxSamplingRate,
        "the sampling rate must be from {} to {} samples a second, not {}", kMinSamplingRate,
        kMaxSamplingRate, rate);
}

void check_samples(std::span<const float> samples) {
  const auto bad = std::ranges::find_if_not(samples, [](float x) { return std::abs(x) <= kMaxSample; });
  if (bad != samples.end())
    fail("sample {} of the sound is {}, but samples must be from -1 to 1", bad - samples.begin(), *bad);
}

void check_sample_count(double count) {
  if (count * sizeof(float) > static_cast<double>(get_limit(Limit::allocation_bytes)))
    fail_limit(Limit::allocation_bytes, "the sound's samples need more than {} bytes");
}

std::vector<float> resample(std::span<const float> samples, int64_t from_rate, int64_t to_rate) {
  static Soxr soxr;
  const double ratio = static_cast<double>(to_rate) / static_cast<double>(from_rate);
  const double expected = std::ceil(static_cast<double>(samples.size()) * ratio);
  check_sample_count(expected);
  std::vector<float> result(static_cast<size_t>(expected) + 1);

  // With no specifications, soxr takes and gives floats, at its high quality and on one thread.
  std::unique_lock lock(soxr.mutex);
  soxr_error_t error = nullptr;
  const std::unique_ptr<struct soxr, decltype(&soxr_delete)> resampler(
      soxr.create(static_cast<double>(from_rate), static_cast<double>(to_rate), 1, &error, nullptr, nullptr,
                  nullptr),
      soxr.destroy);
  lock.unlock();

  constexpr size_t kBlock = 1 << 16;
  size_t written = 0;
  while (!error && written < result.size()) {
    stop_if_cancelled();
    // A null input ends the sound, and flushes the filter.
    const float* input = samples.empty() ? nullptr : samples.data();
    size_t taken = 0;
    size_t given = 0;
    lock.lock();
    error = soxr.process(resampler.get(), input, samples.size(), &taken, result.data() + written,
                         std::min(kBlock, result.size() - written), &given);
    lock.unlock();
    samples = samples.subspan(taken);
    written += given;
    if (!input && given == 0) break;
  }
  if (error) fail("cannot resample from {} to {} samples a second: {}", from_rate, to_rate, error);
  result.resize(written);
  return result;
}

Audio Audio::from_tensor(const Tensor& samples, int64_t sampling_rate) {
  constexpr std::array kPcmTypes{DType::uint8, DType::int8, DType::int16, DType::int32};
  if (!is_floating_point(samples.dtype()) && std::ranges::count(kPcmTypes, samples.dtype()) == 0)
    fail_type("samples must be floats from -1 to 1, or PCM in uint8, int8, int16 or int32, not {}",
              samples.dtype());
  return {as_one_channel(as_fractions(samples.detach())).to_vector<float>(), sampling_rate};
}

}  // namespace taper::text
