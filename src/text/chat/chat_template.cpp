// Gives a template the variables that transformers gives it.
#include <algorithm>

#include "base/text.h"
#include "formats/containers/json.h"
#include "text/chat/chat.h"
#include "text/chat/syntax.h"

namespace taper::text {
namespace jinja {
namespace {

// A template may build a special token around one of these, as in '<|' + role + '|>'. Any other role is the
// caller's text, or else the role "end" would make the token <|end|>.
constexpr std::string_view kOrdinaryRoles[]{"system",   "developer", "user",    "assistant",  "model",
                                            "function", "tool",      "ipython", "observation"};
// transformers appends this to a message that is to be continued, and cuts the output where it appears.
constexpr std::string_view kContinueTag = "CONTINUE_FINAL_MESSAGE_TAG ";

Value callers_text(std::string_view text) { return Text(to_valid_utf8(text), true); }

Value value_of(const Json& json, int& depth) {
  const DepthGuard guard(depth, kMaxNesting);
  if (json.is_null()) return Value::none();
  if (json.is_boolean()) return Value::boolean(json.boolean());
  if (json.is_integer()) return Value::integer(json.integer());
  if (json.is_string()) return callers_text(json.string());
  if (json.is_list()) {
    Values items;
    for (const Json& item : json.items()) items.push_back(value_of(item, depth));
    return Value::list(std::move(items));
  }
  if (!json.is_object()) return Value::real(json.real());
  Members members;
  for (const Json& member : json.members())
    members.emplace_back(callers_text(member.name()), value_of(member, depth));
  return Value::dict(members);
}

Members members_of_json(std::string_view text, std::string_view subject) {
  if (text.empty()) return {};
  return with_error_context(subject, [&] {
    int depth = 0;
    return value_of(JsonDocument(text).root(), depth).members();
  });
}

const Value* find_named(const Members& members, std::string_view name) {
  return find_member(members, Value::string(name));
}

// Returns an option, which a variable of the same name overrides.
bool switch_of(const Members& variables, std::string_view name, bool option) {
  const Value* variable = find_named(variables, name);
  if (!variable) return option;
  check(variable->is(Value::Kind::boolean), "{} must be true or false", name);
  return is_true(*variable);
}

// For a template that takes only a string.
Value join_parts(const Value& parts) {
  Text joined;
  bool is_first = true;
  for (const Value& part : parts.items()) {
    if (!std::exchange(is_first, false)) joined.append("\n", true);
    joined.append(get_item(part, Value::string("text")).as_text());
  }
  return joined;
}

void check_parts(const Value& parts) {
  for (const Value& part : parts.items()) {
    const Value* text = part.is(Value::Kind::dict) ? find_named(part.members(), "text") : nullptr;
    check(text && text->is_string(),
          "each part of a message's content must have a 'text', as the model reads only text");
  }
}

Members members_of_message(const Message& message, bool keeps_parts) {
  const Members extra = members_of_json(message.extra, "a message's further members");
  const bool is_ordinary = std::ranges::count(kOrdinaryRoles, message.role) > 0;
  const Value role = Value::string("role");
  const Value content = Value::string("content");
  Members members;
  if (!find_member(extra, role)) members.emplace_back(role, Value());
  if (!find_member(extra, content)) members.emplace_back(content, callers_text(message.content));
  // As in transformers, a member that is None is left out.
  std::ranges::copy_if(extra, std::back_inserter(members),
                       [](const auto& member) { return member.second.is_given(); });
  set_member(members, role, is_ordinary ? Value::string(message.role) : callers_text(message.role));
  if (const Value* parts = find_member(members, content); parts && parts->is_sequence() && !keeps_parts) {
    check_parts(*parts);
    set_member(members, content, join_parts(*parts));
  }
  // Templates know a message's reasoning under different names.
  for (const std::string_view name : {"reasoning_content", "thinking", "reasoning"}) {
    const Value* found = find_named(members, name);
    if (!found) continue;
    const Value reasoning = *found;
    members.insert(members.begin(), {Value::string("thinking"), reasoning});
    members.emplace_back(Value::string("reasoning_content"), reasoning);
    break;
  }
  return members;
}

// Appends the tag to a string, or to the last of a list of parts.
Value with_continue_tag(const Value& content) {
  if (!content.is_sequence()) return Text(content.as_text()).append(kContinueTag);
  Values parts(content.items().begin(), content.items().end());
  check(!parts.empty(), "the last message has no text to continue");
  Members last = parts.back().members();
  last.emplace_back(Value::string("text"), with_continue_tag(get_item(parts.back(), Value::string("text"))));
  parts.back() = Value::dict(last);
  return Value::list(std::move(parts));
}

Text cut_at_continue_tag(const Text& text, const Value& last_message) {
  Value content = get_item(last_message, Value::string("content"));
  if (content.is_sequence()) content = get_item(content.items().back(), Value::string("text"));
  const Text continued =
      strip(content.as_text().part(0, content.as_text().size() - kContinueTag.size()), Side::both);
  const size_t at = text.view().rfind(kContinueTag.substr(0, kContinueTag.size() - 1));
  check(at != kNowhere && find_first(text.view(), continued.view()) != kNowhere,
        "the last message cannot be continued, because the template changes it or leaves it out");
  // A template that trims the tag's space would have trimmed the message's too.
  return text.view().substr(at).starts_with(kContinueTag) ? text.part(0, at)
                                                          : strip(text.part(0, at), Side::right);
}

Value conversation_of(const std::vector<Message>& messages, bool keeps_parts, bool continues) {
  Values conversation;
  for (const Message& message : messages) {
    Members members = members_of_message(message, keeps_parts);
    if (continues && &message == &messages.back()) {
      const Value* content = find_named(members, "content");
      check(content != nullptr, "the last message has no text to continue");
      set_member(members, Value::string("content"), with_continue_tag(*content));
    }
    conversation.push_back(Value::dict(members));
  }
  return Value::list(std::move(conversation));
}

}  // namespace
}  // namespace jinja

ChatTemplate::ChatTemplate(std::string_view source, SpecialTokenNames special_tokens)
    : special_tokens_(std::move(special_tokens)) {
  detail::with_error_context("the chat template", [&] {
    parsed_ = std::make_shared<jinja::Template>(jinja::parse(detail::without_byte_order_mark(source)));
  });
}

RenderedChat ChatTemplate::render(const std::vector<Message>& messages, const ChatOptions& options,
                                  const jinja::RenderLimits& limits) const {
  using namespace jinja;
  check(!messages.empty(), "a conversation needs at least one message");
  return with_error_context("the chat template", [&] {
    const Budget budget(limits);
    Members variables{{Value::string("tools"), Value::none()}, {Value::string("documents"), Value::none()}};
    for (const auto& [name, token] : special_tokens_)
      variables.emplace_back(Value::string(to_valid_utf8(name)), Value::string(to_valid_utf8(token)));
    const Members given = members_of_json(options.variables, "the variables");
    for (const std::string_view name : {"messages", "chat_template"})
      check(!find_named(given, name), "'{}' cannot be given as a variable", name);
    variables.insert(variables.end(), given.begin(), given.end());
    const bool continues = switch_of(given, "continue_final_message", options.continue_final_message);
    const bool starts_turn = switch_of(given, "add_generation_prompt", options.add_generation_prompt);
    const Value conversation = conversation_of(messages, parsed_->reads_content_parts, continues);
    variables.emplace_back(Value::string("messages"), conversation);
    variables.emplace_back(Value::string("add_generation_prompt"), Value::boolean(starts_turn && !continues));
    Text text = jinja::render(*parsed_, variables);
    if (continues) text = cut_at_continue_tag(text, conversation.items().back());
    return RenderedChat{std::string(text.view()), text.marked_ranges()};
  });
}

}  // namespace taper::text
