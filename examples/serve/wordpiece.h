// The tokenizer of uncased BERT models.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

class WordPiece {
 public:
  // One piece on each line, as in vocab.txt.
  explicit WordPiece(const std::string& vocabulary);

  // At most `longest` ids, [CLS] and [SEP] included. Text that is not UTF-8 is a std::invalid_argument.
  std::vector<int64_t> encode(std::string_view text, size_t longest) const;

 private:
  void add_word(const std::string& word, std::vector<int64_t>& ids) const;

  std::unordered_map<std::string, int64_t> ids_;
};
