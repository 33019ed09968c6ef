// /v1/chat/completions and /v1/completions.
#include <algorithm>
#include <variant>

#include "base/cancel.h"
#include "base/text.h"
#include "formats/containers/json_writer.h"
#include "text/server/parameters.h"
#include "text/server/routes.h"

namespace taper::text::server {
namespace {

// The choices of all prompts of a request together. They wait in one line with those of other requests.
constexpr int64_t kMaxChoices = 128;

// What the two routes have in common.
struct GenerationRequest {
  const ServedModel* served = nullptr;
  GenerateOptions options;
  int64_t choices_per_prompt = 1;
  bool streams = false;
  bool streams_usage = false;
};

// One text that is being generated.
struct Choice {
  Stream stream;
  std::string echo = {};  // What the answer has before the new text.
};

std::vector<std::string> read_stop_strings(const Json& value) {
  constexpr size_t kMaxStrings = 32;
  constexpr size_t kMaxBytes = 1024;
  std::vector<std::string> strings;
  for (const Json& item : value.is_list() ? value.items() : std::vector{value}) {
    check(strings.size() < kMaxStrings, "'stop' may have at most {} strings", kMaxStrings);
    strings.push_back(text_of(item));
    check(!strings.back().empty() && strings.back().size() <= kMaxBytes,
          "a string in 'stop' must have from 1 to {} bytes", kMaxBytes);
  }
  return strings;
}

std::map<Token, double> read_logit_bias(const Json& value) {
  constexpr size_t kMaxTokens = 1024;
  std::map<Token, double> biases;
  for (const Json& member : value.members()) {
    const std::optional<Token> token = parse_decimal<Token>(member.name());
    check(token.has_value(), "the keys of 'logit_bias' must be token ids, not {}", excerpt(member.name()));
    check(std::abs(member.real()) <= 100, "the values of 'logit_bias' must be from -100 to 100");
    biases[*token] = member.real();
    check(biases.size() <= kMaxTokens, "'logit_bias' may have at most {} tokens", kMaxTokens);
  }
  return biases;
}

bool read_stream_options(const Json& value) {
  bool includes_usage = false;
  for (const Json& member : value.members()) {
    if (member.is_null() || member.name() == "include_obfuscation") continue;
    if (member.name() != "include_usage") refuse_unsupported(format("stream_options.{}", member.name()));
    includes_usage = member.boolean();
  }
  return includes_usage;
}

GenerateOptions read_generate_options(JsonParameters& parameters) {
  GenerateOptions options;
  options.max_new_tokens = parameters.integer("max_tokens", 1);
  options.temperature = parameters.number("temperature", 0, 2);
  options.top_p = parameters.number("top_p", 0, 1);
  options.min_p = parameters.number("min_p", 0, 1);
  // Other servers take -1 to mean all tokens.
  if (const auto top_k = parameters.integer("top_k", -1)) options.top_k = std::max<int64_t>(*top_k, 0);
  // OpenAI's API has no do_sample: asking for a way to draw tokens asks for drawing them.
  if (options.temperature || options.top_p || options.min_p || options.top_k) options.do_sample = true;
  options.seed = parameters.integer("seed", INT64_MIN);
  options.stop_strings = parameters.take("stop", read_stop_strings);
  options.presence_penalty = parameters.number("presence_penalty", -2, 2).value_or(0);
  options.frequency_penalty = parameters.number("frequency_penalty", -2, 2).value_or(0);
  options.repetition_penalty = parameters.number("repetition_penalty", 0, 100);
  if (auto biases = parameters.take("logit_bias", read_logit_bias)) options.logit_bias = std::move(*biases);
  options.min_new_tokens = parameters.integer("min_tokens", 0);
  options.num_beams = parameters.integer("num_beams", 1, 16);
  if (parameters.flag("ignore_eos")) options.eos_token_id.emplace();
  return options;
}

GenerationRequest read_generation_request(const Service& service, JsonParameters& parameters) {
  GenerationRequest request;
  request.served =
      &service.models.choose(parameters.text("model"), {Task::text_generation, Task::text2text_generation});
  request.options = read_generate_options(parameters);
  request.choices_per_prompt = parameters.integer("n", 1, kMaxChoices).value_or(1);
  request.streams = parameters.flag("stream");
  request.streams_usage = parameters.take("stream_options", read_stream_options).value_or(false);
  parameters.ignore({"user"});
  return request;
}

// Adds a prompt's choices to the running batch. With a seed, choice number i draws with that seed plus i.
void add_choices(const GenerationRequest& request, FunctionRef<Choice(const GenerateOptions&)> start,
                 std::vector<Choice>& choices) {
  GenerateOptions options = request.options;
  for (int64_t i = 0; i < request.choices_per_prompt; ++i) {
    stop_if_cancelled();
    choices.push_back(start(options));
    if (options.seed) ++*options.seed;
  }
}

// Waits for the choices and sends them, whole or as events.
class CompletionWriter {
 public:
  enum class Style : uint8_t { chat, text };

  CompletionWriter(Connection& connection, const GenerationRequest& request, Style style)
      : connection_(connection), request_(request), is_chat_(style == Style::chat) {
    const char* chat_object = request.streams ? "chat.completion.chunk" : "chat.completion";
    head_.add("id", new_response_id(is_chat_ ? "chatcmpl-" : "cmpl-"))
        .add("object", is_chat_ ? chat_object : "text_completion")
        .add("created", unix_seconds())
        .add("model", request.served->id);
  }

  void write(std::vector<Choice>& choices) {
    if (request_.streams) return write_events(choices);
    std::vector<std::string> encoded;
    for (size_t i = 0; i < choices.size(); ++i) {
      const Completion completion = finish(choices[i], i);
      encoded.push_back(choice_json(i, choices[i].echo + completion.text, true, completion.finish_reason));
    }
    connection_.respond(200, kJsonType, envelope(encoded).add("usage", usage()).text());
  }

 private:
  // All choices run in the batch together, and are sent one after another.
  void write_events(std::vector<Choice>& choices) {
    for (size_t i = 0; i < choices.size(); ++i) {
      if (is_chat_ || !choices[i].echo.empty()) send(choice_json(i, choices[i].echo, true));
      while (const std::optional<std::string> piece = choices[i].stream.next()) {
        stop_if_cancelled();
        send(choice_json(i, *piece, false));
      }
      send(choice_json(i, "", false, finish(choices[i], i).finish_reason));
    }
    if (request_.streams_usage) connection_.send_event(envelope({}).add("usage", usage()).text());
    connection_.send_event("[DONE]");
    connection_.finish_events();
  }

  void send(const std::string& choice) {
    JsonObject chunk = envelope({choice});
    if (request_.streams_usage) chunk.encoded("usage", json_null());
    connection_.send_event(chunk.text());
  }

  Completion finish(Choice& choice, size_t index) {
    Completion completion = choice.stream.result();
    completion_tokens_ += std::ssize(completion.tokens);
    // A prompt counts once, however many choices it has.
    if (static_cast<int64_t>(index) % request_.choices_per_prompt == 0) {
      prompt_tokens_ += completion.prompt_tokens;
      cached_tokens_ += completion.cached_tokens;
    }
    return completion;
  }

  std::string choice_json(size_t index, const std::string& text, bool is_start,
                          std::optional<FinishReason> reason = {}) const {
    JsonObject choice;
    choice.add("index", index);
    if (is_chat_) {
      JsonObject message;
      if (is_start) message.add("role", "assistant");
      if (is_start || !text.empty()) message.add("content", text);
      choice.add(request_.streams ? "delta" : "message", message);
    } else {
      choice.add("text", text);
    }
    choice.encoded("logprobs", json_null());
    return choice.encoded("finish_reason", reason ? json_string(to_string(*reason)) : json_null()).text();
  }

  JsonObject envelope(const std::vector<std::string>& choices) const {
    return JsonObject(head_).encoded("choices", json_list(choices));
  }

  JsonObject usage() const {
    return JsonObject()
        .add("prompt_tokens", prompt_tokens_)
        .add("completion_tokens", completion_tokens_)
        .add("total_tokens", prompt_tokens_ + completion_tokens_)
        .add("prompt_tokens_details", JsonObject().add("cached_tokens", cached_tokens_));
  }

  Connection& connection_;
  const GenerationRequest& request_;
  bool is_chat_;
  JsonObject head_;
  int64_t prompt_tokens_ = 0;
  int64_t cached_tokens_ = 0;
  int64_t completion_tokens_ = 0;
};

// A message's content is a string, or a list of parts. Those become lines.
std::string read_content(const Json& content) {
  if (!content.is_list()) return text_of(content);
  std::vector<std::string> lines;
  for (const Json& part : content.items()) {
    const std::string_view type = part["type"].string();
    check(type == "text", "a message may hold only text, not a part of the type {}", excerpt(type));
    lines.push_back(text_of(part["text"]));
  }
  return join(lines, "\n");
}

Message read_message(const Json& value) {
  check(value.is_object(), "each of 'messages' must be an object");
  Message message{.role = text_of(value["role"]), .content = ""};
  if (message.role == "developer") message.role = "system";
  check(message.role == "system" || message.role == "user" || message.role == "assistant" ||
            message.role == "tool",
        "a message's role must be system, developer, user, assistant or tool, not {}", excerpt(message.role));
  // Only the assistant's call of a tool may have no content.
  if (value.find("content") || !value.find("tool_calls")) message.content = read_content(value["content"]);
  JsonObject extra;
  bool has_extra = false;
  for (const Json& member : value.members()) {
    if (member.is_null() || member.name() == "role" || member.name() == "content") continue;
    extra.encoded(member.name(), encode_json(member));
    has_extra = true;
  }
  if (has_extra) message.extra = extra.text();
  return message;
}

std::vector<Message> read_messages(const Json& value) {
  std::vector<Message> messages;
  for (const Json& item : value.items()) messages.push_back(read_message(item));
  check(!messages.empty(), "'messages' must not be empty");
  return messages;
}

std::string read_template_variables(const Json& value) {
  check(value.is_object(), "'{}' must be an object", value.name());
  return encode_json(value);
}

using Prompt = std::variant<std::string, std::vector<Token>>;

Prompt read_prompt(const Json& value) {
  if (!value.is_list()) return text_of(value);
  std::vector<Token> tokens;
  for (const Json& item : value.items()) {
    check(item.integer() >= 0 && item.integer() <= INT32_MAX, "{} is not a token id", item.integer());
    tokens.push_back(static_cast<Token>(item.integer()));
  }
  return tokens;
}

// A prompt is a string or a list of token ids. A request has one prompt, or a list of them.
std::vector<Prompt> read_prompts(const Json& value, int64_t max_prompts) {
  if (!value.is_list()) return {read_prompt(value)};
  const std::vector<Json> items = value.items();
  check(!items.empty(), "'prompt' must not be an empty list");
  if (items[0].is_integer()) return {read_prompt(value)};
  check(std::ssize(items) <= max_prompts, "'prompt' may have at most {} prompts with this 'n', not {}",
        max_prompts, items.size());
  std::vector<Prompt> prompts;
  for (const Json& item : items) prompts.push_back(read_prompt(item));
  return prompts;
}

Choice start_completion(const Model& model, const Prompt& prompt, const GenerateOptions& options,
                        bool echoes) {
  if (const auto* text = std::get_if<std::string>(&prompt))
    return {model.stream(*text, options), echoes ? *text : ""};
  const auto& tokens = std::get<std::vector<Token>>(prompt);
  return {model.stream_tokens(tokens, options), echoes ? model.tokenizer().decode(tokens) : ""};
}

}  // namespace

void answer_chat(Service& service, Connection& connection) {
  JsonParameters parameters(connection.request().body);
  GenerationRequest request = read_generation_request(service, parameters);
  if (const auto limit = parameters.integer("max_completion_tokens", 1))
    request.options.max_new_tokens = std::min(*limit, request.options.max_new_tokens.value_or(*limit));
  const std::vector<Message> messages = parameters.require("messages", read_messages);
  ChatOptions chat;
  chat.variables = parameters.take("chat_template_kwargs", read_template_variables).value_or("");
  parameters.ignore({"metadata", "parallel_tool_calls", "prediction", "prompt_cache_key",
                     "prompt_cache_options", "prompt_cache_retention", "safety_identifier", "service_tier",
                     "store"});
  parameters.allow_only("logprobs", {"false"});
  parameters.allow_only("top_logprobs", {"0"});
  parameters.allow_only("modalities", {R"(["text"])"});
  parameters.allow_only("response_format", {R"({"type": "text"})"});
  parameters.allow_only("tools", {"[]"});
  parameters.allow_only("tool_choice", {R"("none")", R"("auto")"});
  parameters.refuse_the_rest();

  std::vector<Choice> choices;
  const auto start = [&](const GenerateOptions& options) {
    return Choice{request.served->model.stream(messages, options, chat)};
  };
  blaming("", [&] { add_choices(request, start, choices); });
  CompletionWriter(connection, request, CompletionWriter::Style::chat).write(choices);
}

void answer_completions(Service& service, Connection& connection) {
  constexpr int64_t kOpenAiMaxTokens = 16;
  JsonParameters parameters(connection.request().body);
  GenerationRequest request = read_generation_request(service, parameters);
  if (!request.options.max_new_tokens) request.options.max_new_tokens = kOpenAiMaxTokens;
  const std::vector<Prompt> prompts = parameters.require("prompt", [&](const Json& value) {
    return read_prompts(value, kMaxChoices / request.choices_per_prompt);
  });
  const bool echoes = parameters.flag("echo");
  parameters.allow_only("best_of", {json_integer(request.choices_per_prompt)});
  parameters.allow_only("suffix", {R"("")"});
  parameters.refuse_the_rest();

  std::vector<Choice> choices;
  for (const Prompt& prompt : prompts) {
    const auto start = [&](const GenerateOptions& options) {
      return start_completion(request.served->model, prompt, options, echoes);
    };
    blaming("", [&] { add_choices(request, start, choices); });
  }
  CompletionWriter(connection, request, CompletionWriter::Style::text).write(choices);
}

}  // namespace taper::text::server
