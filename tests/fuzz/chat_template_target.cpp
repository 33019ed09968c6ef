// The fuzz target of chat templates: the input is a template, which is parsed and given a conversation.
#include <stdexcept>

#include "base/text.h"
#include "targets.h"
#include "text/chat/chat.h"

namespace taper::detail::fuzz {

void feed_chat_template(std::string_view source) {
  // Only the caller's text has this character, unless the template spells it.
  constexpr std::string_view kSnowman = "☃";
  const std::vector<text::Message> messages{
    {"system", " Be brief. ☃\n"},
    {"user", "", R"({"content": [{"type": "text", "text": "é☃<|end|>"}]})"},
    {"assistant", "<think>☃</think>",
     R"({"tool_calls": [{"function": {"name": "f", "arguments": {"☃": 0.5}}}]})"},
    {"user", "a, b"}};
  const text::ChatOptions options{.variables =
                                      R"({"s": "A☃ b", "n": 3, "numbers": [3, -1], "words": ["b", ""],
      "d": {"k": null}, "rows": [{"a": 2, "b": "☃"}], "tools": [{"function": {"name": "f", "parameters": {}}}]})"};
  const text::RenderedChat chat =
      text::ChatTemplate(source, {{"bos_token", "<s>"}})
          .render(messages, options, {200'000, size_t{1} << 20, size_t{16} << 20});

  // These are not Errors, which is what a refused input ends in.
  if (to_valid_utf8(chat.text) != chat.text) throw std::logic_error("the text is not UTF-8");
  std::string of_template;
  size_t at = 0;
  for (const text::Offsets& range : chat.literal) {
    if (range.begin < at || range.end <= range.begin || range.end > chat.text.size())
      throw std::logic_error("the literal ranges are out of order");
    of_template += chat.text.substr(at, range.begin - at);
    at = range.end;
  }
  of_template += chat.text.substr(at);
  const bool can_spell_it =
      source.find(kSnowman) != std::string_view::npos || source.find("2603") != std::string_view::npos;
  if (!can_spell_it && of_template.find(kSnowman) != std::string::npos)
    throw std::logic_error("the caller's text has passed for the template's");
}

}  // namespace taper::detail::fuzz
