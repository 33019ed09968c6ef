// All the parts of a tokenizer.json, and the way of a text through them.
#pragma once

#include "base/mutex.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/decoders.h"
#include "text/tokenizer/length_settings.h"
#include "text/tokenizer/models.h"
#include "text/tokenizer/post_processor.h"
#include "text/tokenizer/pre_tokenizers.h"
#include "text/tokenizer/word_cache.h"

namespace taper::text::tokenization {

// The memory that one thread encodes with.
struct Workspace {
  struct Buffers {
    std::vector<Span> spans;
    Normalizer::Scratch normalizer;
    PreTokenizer::Scratch pre_tokenizer;
    std::string byte_level;         // A word, with a character for each byte.
    std::vector<uint32_t> byte_of;  // For each byte of `byte_level`, its byte in the word.
    std::unique_ptr<WordModel::Scratch> model;
    WordTokens word;
  };

  Buffers buffers;
  WordCache cache;
};

class Pipeline {
 public:
  Pipeline(std::string_view json, const Json& root);

  // Returns the tokens of one text. It may leave out those after the first `enough`.
  TextTokens tokenize(std::string_view text, const EncodeOptions& options, std::span<const Offsets> literal,
                      size_t enough) const;

  const std::string json;
  const Normalizer normalizer;
  const PreTokenizer pre_tokenizer;
  const std::unique_ptr<const WordModel> model;
  const AddedTokens tokens;
  const PostProcessor post_processor;
  const TokenDecoder decoder;
  const LengthSettings lengths;

 private:
  std::unique_ptr<Workspace> take_workspace() const;

  mutable Mutex mutex_;
  mutable std::vector<std::unique_ptr<Workspace>> idle_workspaces_;
};

}  // namespace taper::text::tokenization
