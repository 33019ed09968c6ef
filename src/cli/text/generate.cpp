// `taper generate` and `taper chat`.
#include <chrono>

#include "base/cancel.h"
#include "base/platform/console.h"
#include "cli/report.h"
#include "cli/text/input.h"

namespace taper::cli {
namespace {

using namespace detail;

text::Model open_generator(const Options& options, const TextOptions& text_options) {
  return open_text_model(options, text_options, "generate",
                         {text::Task::text_generation, text::Task::text2text_generation});
}

// Asking for a way to draw tokens asks for drawing them.
text::GenerateOptions generate_options_of(const TextOptions& text_options) {
  text::GenerateOptions options = text_options.generate;
  const bool draws = options.temperature || options.top_k || options.top_p || options.min_p;
  if (draws && !options.do_sample) options.do_sample = true;
  return options;
}

std::string completion_json(const text::Completion& completion) {
  return JsonObject()
      .add("text", completion.text)
      .add("finish_reason", to_string(completion.finish_reason))
      .add("prompt_tokens", completion.prompt_tokens)
      .add("completion_tokens", completion.tokens.size())
      .text();
}

// Waits for a stream's end. Unless the output is JSON, it prints the pieces as they come.
text::Completion follow(text::Stream& stream, bool as_json) {
  while (const std::optional<std::string> piece = stream.next()) {
    if (!as_json) print_piece(*piece);
    stop_if_cancelled();
  }
  return stream.result();
}

class Conversation {
 public:
  Conversation(const Options& options, const TextOptions& text_options)
      : model_(open_generator(options, text_options)),
        options_(generate_options_of(text_options)),
        as_json_(options.json) {
    if (text_options.system) opening_.push_back({"system", *text_options.system});
    forget();
    // A model that cannot chat is refused before anybody has typed.
    messages_.push_back({"user", "Hello"});
    model_.apply_chat_template(messages_);
    forget();
  }

  void forget() { messages_ = opening_; }

  // Prints the answer to a message. Returns false if Ctrl-C has asked to end the chat.
  bool answer(const std::string& message) {
    std::vector<text::Message> messages = messages_;
    messages.push_back({"user", message});
    text::Stream stream = model_.stream(messages, options_);
    const text::Completion completion = follow_until_interrupted(stream);
    if (as_json_) print_json(completion_json(completion));
    print_piece(as_json_ ? "" : "\n");
    if (!as_json_ && completion.finish_reason == text::FinishReason::length && !options_.max_new_tokens)
      print_line(stderr, "The answer ends early, at the model's limit of tokens.");
    messages.push_back({"assistant", completion.text});
    messages_ = std::move(messages);
    if (completion.finish_reason != text::FinishReason::cancelled) return true;
    // With piped input, one answer follows another, and Ctrl-C must still be able to end them all.
    const auto now = std::chrono::steady_clock::now();
    const auto before = std::exchange(last_interrupt_, now);
    return platform::is_stdin_terminal() || !before || now - *before > std::chrono::seconds(1);
  }

 private:
  text::Completion follow_until_interrupted(text::Stream& stream) const {
    try {
      const platform::StopSignals interrupts(platform::StopSignals::Which::interrupt);
      const CancelGuard guard([&] { return interrupts.count() > 0; });
      return follow(stream, as_json_);
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::cancelled) throw;
    }
    stream.cancel();
    return follow(stream, as_json_);
  }

  text::Model model_;
  text::GenerateOptions options_;
  bool as_json_;
  std::vector<text::Message> opening_;
  std::vector<text::Message> messages_;
  std::optional<std::chrono::steady_clock::time_point> last_interrupt_;
};

}  // namespace

int generate(const Options& options, const TextOptions& text_options) {
  const text::Model model = open_generator(options, text_options);
  std::vector<std::string> prompts = text_options.texts;
  for (const std::string& path : text_sources(options, text_options))
    prompts.push_back(join(InputStream(path).lines(), "\n"));
  const text::GenerateOptions generate_options = generate_options_of(text_options);
  std::vector<text::Stream> streams;
  for (const std::string& prompt : prompts) streams.push_back(model.stream(prompt, generate_options));
  for (text::Stream& stream : streams) {
    const text::Completion completion = follow(stream, options.json);
    if (options.json) print_json(completion_json(completion));
    print_piece(options.json ? "" : "\n");
  }
  return 0;
}

int chat(const Options& options, const TextOptions& text_options) {
  constexpr int kInterrupted = 130;  // What a shell reports for a command that Ctrl-C has ended.
  Conversation conversation(options, text_options);
  for (const std::string& message : text_options.texts) {
    if (!conversation.answer(message)) return kInterrupted;
  }
  if (!text_options.texts.empty()) return 0;

  const bool is_interactive = platform::is_stdin_terminal();
  if (is_interactive)
    print_line(stderr, "Ctrl-C stops an answer, /clear starts anew, and /exit or Ctrl-D ends.");
  InputStream input("-");
  while (true) {
    if (is_interactive) std::fputs("\n> ", stderr);
    const std::optional<std::string> line = input.next_line();
    if (!line && is_interactive) std::fputs("\n", stderr);
    if (!line || *line == "/exit") return 0;
    if (*line == "/clear") conversation.forget();
    if (*line == "/clear" || line->find_first_not_of(" \t") == std::string::npos) continue;
    try {
      if (!conversation.answer(*line)) return kInterrupted;
    } catch (const text::RequestError& error) {
      if (!error.is_context_full()) throw;
      if (!is_interactive) fail("{}. Run with --slide-context", error.what());
      print_line(stderr, format("{}\nType /clear to start anew, or run with --slide-context.", error.what()));
    }
  }
}

}  // namespace taper::cli
