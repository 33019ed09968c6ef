// The tokens of recent words. Most words of a text have been seen before.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "text/tokenizer/models.h"

namespace taper::text::tokenization {

// Each word has one place, and pushes out the word that was there.
class WordCache {
 public:
  static constexpr size_t kMaxWordBytes = 31;

  // All the bytes of a word, and its size.
  using Key = std::array<uint64_t, 4>;

  // One cache line.
  struct alignas(64) Entry {
    static constexpr size_t kMaxTokens = 6;

    bool holds(const Key& word) const {
      return ((key[0] ^ word[0]) | (key[1] ^ word[1]) | (key[2] ^ word[2]) | (key[3] ^ word[3])) == 0;
    }
    // Stores nothing, and returns false, if the tokens are too many or do not follow each other in the word.
    bool store(const Key& word, const WordTokens& tokens) {
      if (tokens.ids.size() > kMaxTokens) return false;
      key = {};
      for (size_t i = 0; i < tokens.ids.size(); ++i) {
        if (tokens.spans[i].begin != bounds[i]) return false;
        ids[i] = tokens.ids[i];
        bounds[i + 1] = static_cast<uint8_t>(tokens.spans[i].end);
      }
      count = static_cast<uint8_t>(tokens.ids.size());
      key = word;
      return true;
    }

    Key key{};
    std::array<Token, kMaxTokens> ids{};
    std::array<uint8_t, kMaxTokens + 1>
        bounds{};  // Where each token starts in the word, and where the last ends.
    uint8_t count = 0;
  };

  // Short words are read with loads that overlap, which is much faster than copying them into zeros.
  static Key key_of(std::string_view word) {
    const size_t size = word.size();
    const auto load = [&]<class T>(T value, size_t at) -> uint64_t {
      std::memcpy(&value, word.data() + at, sizeof value);
      return value;
    };
    const uint64_t mark = uint64_t{size} << 56;
    if (size < 4)
      return {load(uint8_t(), 0) | load(uint8_t(), size / 2) << 8 | load(uint8_t(), size - 1) << 16, 0, 0,
              mark};
    if (size < 8) return {load(uint32_t(), 0) | load(uint32_t(), size - 4) << 32, 0, 0, mark};
    const auto eight = [&](size_t at) { return load(uint64_t(), std::min(at, size - 8)); };
    // The first of the last eight bytes is always among the 24 before.
    return {eight(0), eight(8), eight(16), eight(size) >> 8 | mark};
  }

  Entry& entry_for(const Key& key) {
    uint64_t hash = 0;
    for (const uint64_t part : key) hash = (hash ^ hash >> 32 ^ part) * 0x9E3779B97F4A7C15;
    return entries_[hash >> 40 & (entries_.size() - 1)];
  }

  // Grows with the text that it has served, so that a program that encodes one prompt does not pay for it.
  void expect_text(size_t bytes) {
    served_bytes_ += bytes;
    size_t size = entries_.size();
    while (size < kMaxEntries && size * kServedBytesPerEntry < served_bytes_) size *= 8;
    if (size > entries_.size()) entries_.assign(size, {});
  }

 private:
  static constexpr size_t kMaxEntries = 1 << 15;
  static constexpr size_t kServedBytesPerEntry = 32;

  std::vector<Entry> entries_ = std::vector<Entry>(kMaxEntries / 64);
  size_t served_bytes_ = 0;
};

}  // namespace taper::text::tokenization
