// `taper transcribe`.
#include <cmath>

#include "base/file.h"
#include "cli/report.h"
#include "cli/text/input.h"
#include "text/server/result_formats.h"

namespace taper::cli {
namespace {

using namespace detail;

// Without --format or --json, the output file's extension decides.
std::string transcript_format(const Options& options, const TextOptions& text_options) {
  const std::string& asked = text_options.format;
  check(!options.json || asked.empty() || asked == "json", "--json contradicts --format {}", asked);
  if (!asked.empty()) return asked;
  if (options.json) return "json";
  const std::string extension = extension_of(options.output);
  return extension == ".json" || extension == ".srt" || extension == ".vtt" ? extension.substr(1) : "text";
}

text::Audio read_sound(const std::string& path) {
  if (path != "-") return text::Audio::from_file(path);
  const std::string bytes = InputStream(path).bytes();
  return with_error_context("standard input", [&] { return text::Audio::from_bytes(bytes, INFINITY); });
}

}  // namespace

int transcribe(const Options& options, const TextOptions& text_options) {
  const std::string style = transcript_format(options, text_options);
  const bool is_subtitles = style == "srt" || style == "vtt";
  check(!is_subtitles || options.inputs.size() == 1, "subtitles are for one file of sound, not {}",
        options.inputs.size());
  const text::Model model =
      open_text_model(options, text_options, "transcribe", {text::Task::speech_to_text, text::Task::ctc});
  text::TranscribeOptions transcribe_options = text_options.transcribe;
  transcribe_options.timestamps |= is_subtitles;
  // A path that cannot be written is refused before the work, and not after it.
  std::optional<AtomicFile> file;
  if (!options.output.empty()) with_error_context(options.output, [&] { file.emplace(options.output); });
  for (const std::string& path : options.inputs) {
    const text::Transcript transcript = model.transcribe(read_sound(path), transcribe_options);
    std::string result = transcript.text + "\n";
    if (style == "json") result = printable_json(text::server::transcript_json(transcript).text()) + "\n";
    if (style == "srt") result = text::server::to_srt(transcript);
    if (style == "vtt") result = text::server::to_vtt(transcript);
    if (style == "text" && transcribe_options.timestamps) {
      result.clear();
      for (const auto& [start, end, words] : transcript.segments)
        result += format("[{} - {}] {}\n", show_fixed(start, 2), show_fixed(end, 2), words);
    }
    if (file) {
      with_error_context(options.output, [&] { file->write(result); });
    } else {
      print_piece(result);
    }
  }
  if (file) with_error_context(options.output, [&] { file->commit(); });
  return 0;
}

}  // namespace taper::cli
