// The ids of recent words. Most words of a text have been seen before.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <vector>

#include "text/tokenizer/settings.h"

namespace taper::text::tokenization {

// Each word has one place, and pushes out the word that was there.
class WordCache {
 public:
  static constexpr size_t kMaxWordBytes = 31;

  // A word, padded with zeros, with its size in the last byte.
  using Key = std::array<uint64_t, 4>;

  struct alignas(64) Entry {
    bool holds(const Key& word) const {
      return ((key[0] ^ word[0]) | (key[1] ^ word[1]) | (key[2] ^ word[2]) | (key[3] ^ word[3])) == 0;
    }
    // Does nothing if there are too many ids.
    void store(const Key& word, std::span<const Token> tokens) {
      if (tokens.size() > ids.size()) return;
      key = word;
      count = static_cast<uint32_t>(tokens.size());
      std::ranges::copy(tokens, ids.begin());
    }

    Key key{};
    uint32_t count = 0;
    std::array<Token, 7> ids{};
  };

  static Key key_of(std::string_view word) {
    Key key{};
    std::memcpy(key.data(), word.data(), word.size());
    key[3] |= uint64_t{word.size()} << 56;
    return key;
  }

  Entry& entry_for(const Key& key) {
    uint64_t hash = 0;
    for (const uint64_t part : key) hash = (hash ^ hash >> 32 ^ part) * 0x9E3779B97F4A7C15;
    return entries_[hash >> 40 & (entries_.size() - 1)];
  }

  // Grows with the text that it has served, so that a program that encodes one prompt does not pay for it.
  void expect_text(size_t bytes) {
    served_bytes_ += bytes;
    if (entries_.size() < kMaxEntries && served_bytes_ > entries_.size() * sizeof(Entry))
      entries_.assign(
          entries_.size() < kMaxEntries / 8 && served_bytes_ < (1 << 18) ? kMaxEntries / 8 : kMaxEntries, {});
  }

 private:
  static constexpr size_t kMaxEntries = 1 << 15;

  std::vector<Entry> entries_ = std::vector<Entry>(1 << 8);
  size_t served_bytes_ = 0;
};

}  // namespace taper::text::tokenization
