// The forms of results that both the server and the commands write.
#pragma once

#include <taper/text/speech.h>

#include <span>

#include "formats/containers/json_writer.h"

namespace taper::text::server {

// The shortest JSON that reads back as the same float32, and a list of those.
std::string json_float(float value);
std::string json_floats(std::span<const float> values);

// Returns the indices of the `count` highest scores, the highest first. Equal scores keep their order.
std::vector<size_t> best_first(std::span<const float> scores, int64_t count);

// It has the members text, language, duration and segments.
detail::JsonObject transcript_json(const Transcript& transcript);
// Subtitles, as SubRip and as WebVTT.
std::string to_srt(const Transcript& transcript);
std::string to_vtt(const Transcript& transcript);

}  // namespace taper::text::server
