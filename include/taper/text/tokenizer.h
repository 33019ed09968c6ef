// Text to token ids and back, as the `tokenizers` library does it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace taper::text {

// A token's id.
using Token = int32_t;

// The bytes of a text from `begin` up to `end`.
struct Offsets {
  // The first byte.
  size_t begin = 0;
  // The byte after the last.
  size_t end = 0;
};

// Options of Tokenizer::encode_fully().
struct EncodeOptions {
  // Adds the tokens that the model expects around a text, such as [CLS] and [SEP].
  bool add_special_tokens = true;
  // Cuts the text, or the longer of a pair first, to this many tokens in all. 0 cuts nothing.
  size_t max_length = 0;
  // Cuts from the start of a text, and not from its end.
  bool truncate_left = false;
  // Fills Encoding::offsets.
  bool with_offsets = false;
  // Parts of the first text, in order, inside which a special token's name is ordinary text.
  std::vector<Offsets> literal = {};
  // Counts the offsets in characters, as Python indexes a string, and not in bytes.
  bool offsets_in_characters = false;
  // If this is false, a long text is read only as far as `max_length` needs. Encoding::truncated is then
  // above 0 if tokens were cut, but may be less than their number.
  bool count_truncated = true;
};

// The tokens of a text or a pair of texts.
struct Encoding {
  // The tokens' ids.
  std::vector<Token> ids;
  // For each token, its `token_type_ids` entry.
  std::vector<int32_t> type_ids;
  // For each token, 1 if the post-processor added it, and otherwise 0.
  std::vector<uint8_t> special_tokens_mask;
  // For each token, the bytes of its own text that it stands for.
  std::vector<Offsets> offsets;
  // How many tokens `max_length` cut off.
  size_t truncated = 0;
};

namespace tokenization {
class Pipeline;
struct DecoderState;
}  // namespace tokenization

// A tokenizer from a tokenizer.json. It never changes, so copies are cheap and threads may share one.
class Tokenizer {
 public:
  // Reads a tokenizer.json. It throws an Error that names any part that Taper cannot reproduce.
  static Tokenizer from_file(const std::string& path);
  // Does the same for the file's text.
  static Tokenizer from_str(std::string_view json);
  // Returns the text that the tokenizer was read from.
  const std::string& to_str() const;
  // Returns a copy whose encode() and encode_batch() ignore the file's sections `truncation` and `padding`.
  Tokenizer without_truncation_or_padding() const;

  // Returns the ids of a text in UTF-8, or of a pair of texts. It truncates and pads if the file says so.
  std::vector<Token> encode(std::string_view text, std::optional<std::string_view> pair = {},
                            bool add_special_tokens = true) const;
  // Encodes many texts on Taper's threads. `pairs` is empty, or has a second text for each.
  std::vector<std::vector<Token>> encode_batch(std::span<const std::string_view> texts,
                                               std::span<const std::string_view> pairs = {},
                                               bool add_special_tokens = true) const;
  // Also gives type ids and offsets. It truncates only as `options` says, and never pads.
  Encoding encode_fully(std::string_view text, std::optional<std::string_view> pair = {},
                        const EncodeOptions& options = {}) const;
  // Returns the text of some ids, in valid UTF-8. An id past the vocabulary has no text.
  std::string decode(std::span<const Token> ids, bool skip_special_tokens = true) const;

  // Returns the id of a token's name, if there is such a token.
  std::optional<Token> token_to_id(std::string_view token) const;
  // Returns the name of a token, if there is such an id.
  std::optional<std::string> id_to_token(Token id) const;
  // Returns whether a token is one that decode() can skip.
  bool is_special(Token id) const;
  // Returns the number of tokens, with the added ones.
  size_t get_vocab_size() const;

 private:
  friend class DecodeStream;
  const tokenization::Pipeline& parts() const;

  std::shared_ptr<const tokenization::Pipeline> pipeline_;
  bool truncates_and_pads_ = true;
};

// Decodes one token at a time. The pieces are valid UTF-8, and join to what decode() gives for all the ids.
class DecodeStream {
 public:
  // `context` holds earlier ids whose text is not wanted, such as a prompt. They decide about a first space.
  explicit DecodeStream(Tokenizer tokenizer, bool skip_special_tokens = true,
                        std::span<const Token> context = {});
  // A copy goes on from the same point by itself.
  DecodeStream(const DecodeStream& other);
  DecodeStream(DecodeStream&& other) noexcept;
  DecodeStream& operator=(const DecodeStream& other);
  DecodeStream& operator=(DecodeStream&& other) noexcept;
  ~DecodeStream();

  // Returns the text that this token completes, which may be empty.
  std::string step(Token id);
  // Returns what is still held back, such as an unfinished character.
  std::string finish();

 private:
  std::string without_context(const std::string& text);

  Tokenizer tokenizer_;
  bool skip_special_tokens_;
  std::vector<tokenization::DecoderState> state_;
  size_t unwanted_characters_ = 0;  // Those of the context that are still held back.
};

}  // namespace taper::text
