// The classes behind taper.text.Tokenizer and taper.text.DecodeStream.
#include <nanobind/stl/pair.h>

#include "text_bindings.h"

namespace taper::python {
namespace {

// Shorter work takes less time than releasing the GIL would.
constexpr size_t kBytesWorthUnlocking = 4096;

// The view lives as long as the str.
std::string_view utf8_of_text(nb::handle text) {
  if (!PyUnicode_Check(text.ptr())) fail_type("a text must be a str, not {}", class_of(text));
  Py_ssize_t size = 0;
  const char* const bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (bytes) return {bytes, static_cast<size_t>(size)};
  if (!PyErr_ExceptionMatches(PyExc_UnicodeEncodeError)) throw nb::python_error();
  PyErr_Clear();
  fail("the text holds a lone surrogate, which is not a character and has no UTF-8");
}

std::optional<std::string_view> utf8_of_pair(nb::handle pair) {
  return pair.is_none() ? std::nullopt : std::optional(utf8_of_text(pair));
}

bool is_long_work(std::string_view text, std::optional<std::string_view> pair) {
  return text.size() + pair.value_or("").size() >= kBytesWorthUnlocking;
}

std::vector<std::string_view> utf8_of_texts(const nb::tuple& texts) {
  std::vector<std::string_view> views;
  for (const nb::handle text : texts) views.push_back(utf8_of_text(text));
  return views;
}

nb::tuple encode_fully(const text::Tokenizer& tokenizer, nb::handle first, nb::handle second,
                       bool add_special_tokens, size_t max_length, bool truncate_left,
                       const std::vector<std::pair<size_t, size_t>>& literal) {
  text::EncodeOptions options{.add_special_tokens = add_special_tokens,
                              .max_length = max_length,
                              .truncate_left = truncate_left,
                              .with_offsets = true,
                              .offsets_in_characters = true};
  for (const auto& [begin, end] : literal) options.literal.push_back({begin, end});
  const std::string_view text = utf8_of_text(first);
  const std::optional<std::string_view> pair = utf8_of_pair(second);
  const text::Encoding encoding = maybe_interruptibly(
      is_long_work(text, pair), [&] { return tokenizer.encode_fully(text, pair, options); });
  nb::list offsets;
  for (const text::Offsets& range : encoding.offsets) {
    const nb::tuple bounds = nb::make_tuple(range.begin, range.end);
    PyObject_GC_UnTrack(bounds.ptr());  // Or the garbage collector would take longer than the tokenizer.
    offsets.append(bounds);
  }
  return nb::make_tuple(encoding.ids, encoding.type_ids, encoding.special_tokens_mask, offsets,
                        encoding.truncated);
}

}  // namespace

void bind_tokenizer(nb::module_& module, ModelClass& model) {
  using text::Token;
  using text::Tokenizer;
  using namespace nb::literals;
  nb::class_<Tokenizer>(module, "Tokenizer")
      .def_static("from_file",
                  [](nb::handle path) {
                    const std::string name = path_of(path);
                    return maybe_interruptibly(true, [&] { return Tokenizer::from_file(name); });
                  })
      .def_static("from_str",
                  [](nb::handle json) {
                    const std::string_view text = utf8_of_text(json);
                    return maybe_interruptibly(true, [&] { return Tokenizer::from_str(text); });
                  })
      .def("to_str", [](const Tokenizer& tokenizer) { return to_str(tokenizer.to_str()); })
      .def("without_truncation_or_padding", &Tokenizer::without_truncation_or_padding)
      .def(
          "encode",
          [](const Tokenizer& tokenizer, nb::handle first, nb::handle second, bool add_special_tokens) {
            const std::string_view text = utf8_of_text(first);
            const std::optional<std::string_view> pair = utf8_of_pair(second);
            return maybe_interruptibly(is_long_work(text, pair),
                                       [&] { return tokenizer.encode(text, pair, add_special_tokens); });
          },
          "text"_a.none(), "pair"_a.none(), "add_special_tokens"_a)
      .def("encode_batch",
           [](const Tokenizer& tokenizer, const nb::tuple& firsts, const nb::tuple& seconds,
              bool add_special_tokens) {
             const std::vector<std::string_view> texts = utf8_of_texts(firsts);
             const std::vector<std::string_view> pairs = utf8_of_texts(seconds);
             return maybe_interruptibly(
                 true, [&] { return tokenizer.encode_batch(texts, pairs, add_special_tokens); });
           })
      .def("encode_fully", encode_fully, "text"_a.none(), "pair"_a.none(), "add_special_tokens"_a,
           "max_length"_a, "truncate_left"_a, "literal"_a)
      .def("decode",
           [](const Tokenizer& tokenizer, const std::vector<Token>& ids, bool skip_special_tokens) {
             return maybe_interruptibly(ids.size() >= kBytesWorthUnlocking,
                                        [&] { return tokenizer.decode(ids, skip_special_tokens); });
           })
      .def("token_to_id", [](const Tokenizer& tokenizer,
                             nb::handle token) { return tokenizer.token_to_id(utf8_of_text(token)); })
      .def("id_to_token", &Tokenizer::id_to_token)
      .def("is_special", &Tokenizer::is_special)
      .def("get_vocab_size", &Tokenizer::get_vocab_size);

  nb::class_<text::DecodeStream>(module, "DecodeStream")
      .def(nb::init<Tokenizer, bool, std::vector<Token>>())
      .def("step", &text::DecodeStream::step)
      .def("finish", &text::DecodeStream::finish);

  model.def_prop_ro("tokenizer", [](const text::Model& self) { return self.tokenizer(); });
}

}  // namespace taper::python
