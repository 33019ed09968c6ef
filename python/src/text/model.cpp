// The class behind taper.text.Model.
#include "optional_libraries.h"
#include "text_bindings.h"

namespace taper::python {

void bind_text(nb::module_ module) {
  using namespace nb::literals;
  ModelClass model(module, "Model");
  model
      .def(
          "__init__",
          [](text::Model* self, const Program& program, int64_t max_length, int64_t max_batch,
             bool share_prefixes, int64_t max_cache_bytes) {
            new (self) text::Model(program, {max_length, max_batch, share_prefixes, max_cache_bytes});
          },
          "program"_a, "max_length"_a, "max_batch"_a, "share_prefixes"_a, "max_cache_bytes"_a)
      .def_prop_ro("task", [](const text::Model& m) { return to_string(m.task()); })
      .def_prop_ro("name", [](const text::Model& m) { return to_str(m.name()); })
      .def_prop_ro("max_length", &text::Model::max_length);
  for (const auto bind :
       {bind_tokenizer, bind_chat, bind_encoding, bind_generation, bind_speech, bind_text_quantization})
    bind(module, model);
}

}  // namespace taper::python
