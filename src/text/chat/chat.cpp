// Applies a model's own chat template.
#include "text/chat/chat.h"

#include "runtime/session.h"
#include "text/model_parts.h"

namespace taper::text {
namespace {

SpecialTokenNames special_token_names(const Manifest& manifest) {
  SpecialTokenNames names;
  const std::optional<Json> tokenizer = manifest.find("tokenizer");
  if (const std::optional<Json> tokens = tokenizer ? tokenizer->find("special_tokens") : std::nullopt)
    for (const Json& token : tokens->members())
      if (token.is_string()) names.emplace_back(token.name(), token.string());
  return names;
}

std::shared_ptr<const ChatTemplate> chat_template_of(const Model& model) {
  return model.parts_().chat_template.get([&] {
    return with_error_context(model.program().session_().path(), [&] {
      const auto& files = model.program().extra_files();
      const auto file = files.find(kChatTemplateFile);
      check(file != files.end(),
            "the model has no chat template. Use generate with a prompt, or export a model that was tuned to "
            "chat");
      return std::make_shared<const ChatTemplate>(file->second, special_token_names(model.parts_().manifest));
    });
  });
}

}  // namespace

std::string Model::apply_chat_template(const std::vector<Message>& messages,
                                       const ChatOptions& options) const {
  return chat_template_of(*this)->render(messages, options).text;
}

std::vector<Token> chat_tokens(const Model& model, const std::vector<Message>& messages,
                               const ChatOptions& options) {
  RenderedChat chat = chat_template_of(model)->render(messages, options);
  const EncodeOptions as_written{.add_special_tokens = false, .literal = std::move(chat.literal)};
  return model.tokenizer().encode_fully(chat.text, {}, as_written).ids;
}

}  // namespace taper::text
