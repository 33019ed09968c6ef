// Runs a network that reads whole texts, as for embedding and classifying. No token is padding.
#pragma once

#include <taper/text/tokenizer.h>

#include <memory>
#include <span>

#include "base/function_ref.h"
#include "text/manifest.h"

namespace taper::text {

// Any number of threads may use an encoder at once.
class Encoder {
 public:
  // Gets the index of a text, and the network's float32 result for that text, without the batch's dimension.
  using TakeResult = FunctionRef<void(size_t, const Tensor&)>;

  virtual ~Encoder() = default;

  // Runs the texts in their order. Each has at least one token. If the network's result has a row for each
  // token, `first_token_only` says that no other row will be read, and so the result may lack them.
  virtual void run(std::span<const Encoding> texts, bool first_token_only, TakeResult take) const = 0;
  // Whether the program's weights and device are still those that this encoder was made for.
  virtual bool is_current() const { return true; }
};

// Returns the encoder that the manifest's `execution` names.
std::shared_ptr<const Encoder> make_encoder(const Program& program, const Manifest& manifest);

}  // namespace taper::text
