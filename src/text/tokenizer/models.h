// The models of a tokenizer.json, which turn one word into tokens.
#pragma once

#include <array>
#include <memory>

#include "text/tokenizer/aligned_text.h"
#include "text/tokenizer/vocabulary.h"

namespace taper::text::tokenization {

// The tokens of one word.
struct WordTokens {
  void add(Token id, size_t begin, size_t end) {
    ids.push_back(id);
    spans.push_back({static_cast<uint32_t>(begin), static_cast<uint32_t>(end)});
  }
  void clear() {
    ids.clear();
    spans.clear();
  }

  std::vector<Token> ids;
  std::vector<Span> spans;  // In the word.
};

// The tokens that a model must not give for a word, except as the unknown token.
struct Avoided {
  bool contains(Token id) const { return ids && static_cast<size_t>(id) < ids->size() && (*ids)[id]; }
  Token filter(Token id) const { return contains(id) ? kNoToken : id; }

  const std::vector<bool>* ids = nullptr;
};

class WordModel {
 public:
  // Memory that a model keeps from one word to the next.
  struct Scratch {
    virtual ~Scratch() = default;
  };

  virtual ~WordModel() = default;
  virtual std::unique_ptr<Scratch> make_scratch() const { return std::make_unique<Scratch>(); }

  // Fills `tokens`, which starts empty. The word is not empty.
  virtual void tokenize(std::string_view word, Avoided avoided, Scratch& scratch,
                        WordTokens& tokens) const = 0;
  // The size of a start of `word` that has the same ids alone as it has in the word, and so has the rest.
  virtual size_t independent_prefix(std::string_view word) const { return word.size(); }

  const Vocabulary& vocabulary() const { return vocabulary_; }

 protected:
  // Reads an object of names and ids.
  void read_vocabulary(const Json& vocab, bool with_prefixes);
  // Finds the tokens <0x00> to <0xFF>.
  void enable_byte_fallback();
  // Whether byte fallback is enabled and has a token for each of these bytes.
  bool can_spell(std::string_view bytes) const;
  Token byte_token(char byte) const { return byte_tokens_[static_cast<uint8_t>(byte)]; }
  // Throws if the model has no unknown token.
  Token unknown_token() const;

  Vocabulary vocabulary_;
  Token unknown_ = kNoToken;

 private:
  std::vector<Token> byte_tokens_;
};

std::unique_ptr<const WordModel> read_word_model(const Json& settings);
std::unique_ptr<const WordModel> read_bpe(const Json& settings);

}  // namespace taper::text::tokenization
