#include "hipify/rules/custom_map.h"

#include "hipify/names/file_names.h"
#include "hipify/rules/free_text.h"

namespace taper::detail::hipify {
namespace {

// Tries the keys at each position where one may begin, in the order of the source.
class CustomMapper {
 public:
  CustomMapper(Editor& editor, const NameMap& names)
      : editor_(editor), tokens_(editor.tokens), source_(tokens_.source()), names_(names) {}

  void run() {
    for (size_t i = 0; i < tokens_.size(); ++i) {
      const Token& token = tokens_[i];
      match_comments_before(token.begin);
      if (token.kind == Token::line_end) continue;
      match_at(token.begin);
      if (token.kind == Token::header) match_in_path({token.begin + 1, token.end - 1}, tokens_.splices(i), 0);
      if (token.kind == Token::string && names_.options().strings)
        match_in_free_text(string_span(tokens_, i));
    }
    match_comments_before(source_.size());
  }

 private:
  void match_at(size_t at) {
    if (at < matched_end_) return;
    const std::optional<NameMap::CustomMatch> match = names_.match_custom(source_, at);
    if (!match) return;
    matched_end_ = at + match->length;
    const Span span = span_of(at, matched_end_);
    editor_.reserve(span);
    const std::string_view key = tokens_.bytes(span);
    if (key != match->replacement) editor_.rename(span, key, std::string(match->replacement), "Custom");
  }

  // Tries each offset in [begin, end) that is not in the middle of a word.
  void match_between(size_t begin, size_t end) {
    for (size_t at = begin; at < end; ++at) {
      if (!is_word_byte(source_[at - 1]) || !is_word_byte(source_[at])) match_at(at);
    }
  }

  // In free text a key may run past the path, as far as the offset `limit`, and the path then grows to hold
  // it.
  void match_in_path(Span path, const std::string& splices, size_t limit) {
    const size_t first_edit = editor_.changes.edits.size();
    match_between(path.begin, path.end);
    if (matched_end_ > path.end && matched_end_ <= limit) path = span_of(path.begin, matched_end_);
    map_edited_path(path, splices, first_edit);
  }

  // If the custom map changed only a part of a header's path, the built-in table still applies to the result.
  // The edits from `first_edit` on are the custom map's edits to the path.
  void map_edited_path(Span path, const std::string& splices, size_t first_edit) {
    std::vector<Edit>& edits = editor_.changes.edits;
    if (edits.size() == first_edit || edits.back().end > path.end) return;
    const bool is_wholly_replaced = edits.back().begin == path.begin && edits.back().end == path.end;
    if (is_wholly_replaced) return;
    std::vector<Edit> relative_edits(edits.begin() + static_cast<ptrdiff_t>(first_edit), edits.end());
    for (Edit& edit : relative_edits) {
      edit.begin -= path.begin;
      edit.end -= path.begin;
    }
    const std::string edited_path = apply_edits(tokens_.bytes(path), relative_edits);
    const std::optional<Mapping> mapping = names_.map_header(with_slashes(without_splices(edited_path)));
    if (!mapping || mapping->replacement.empty()) return;
    edits.resize(first_edit);
    edits.push_back({path, mapping->replacement + splices});
  }

  void match_in_free_text(Span span) {
    for (size_t at = span.begin + 1; at < span.end;) {
      const bool may_be_path =
          (source_[at - 1] == '<' || source_[at - 1] == '"') && is_word_byte(source_[at]);
      if (may_be_path) {
        const size_t end = word_run_end(source_.substr(0, span.end), at, "./");
        match_in_path(span_of(at, end), "", span.end);
        at = end;
      } else {
        match_between(at, at + 1);
        ++at;
      }
    }
  }

  void match_comments_before(size_t offset) {
    if (!names_.options().comments) return;
    const std::vector<Span>& comments = tokens_.comments();
    for (; next_comment_ < comments.size() && comments[next_comment_].begin < offset; ++next_comment_)
      match_in_free_text(comments[next_comment_]);
  }

  Editor& editor_;
  const Tokens& tokens_;
  std::string_view source_;
  const NameMap& names_;
  size_t matched_end_ = 0;  // The end of the last match. Matches do not overlap.
  size_t next_comment_ = 0;
};

}  // namespace

void apply_custom_map(Editor& editor, const NameMap& names) {
  if (names.may_have_custom_keys(editor.tokens.source())) CustomMapper(editor, names).run();
}

}  // namespace taper::detail::hipify
