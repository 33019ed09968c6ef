// Generating text: prompts and keyword arguments become requests, and results become tuples.
#include <nanobind/stl/map.h>

#include "text/generation/options.h"
#include "text/generation/prompts.h"
#include "text/generation/scheduler.h"
#include "text_bindings.h"

namespace taper::python {
namespace {

template <class T>
bool cast_option(nb::handle object, T& value) {
  return nb::try_cast(object, value);
}

bool cast_option(nb::handle object, text::EarlyStopping& value) {
  if (nb::isinstance<nb::str>(object)) {
    value = text::EarlyStopping::never;
    return object.equal(nb::str("never"));
  }
  value = object.ptr() == Py_True ? text::EarlyStopping::once_full : text::EarlyStopping::heuristic;
  return nb::isinstance<nb::bool_>(object);
}

// One item may stand for a list of one.
template <class T>
bool cast_option(nb::handle object, std::vector<T>& values) {
  if (nb::try_cast(object, values)) return true;
  values.resize(1);
  return nb::try_cast(object, values[0]);
}

template <class T>
bool cast_option(nb::handle object, std::optional<T>& value) {
  return cast_option(object, value.emplace());
}

// None leaves an option to the model.
text::GenerateOptions generate_options_of(const nb::dict& keywords) {
  text::GenerateOptions options;
  for (const std::pair<nb::handle, nb::handle> keyword : keywords) {
    const auto key = nb::cast<std::string_view>(keyword.first);
    const nb::handle value = keyword.second;
    bool is_known = false;
    text::for_each_option([&](std::string_view name, auto member) {
      if (name != key) return;
      is_known = true;
      if (!value.is_none() && !cast_option(value, options.*member))
        fail_type("{} cannot be the {} {}", name, class_of(value), nb::repr(value).c_str());
    });
    // Code for transformers often gives a token for padding, which changes nothing here.
    if (is_known || key == "pad_token_id") continue;
    const char* hint = key == "max_tokens" ? ". Use max_new_tokens"
                       : key == "stop"     ? ". Use stop_strings"
                                           : "";
    fail_type("'{}' is not an option of generating{}", key, hint);
  }
  return options;
}

// Makes the request without the GIL, because a long text takes a while to encode.
using MakeRequest = std::function<text::Request(const text::GenerateOptions&)>;

// A prompt is a text, a list of token ids, or a list of messages.
MakeRequest prompt_of(const text::Model& model, nb::handle prompt, const text::ChatOptions& chat_options) {
  using Options = text::GenerateOptions;
  if (nb::isinstance<nb::str>(prompt)) {
    Py_ssize_t size = 0;
    const char* const bytes = PyUnicode_AsUTF8AndSize(prompt.ptr(), &size);
    if (!bytes) throw nb::python_error();
    return [&model, words = std::string(bytes, size)](const Options& options) {
      return text::request_for_text(model, words, options);
    };
  }
  if (std::vector<text::Token> tokens; nb::try_cast(prompt, tokens)) {
    return
        [&model, tokens](const Options& options) { return text::request_for_tokens(model, tokens, options); };
  }
  return [&model, &chat_options, messages = messages_of(prompt)](const Options& options) {
    return text::request_for_chat(model, messages, options, chat_options);
  };
}

nb::tuple to_tuple(const text::Completion& completion) {
  return nb::make_tuple(to_str(completion.text), completion.tokens, to_string(completion.finish_reason),
                        completion.prompt_tokens, completion.cached_tokens, completion.log_probability);
}

template <class Body>
auto result_of_interruptible(Body body) {
  std::optional<decltype(body())> result;
  interruptibly([&] { result.emplace(body()); });
  return std::move(*result);
}

nb::list complete_prompts(const text::Model& model, const nb::list& prompts, const nb::dict& keywords,
                          const std::string& variables, bool continues) {
  const text::GenerateOptions options = generate_options_of(keywords);
  const text::ChatOptions chat_options{.variables = variables, .continue_final_message = continues};
  std::vector<MakeRequest> makers;
  for (const nb::handle prompt : prompts) makers.push_back(prompt_of(model, prompt, chat_options));
  const std::vector<text::Completion> completions = result_of_interruptible([&] {
    std::vector<text::Request> requests;
    for (const MakeRequest& make : makers) requests.push_back(make(options));
    return text::scheduler_of(model.parts_())->run(std::move(requests));
  });
  nb::list results;
  for (const text::Completion& completion : completions) results.append(to_tuple(completion));
  return results;
}

text::Stream stream_prompt(const text::Model& model, nb::handle prompt, const nb::dict& keywords,
                           const std::string& variables, bool continues) {
  const text::GenerateOptions options = generate_options_of(keywords);
  const text::ChatOptions chat_options{.variables = variables, .continue_final_message = continues};
  const MakeRequest make = prompt_of(model, prompt, chat_options);
  return result_of_interruptible([&] {
    text::Request request = make(options);
    return text::scheduler_of(model.parts_())->submit(std::move(request));
  });
}

nb::dict statistics_of(const text::Model& model) {
  const text::GenerationStatistics statistics =
      result_of_interruptible([&] { return model.generation_statistics(); });
  nb::dict members;
  members["running"] = statistics.running;
  members["waiting"] = statistics.waiting;
  members["steps"] = statistics.steps;
  members["prompt_tokens"] = statistics.prompt_tokens;
  members["cached_tokens"] = statistics.cached_tokens;
  members["generated_tokens"] = statistics.generated_tokens;
  members["cache_bytes"] = statistics.cache_bytes;
  return members;
}

}  // namespace

void bind_generation(nb::module_& module, ModelClass& model) {
  nb::class_<text::Stream>(module, "Stream")
      .def("next",
           [](text::Stream& stream) { return result_of_interruptible([&] { return stream.next(); }); })
      .def("result",
           [](text::Stream& stream) {
             return to_tuple(result_of_interruptible([&] { return stream.result(); }));
           })
      .def("cancel", &text::Stream::cancel);

  model.def("complete", complete_prompts)
      .def("stream", stream_prompt)
      .def("generation_statistics", statistics_of)
      .def("samples_by_default",
           [](const text::Model& self) {
             return result_of_interruptible(
                 [&] { return *text::scheduler_of(self.parts_())->model().config.options.do_sample; });
           })
      .def("perplexity",
           [](const text::Model& self, const std::string& words, int64_t context) {
             return result_of_interruptible([&] { return self.perplexity(words, context); });
           })
      .def("perplexity",
           [](const text::Model& self, const std::vector<text::Token>& tokens, int64_t context) {
             return result_of_interruptible([&] { return self.perplexity(tokens, context); });
           });
}

}  // namespace taper::python
