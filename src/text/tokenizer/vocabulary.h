// The names of tokens and their ids.
#pragma once

#include <vector>

#include "text/tokenizer/settings.h"

namespace taper::text::tokenization {

inline constexpr Token kNoToken = -1;

// A hash table whose hash grows one byte at a time, with a Bloom filter of the names' prefixes. It finds all
// the names that a text starts with, as a trie would, and is much quicker to build.
class Vocabulary {
 public:
  // Makes room for `count` names. Only with `with_prefixes` does for_each_prefix() work.
  explicit Vocabulary(size_t count = 0, bool with_prefixes = false);

  // If the name is already there, it now finds this id. Throws if the id is already there.
  void add(std::string_view name, Token id);

  // The id of the name that is `head` followed by `tail`, or kNoToken.
  Token find(std::string_view head, std::string_view tail = {}) const {
    return find(hash_of(tail, hash_of(head, seed_)), head, tail);
  }

  // Calls visit(size, id), shortest first, for each start of `text` that makes a name when it follows `head`.
  template <class Visit>
  void for_each_prefix(std::string_view head, std::string_view text, Visit visit) const {
    uint64_t hash = hash_of(head, seed_);
    text = text.substr(0, longest_ + 4);
    for (size_t size = 0; size < text.size();) {
      const size_t step = character_size(text[size]);
      hash = hash_of(text.substr(size, step), hash);
      size += step;
      const Token id = find(hash, head, text.substr(0, size));
      if (id != kNoToken) visit(size, id);
      if ((prefixes_[filter_word(hash)] & filter_bits(hash)) != filter_bits(hash)) return;
    }
  }

  bool has(Token id) const { return static_cast<size_t>(id) < names_.size() && names_[id].size != kAbsent; }
  // There must be such a token.
  std::string_view name(Token id) const { return {text_.data() + names_[id].begin, names_[id].size}; }
  // The number of different names.
  size_t size() const { return size_; }

 private:
  static constexpr uint32_t kAbsent = UINT32_MAX;
  struct Name {
    uint32_t begin = 0;
    uint32_t size = kAbsent;
  };
  struct Slot {
    uint32_t tag = 0;
    Token id = kNoToken;
  };

  static uint64_t hash_of(std::string_view text, uint64_t hash) {
    for (const char byte : text)
      hash = ((hash >> 32 | hash << 32) ^ static_cast<uint8_t>(byte)) * 0x9E3779B97F4A7C15;
    return hash;
  }
  size_t filter_word(uint64_t hash) const { return hash >> 38 & (prefixes_.size() - 1); }
  static uint64_t filter_bits(uint64_t hash) {
    return uint64_t{1} << (hash >> 32 & 63) | uint64_t{1} << (hash >> 26 & 63);
  }
  // The slot that holds a name, or the empty one where it belongs.
  size_t slot_of(uint64_t hash, std::string_view head, std::string_view tail) const {
    for (size_t index = hash >> 36;; ++index) {
      index &= slots_.size() - 1;
      const Slot& slot = slots_[index];
      if (slot.id == kNoToken) return index;
      if (slot.tag != static_cast<uint32_t>(hash)) continue;
      const std::string_view found = name(slot.id);
      if (found.starts_with(head) && found.substr(head.size()) == tail) return index;
    }
  }
  Token find(uint64_t hash, std::string_view head, std::string_view tail) const {
    return slots_[slot_of(hash, head, tail)].id;
  }

  uint64_t seed_;
  std::string text_;
  std::vector<Name> names_;  // By id.
  std::vector<Slot> slots_;
  std::vector<uint64_t> prefixes_;
  size_t size_ = 0;
  size_t longest_ = 0;
};

// A number that a file cannot foresee, so that it cannot make its entries collide in a hash table.
uint64_t unforeseeable_seed();

}  // namespace taper::text::tokenization
