// /v1/audio/transcriptions and /v1/audio/translations.
#include "base/cancel.h"
#include "base/text.h"
#include "text/server/parameters.h"
#include "text/server/result_formats.h"
#include "text/server/routes.h"

namespace taper::text::server {
namespace {

std::string read_response_format(FormParameters& form) {
  const std::string_view name = form.take("response_format").value_or("json");
  for (const char* known : {"json", "verbose_json", "text", "srt", "vtt"}) {
    if (name == known) return known;
  }
  throw ApiError(400, "'response_format' must be json, verbose_json, text, srt or vtt, not " + excerpt(name),
                 "", "response_format");
}

bool read_stream_flag(FormParameters& form) {
  const std::string value = to_lower_case(form.take("stream").value_or("false"));
  if (value != "true" && value != "false")
    throw ApiError(400, "'stream' must be true or false", "", "stream");
  return value == "true";
}

double read_temperature(FormParameters& form) {
  const std::optional<double> value = parse_decimal<double>(form.take("temperature").value_or("0"));
  if (value && *value >= 0 && *value <= 1) return *value;
  throw ApiError(400, "'temperature' must be a number from 0 to 1", "", "temperature");
}

void refuse_other_speech_parameters(FormParameters& form) {
  for (const char* name : {"timestamp_granularities[]", "timestamp_granularities"}) {
    for (const std::string_view granularity : form.take_all(name)) {
      if (granularity != "segment")
        refuse_unsupported("timestamp_granularities", "Leave it out, or set it to segment");
    }
  }
  form.take("user");
  form.refuse_the_rest();
}

// The whole text comes as one delta.
void send_transcript_events(Connection& connection, const Transcript& transcript) {
  connection.send_event(
      JsonObject().add("type", "transcript.text.delta").add("delta", transcript.text).text());
  connection.send_event(JsonObject().add("type", "transcript.text.done").add("text", transcript.text).text());
  connection.send_event("[DONE]");
  connection.finish_events();
}

void answer_speech(Service& service, Connection& connection, bool translates) {
  const HttpRequest& request = connection.request();
  FormParameters form(request.header("content-type"), request.body);
  const ServedModel& served = service.models.choose(form.take("model"), {Task::speech_to_text, Task::ctc});
  const std::optional<std::string_view> file = form.take("file");
  if (!file) JsonParameters::refuse_missing("file");
  const std::string style = read_response_format(form);
  const bool streams = read_stream_flag(form);
  if (streams && style != "json" && style != "text")
    refuse_unsupported("stream", "It needs the response_format json or text");
  TranscribeOptions options;
  if (translates) options.task = "translate";
  options.temperature = read_temperature(form);
  options.language = form.take("language").value_or("");
  options.prompt = form.take("prompt").value_or("");
  options.timestamps = style != "json" && style != "text";
  refuse_other_speech_parameters(form);

  Transcript transcript;
  {
    const std::lock_guard place(service.transcriptions);
    const Audio audio = blaming("file", [&] {
      return Audio::from_bytes(*file, static_cast<double>(service.options.max_audio_seconds));
    });
    transcript = blaming("", [&] { return served.model.transcribe(audio, options); });
  }
  if (streams) return send_transcript_events(connection, transcript);
  if (style == "text") return connection.respond(200, "text/plain; charset=utf-8", transcript.text + "\n");
  if (style == "srt") return connection.respond(200, "text/plain; charset=utf-8", to_srt(transcript));
  if (style == "vtt") return connection.respond(200, "text/vtt; charset=utf-8", to_vtt(transcript));
  JsonObject answer = style == "json"
                          ? JsonObject().add("text", transcript.text)
                          : transcript_json(transcript).add("task", translates ? "translate" : "transcribe");
  answer.add("usage", JsonObject().add("type", "duration").add("seconds", transcript.duration));
  connection.respond(200, kJsonType, answer.text());
}

}  // namespace

void Turnstile::lock() {
  std::unique_lock lock(mutex_);
  while (!has_place_.wait_for(lock, std::chrono::milliseconds(20), [&] { return free_places_ > 0; }))
    stop_if_cancelled();
  --free_places_;
}

void Turnstile::unlock() {
  const std::lock_guard lock(mutex_);
  ++free_places_;
  has_place_.notify_one();
}

void answer_transcription(Service& service, Connection& connection) {
  answer_speech(service, connection, /*translates=*/false);
}

void answer_translation(Service& service, Connection& connection) {
  answer_speech(service, connection, /*translates=*/true);
}

}  // namespace taper::text::server
