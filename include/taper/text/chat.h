// Conversations, as a model's chat template takes them.
#pragma once

#include <string>
#include <vector>

namespace taper::text {

// One turn of a conversation.
struct Message {
  // Such as "system", "user" or "assistant".
  std::string role;
  // What is said.
  std::string content;
  // A JSON object of further members for the template, such as "tool_calls", or empty. A "content" in it,
  // which may be a list of parts or null, takes the place of `content`.
  std::string extra = {};
};

// Options of a chat template.
struct ChatOptions {
  // Ends the text with the start of the assistant's turn.
  bool add_generation_prompt = true;
  // A JSON object of further variables for the template, such as "tools", or empty.
  std::string variables = {};
  // Ends the text inside the last message, so that the model goes on with it. No new turn is then started.
  bool continue_final_message = false;
};

}  // namespace taper::text
