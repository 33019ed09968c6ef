// What embedding, reranking and classifying share: texts are tokenized, cut to the model's length, and
// encoded.
#pragma once

#include <taper/text.h>

#include "base/function_ref.h"
#include "text/model_parts.h"

namespace taper::text {

// A text, or a pair of texts.
struct TextInput {
  std::string_view first;
  std::optional<std::string_view> second = {};
};

struct Reading {
  size_t count;
  FunctionRef<TextInput(size_t)> input;
  std::string_view prefix = {};  // It goes before each first text.
  bool with_offsets = false;
  bool first_token_only = false;  // See Encoder::run().
};

// Calls take(index, tokens, result) for each input in order. The memory in use does not grow with their
// number.
void read_texts(const Model& model, const Reading& reading, std::vector<Usage>* usage,
                FunctionRef<void(size_t, const Encoding&, const Tensor&)> take);

}  // namespace taper::text
