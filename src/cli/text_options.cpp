#include "cli/text_options.h"

#include "cli/text_library.h"

namespace taper::cli {
namespace {

// Every type of option costs compile time, so optional values are set through these few types.
template <class Parsed, class Value>
CLI::Option* add_optional(CLI::App& sub, const char* name, std::optional<Value>& target, const char* help) {
  return sub.add_option_function<Parsed>(name, [&target](const Parsed& value) { target = value; }, help);
}

CLI::Option* add_count(CLI::App& sub, const char* name, int64_t& target, const char* help) {
  return sub.add_option(name, target, help)->check(CLI::Range(1, INT32_MAX).description(""));
}

CLI::Option* add_size(CLI::App& sub, const char* name, int64_t& target, const char* help) {
  return sub.add_option(name, target, help)
      ->check(CLI::PositiveNumber.description(""))
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->type_name("SIZE");
}

void add_max_length(CLI::App& sub, TextOptions& text) {
  add_count(sub, "--max-length", text.model.max_length,
            "The most tokens in an input or a conversation (default: the model's)");
}

// The texts are arguments, or else come from files.
void add_texts(CLI::App& sub, Options& options, TextOptions& text, const char* name, const char* help,
               const char* file_help) {
  CLI::Option* arguments = sub.add_option(name, text.texts, help);
  sub.add_option("-f,--file", options.inputs, file_help)
      ->type_name("FILE")
      ->allow_extra_args(false)
      ->excludes(arguments);
  add_max_length(sub, text);
}

void add_lines(CLI::App& sub, Options& options, TextOptions& text, const char* name) {
  add_texts(sub, options, text, name, "Without any, each line of standard input is one",
            "A file with a text on each line");
}

void add_generation_options(CLI::App& sub, text::GenerateOptions& generate) {
  add_optional<int64_t>(sub, "-n,--max-new-tokens", generate.max_new_tokens, "The most new tokens");
  CLI::Option* sample =
      sub.add_flag_callback("--do-sample", [&] { generate.do_sample = true; }, "Draw each token at random");
  CLI::Option* greedy =
      sub.add_flag_callback("--greedy", [&] { generate.do_sample = false; }, "Take the likeliest token");
  for (CLI::Option* drawing :
       {sample, add_optional<double>(sub, "--temperature", generate.temperature, "Divides the logits"),
        add_optional<int64_t>(sub, "--top-k", generate.top_k, "Draw among that many likeliest tokens"),
        add_optional<double>(sub, "--top-p", generate.top_p, "Draw among the likeliest that add up to this"),
        add_optional<double>(sub, "--min-p", generate.min_p,
                             "Draw among those with this share of the likeliest")})
    greedy->excludes(drawing);
  add_optional<int64_t>(sub, "--seed", generate.seed, "Makes the draws repeatable");
  add_optional<double>(sub, "--repetition-penalty", generate.repetition_penalty,
                       "Above 1, discourages repeats");
  add_optional<int64_t>(sub, "--num-beams", generate.num_beams, "The width of a beam search");
  add_optional<std::vector<std::string>>(sub, "--stop", generate.stop_strings, "End before this string")
      ->allow_extra_args(false);
  add_optional<int64_t>(sub, "--prompt-lookup", generate.prompt_lookup_num_tokens,
                        "Guess that many tokens ahead from the prompt. It changes only the speed");
  sub.add_flag("--slide-context", generate.slide_context, "Let a full context forget its older half");
}

void declare_generate(CLI::App& sub, Options& options, TextOptions& text) {
  add_texts(sub, options, text, "PROMPT,-p,--prompt", "Without any, all of standard input is one",
            "A file that is one prompt");
  add_generation_options(sub, text.generate);
}

void declare_chat(CLI::App& sub, Options& /*options*/, TextOptions& text) {
  sub.add_option("MESSAGE", text.texts, "Without any, each line of standard input is one");
  add_optional<std::string>(sub, "--system", text.system, "The system prompt");
  add_max_length(sub, text);
  add_generation_options(sub, text.generate);
}

void declare_embed(CLI::App& sub, Options& options, TextOptions& text) {
  add_lines(sub, options, text, "TEXT");
  add_optional<std::string>(sub, "--prompt-name", text.embed.prompt_name,
                            "One of the model's prompts, such as query");
  sub.add_option("-o,--output", options.output, "Write the vectors to .npy, .npz, .safetensors or .pt")
      ->type_name("FILE");
}

void declare_rerank(CLI::App& sub, Options& options, TextOptions& text) {
  sub.add_option("QUERY", text.query)->required();
  add_lines(sub, options, text, "PASSAGE");
  add_count(sub, "--top", text.top, "Print only that many best passages");
}

void declare_classify(CLI::App& sub, Options& options, TextOptions& text) {
  add_lines(sub, options, text, "TEXT");
  sub.add_option("--top", text.classify.top_k, "How many labels each text gets. 0 means all")
      ->capture_default_str();
  sub.add_option("--aggregation", text.classify.aggregation_strategy,
                 "For a model of tokens: none labels each token, and simple each entity")
      ->capture_default_str();
}

void declare_transcribe(CLI::App& sub, Options& options, TextOptions& text) {
  text::TranscribeOptions& transcribe = text.transcribe;
  sub.add_option("SOUND", options.inputs, "WAV, FLAC or Ogg files, or - for standard input")->required();
  sub.add_option("--language", transcribe.language, "Its code, such as en (default: detected)");
  sub.add_flag_callback("--translate", [&] { transcribe.task = "translate"; }, "Translate to English");
  sub.add_flag("--timestamps", transcribe.timestamps, "Give the times of each segment");
  sub.add_option("--prompt", transcribe.prompt, "Text that came before, which steers spelling and style");
  add_optional<int64_t>(sub, "--num-beams", transcribe.num_beams, "The width of a beam search");
  sub.add_option("--format", text.format, "(default: by the output's extension, or text)")
      ->check(CLI::IsMember({"text", "json", "srt", "vtt"}));
  sub.add_option("-o,--output", options.output, "Write to this file")->type_name("FILE");
}

void declare_serve(CLI::App& sub, Options& /*options*/, TextOptions& text) {
  text::server::ServerOptions& server = text.server;
  sub.add_option("--name", text.names, "A model's name in requests, once for each (default: its file's)")
      ->allow_extra_args(false);
  sub.add_option("--host", server.host, "The address. Any but the loopback needs a key")
      ->capture_default_str();
  sub.add_option("--port", server.port, "0 takes a free one")
      ->check(CLI::Range(0, 65535))
      ->capture_default_str();
  CLI::Option* key = add_optional<std::string>(sub, "--api-key", server.api_key,
                                               "The key that clients must send (default: TAPER_API_KEY)");
  sub.add_option("--api-key-file", text.key_file, "A file with the key, which other users then cannot see")
      ->type_name("FILE")
      ->excludes(key);
  add_size(sub, "--max-json", server.max_json_bytes, "The largest JSON body (default: 8MiB)");
  add_size(sub, "--max-audio", server.max_audio_bytes, "The largest form with sound (default: 64MiB)");
  add_count(sub, "--max-audio-seconds", server.max_audio_seconds, "The longest sound")->capture_default_str();
  add_count(sub, "--max-inputs", server.max_inputs, "The most texts in a request")->capture_default_str();
  add_count(sub, "--max-queue", server.max_queue, "The most requests in progress")->capture_default_str();
  add_count(sub, "--max-connections", server.max_connections, "The most open connections")
      ->capture_default_str();
  sub.add_option("--timeout", server.timeout_seconds, "Seconds to wait for a slow client")
      ->check(CLI::Range(0.1, 86400.0))
      ->capture_default_str();
  add_max_length(sub, text);
  add_count(sub, "--max-batch", text.model.max_batch, "The most conversations in a step")
      ->capture_default_str();
  add_size(sub, "--max-cache", text.model.max_cache_bytes,
           "The most memory for a model's keys and values (default: a quarter of the machine's)");
  sub.add_flag_callback(
      "--no-shared-prefixes", [&] { text.model.share_prefixes = false; },
      "Keep no prompt's keys and values for later requests");
}

template <int (&kRun)(const Options&, const TextOptions&)>
int run_if_built(const Options& options, const TextOptions& text) {
  return with_text_library([&] { return kRun(options, text); });
}

}  // namespace

std::span<const TextCommand> text_commands() {
  static constexpr TextCommand kCommands[] = {
    {"chat", "Talk with a language model", declare_chat, run_if_built<chat>},
    {"generate", "Continue a text", declare_generate, run_if_built<generate>},
    {"embed", "Turn texts into vectors", declare_embed, run_if_built<embed>},
    {"rerank", "Order passages by how well they answer a query", declare_rerank, run_if_built<rerank>},
    {"classify", "Label texts, or their words", declare_classify, run_if_built<classify>},
    {"transcribe", "Turn speech into text", declare_transcribe, run_if_built<transcribe>},
    {"serve", "Serve models over HTTP, with OpenAI's API", declare_serve, run_if_built<serve>, true},
  };
  return kCommands;
}

}  // namespace taper::cli
