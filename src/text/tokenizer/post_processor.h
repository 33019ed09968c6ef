// The post-processor of a tokenizer.json, which puts special tokens around a text or a pair of texts.
#pragma once

#include <array>

#include "text/tokenizer/settings.h"

namespace taper::text::tokenization {

// How many characters at each end of a token are white space.
struct Margins {
  size_t leading = 0;
  size_t trailing = 0;
};
Margins margins_of(std::string_view token);

// The tokens of one text.
struct TextTokens {
  // Keeps `count` tokens, at the end if `cut_left` and otherwise at the start.
  void truncate(size_t count, bool cut_left);

  std::vector<Token> ids;
  std::vector<Offsets> offsets;  // Empty unless they are wanted.
  std::vector<Margins> margins;  // Empty unless the offsets are to be trimmed.
};

class PostProcessor {
 public:
  explicit PostProcessor(const Json& root);

  bool trims_offsets() const { return !trims_.empty(); }
  // How many special tokens it adds to one text or to two.
  size_t added_count(size_t texts) const;
  // Joins one text or two.
  Encoding process(std::span<TextTokens> texts, const EncodeOptions& options) const;

 private:
  // Special tokens, or else one of the texts.
  struct Item {
    std::optional<size_t> text;
    std::vector<Token> ids;
    int32_t type_id;
  };
  using Layout = std::vector<Item>;

  void add(std::string_view type, const Json& settings);
  static Layout read_layout(const Json& pieces, const Json& special_tokens, size_t texts);

  std::array<Layout, 2> layouts_;  // For one text and for two.
  bool has_own_layouts_ = false;
  std::vector<bool>
      trims_;  // For each time that offsets are trimmed, whether the first token's space was added.
};

}  // namespace taper::text::tokenization
