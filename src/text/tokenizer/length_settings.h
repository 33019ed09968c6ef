// Truncating and padding, and the sections of a tokenizer.json that ask for them.
#pragma once

#include "text/tokenizer/post_processor.h"

namespace taper::text::tokenization {

// Which text of a pair is cut.
enum class TruncationStrategy : uint8_t { longest_first, only_first, only_second };

// Cuts one text or two to `room` tokens in all, and returns how many it removed.
size_t truncate(std::span<TextTokens> texts, size_t room, TruncationStrategy strategy, bool cut_left);

struct LengthSettings {
  LengthSettings() = default;
  explicit LengthSettings(const Json& root);

  // Pads the ids of the texts of one batch.
  void pad(std::span<std::vector<Token>> batch) const;

  size_t max_length = 0;  // 0 cuts nothing.
  bool truncate_left = false;
  TruncationStrategy strategy = TruncationStrategy::longest_first;

  std::optional<Token> pad_id;
  std::optional<size_t> padded_length;  // Without it, the batch's longest text gives the length.
  size_t pad_to_multiple_of = 1;
  bool pad_left = false;
};

}  // namespace taper::text::tokenization
