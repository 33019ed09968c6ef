// The sequences of finished conversations, which a later prompt can fork instead of reading the same tokens.
#pragma once

#include <deque>

#include "text/execution/decoder.h"

namespace taper::text {

// Returns how many of the first `tokens` a fork of `sequence` can stand for.
int64_t shareable_size(const Decoder& decoder, const Sequence& sequence, std::span<const Token> tokens);

class PrefixCache {
 public:
  // The decoder must outlive the cache.
  explicit PrefixCache(const Decoder& decoder) : decoder_(decoder) {}

  // Adds a sequence as the newest. Of two sequences where one can stand for the other, only that one stays.
  void add(Sequence sequence);
  // Drops the oldest sequences until the rest take at most `room` bytes. Even with more room the cache stays
  // small, unless its newest sequence alone is large.
  void shrink(int64_t room);

  const std::deque<Sequence>& sequences() const { return sequences_; }
  int64_t bytes() const;

 private:
  const Decoder& decoder_;
  std::deque<Sequence> sequences_;  // The newest comes first.
};

}  // namespace taper::text
