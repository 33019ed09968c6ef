// Checking samples, and changing their rate.
#pragma once

#include <taper/text/speech.h>

#include <span>
#include <vector>

namespace taper::text {

// Throws unless a sound can have this many samples a second.
void check_sampling_rate(int64_t rate);

// Throws if a sample is not finite, or so large that its power would not be.
void check_samples(std::span<const float> samples);

// Throws if that many samples would take more memory than one allocation may.
void check_sample_count(double count);

// Returns the samples at another rate, through soxr at its high quality.
std::vector<float> resample(std::span<const float> samples, int64_t from_rate, int64_t to_rate);

}  // namespace taper::text
