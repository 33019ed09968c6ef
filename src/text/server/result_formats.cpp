#include "text/server/result_formats.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>

#include "base/check.h"
#include "base/text.h"

namespace taper::text::server {

using namespace detail;

namespace {

std::string cue_time(double seconds, const char* decimal_mark) {
  const int64_t ms = std::llround(seconds * 1000);
  return format("{:0>2}:{:0>2}:{:0>2}{}{:0>3}", ms / 3'600'000, ms / 60'000 % 60, ms / 1000 % 60,
                decimal_mark, ms % 1000);
}

// An empty line would end the cue, so its text is put on one line.
std::string cue(const Segment& segment, std::string text, const char* decimal_mark) {
  std::ranges::replace_if(text, [](char c) { return c == '\n' || c == '\r'; }, ' ');
  return format("{} --> {}\n{}\n\n", cue_time(segment.start, decimal_mark),
                cue_time(segment.end, decimal_mark), join(split_text(text, ' '), " "));
}

}  // namespace

std::string json_float(float value) {
  if (!std::isfinite(value)) return json_real(value);
  std::array<char, 24> digits{};
  std::string text(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
  // A reader must not take it for an integer.
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

std::string json_floats(std::span<const float> values) { return json_array(values, json_float); }

std::vector<size_t> best_first(std::span<const float> scores, int64_t count) {
  std::vector<size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t i) { return std::isnan(scores[i]) ? -INFINITY : scores[i]; });
  order.resize(std::min(std::ssize(order), count));
  return order;
}

JsonObject transcript_json(const Transcript& transcript) {
  std::vector<std::string> segments;
  for (const Segment& segment : transcript.segments) {
    JsonObject entry;
    entry.add("id", segments.size()).add("start", segment.start).add("end", segment.end);
    segments.push_back(entry.add("text", segment.text).text());
  }
  return JsonObject()
      .add("text", transcript.text)
      .add("language", transcript.language)
      .add("duration", transcript.duration)
      .encoded("segments", json_list(segments));
}

std::string to_srt(const Transcript& transcript) {
  std::string text;
  for (size_t number = 1; const Segment& segment : transcript.segments) {
    text += format("{}\n{}", number, cue(segment, replace_all(segment.text, "-->", "->"), ","));
    ++number;
  }
  return text;
}

std::string to_vtt(const Transcript& transcript) {
  std::string text = "WEBVTT\n\n";
  for (const Segment& segment : transcript.segments) {
    const std::string escaped = replace_all(replace_all(segment.text, "&", "&amp;"), "<", "&lt;");
    text += cue(segment, replace_all(escaped, ">", "&gt;"), ".");
  }
  return text;
}

}  // namespace taper::text::server
