// Text that remembers, through every change, which bytes of the original each of its bytes stands for.
#pragma once

#include <algorithm>
#include <vector>

#include "text/tokenizer/utf8.h"

namespace taper::text::tokenization {

// Positions are 32 bits wide, so no text may be longer than this, before or after normalizing.
inline constexpr size_t kMaxTextBytes = size_t{1} << 30;

// A range of bytes. It is half the size of Offsets, because there is one for each byte of a text.
struct Span {
  uint32_t begin;
  uint32_t end;
};

// A view of a text. `spans` has an entry for each byte, or is null if nobody needs the alignment.
struct Piece {
  Piece slice(size_t begin, size_t end) const {
    return {{text.data() + begin, end - begin}, spans ? spans + begin : nullptr};
  }

  std::string_view text;
  const Span* spans = nullptr;
};

// Builds a changed copy of a piece from left to right. The edits move a cursor through the source's
// characters.
class Rewriter {
 public:
  // Starts again. The last result ends its life, so it must not be the source.
  void start(Piece source);
  // Makes it an error to write a longer result than this.
  void limit_size(size_t bytes) { max_size_ = std::min(bytes, kMaxTextBytes); }

  // Writes characters that each stand for the next character of the source.
  void replace(std::string_view text) {
    if (source_.spans) record(Edit::replace, text);
    write(text);
  }
  // Writes characters that stand for the character before the cursor.
  void append(std::string_view text) {
    if (source_.spans) record(Edit::append, text);
    write(text);
  }
  // Writes characters that stand for the character after the cursor.
  void prepend(std::string_view text) {
    if (source_.spans) record(Edit::prepend, text);
    write(text);
  }
  // Passes as many characters of the source as `text` has.
  void drop(std::string_view text) {
    if (source_.spans) record(Edit::drop, text);
  }
  // Writes one or more characters in place of the next character of the source.
  void expand(std::string_view text) {
    replace(text.substr(0, character_size(text[0])));
    append(text.substr(character_size(text[0])));
  }
  // Writes `text` in place of the next `count` characters, aligned as the normalizer Precompiled aligns it.
  void replace_run(std::string_view text, size_t count);

  // The result lives until the next start().
  Piece finish();

 private:
  enum class Edit : uint8_t { replace, append, prepend, drop };

  void record(Edit edit, std::string_view text) { edits_.insert(edits_.end(), count_characters(text), edit); }
  void write(std::string_view text) {
    if (text_.size() + text.size() > max_size_) refuse_growth();
    text_.append(text);
  }
  [[noreturn]] void refuse_growth() const;

  Piece source_;
  size_t max_size_ = kMaxTextBytes;
  std::string text_;
  std::vector<Edit> edits_;
  std::vector<Span> spans_;
};

// Aligns each byte of a text with its whole character. `origin` is where the text starts in the original.
Piece align(std::string_view text, size_t origin, std::vector<Span>& spans);

// Writes each byte as its byte-level character.
Piece to_byte_level(Piece piece, Rewriter& rewriter);

}  // namespace taper::text::tokenization
