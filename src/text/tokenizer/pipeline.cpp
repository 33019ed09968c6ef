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
              std::span<const Offsets> literal, size_t enough) : pipeline_(pipeline),
        cache_(workspace.cache),
        buffers_(workspace.buffers),
        options_(options),
        literal_(literal), enough_(enough) {}

  TextTokens encode(std::string_view text) {
    result_.ids.reserve(std::min(text.size(), kMaxKeptTextBytes) / 3 + 4);
    const auto in_literal = [&](size_t begin, size_t end) { return is_literal(begin, end); };
    pipeline_.tokens.raw().split(text, in_literal, [&](size_t begin, size_t end, Token id) {
      const std::string_view part = text.substr(begin, end - begin);
      if (id == kNoToken) return add_segment(part, begin);
      add_token(id, part, {begin, end});
 count_word();
 return result_.ids.size() < enough_;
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
      return true;
    });
  }

  bool add_word(Piece word) {
    
    if (options_.with_offsets) {
      add_with_offsets(word);
    } else if (word.text.size() <= WordCache::kMaxWordBytes || pipeline_.pre_tokenizer.ends_in_byte_level()) {
      add_ids(word.text);
    } else {
      for (std::string_view rest = word.text; !rest.empty() && result_.ids.size() < enough_;) {
        const size_t size = pipeline_.model->independent_prefix(rest);
        add_ids(rest.substr(0, size));
        rest.remove_prefix(size);
      }
    }
    return result_.ids.size() < enough_;
  }

  void count_word() {
    if (++words_ % kWordsBetweenCancelChecks == 0) stop_if_cancelled();
  }

  // Fills buffers_.word, and returns the word as the model saw it.
  Piece run_model(Piece word, Avoided avoided) {
    if (pipeline_.pre_tokenizer.ends_in_byte_level()) word = to_byte_level(word, buffers_.byte_level);
    buffers_.word.clear();
    pipeline_.model->tokenize(word.text, avoided, *buffers_.model, buffers_.word);
    return word;
  }

  void add_ids(std::string_view word) {
    count_word();
    if (word.size() <= WordCache::kMaxWordBytes) {
      const WordCache::Key key = WordCache::key_of(word);
      WordCache::Entry& entry = cache_.entry_for(key);
      std::span<const Token> ids(entry.ids.data(), entry.count);
      if (!entry.holds(key)) {
        run_model({word}, {});
        ids = buffers_.word.ids;
        entry.store(key, ids);
      }
      if (!has_avoided(ids)) {
        for (const Token id : ids) result_.ids.push_back(id);
        return;
      }
    }
    run_model({word}, avoided_);
    result_.ids.insert(result_.ids.end(), buffers_.word.ids.begin(), buffers_.word.ids.end());
  }

  bool has_avoided(std::span<const Token> ids) const {
    return avoided_.ids && std::ranges::any_of(ids, [&](Token id) { return avoided_.contains(id); });
  }

  void add_with_offsets(Piece word) {
    count_word();
    word = run_model(word, avoided_);
    const WordTokens& tokens = buffers_.word;
    for (size_t i = 0; i < tokens.ids.size(); ++i) {
      // Bytes that fall back can take more room than their character, if it has a prefix or a suffix.
      const size_t end = std::min<size_t>(tokens.spans[i].end, word.text.size());
      const size_t begin = std::min<size_t>(tokens.spans[i].begin, end - 1);
      add_token(tokens.ids[i], pipeline_.model->vocabulary().name(tokens.ids[i]),
                offsets_of(word, begin, end));
    }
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
