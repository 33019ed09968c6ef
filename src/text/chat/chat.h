// From a conversation to the text and the tokens that a model expects.
#pragma once

#include <taper/text.h>

#include <memory>
#include <utility>

#include "text/chat/budget.h"

namespace taper::text {

namespace jinja {
struct Template;
}

// Names such as "bos_token", each with its token's text.
using SpecialTokenNames = std::vector<std::pair<std::string, std::string>>;

struct RenderedChat {
  std::string text;
  // The parts of the text that came from the messages and the caller's variables.
  std::vector<Offsets> literal;
};

// A parsed chat template. It never changes, so threads may share one.
class ChatTemplate {
 public:
  // Throws an Error that names anything in the template that Taper cannot reproduce.
  explicit ChatTemplate(std::string_view source, SpecialTokenNames special_tokens = {});

  // Gives the text that transformers' apply_chat_template gives.
  RenderedChat render(const std::vector<Message>& messages, const ChatOptions& options,
                      const jinja::RenderLimits& limits = {}) const;

 private:
  std::shared_ptr<const jinja::Template> parsed_;
  SpecialTokenNames special_tokens_;
};

// Returns the tokens of a conversation. A special token's name inside a message or a variable stays text.
std::vector<Token> chat_tokens(const Model& model, const std::vector<Message>& messages,
                               const ChatOptions& options);

}  // namespace taper::text
