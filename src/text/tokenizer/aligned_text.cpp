#include "text/tokenizer/aligned_text.h"

#include <algorithm>

namespace taper::text::tokenization {

void Rewriter::start(Piece source) {
  source_ = source;
  text_.clear();
  edits_.clear();
}

void Rewriter::refuse_growth() const { fail("the tokenizer makes the text longer than {} bytes", max_size_); }

void Rewriter::replace_run(std::string_view text, size_t count) {
  write(text);
  if (!source_.spans) return;
  const size_t written = count_characters(text);
  edits_.insert(edits_.end(), std::min(written, count), Edit::replace);
  if (written >= count) {
    edits_.insert(edits_.end(), written - count, Edit::append);
    return;
  }
  // `tokenizers` charges a removal to the last character written. At the very start the removal is lost, and
  // all later offsets are early.
  if (edits_.empty()) return;
  size_t removed = count - written;
  if (edits_.back() == Edit::append) {
    edits_.back() = Edit::replace;
    --removed;
  }
  edits_.insert(edits_.end(), removed, Edit::drop);
}

Piece Rewriter::finish() {
  if (!source_.spans || text_.empty()) return {text_};
  spans_.resize(text_.size());
  const size_t last = source_.text.size() - 1;
  const uint32_t start = source_.spans[0].begin;
  size_t cursor = 0;
  size_t written = 0;
  for (const Edit edit : edits_) {
    Span span = source_.spans[std::min(cursor, last)];
    if (edit == Edit::append) span = cursor == 0 ? Span{start, start} : source_.spans[cursor - 1];
    if ((edit == Edit::replace || edit == Edit::drop) && cursor <= last)
      cursor += character_size(source_.text[cursor]);
    if (edit == Edit::drop) continue;
    for (const size_t end = written + character_size(text_[written]); written < end; ++written)
      spans_[written] = span;
  }
  return {text_, spans_.data()};
}

Piece align(std::string_view text, size_t origin, std::vector<Span>& spans) {
  spans.resize(text.size());
  for (size_t at = 0; at < text.size();) {
    const size_t end = at + character_size(text[at]);
    const Span span{static_cast<uint32_t>(origin + at), static_cast<uint32_t>(origin + end)};
    for (; at < end; ++at) spans[at] = span;
  }
  return {text, spans.data()};
}

Piece to_byte_level(Piece piece, Rewriter& rewriter) {
  rewriter.start(piece);
  for (const char byte : piece.text) {
    if (is_continuation(byte)) {
      rewriter.append(byte_level_character(byte));
    } else {
      rewriter.replace(byte_level_character(byte));
    }
  }
  return rewriter.finish();
}

}  // namespace taper::text::tokenization
