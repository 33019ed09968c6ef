// The decoder for a program that can have no cache. Each step reads each sequence again from its start.
#include <taper/ops.h>

#include "text/execution/decoder.h"
#include "text/execution/network.h"

namespace taper::text {
namespace {

struct UnencodedSource : Source {
  explicit UnencodedSource(Tensor input) : input(std::move(input)) {}
  Tensor input;
};

class WholeDecoder : public Decoder {
 public:
  explicit WholeDecoder(Program program) : program_(std::move(program)) {}

  std::vector<std::shared_ptr<const Source>> encode(const TensorList& inputs) override {
    std::vector<std::shared_ptr<const Source>> sources;
    for (const Tensor& input : inputs)
      sources.push_back(std::make_shared<UnencodedSource>(input.unsqueeze(0).clone()));
    return sources;
  }

  Tensor step(std::span<const Feed> feeds) override {
    const InferenceScope scope(program_);
    TensorList rows;
    for (const Feed& feed : feeds) {
      if (feed.logits > 0) rows.push_back(logits_of(feed));
    }
    Tensor logits = rows.empty() ? empty({0, 0}) : cat(rows).to(DType::float32).to(Device());
    for (const Feed& feed : feeds)
      feed.sequence->tokens.reserve(feed.sequence->tokens.size() + feed.tokens.size());
    for (const Feed& feed : feeds)
      feed.sequence->tokens.insert(feed.sequence->tokens.end(), feed.tokens.begin(), feed.tokens.end());
    return logits;
  }

 private:
  Tensor logits_of(const Feed& feed) const {
    const int64_t length = feed.sequence->size() + std::ssize(feed.tokens);
    Tensor ids = empty({1, length}, DType::int64);
    std::ranges::copy(feed.tokens, std::ranges::copy(feed.sequence->tokens, ids.data<int64_t>()).out);
    TensorDict inputs;
    if (const auto* source = dynamic_cast<const UnencodedSource*>(feed.sequence->source.get())) {
      inputs[program_.input_names().at(0)] = source->input;
      inputs["decoder_input_ids"] = ids;
    } else {
      inputs["input_ids"] = ids;
    }
    return run_in_eval_mode(program_, inputs).at(0).select(0, 0).narrow(0, length - feed.logits, feed.logits);
  }

  Program program_;
};

}  // namespace

std::shared_ptr<Decoder> make_whole_decoder(const Program& program) {
  return std::make_shared<WholeDecoder>(program);
}

}  // namespace taper::text
