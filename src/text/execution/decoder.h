// A decoder gives the logits of the next token for many sequences at once. It knows nothing of sampling or of
// text.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "text/manifest.h"

namespace taper::text {

// What an encoder made of one input. Each kind of decoder derives its own.
struct Source {
  virtual ~Source() = default;
};

class Page;

// The tokens that a decoder has read, with what it remembers of them. A copy is a cheap fork, which shares
// memory with the original and can go another way.
struct Sequence {
  int64_t size() const { return std::ssize(tokens); }

  // Null for a model with no encoder.
  std::shared_ptr<const Source> source = {};

  // Only the decoder changes these.
  std::vector<Token> tokens = {};
  std::vector<std::shared_ptr<Page>> pages = {};  // Keys and values.
  TensorList state = {};                          // Recurrent state. The tensors are never written.
};

// One sequence's part of a step.
struct Feed {
  Sequence* sequence;
  std::span<const Token> tokens;  // At least one.
  int64_t logits = 1;             // How many of the last tokens need logits. It may be 0.
};

// One thread at a time may call step(). The other functions may be called beside it.
class Decoder {
 public:
  virtual ~Decoder() = default;

  // Runs the encoder on each input: int64 token ids [length], or float32 features [mels, frames].
  virtual std::vector<std::shared_ptr<const Source>> encode(const TensorList& inputs) = 0;
  // Appends each feed's tokens to its sequence, and returns the logits in the feeds' order, as contiguous
  // float32 [rows, vocabulary] that the caller may write to. If it throws, every sequence is as it was.
  virtual Tensor step(std::span<const Feed> feeds) = 0;

  // Whether truncate() works. Recurrent state cannot go back.
  virtual bool can_truncate() const { return true; }
  // Keeps only the first `size` tokens.
  virtual void truncate(Sequence& sequence, int64_t size) const { sequence.tokens.resize(size); }
  // The memory that a sequence holds, whether or not it shares it.
  virtual int64_t bytes_of(const Sequence& sequence) const {
    return sequence.size() * int64_t{sizeof(Token)};
  }
  // Whether the program's weights, mode and device are still those that this decoder was made for. If not,
  // new sequences need a new decoder.
  virtual bool is_current() const { return true; }
};

// Returns the decoder that the manifest's `execution` names.
std::shared_ptr<Decoder> make_decoder(const Program& program, const Manifest& manifest);

// Each kind of decoder has a file of its own.
std::shared_ptr<Decoder> make_packed_decoder(const Program& program, const Manifest& manifest);
std::shared_ptr<Decoder> make_whole_decoder(const Program& program);
std::shared_ptr<Decoder> make_stepwise_decoder(const Program& program, const Manifest& manifest);

}  // namespace taper::text
