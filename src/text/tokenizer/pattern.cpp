#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <new>

#include "text/tokenizer/regex_translation.h"

namespace taper::text::tokenization {
namespace {

template <auto Free>
struct FreeWith {
  void operator()(auto* object) const { Free(object); }
};
template <class T, auto Free>
using Owned = std::unique_ptr<T, FreeWith<Free>>;

template <class T>
T* allocated(T* object) {
  if (!object) throw std::bad_alloc();
  return object;
}

std::string pcre2_message(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// Each thread keeps one, because making it would cost more than a short search.
pcre2_match_data* match_data() {
  thread_local const Owned<pcre2_match_data, pcre2_match_data_free> data(
      allocated(pcre2_match_data_create(1, nullptr)));
  return data.get();
}

// Limits that grow with the text, for a search that PCRE2's usual limits ended.
struct WideLimits {
  explicit WideLimits(size_t text_size) {
    constexpr size_t kPerByte = 64;
    const size_t limit = std::min<size_t>((1 << 24) + kPerByte * text_size, UINT32_MAX);
    stack.reset(pcre2_jit_stack_create(1 << 15, limit, nullptr));
    pcre2_jit_stack_assign(context.get(), nullptr, stack.get());
    pcre2_set_match_limit(context.get(), static_cast<uint32_t>(limit));
  }

  Owned<pcre2_match_context, pcre2_match_context_free> context{
    allocated(pcre2_match_context_create(nullptr))};
  Owned<pcre2_jit_stack, pcre2_jit_stack_free> stack;
};

}  // namespace

class CompiledRegex {
 public:
  CompiledRegex(std::string_view source, TranslatedRegex translation)
      : source_(source), bytes_(std::move(translation.bytes)) {
    const std::string pattern = "(*LF)" + translation.pattern;
    int error = 0;
    PCRE2_SIZE offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(), PCRE2_MULTILINE,
                              &error, &offset, nullptr));
    if (!code_) fail("{}", pcre2_message(error));
    // Where a process may not make machine code, PCRE2 interprets the expression.
    has_machine_code_ = pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE) == 0;
  }

  bool for_each_match(std::string_view text, MatchVisitor visit) const {
    if (skip_ascii(text) == text.size()) return search(text, visit);
    std::string subject(count_characters(text), 0);
    size_t at = 0;
    for (char& byte : subject) byte = static_cast<char>(bytes_[read_character(text, at)]);
    at = 0;
    size_t character = 0;
    const auto byte_position = [&](size_t wanted) {
      for (; character < wanted; ++character) at += character_size(text[at]);
      return at;
    };
    return search(subject, [&](size_t begin, size_t end) {
      const size_t first = byte_position(begin);
      return visit(first, byte_position(end));
    });
  }

 private:
  bool search(std::string_view subject, MatchVisitor visit) const {
    pcre2_match_data* const data = match_data();
    const PCRE2_SIZE* const found = pcre2_get_ovector_pointer(data);
    const auto match = has_machine_code_ ? pcre2_jit_match : pcre2_match;
    std::optional<WideLimits> limits;
    size_t last_end = std::string_view::npos;
    for (size_t at = 0; at <= subject.size();) {
      const int result = match(code_.get(), reinterpret_cast<PCRE2_SPTR>(subject.data()), subject.size(), at,
                               0, data, limits ? limits->context.get() : nullptr);
      if (result == PCRE2_ERROR_NOMATCH) break;
      if (result < 0) {
        if (limits) fail("the regular expression '{}' backtracks too much on this text", source_);
        limits.emplace(subject.size());
        continue;
      }
      const size_t begin = found[0];
      const size_t end = found[1];
      if (begin == end && end == last_end) {  // An empty match does not count right after another match.
        ++at;
        continue;
      }
      at = last_end = end;
      if (!visit(begin, end)) return false;
    }
    return true;
  }

  std::string source_;
  CharacterMap bytes_;
  Owned<pcre2_code, pcre2_code_free> code_;
  bool has_machine_code_ = false;
};

Pattern::Pattern(const Json& pattern) {
  const Json choice = pattern.choice();
  check(choice.name() == "String" || choice.name() == "Regex", "a pattern must be a String or a Regex");
  *this = choice.name() == "String" ? from_string(text_of(choice)) : from_regex(text_of(choice));
}

Pattern Pattern::from_string(std::string_view text) {
  if (text.empty()) return from_regex("");
  check(text.size() <= kMaxTokenBytes, "a pattern is longer than {} bytes", kMaxTokenBytes);
  Pattern pattern;
  pattern.string_ = text;
  return pattern;
}

Pattern Pattern::from_regex(std::string_view source) {
  Pattern pattern;
  with_error_context(format("the regular expression '{}'", source), [&] {
    pattern.regex_ = std::make_shared<CompiledRegex>(source, translate_regex(source));
  });
  return pattern;
}

bool Pattern::for_each_match(std::string_view text, MatchVisitor visit) const {
  if (text.empty()) return true;
  if (regex_) return regex_->for_each_match(text, visit);
  for (size_t at = text.find(string_); at != std::string_view::npos; at = text.find(string_, at)) {
    if (!visit(at, at + string_.size())) return false;
    at += string_.size();
  }
  return true;
}

}  // namespace taper::text::tokenization
