#include "text/tokenizer/added_tokens.h"

#include <algorithm>
#include <map>

#include "text/tokenizer/characters.h"

namespace taper::text::tokenization {
namespace {

bool touches_a_word(std::string_view text, size_t begin, size_t end) {
  const CharacterMap& is_word = word_character_table();
  return (begin > 0 && is_word[character_at(text, previous_character(text, begin))]) ||
         (end < text.size() && is_word[character_at(text, end)]);
}

}  // namespace

TokenFinder::TokenFinder(std::vector<AddedToken> tokens)
    : tokens_(std::move(tokens)), names_(tokens_.size(), true) {
  Token position = 0;
  for (const AddedToken& token : tokens_) {
    check(!token.name.empty(), "normalizing leaves nothing of the added token {}", token.id);
    check(names_.find(token.name) == kNoToken, "normalizing makes two added tokens into '{}'", token.name);
    names_.add(token.name, position++);
    first_bytes_[static_cast<uint8_t>(token.name[0])] = true;
  }
}

bool TokenFinder::has_special_tokens() const { return std::ranges::any_of(tokens_, &AddedToken::special); }

const AddedToken* TokenFinder::longest_at(std::string_view text, size_t at, IsLiteral is_literal) const {
  const AddedToken* longest = nullptr;
  names_.for_each_prefix({}, text.substr(at), [&](size_t size, Token position) {
    if (!tokens_[position].special || !is_literal(at, at + size)) longest = &tokens_[position];
  });
  return longest;
}

bool TokenFinder::split(std::string_view text, IsLiteral is_literal, Visitor visit) const {
  size_t visited = 0;
  size_t stripped = 0;  // The end of the last white space that a token took from its right.
  for (size_t at = 0; at < text.size() && !tokens_.empty();) {
    const AddedToken* token =
        first_bytes_[static_cast<uint8_t>(text[at])] ? longest_at(text, at, is_literal) : nullptr;
    if (!token) {
      ++at;
      continue;
    }
    size_t begin = at;
    at += token->name.size();
    if (token->single_word && touches_a_word(text, begin, at)) continue;
    if (token->lstrip) {
      const size_t between = begin - std::min(begin, visited);
      begin = visited + skip_white_space_backward(text.substr(visited), between);
    }
    if (token->rstrip) stripped = skip_white_space(text, std::max(at, stripped));
    const size_t end = token->rstrip ? stripped : at;
    if (visited < begin && !visit(visited, begin, kNoToken)) return false;
    if (begin < end && !visit(begin, end, token->id)) return false;
    visited = end;
  }
  return visited == text.size() || visit(visited, text.size(), kNoToken);
}

// As in `tokenizers`, the ids in the file do not count: a token that the model lacks gets the next free id.
AddedTokens::AddedTokens(const Json& root, const Vocabulary& model, const Normalizer& normalizer)
    : model_(model), vocabulary_size_(model.size()) {
  const std::optional<Json> section = root.find("added_tokens");
  const std::vector<Json> entries = section ? section->items() : std::vector<Json>();
  contents_ = Vocabulary(entries.size());
  names_ = Vocabulary(entries.size());
  std::map<Token, AddedToken> tokens;
  Normalizer::Scratch scratch;
  for (const Json& entry : entries) {
    const std::string_view content = text_of(entry["content"]);
    if (content.empty()) continue;
    Token id = find(content);
    if (id == kNoToken) id = static_cast<Token>(vocabulary_size_++);
    if (contents_.find(content) == kNoToken) contents_.add(content, id);
    const bool normalized = entry["normalized"].boolean();
    if (entry["special"].boolean()) {
      special_.resize(std::max<size_t>(special_.size(), id + 1));
      special_[id] = true;
    }
    tokens[id] = {id,
                  std::string(normalized ? normalizer.normalize({content}, scratch).text : content),
                  entry["single_word"].boolean(),
                  entry["lstrip"].boolean(),
                  entry["rstrip"].boolean(),
                  normalized,
                  is_special(id)};
  }
  std::vector<AddedToken> raw;
  std::vector<AddedToken> normalized;
  for (const auto& [id, token] : tokens) {
    names_.add(token.name, id);
    (token.normalized ? normalized : raw).push_back(token);
  }
  raw_ = TokenFinder(std::move(raw));
  normalized_ = TokenFinder(std::move(normalized));
}

Token AddedTokens::find(std::string_view name) const {
  const Token id = contents_.find(name);
  return id == kNoToken ? model_.find(name) : id;
}

std::optional<std::string_view> AddedTokens::name(Token id) const {
  if (names_.has(id)) return names_.name(id);
  if (model_.has(id)) return model_.name(id);
  return std::nullopt;
}

bool AddedTokens::is_skipped(Token id) const {
  return names_.has(id) && is_special(contents_.find(names_.name(id)));
}

}  // namespace taper::text::tokenization
