// Quantizing a text model on text, and comparing it with the original.
#include <taper/text/quantization.h>

#include "text/quantization/calibration.h"
#include "text_bindings.h"

namespace taper::python {

void bind_text_quantization(nb::module_& module, ModelClass& model) {
  using namespace nb::literals;
  module.def("is_reader_of_text", text::is_reader_of_text);
  model.def(
      "quantize",
      [](const text::Model& self, const std::string& scheme, const std::vector<std::string>& texts,
         std::optional<int64_t> tokens, const std::vector<std::string>& exclude, const std::string& observer,
         std::optional<double> max_error) {
        Program result = self.program();
        interruptibly([&] {
          result = text::quantize(self, scheme, texts, {{exclude, observer, max_error}, tokens}).program();
        });
        return result;
      },
      "scheme"_a, "texts"_a, "tokens"_a.none(), "exclude"_a, "observer"_a, "max_error"_a.none());
  model.def("compare",
            [](const text::Model& self, const text::Model& quantized, const std::vector<std::string>& texts) {
              text::Comparison result;
              interruptibly([&] { result = text::compare(self, quantized, texts); });
              return nb::make_tuple(result.measure, result.original, result.quantized, result.tokens);
            });
}

}  // namespace taper::python
