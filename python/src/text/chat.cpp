// Chat templates, and the conversion of messages.
#include "text/chat/chat.h"

#include "text_bindings.h"

namespace taper::python {
namespace {

nb::object render_chat_template(const std::string& source, nb::handle messages, bool add_generation_prompt,
                                const std::string& variables) {
  const std::vector<text::Message> conversation = messages_of(messages);
  text::RenderedChat chat;
  interruptibly(
      [&] { chat = text::ChatTemplate(source).render(conversation, {add_generation_prompt, variables}); });
  nb::list literal;
  for (const text::Offsets& range : chat.literal) literal.append(nb::make_tuple(range.begin, range.end));
  return nb::make_tuple(to_str(chat.text), literal);
}

nb::object apply_chat_template(const text::Model& model, nb::handle messages, bool add_generation_prompt,
                               bool tokenize, const std::string& variables) {
  const std::vector<text::Message> conversation = messages_of(messages);
  const text::ChatOptions options{add_generation_prompt, variables};
  if (tokenize)
    return nb::cast(
        maybe_interruptibly(true, [&] { return text::chat_tokens(model, conversation, options); }));
  return to_str(maybe_interruptibly(true, [&] { return model.apply_chat_template(conversation, options); }));
}

}  // namespace

std::vector<text::Message> messages_of(nb::handle messages) {
  std::vector<text::Message> converted;
  const nb::object encoded =
      call_python(nb::module_::import_("taper.text._chat").attr("encode_messages"), messages);
  for (const nb::handle fields : encoded) {
    const auto field = [&](int index) {
      const auto bytes = nb::cast<nb::bytes>(fields[index]);
      return std::string(bytes.c_str(), bytes.size());
    };
    converted.push_back({field(0), field(1), field(2)});
  }
  return converted;
}

void bind_chat(nb::module_& module, ModelClass& model) {
  module.def("render_chat_template", render_chat_template, nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
  model.def("apply_chat_template", apply_chat_template, nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
}

}  // namespace taper::python
