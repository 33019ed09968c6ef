#include "text/tokenizer/vocabulary.h"

#include <algorithm>
#include <bit>
#include <chrono>

namespace taper::text::tokenization {

uint64_t unforeseeable_seed() {
  return static_cast<uint64_t>(std::chrono::steady_clock::now().time_since_epoch().count()) *
         0xD6E8FEB86659FD93;
}

Vocabulary::Vocabulary(size_t count, bool with_prefixes) : seed_(unforeseeable_seed()) {
  check(count <= kMaxTokenId, "a vocabulary may have {} tokens, and this one has {}", kMaxTokenId, count);
  names_.reserve(count);
  slots_.resize(std::bit_ceil(2 * count + 1));
  if (with_prefixes) prefixes_.resize(std::bit_ceil(count / 2 + 64));
}

void Vocabulary::add(std::string_view name, Token id) {
  check(name.size() <= kMaxTokenBytes, "the token {} is longer than {} bytes", id, kMaxTokenBytes);
  check(text_.size() < kAbsent - kMaxTokenBytes, "the names of the tokens take more than 4 GiB");
  check_utf8(name, "a token");
  if (has(id)) fail("the tokens '{}' and '{}' both have the id {}", this->name(id), name, id);
  names_.resize(std::max<size_t>(names_.size(), id + 1));
  names_[id] = {static_cast<uint32_t>(text_.size()), static_cast<uint32_t>(name.size())};
  text_ += name;
  longest_ = std::max(longest_, name.size());

  uint64_t hash = seed_;
  for (const char& byte : name) {
    if (!prefixes_.empty() && !is_continuation(byte)) prefixes_[filter_word(hash)] |= filter_bits(hash);
    hash = hash_of({&byte, 1}, hash);
  }
  Slot& slot = slots_[slot_of(hash, name, {})];
  if (slot.id == kNoToken) ++size_;
  slot = {static_cast<uint32_t>(hash), id};
}

}  // namespace taper::text::tokenization
