// The methods of a model that generate text.
#include "runtime/session.h"
#include "text/chat/chat.h"
#include "text/generation/prompts.h"
#include "text/generation/scheduler.h"
#include "text/model_parts.h"

namespace taper::text {
namespace {

int64_t vocabulary_of(const Program& program) {
  const Values& outputs = program.session_().model().graph.outputs;
  const bool has_logits = !outputs.empty() && outputs[0].is<Tensor>() && outputs[0].get<Tensor>().dim() > 1;
  check(has_logits, "{}: the program's first result must be logits", program.session_().path());
  return outputs[0].get<Tensor>().size(-1);
}

ModelTraits traits_of(const ModelParts& parts) {
  const Manifest& manifest = parts.manifest;
  ModelTraits traits{.vocabulary = vocabulary_of(parts.program),
                     .max_length = parts.max_length,
                     .config = GenerationConfig(manifest.find("generation")),
                     .tokenizer = parts.tokenizer};
  if (manifest.task != Task::text_generation) {
    const std::optional<Json> own = manifest.find("max_source_length");
    traits.max_source_length = own ? own->integer() : manifest.max_length;
    if (parts.options.max_length > 0)
      traits.max_source_length = std::min(*traits.max_source_length, parts.options.max_length);
  }
  if (const std::optional<Json> tokenizer = manifest.find("tokenizer")) {
    const std::optional<Json> cleans_up = tokenizer->find("clean_up_tokenization_spaces");
    traits.clean_up_tokenization_spaces = cleans_up && cleans_up->boolean();
  }
  return traits;
}

void check_generates(const Model& model) {
  model.parts_().check_task("generate", {Task::text_generation, Task::text2text_generation});
}

Stream submit_to(const Model& model, Request request) {
  return scheduler_of(model.parts_())->submit(std::move(request));
}

}  // namespace

std::shared_ptr<Scheduler> scheduler_of(ModelParts& parts) {
  parts.check_task("generate", {Task::text_generation, Task::text2text_generation, Task::speech_to_text});
  const auto make = [&] {
    ModelTraits traits = traits_of(parts);
    const auto threads = [program = parts.program] { return program.session_().threads.load(); };
    return std::make_shared<Scheduler>(make_decoder(parts.program, parts.manifest), std::move(traits),
                                       parts.options, threads);
  };
  return parts.scheduler.get(make, [](const Scheduler& scheduler) { return scheduler.is_current(); });
}

Request request_for_tokens(const Model& model, std::vector<Token> prompt, const GenerateOptions& options) {
  check_generates(model);
  if (model.task() == Task::text2text_generation)
    return {.source_tokens = std::move(prompt), .options = options};
  return {.prompt = std::move(prompt), .options = options, .continues_text = true};
}

Request request_for_text(const Model& model, const std::string& prompt, const GenerateOptions& options) {
  check_generates(model);
  return request_for_tokens(model, model.tokenizer().encode(prompt), options);
}

Request request_for_chat(const Model& model, const std::vector<Message>& messages,
                         const GenerateOptions& options, const ChatOptions& chat_options) {
  check_generates(model);
  Request request = request_for_tokens(model, chat_tokens(model, messages, chat_options), options);
  request.continues_text = request.continues_text && chat_options.continue_final_message;
  return request;
}

std::vector<Completion> Model::complete(const std::vector<std::string>& prompts,
                                        const GenerateOptions& options) const {
  std::vector<Request> requests;
  for (const std::string& prompt : prompts) requests.push_back(request_for_text(*this, prompt, options));
  return scheduler_of(parts_())->run(std::move(requests));
}

std::vector<Completion> Model::complete_tokens(const std::vector<std::vector<Token>>& prompts,
                                               const GenerateOptions& options) const {
  std::vector<Request> requests;
  for (const std::vector<Token>& prompt : prompts)
    requests.push_back(request_for_tokens(*this, prompt, options));
  return scheduler_of(parts_())->run(std::move(requests));
}

std::vector<std::string> Model::generate(const std::vector<std::string>& prompts,
                                         const GenerateOptions& options) const {
  std::vector<std::string> texts;
  for (Completion& completion : complete(prompts, options)) texts.push_back(std::move(completion.text));
  return texts;
}

std::string Model::chat(const std::vector<Message>& messages, const GenerateOptions& options,
                        const ChatOptions& chat_options) const {
  return stream(messages, options, chat_options).result().text;
}

Stream Model::stream(const std::string& prompt, const GenerateOptions& options) const {
  return submit_to(*this, request_for_text(*this, prompt, options));
}

Stream Model::stream(const std::vector<Message>& messages, const GenerateOptions& options,
                     const ChatOptions& chat_options) const {
  return submit_to(*this, request_for_chat(*this, messages, options, chat_options));
}

Stream Model::stream_tokens(std::vector<Token> prompt, const GenerateOptions& options) const {
  return submit_to(*this, request_for_tokens(*this, std::move(prompt), options));
}

GenerationStatistics Model::generation_statistics() const {
  const bool generates = task() == Task::text_generation || task() == Task::text2text_generation ||
                         task() == Task::speech_to_text;
  return generates ? scheduler_of(parts_())->statistics() : GenerationStatistics();
}

}  // namespace taper::text
