// Text that remembers which of its bytes the caller gave, and Python's operations on such text.
#pragma once

#include <taper/text/tokenizer.h>

#include <string>
#include <string_view>
#include <vector>

#include "text/chat/budget.h"
#include "text/tokenizer/utf8.h"

namespace taper::text::jinja {

inline constexpr size_t kNowhere = std::string_view::npos;

// Valid UTF-8. A byte is marked if it came from a message or a variable, and not from the template.
class Text {
 public:
  Text() = default;
  explicit Text(std::string_view bytes, bool marked = false) { append(bytes, marked); }

  std::string_view view() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  bool empty() const { return bytes_.empty(); }
  bool is_marked(size_t at) const { return marks_[at] != 0; }
  // The longest runs of marked bytes, in order.
  std::vector<Offsets> marked_ranges() const;

  Text& append(std::string_view bytes, bool marked = false);
  Text& append(const Text& other, size_t begin = 0, size_t end = kNowhere);
  Text& append_repeated(const Text& other, int64_t count);
  Text part(size_t begin, size_t end = kNowhere) const;

 private:
  std::string bytes_;
  std::string marks_;  // One for each byte.
};

using tokenization::read_character;
// Returns the character that ends at `at`, and moves `at` to its start.
char32_t previous_character(std::string_view text, size_t& at);
std::string encode_character(char32_t character);
int64_t count_characters(std::string_view text);
// The offset of the character with that index, or the size of the text if it has too few.
size_t character_offset(std::string_view text, int64_t index);

// These answer as Python's str.isspace() and its kin do.
bool is_space(char32_t character);
bool is_letter(char32_t character);
bool is_decimal(char32_t character);
bool is_upper(char32_t character);
bool is_lower(char32_t character);
bool is_printable(char32_t character);

// These return kNowhere if there is no match. Unlike std::string's, they are charged for their work.
size_t find_first(std::string_view text, std::string_view wanted, size_t from = 0);
size_t find_last(std::string_view text, std::string_view wanted);

enum class Side : uint8_t { left, right, both };
// Removes any of `characters`, or white space if it is null.
Text strip(const Text& text, Side side, const Text* characters = nullptr);
// Fills up to `width` characters, on that side.
Text pad(const Text& text, int64_t width, Side side, const Text& fill = Text(" "));
// A negative count means all.
Text replace(const Text& text, std::string_view from, const Text& to, int64_t count = -1);
// A null separator means runs of white space. The limit counts from the left or from the right.
std::vector<Offsets> split(std::string_view text, const Text* separator, int64_t limit, Side from);
std::vector<Offsets> split_lines(std::string_view text, bool keep_ends);

enum class Case : uint8_t {
  lower,
  upper,
  capitalized,
  // Python's str.title(), where a word is a run of cased letters.
  title,
  // Jinja's filter, where a word starts after a space, a hyphen or an opening bracket.
  title_of_jinja,
};
Text change_case(const Text& text, Case to);
Text escape_html(const Text& text);

}  // namespace taper::text::jinja
