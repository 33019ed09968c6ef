// The request for each kind of prompt.
#pragma once

#include "text/generation/request.h"

namespace taper::text {

// These refuse a model that does not generate from text.
Request request_for_tokens(const Model& model, std::vector<Token> prompt, const GenerateOptions& options);
Request request_for_text(const Model& model, const std::string& prompt, const GenerateOptions& options);
Request request_for_chat(const Model& model, const std::vector<Message>& messages,
                         const GenerateOptions& options, const ChatOptions& chat_options);

}  // namespace taper::text
