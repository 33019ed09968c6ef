// Byte-pair encoding. A word starts as its characters, and the neighbors of lowest rank merge, leftmost
// first.
#include <algorithm>
#include <bit>
#include <bitset>
#include <map>

#include "base/cancel.h"
#include "base/text.h"
#include "text/tokenizer/models.h"

namespace taper::text::tokenization {
namespace {

constexpr uint32_t kNoRank = UINT32_MAX;

struct Merge {
  Token left = kNoToken;
  Token right = kNoToken;
  uint32_t rank = kNoRank;
  Token merged = kNoToken;
};

class MergeTable {
 public:
  explicit MergeTable(size_t count) : slots_(std::bit_ceil(count + count / 2 + 1)), filter_(slots_.size()) {}

  void add(const Merge& merge) {
    const uint64_t hash = hash_of(merge.left, merge.right);
    filter_[home_of(hash)] |= filter_bit(hash);
    slots_[slot_of(hash, merge.left, merge.right)] = merge;
  }
  // The rank is kNoRank if the two do not merge.
  Merge find(Token left, Token right) const {
    const uint64_t hash = hash_of(left, right);
    return (filter_[home_of(hash)] & filter_bit(hash)) == 0 ? Merge() : slots_[slot_of(hash, left, right)];
  }

 private:
  uint64_t hash_of(Token left, Token right) const {
    const uint64_t hash =
        ((static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right)) ^ seed_) * 0x9E3779B97F4A7C15;
    return (hash ^ hash >> 32) * 0xD6E8FEB86659FD93;
  }
  size_t home_of(uint64_t hash) const { return hash >> 32 & (slots_.size() - 1); }
  static uint8_t filter_bit(uint64_t hash) { return 1U << (hash >> 61); }
  size_t slot_of(uint64_t hash, Token left, Token right) const {
    for (size_t index = home_of(hash);; index = (index + 1) & (slots_.size() - 1)) {
      const Merge& slot = slots_[index];
      if (slot.rank == kNoRank || (slot.left == left && slot.right == right)) return index;
    }
  }

  uint64_t seed_ = unforeseeable_seed();
  std::vector<Merge> slots_;
  // Most pairs do not merge. This Bloom filter says so, and is small enough to stay in the processor's cache.
  std::vector<uint8_t> filter_;
};

// Merges the symbols of one word, which form a linked list.
class Merger : public WordModel::Scratch {
 public:
  explicit Merger(const MergeTable& table) : table_(table) {}

  void clear() { symbols_.clear(); }
  void add(Token id, size_t size) {
    const auto index = static_cast<uint32_t>(symbols_.size());
    symbols_.push_back({id, static_cast<uint32_t>(size), index - 1, index + 1});
  }

  void merge_all(Avoided avoided, WordTokens& tokens) {
    avoided_ = avoided;
    if (symbols_.size() <= kFewSymbols) {
      merge_by_scanning();
    } else {
      merge_by_queue();
    }
    size_t at = 0;
    for (uint32_t index = 0; index < symbols_.size(); index = symbols_[index].next) {
      tokens.add(symbols_[index].id, at, at + symbols_[index].size);
      at += symbols_[index].size;
    }
  }

 private:
  static constexpr size_t kFewSymbols = 32;
  static constexpr size_t kManySymbols = 4096;

  // An index past the last symbol stands for no neighbor.
  struct Symbol {
    Token id;
    uint32_t size;
    uint32_t previous;
    uint32_t next;
    uint32_t rank = kNoRank;  // Of the merge with the next symbol.
    Token merged = kNoToken;
  };

  void look_up(uint32_t index) {
    if (index >= symbols_.size()) return;
    Symbol& symbol = symbols_[index];
    symbol.rank = kNoRank;
    if (symbol.next >= symbols_.size()) return;
    const Merge merge = table_.find(symbol.id, symbols_[symbol.next].id);
    if (avoided_.contains(merge.merged)) return;
    symbol.rank = merge.rank;
    symbol.merged = merge.merged;
  }

  void merge_with_next(uint32_t index) {
    Symbol& left = symbols_[index];
    Symbol& right = symbols_[left.next];
    left.id = left.merged;
    left.size += right.size;
    left.next = right.next;
    right.rank = kNoRank;
    if (left.next < symbols_.size()) symbols_[left.next].previous = index;
    look_up(left.previous);
    look_up(index);
  }

  void merge_by_scanning() {
    for (uint32_t index = 0; index < symbols_.size(); ++index) look_up(index);
    while (symbols_.size() > 1) {
      const auto lowest = std::ranges::min_element(symbols_, {}, &Symbol::rank);
      if (lowest->rank == kNoRank) return;
      merge_with_next(static_cast<uint32_t>(lowest - symbols_.begin()));
    }
  }

  // A heap orders the merges by rank and position. In a long word, merges of a rank above the present one
  // wait in a list for each rank, so that the heap stays small and the time is linear.
  void merge_by_queue() {
    heap_.clear();
    waiting_.clear();
    present_rank_ = symbols_.size() < kManySymbols ? kNoRank : 0;
    for (uint32_t index = 0; index < symbols_.size(); ++index) {
      look_up(index);
      enqueue(index);
    }
    drain_heap();
    while (!waiting_.empty()) {
      stop_if_cancelled();
      auto list = waiting_.extract(waiting_.begin());
      present_rank_ = list.key();
      if (!std::ranges::is_sorted(list.mapped())) std::ranges::stable_sort(list.mapped());
      for (const uint32_t index : list.mapped()) {
        merge_if_current(index, present_rank_);
        drain_heap();
      }
    }
  }

  void enqueue(uint32_t index) {
    if (index >= symbols_.size() || symbols_[index].rank == kNoRank) return;
    const uint32_t rank = symbols_[index].rank;
    if (rank > present_rank_) return waiting_[rank].push_back(index);
    heap_.push_back(uint64_t{rank} << 32 | index);
    std::ranges::push_heap(heap_, std::greater());
  }

  void drain_heap() {
    while (!heap_.empty()) {
      std::ranges::pop_heap(heap_, std::greater());
      const uint64_t lowest = heap_.back();
      heap_.pop_back();
      merge_if_current(static_cast<uint32_t>(lowest), static_cast<uint32_t>(lowest >> 32));
    }
  }

  void merge_if_current(uint32_t index, uint32_t rank) {
    if (symbols_[index].rank != rank) return;
    merge_with_next(index);
    enqueue(symbols_[index].previous);
    enqueue(index);
  }

  const MergeTable& table_;
  Avoided avoided_;
  std::vector<Symbol> symbols_;
  std::vector<uint64_t> heap_;
  std::map<uint32_t, std::vector<uint32_t>> waiting_;
  uint32_t present_rank_ = 0;
};

class Bpe final : public WordModel {
 public:
  Bpe(const Json& settings, const std::vector<Json>& merges)
      : prefix_(text_of(settings, "continuing_subword_prefix", "")),
        suffix_(text_of(settings, "end_of_word_suffix", "")),
        names_unknown_(settings.find("unk_token")),
        fuse_unknown_(flag_of(settings, "fuse_unk", false)),
        ignore_merges_(flag_of(settings, "ignore_merges", false)),
        merges_(merges.size()) {
    const std::optional<Json> dropout = settings.find("dropout");
    check(!dropout || dropout->real() == 0, "'dropout' makes the tokens random. Set it to null");
    check(prefix_.size() + suffix_.size() <= kMaxAffixBytes, "its prefix and suffix are longer than {} bytes",
          kMaxAffixBytes);
    read_vocabulary(settings["vocab"], false);
    if (names_unknown_) unknown_ = vocabulary_.find(text_of(settings["unk_token"]));
    if (flag_of(settings, "byte_fallback", false)) enable_byte_fallback();
    uint32_t rank = 0;
    for (const Json& merge : merges) read_merge(merge, rank++);
    for (char32_t c = 0; c < short_characters_.size(); ++c) {
      std::string character;
      append_character(character, c);
      short_characters_[c] = vocabulary_.find(character);
    }
  }

  std::unique_ptr<Scratch> make_scratch() const override { return std::make_unique<Merger>(merges_); }

  void tokenize(std::string_view word, Avoided avoided, Scratch& scratch, WordTokens& tokens) const override {
    if (ignore_merges_) {
      const Token id = avoided.filter(vocabulary_.find(word));
      if (id != kNoToken) return tokens.add(id, 0, word.size());
    }
    auto& merger = static_cast<Merger&>(scratch);
    merger.clear();
    add_symbols(word, avoided, merger);
    merger.merge_all(avoided, tokens);
  }

  // A tokenizer in SentencePiece's style has the whole text for a word, but no merge crosses most of its
  // spaces.
  size_t independent_prefix(std::string_view word) const override {
    if (ignore_merges_ || !prefix_.empty() || !suffix_.empty()) return word.size();
    for (size_t at = 1; at < word.size(); ++at) {
      if (joints_[joint(word[at - 1], word[at])] || is_continuation(word[at])) continue;
      if (character_token(word, at) != kNoToken &&
          character_token(word, previous_character(word, at)) != kNoToken)
        return at;
    }
    return word.size();
  }

 private:
  static constexpr size_t kMaxAffixBytes = 64;

  static size_t joint(char left, char right) {
    return static_cast<uint8_t>(left) << 8 | static_cast<uint8_t>(right);
  }

  void read_merge(const Json& merge, uint32_t rank) {
    if (merge.is_list()) {
      const std::vector<Json> pair = merge.items();
      check(pair.size() == 2, "the merge {} must be two tokens", rank);
      return add_merge(pair[0].string(), pair[1].string(), rank);
    }
    std::string_view text = merge.string();
    if (text.starts_with("#version")) return;
    check(std::ranges::count(text, ' ') == 1, "the merge {} must be two tokens", rank);
    const std::string_view left = take_until(text, ' ');
    add_merge(left, text, rank);
  }

  void add_merge(std::string_view left, std::string_view right, uint32_t rank) {
    const std::string_view tail = right.substr(std::min(prefix_.size(), right.size()));
    const Merge merge{vocabulary_.find(left), vocabulary_.find(right), rank, vocabulary_.find(left, tail)};
    check(merge.left != kNoToken && merge.right != kNoToken && merge.merged != kNoToken,
          "the merge of '{}' and '{}' needs a token that is not in the vocabulary", left, right);
    merges_.add(merge);
    if (!left.empty() && !tail.empty()) joints_.set(joint(left.back(), tail.front()));
  }

  Token character_token(std::string_view word, size_t at) const {
    const char32_t c = character_at(word, at);
    if (c < short_characters_.size()) return short_characters_[c];
    return vocabulary_.find(word.substr(at, character_size(word[at])));
  }

  // As in `tokenizers`, an unknown character waits for the next known one, even past bytes that fall back.
  // Without an unknown token it is left out.
  void add_symbols(std::string_view word, Avoided avoided, Merger& merger) const {
    const bool has_affixes = !prefix_.empty() || !suffix_.empty();
    std::string affixed;
    size_t unknown_size = 0;
    const auto add_unknown = [&] {
      if (unknown_size > 0) merger.add(unknown_token(), unknown_size);
      unknown_size = 0;
    };
    for (size_t at = 0, size = 0; at < word.size(); at += size) {
      size = character_size(word[at]);
      std::string_view name = word.substr(at, size);
      if (has_affixes) {
        affixed.assign(at > 0 ? prefix_ : "").append(name).append(at + size == word.size() ? suffix_ : "");
        name = affixed;
      }
      const Token id = has_affixes ? vocabulary_.find(name) : character_token(word, at);
      // A special token of one character may be the only way to write that character.
      if (id != kNoToken && !(avoided.contains(id) && can_spell(name))) {
        add_unknown();
        merger.add(id, size);
      } else if (can_spell(name)) {
        for (const char byte : name) merger.add(byte_token(byte), 1);
      } else if (names_unknown_) {
        if (!fuse_unknown_) add_unknown();
        unknown_size += size;
      }
    }
    add_unknown();
  }

  std::string prefix_;
  std::string suffix_;
  bool names_unknown_;
  bool fuse_unknown_;
  bool ignore_merges_;
  MergeTable merges_;
  std::array<Token, 0x800> short_characters_{};  // The tokens of the characters of one or two bytes.
  std::bitset<1 << 16> joints_;                  // The pairs of bytes that meet in some merge.
};

}  // namespace

std::unique_ptr<const WordModel> read_bpe(const Json& settings) {
  return std::make_unique<Bpe>(settings, settings["merges"].items());
}

}  // namespace taper::text::tokenization
