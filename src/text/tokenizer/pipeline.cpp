#include "text/tokenizer/pipeline.h"

#include <utility>

#include "base/cancel.h"

namespace taper::text::tokenization {
namespace {

// The buffers that a longer text needed are not kept.
constexpr size_t kMaxKeptTextBytes = 1 << 16;
constexpr size_t kMaxIdleWorkspaces = 64;
constexpr size_t kWordsBetweenCancelChecks = 1 << 12;

// Tokenizes one text. Each method returns false once there are enough tokens.
class TextEncoder {
 public:
  TextEncoder(const Pipeline& pipeline, Workspace& workspace, const EncodeOptions& options,
              std::span<const Offsets> literal, size_t enough)
      : pipeline_(pipeline),
        cache_(workspace.cache),
        buffers_(workspace.buffers),
        options_(options),
        literal_(literal),
        enough_(enough) {}

  TextTokens encode(std::string_view text) {
    result_.ids.reserve(std::min(text.size(), kMaxKeptTextBytes) / 3 + 4);
    const auto in_literal = [&](size_t begin, size_t end) { return is_literal(begin, end); };
    pipeline_.tokens.raw().split(text, in_literal, [&](size_t begin, size_t end, Token id) {
      const std::string_view part = text.substr(begin, end - begin);
      if (id == kNoToken) return add_segment(part, begin);
      add_token(id, part, {begin, end});
      return wants_more();
    });
    return std::move(result_);
  }

 private:
  bool is_literal(size_t begin, size_t end) const {
    const auto range = std::ranges::upper_bound(literal_, begin, {}, &Offsets::end);
    return range != literal_.end() && range->begin < end;
  }

  void add_token(Token id, std::string_view text, Offsets offsets) {
    result_.ids.push_back(id);
    if (!options_.with_offsets) return;
    result_.offsets.push_back(offsets);
    if (pipeline_.post_processor.trims_offsets()) result_.margins.push_back(margins_of(text));
  }

  // A segment lies between the added tokens that are found before normalizing.
  bool add_segment(std::string_view text, size_t origin) {
    const TokenFinder& finder = pipeline_.tokens.normalized();
    const bool has_literal = is_literal(origin, origin + text.size());
    // The model's own vocabulary can hold the name of a special token.
    avoided_.ids = has_literal ? &pipeline_.tokens.special() : nullptr;
    const bool is_aligned = options_.with_offsets || (has_literal && finder.has_special_tokens()) ||
                            (origin == 0 && pipeline_.pre_tokenizer.marks_first_word());
    const Piece piece = pipeline_.normalizer.normalize(
        is_aligned ? align(text, origin, buffers_.spans) : Piece{text}, buffers_.normalizer);
    const auto in_literal = [&](size_t begin, size_t end) {
      return has_literal && is_literal(piece.spans[begin].begin, piece.spans[end - 1].end);
    };
    return finder.split(piece.text, in_literal, [&](size_t begin, size_t end, Token id) {
      const Piece part = piece.slice(begin, end);
      if (id == kNoToken) {
        return pipeline_.pre_tokenizer.for_each_word(part, buffers_.pre_tokenizer,
                                                     [&](Piece word) { return add_word(word); });
      }
      add_token(id, part.text, options_.with_offsets ? offsets_of(piece, begin, end) : Offsets());
      return wants_more();
    });
  }

  bool add_word(Piece word) {
    if (word.text.size() <= WordCache::kMaxWordBytes || options_.with_offsets ||
        pipeline_.pre_tokenizer.ends_in_byte_level())
      return add_tokens_of(word);
    for (std::string_view rest = word.text; !rest.empty();) {
      const size_t size = pipeline_.model->independent_prefix(rest);
      if (!add_tokens_of({rest.substr(0, size)})) return false;
      rest.remove_prefix(size);
    }
    return true;
  }

  bool wants_more() {
    if (++words_ % kWordsBetweenCancelChecks == 0) stop_if_cancelled();
    return result_.ids.size() < enough_;
  }

  bool add_tokens_of(Piece word) {
    const WordTokens* tokens = nullptr;
    if (word.text.size() <= WordCache::kMaxWordBytes) {
      const WordCache::Key key = WordCache::key_of(word.text);
      WordCache::Entry& entry = cache_.entry_for(key);
      if (!entry.holds(key)) tokens = &run_model(word.text, {});
      if ((!tokens || entry.store(key, *tokens)) && !has_avoided({entry.ids.data(), entry.count})) {
        for (size_t i = 0; i < entry.count; ++i)
          add_model_token(entry.ids[i], word, {entry.bounds[i], entry.bounds[i + 1]});
        return wants_more();
      }
    }
    if (!tokens || has_avoided(tokens->ids)) tokens = &run_model(word.text, avoided_);
    for (size_t i = 0; i < tokens->ids.size(); ++i) add_model_token(tokens->ids[i], word, tokens->spans[i]);
    return wants_more();
  }

  bool has_avoided(std::span<const Token> ids) const {
    return avoided_.ids && std::ranges::any_of(ids, [&](Token id) { return avoided_.contains(id); });
  }

  void add_model_token(Token id, Piece word, Span span) {
    if (!options_.with_offsets) return result_.ids.push_back(id);
    add_token(id, pipeline_.model->vocabulary().name(id), offsets_of(word, span.begin, span.end));
  }

  // The spans of the result are not empty, and lie within `word`.
  const WordTokens& run_model(std::string_view word, Avoided avoided) {
    const bool is_byte_level = pipeline_.pre_tokenizer.ends_in_byte_level();
    if (is_byte_level) word = spell_bytes(word);
    WordTokens& tokens = buffers_.word;
    tokens.clear();
    pipeline_.model->tokenize(word, avoided, *buffers_.model, tokens);
    for (Span& span : tokens.spans) {
      // Bytes that fall back take more room than their character, if it has a prefix or a suffix.
      span.end = std::min(span.end, static_cast<uint32_t>(word.size()));
      span.begin = std::min(span.begin, span.end - 1);
      if (is_byte_level) span = {buffers_.byte_of[span.begin], buffers_.byte_of[span.end - 1] + 1};
    }
    return tokens;
  }

  std::string_view spell_bytes(std::string_view word) {
    if (buffers_.byte_level.size() < 2 * word.size()) {
      buffers_.byte_level.resize(2 * word.size());
      buffers_.byte_of.resize(2 * word.size());
    }
    size_t size = 0;
    for (uint32_t at = 0; at < word.size(); ++at) {
      for (const char byte : byte_level_character(word[at])) {
        buffers_.byte_level[size] = byte;
        buffers_.byte_of[size++] = at;
      }
    }
    return {buffers_.byte_level.data(), size};
  }

  static Offsets offsets_of(Piece piece, size_t begin, size_t end) {
    return {piece.spans[begin].begin, piece.spans[end - 1].end};
  }

  const Pipeline& pipeline_;
  WordCache& cache_;
  Workspace::Buffers& buffers_;
  const EncodeOptions& options_;
  std::span<const Offsets> literal_;
  size_t enough_;
  Avoided avoided_;
  TextTokens result_;

  size_t words_ = 0;
};

void count_offsets_in_characters(std::string_view text, std::vector<Offsets>& offsets) {
  if (skip_ascii(text) == text.size()) return;
  std::vector<uint32_t> characters_before(text.size() + 1);
  for (size_t at = 0; at < text.size(); ++at)
    characters_before[at + 1] = characters_before[at] + (is_continuation(text[at]) ? 0 : 1);
  for (Offsets& range : offsets) range = {characters_before[range.begin], characters_before[range.end]};
}

}  // namespace

Pipeline::Pipeline(std::string_view json, const Json& root)
    : json(json),
      normalizer(root),
      pre_tokenizer(root),
      model(read_word_model(root["model"])),
      tokens(root, model->vocabulary(), normalizer),
      post_processor(root),
      decoder(root),
      lengths(root) {}

std::unique_ptr<Workspace> Pipeline::take_workspace() const {
  const std::lock_guard lock(mutex_);
  if (idle_workspaces_.empty()) return std::make_unique<Workspace>();
  std::unique_ptr<Workspace> workspace = std::move(idle_workspaces_.back());
  idle_workspaces_.pop_back();
  return workspace;
}

TextTokens Pipeline::tokenize(std::string_view text, const EncodeOptions& options,
                              std::span<const Offsets> literal, size_t enough) const {
  check(text.size() <= kMaxTextBytes, "a text may have {} bytes, and this one has {}", kMaxTextBytes,
        text.size());
  check_utf8(text, "the text");
  std::unique_ptr<Workspace> workspace = take_workspace();
  if (!workspace->buffers.model) workspace->buffers.model = model->make_scratch();
  workspace->cache.expect_text(text.size());
  TextTokens result = TextEncoder(*this, *workspace, options, literal, enough).encode(text);
  if (options.with_offsets && options.offsets_in_characters)
    count_offsets_in_characters(text, result.offsets);
  if (text.size() > kMaxKeptTextBytes) std::exchange(workspace->buffers, {});
  const std::lock_guard lock(mutex_);
  if (idle_workspaces_.size() < kMaxIdleWorkspaces) idle_workspaces_.push_back(std::move(workspace));
  return result;
}

}  // namespace taper::text::tokenization
