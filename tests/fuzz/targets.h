// What the fuzzers feed. The tests replay their findings through the same functions.
#pragma once

#include <string>
#include <string_view>

namespace taper::detail::fuzz {

// `target` is one that tools/fuzz lists. Returns the message of the Error that the input ended in, or
// nothing. Any other exception is a finding.
std::string feed(std::string_view target, std::string_view input);

// An operator call, as JSON: {"op": "aten::add.Tensor", "how": 0, "args": [...]}. A tensor is
// {"dtype": 11, "shape": [2, 3], "order": 0, "values": [1, 2]}, with the values repeated to fill it.
void feed_operator(std::string_view text);
// The JSON of a .pt2 archive. Weights and inputs are made up to suit it.
void feed_graph(std::string_view text);
// A byte whose bits are the options, and then CUDA source.
void feed_hipify(std::string_view input);
// A tokenizer.json, a byte 0, and then a text.
void feed_tokenizer(std::string_view input);
// The source of a chat template.
void feed_chat_template(std::string_view source);

}  // namespace taper::detail::fuzz
