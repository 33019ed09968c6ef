#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <new>

#include "base/cancel.h"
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

// Each thread keeps these, because making them would cost more than a short search.
struct ThreadMatchData {
  Owned<pcre2_match_data, pcre2_match_data_free> data{allocated(pcre2_match_data_create(1, nullptr))};
  Owned<pcre2_match_context, pcre2_match_context_free> context{
    allocated(pcre2_match_context_create(nullptr))};
};

// Finds matches in one subject. A match that backtracks far is tried again with higher limits, which are
// charged to a budget in proportion to the subject's size. So an expression cannot backtrack for quadratic or
// exponential time.
class Search {
 public:
  Search(const pcre2_code* code, bool has_machine_code, std::string_view subject)
      : code_(code),
        match_(has_machine_code ? pcre2_jit_match : pcre2_match),
        subject_(subject),
        budget_(kFreeSteps + kStepsPerByte * subject.size()) {}

  // The result is that of pcre2_match(). An error means that the budget is spent.
  int match_from(size_t at) {
    for (size_t steps = kUsualSteps;; steps *= 4) {
      pcre2_set_match_limit(own_.context.get(), static_cast<uint32_t>(std::min<size_t>(steps, UINT32_MAX)));
      pcre2_jit_stack_assign(own_.context.get(), nullptr, stack_.get());
      const int result = match_(code_, reinterpret_cast<PCRE2_SPTR>(subject_.data()), subject_.size(), at, 0,
                                own_.data.get(), own_.context.get());
      if (result >= PCRE2_ERROR_NOMATCH || 4 * steps > budget_) return result;
      budget_ -= 4 * steps;
      stop_if_cancelled();
      if (result == PCRE2_ERROR_JIT_STACKLIMIT) {
        if (stack_) return result;
        stack_.reset(allocated(
            pcre2_jit_stack_create(kUsualSteps, kStackPerByte * subject_.size() + (1 << 20), nullptr)));
      }
    }
  }

  size_t match_begin() const { return found_[0]; }
  size_t match_end() const { return found_[1]; }

 private:
  static constexpr size_t kUsualSteps = 1 << 12;
  static constexpr size_t kFreeSteps = 1 << 28;
  static constexpr size_t kStepsPerByte = 256;
  static constexpr size_t kStackPerByte = 64;

  static const ThreadMatchData& thread_match_data() {
    thread_local const ThreadMatchData data;
    return data;
  }

  const ThreadMatchData& own_ = thread_match_data();
  const PCRE2_SIZE* found_ = pcre2_get_ovector_pointer(own_.data.get());
  const pcre2_code* code_;
  decltype(&pcre2_match) match_;
  std::string_view subject_;
  size_t budget_;
  Owned<pcre2_jit_stack, pcre2_jit_stack_free> stack_;  // Null while the usual 32 KiB are enough.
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
    if (skip_ascii(text) == text.size()) return visit_matches(text, visit);
    std::string subject(count_characters(text), 0);
    size_t at = 0;
    for (char& byte : subject) byte = static_cast<char>(bytes_[read_character(text, at)]);
    at = 0;
    size_t character = 0;
    const auto byte_position = [&](size_t wanted) {
      for (; character < wanted; ++character) at += character_size(text[at]);
      return at;
    };
    return visit_matches(subject, [&](size_t begin, size_t end) {
      const size_t first = byte_position(begin);
      return visit(first, byte_position(end));
    });
  }

 private:
  bool visit_matches(std::string_view subject, MatchVisitor visit) const {
    Search search(code_.get(), has_machine_code_, subject);
    size_t last_end = std::string_view::npos;
    for (size_t at = 0; at <= subject.size();) {
      const int result = search.match_from(at);
      if (result == PCRE2_ERROR_NOMATCH) break;
      check(result >= 0, "the regular expression '{}' backtracks too much on this text", source_);
      const size_t begin = search.match_begin();
      const size_t end = search.match_end();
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
