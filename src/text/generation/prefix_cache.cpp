#include "text/generation/prefix_cache.h"

#include <algorithm>

namespace taper::text {
namespace {

constexpr int64_t kMaxCachedSequences = 64;
constexpr int64_t kMaxCachedBytes = int64_t{256} << 20;

}  // namespace

int64_t shareable_size(const Decoder& decoder, const Sequence& sequence, std::span<const Token> tokens) {
  const int64_t common = std::ranges::mismatch(sequence.tokens, tokens).in1 - sequence.tokens.begin();
  return common == sequence.size() || decoder.can_truncate() ? common : 0;
}

void PrefixCache::add(Sequence sequence) {
  const auto covers = [&](const Sequence& longer, const Sequence& shorter) {
    return shareable_size(decoder_, longer, shorter.tokens) == shorter.size();
  };
  const auto longer =
      std::ranges::find_if(sequences_, [&](const Sequence& s) { return covers(s, sequence); });
  if (longer != sequences_.end()) sequence = *longer;
  std::erase_if(sequences_, [&](const Sequence& s) { return covers(sequence, s); });
  sequences_.push_front(std::move(sequence));
}

void PrefixCache::shrink(int64_t room) {
  int64_t total = 0;
  int64_t count = 0;
  for (const Sequence& sequence : sequences_) {
    total += decoder_.bytes_of(sequence);
    if (total > room || count == kMaxCachedSequences || (count > 0 && total > kMaxCachedBytes)) break;
    ++count;
  }
  sequences_.resize(count);
}

int64_t PrefixCache::bytes() const {
  int64_t total = 0;
  for (const Sequence& sequence : sequences_) total += decoder_.bytes_of(sequence);
  return total;
}

}  // namespace taper::text
