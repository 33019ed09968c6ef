// Generating, chatting and streams in the C API.
#include "text/capi/handles.h"

using namespace taper;
using namespace taper::detail;
using namespace taper::detail::capi;

struct taper_stream {
  text::Stream stream;
  std::optional<std::string> piece = {};  // The latest one, which the caller may still read.
};

namespace {

struct OwnedCompletion : taper_completion {
  explicit OwnedCompletion(text::Completion result) : taper_completion{}, owned(std::move(result)) {
    static_assert(static_cast<int>(text::FinishReason::length) == TAPER_FINISH_LENGTH &&
                  static_cast<int>(text::FinishReason::cancelled) == TAPER_FINISH_CANCELLED);
    text = owned.text.c_str();
    text_size = owned.text.size();
    tokens = owned.tokens.data();
    token_count = owned.tokens.size();
    prompt_tokens = owned.prompt_tokens;
    finish_reason = static_cast<int32_t>(owned.finish_reason);
  }

  text::Completion owned;
};

text::GenerateOptions to_generate_options(const taper_generate_options& options) {
  check_flags(options.flags, TAPER_GENERATE_SAMPLE | TAPER_GENERATE_GREEDY | TAPER_GENERATE_SEEDED |
                                 TAPER_GENERATE_SLIDE_CONTEXT);
  const auto has = [&](uint64_t flag) { return (options.flags & flag) != 0; };
  check(!has(TAPER_GENERATE_SAMPLE) || !has(TAPER_GENERATE_GREEDY),
        "the flags ask both to draw tokens and not to");
  text::GenerateOptions result;
  if (has(TAPER_GENERATE_SAMPLE | TAPER_GENERATE_GREEDY)) result.do_sample = has(TAPER_GENERATE_SAMPLE);
  if (has(TAPER_GENERATE_SEEDED) || options.seed != 0) result.seed = options.seed;
  result.slide_context = has(TAPER_GENERATE_SLIDE_CONTEXT);
  result.max_new_tokens = unless_zero(options.max_new_tokens);
  result.temperature = unless_zero(options.temperature);
  result.top_k = options.top_k == -1 ? 0 : unless_zero(options.top_k);
  result.top_p = unless_zero(options.top_p);
  result.min_p = unless_zero(options.min_p);
  result.repetition_penalty = unless_zero(options.repetition_penalty);
  result.num_beams = unless_zero(options.num_beams);
  result.prompt_lookup_num_tokens = unless_zero(options.prompt_lookup_num_tokens);
  if (options.stop_string_count > 0)
    result.stop_strings = to_strings(options.stop_strings, options.stop_string_count, "stop_strings");
  return result;
}

text::GenerateOptions options_for_prompts(const taper_generate_options* given_options) {
  const auto options = read_options(given_options, "taper_generate_options");
  check(!options.template_variables, "template_variables are only for a chat");
  return to_generate_options(options);
}

text::Stream start_chat(const taper_text_model* model, const taper_message* messages, size_t count,
                        const taper_generate_options* given_options) {
  const auto options = read_options(given_options, "taper_generate_options");
  std::vector<text::Message> conversation;
  for (const auto& [role, content, extra] : given(messages, count, "messages"))
    conversation.push_back({given(role, "role"), given(content, "content"), or_empty(extra)});
  return model_of(model).stream(conversation, to_generate_options(options),
                                {.variables = or_empty(options.template_variables)});
}

}  // namespace

void taper_completion_free(taper_completion* completion) { delete static_cast<OwnedCompletion*>(completion); }

taper_status taper_generate(const taper_text_model* model, const char* const* prompts, size_t count,
                            const taper_generate_options* options, taper_completion** completions) {
  return guarded([&] {
    const std::span slots = cleared(completions, count, "completions");
    std::vector<std::unique_ptr<OwnedCompletion>> owned;
    for (text::Completion& completion :
         model_of(model).complete(to_strings(prompts, count, "prompts"), options_for_prompts(options)))
      owned.push_back(std::make_unique<OwnedCompletion>(std::move(completion)));
    for (size_t i = 0; i < count; ++i) slots[i] = owned[i].release();
  });
}

taper_status taper_chat(const taper_text_model* model, const taper_message* messages, size_t count,
                        const taper_generate_options* options, taper_completion** completion) {
  return guarded([&] {
    taper_completion*& result = cleared(completion, "completion");
    result = new OwnedCompletion(start_chat(model, messages, count, options).result());
  });
}

taper_status taper_stream_prompt(const taper_text_model* model, const char* prompt,
                                 const taper_generate_options* options, taper_stream** stream) {
  return guarded([&] {
    taper_stream*& result = cleared(stream, "stream");
    result = new taper_stream{model_of(model).stream(given(prompt, "prompt"), options_for_prompts(options))};
  });
}

taper_status taper_stream_chat(const taper_text_model* model, const taper_message* messages, size_t count,
                               const taper_generate_options* options, taper_stream** stream) {
  return guarded([&] {
    taper_stream*& result = cleared(stream, "stream");
    result = new taper_stream{start_chat(model, messages, count, options)};
  });
}

taper_status taper_stream_next(taper_stream* stream, const char** piece, size_t* size) {
  return guarded([&] {
    const char*& result = cleared(piece, "piece");
    if (size) *size = 0;
    std::optional<std::string>& latest = given(stream, "stream")->piece;
    latest = stream->stream.next();
    if (latest) result = latest->c_str();
    if (latest && size) *size = latest->size();
  });
}

taper_status taper_stream_result(taper_stream* stream, taper_completion** completion) {
  return guarded([&] {
    taper_completion*& result = cleared(completion, "completion");
    result = new OwnedCompletion(given(stream, "stream")->stream.result());
  });
}

void taper_stream_cancel(taper_stream* stream) {
  if (stream) stream->stream.cancel();
}

void taper_stream_free(taper_stream* stream) { delete stream; }
