// The decoders of a tokenizer.json, which turn the names of tokens back into text. Each takes one token at a
// time and passes on what later tokens cannot change, so the same code serves whole texts and streams.
#pragma once

#include <functional>

#include "text/tokenizer/settings.h"

namespace taper::text::tokenization {

// What one decoder remembers of the tokens so far.
struct DecoderState {
  std::string held;
  size_t count = 0;
};

using TextVisitor = FunctionRef<void(std::string_view)>;

struct DecoderStep {
  std::function<void(std::string_view token, DecoderState&, TextVisitor emit)> push;
  // Passes on what is held back at the end. A step that holds nothing back has none.
  std::function<void(DecoderState&, TextVisitor emit)> finish = {};
};

class TokenDecoder {
 public:
  using State = std::vector<DecoderState>;

  explicit TokenDecoder(const Json& root);

  State start() const { return State(steps_.size()); }
  // These append to `text`.
  void push(std::string_view token, State& state, std::string& text) const {
    push_from(0, token, state, text);
  }
  void finish(State& state, std::string& text) const;

 private:
  void add(std::string_view type, const Json& settings);
  // Adds a step that must see each token whole.
  void add_for_whole_tokens(DecoderStep step);
  void push_from(size_t step, std::string_view token, State& state, std::string& text) const;

  std::vector<DecoderStep> steps_;
  // Whether the steps so far make a single token of all, which they pass on in fragments.
  bool is_fused_ = false;
};

}  // namespace taper::text::tokenization
