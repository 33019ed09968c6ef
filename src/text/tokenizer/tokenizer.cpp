// The public classes Tokenizer and DecodeStream.
#include <taper/text/tokenizer.h>

#include "base/context.h"
#include "base/file.h"
#include "base/text.h"
#include "text/tokenizer/pipeline.h"

namespace taper::text {
namespace tokenization {
namespace {

// The work of tokenizing one byte, in the simple element operations that Context counts.
constexpr int64_t kCostPerByte = 32;

std::vector<Offsets> checked_literal_ranges(const std::vector<Offsets>& ranges, size_t text_size) {
  std::vector<Offsets> kept;
  size_t end = 0;
  for (const Offsets& range : ranges) {
    check(end <= range.begin && range.begin <= range.end && range.end <= text_size,
          "the literal ranges must lie in order within the text, and {} to {} does not", range.begin,
          range.end);
    end = range.end;
    if (range.begin < range.end) kept.push_back(range);
  }
  return kept;
}

Encoding encode_texts(const Pipeline& pipeline, std::string_view text, std::optional<std::string_view> pair,
                      const EncodeOptions& options, TruncationStrategy strategy) {
  std::array<TextTokens, 2> both;
  const std::span<TextTokens> texts(both.data(), pair ? 2 : 1);
  const size_t added = options.add_special_tokens ? pipeline.post_processor.added_count(texts.size()) : 0;
  check(options.max_length == 0 || options.max_length >= added,
        "max_length is {}, but the special tokens alone are {}", options.max_length, added);
  // The last text can end early, once it is known to be too long and to be the longer one.
  const bool ends_early = options.max_length > 0 && options.max_length < kMaxTextBytes &&
                          !options.count_truncated && !options.truncate_left;
  const auto enough = [&](bool is_last) {
    return ends_early && is_last ? std::max(options.max_length, both[0].ids.size()) + 1 : SIZE_MAX;
  };
  both[0] =
      pipeline.tokenize(text, options, checked_literal_ranges(options.literal, text.size()), enough(!pair));
  if (pair) both[1] = pipeline.tokenize(*pair, options, {}, enough(true));
  const size_t truncated = options.max_length == 0
                               ? 0
                               : truncate(texts, options.max_length - added, strategy, options.truncate_left);
  Encoding encoding = pipeline.post_processor.process(texts, options);
  encoding.truncated = truncated;
  return encoding;
}

std::vector<Token> unpadded_ids(const Pipeline& pipeline, const LengthSettings& lengths,
                                std::string_view text, std::optional<std::string_view> pair,
                                bool add_special_tokens) {
  const EncodeOptions options{.add_special_tokens = add_special_tokens,
                              .max_length = lengths.max_length,
                              .truncate_left = lengths.truncate_left,
                              .count_truncated = false};
  return encode_texts(pipeline, text, pair, options, lengths.strategy).ids;
}

void decode_token(const Pipeline& pipeline, Token id, bool skip_special_tokens, TokenDecoder::State& state,
                  std::string& text) {
  check(id >= 0, "a token's id must not be negative, but is {}", id);
  const std::optional<std::string_view> name = pipeline.tokens.name(id);
  if (name && !(skip_special_tokens && pipeline.tokens.is_skipped(id)))
    pipeline.decoder.push(*name, state, text);
}

constexpr LengthSettings kNoLengthSettings;

}  // namespace
}  // namespace tokenization

using namespace detail;

Tokenizer Tokenizer::from_file(const std::string& path) {
  const Bytes bytes = read_file(path);
  return with_error_context(path, [&] { return from_str(bytes.text()); });
}

Tokenizer Tokenizer::from_str(std::string_view json) {
  json = without_byte_order_mark(json);
  const JsonDocument document(json);
  const std::string_view version = tokenization::text_of(document.root(), "version", "1.0");
  check(version == "1.0", "the tokenizer's version is {}, and Taper reads 1.0", version);
  Tokenizer tokenizer;
  tokenizer.pipeline_ = std::make_shared<tokenization::Pipeline>(json, document.root());
  return tokenizer;
}

const tokenization::Pipeline& Tokenizer::parts() const {
  check(pipeline_ != nullptr, "the tokenizer is empty. Make one with from_file() or from_str()");
  return *pipeline_;
}

const std::string& Tokenizer::to_str() const { return parts().json; }

Tokenizer Tokenizer::without_truncation_or_padding() const {
  Tokenizer copy = *this;
  copy.truncates_and_pads_ = false;
  return copy;
}

std::vector<Token> Tokenizer::encode(std::string_view text, std::optional<std::string_view> pair,
                                     bool add_special_tokens) const {
  const auto& lengths = truncates_and_pads_ ? parts().lengths : tokenization::kNoLengthSettings;
  std::vector<Token> ids = tokenization::unpadded_ids(parts(), lengths, text, pair, add_special_tokens);
  lengths.pad({&ids, 1});
  return ids;
}

std::vector<std::vector<Token>> Tokenizer::encode_batch(std::span<const std::string_view> texts,
                                                        std::span<const std::string_view> pairs,
                                                        bool add_special_tokens) const {
  check(pairs.empty() || pairs.size() == texts.size(), "there are {} texts, but {} second texts",
        texts.size(), pairs.size());
  if (texts.empty()) return {};
  const auto& lengths = truncates_and_pads_ ? parts().lengths : tokenization::kNoLengthSettings;
  size_t bytes = 0;
  for (size_t i = 0; i < texts.size(); ++i) bytes += texts[i].size() + (pairs.empty() ? 0 : pairs[i].size());
  const auto cost = static_cast<int64_t>(bytes / texts.size() + 1) * tokenization::kCostPerByte;
  std::vector<std::vector<Token>> batch(texts.size());
  const ThreadScope scope;
  Context().parallel_for(std::ssize(texts), cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const auto pair = pairs.empty() ? std::nullopt : std::optional(pairs[i]);
      batch[i] = tokenization::unpadded_ids(parts(), lengths, texts[i], pair, add_special_tokens);
    }
  });
  lengths.pad(batch);
  return batch;
}

Encoding Tokenizer::encode_fully(std::string_view text, std::optional<std::string_view> pair,
                                 const EncodeOptions& options) const {
  return tokenization::encode_texts(parts(), text, pair, options,
                                    tokenization::TruncationStrategy::longest_first);
}

std::string Tokenizer::decode(std::span<const Token> ids, bool skip_special_tokens) const {
  const tokenization::Pipeline& pipeline = parts();
  tokenization::TokenDecoder::State state = pipeline.decoder.start();
  std::string text;
  for (const Token id : ids) tokenization::decode_token(pipeline, id, skip_special_tokens, state, text);
  pipeline.decoder.finish(state, text);
  return text;
}

std::optional<Token> Tokenizer::token_to_id(std::string_view token) const {
  const Token id = parts().tokens.find(token);
  return id == tokenization::kNoToken ? std::nullopt : std::optional(id);
}

std::optional<std::string> Tokenizer::id_to_token(Token id) const {
  return std::optional<std::string>(parts().tokens.name(id));
}

bool Tokenizer::is_special(Token id) const { return parts().tokens.is_special(id); }
size_t Tokenizer::get_vocab_size() const { return parts().tokens.vocabulary_size(); }

DecodeStream::DecodeStream(Tokenizer tokenizer, bool skip_special_tokens, std::span<const Token> context)
    : tokenizer_(std::move(tokenizer)),
      skip_special_tokens_(skip_special_tokens),
      state_(tokenizer_.parts().decoder.start()) {
  for (const Token id : context) step(id);
  // What is held back of the context comes out later. An unfinished character belongs to the text that ends
  // it.
  std::string held = DecodeStream(*this).finish();
  while (held.ends_with(tokenization::kReplacementCharacter))
    held.resize(held.size() - tokenization::kReplacementCharacter.size());
  unwanted_characters_ = tokenization::count_characters(held);
}

DecodeStream::DecodeStream(const DecodeStream&) = default;
DecodeStream::DecodeStream(DecodeStream&&) noexcept = default;
DecodeStream& DecodeStream::operator=(const DecodeStream&) = default;
DecodeStream& DecodeStream::operator=(DecodeStream&&) noexcept = default;
DecodeStream::~DecodeStream() = default;

std::string DecodeStream::without_context(const std::string& text) {
  size_t at = 0;
  for (; unwanted_characters_ > 0 && at < text.size(); --unwanted_characters_)
    at += tokenization::character_size(text[at]);
  return text.substr(at);
}

std::string DecodeStream::step(Token id) {
  std::string text;
  tokenization::decode_token(tokenizer_.parts(), id, skip_special_tokens_, state_, text);
  return without_context(text);
}

std::string DecodeStream::finish() {
  std::string text;
  tokenizer_.parts().decoder.finish(state_, text);
  return without_context(text);
}

}  // namespace taper::text
