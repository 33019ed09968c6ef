// What the bindings of the text library share.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <taper/text.h>

#include "bindings.h"

namespace taper::python {

using ModelClass = nb::class_<text::Model>;

// Converts a list of dicts. All that a dict holds beside a role and a string of content goes to `extra`.
std::vector<text::Message> messages_of(nb::handle messages);

// Each function adds one file's classes and functions to the submodule `_text`, and its methods to the model.
void bind_tokenizer(nb::module_& module, ModelClass& model);
void bind_chat(nb::module_& module, ModelClass& model);
void bind_encoding(nb::module_& module, ModelClass& model);
void bind_generation(nb::module_& module, ModelClass& model);
void bind_speech(nb::module_& module, ModelClass& model);
void bind_text_quantization(nb::module_& module, ModelClass& model);

}  // namespace taper::python
