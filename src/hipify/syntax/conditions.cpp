#include "hipify/syntax/conditions.h"

#include <algorithm>

namespace taper::detail::hipify {
namespace {

Truth negated(Truth truth) {
  if (truth == Truth::unknown) return truth;
  return truth == Truth::yes ? Truth::no : Truth::yes;
}

// Whether the word is a project's own switch for one of the platforms, such as USE_ROCM or MYLIB_WITH_HIP.
bool is_switch_for(std::string_view word, std::string_view platforms) {
  const size_t last = word.rfind('_');
  if (last == std::string_view::npos || !is_among(word.substr(last + 1), platforms)) return false;
  const std::string_view head = word.substr(0, last);
  return is_among(head.substr(head.rfind('_') + 1), "USE WITH ENABLE HAVE HAS");
}

// A recursive descent parser of `||`, `&&`, `!`, `defined` and round brackets. Anything else is unknown, but
// for a few comparisons of a macro with a number.
class ConditionParser {
 public:
  ConditionParser(const Tokens& tokens, size_t first, Build build)
      : tokens_(tokens), build_(build), at_(first) {}

  Truth parse_macro() {
    const std::string_view word = tokens_.text(at_);
    ++at_;
    const Truth for_hip = is_defined_by_hip(word);
    if (for_hip != Truth::no) return build_ == Build::cuda ? Truth::no : for_hip;
    const Truth for_cuda = is_defined_by_cuda(word);
    if (for_cuda == Truth::no) return Truth::unknown;  // The macro belongs to neither platform.
    const bool is_translated = build_ == Build::translated && for_cuda == Truth::yes && word != "__NVCC__";
    return build_ == Build::cuda || is_translated ? for_cuda : Truth::no;
  }

  // `depth` counts the enclosing round brackets.
  Truth parse_or(int depth) {
    Truth truth = parse_and(depth);
    while (accept("||")) truth = std::max(truth, parse_and(depth));
    return truth;
  }

 private:
  static constexpr int kMaxDepth = 64;

  bool is_at_line_end() const { return tokens_.is(at_, Token::line_end) || tokens_.is(at_, Token::none); }
  bool is_at_operand_end() const {
    return is_at_line_end() || tokens_.is(at_, ')') || tokens_.spells(at_, "&&") || tokens_.spells(at_, "||");
  }
  bool accept(std::string_view punctuation) {
    if (!tokens_.spells(at_, punctuation)) return false;
    at_ += punctuation.size();
    return true;
  }

  void skip_to_operand_end() {
    for (int depth = 0; !is_at_line_end() && (depth > 0 || !is_at_operand_end()); ++at_) {
      if (tokens_.is(at_, '(')) ++depth;
      if (tokens_.is(at_, ')')) --depth;
    }
  }

  Truth parse_and(int depth) {
    Truth truth = parse_operand(depth);
    while (accept("&&")) truth = std::min(truth, parse_operand(depth));
    return truth;
  }

  Truth parse_operand(int depth) {
    bool is_negated = false;
    while (accept("!")) is_negated = !is_negated;
    const Truth primary = parse_primary(depth);
    const Truth left = is_negated ? negated(primary) : primary;
    return is_at_operand_end() ? left : parse_comparison(left);
  }

  // An undefined macro counts as 0, so `MACRO >= 700` is false. A defined switch counts as 1.
  Truth parse_comparison(Truth left) {
    const bool is_lower_bound = accept(">=") || accept(">") || accept("==");
    const size_t right = at_;
    skip_to_operand_end();
    if (at_ != right + 1) return Truth::unknown;  // The right side is more than one token.
    const bool is_positive = tokens_.is(right, Token::number) && !tokens_.text(right).starts_with('0');
    if (left == Truth::no && is_lower_bound && is_positive) return Truth::no;
    if (left == Truth::yes && tokens_.spells(right - 2, "==") && tokens_.text(right) == "1")
      return Truth::yes;
    return Truth::unknown;
  }

  Truth parse_primary(int depth) {
    if (tokens_.text(at_) == "defined") ++at_;
    if (tokens_.is(at_, Token::word)) return parse_macro();
    if (depth == kMaxDepth || !accept("(")) return Truth::unknown;
    const Truth truth = parse_or(depth + 1);
    return accept(")") ? truth : Truth::unknown;
  }

  const Tokens& tokens_;
  Build build_;
  size_t at_;  // The next token.
};

}  // namespace

bool is_hip_compiler_macro(std::string_view word) { return word == "__HIP__" || word == "__HIPCC__"; }

bool is_hip_on_nvidia_macro(std::string_view word) {
  return is_among(word, "__HIP_PLATFORM_NVIDIA__ __HIP_PLATFORM_NVCC__");
}

Truth is_defined_by_hip(std::string_view word) {
  if (is_hip_compiler_macro(word) || is_switch_for(word, "HIP ROCM") ||
      is_among(word, "__HIP_PLATFORM_AMD__ __HIP_PLATFORM_HCC__"))
    return Truth::yes;
  const bool may_be_defined = is_among(word, "__HIP_DEVICE_COMPILE__ __AMDGCN__ __AMDGPU__ ROCM_VERSION") ||
                              word.starts_with("HIP_VERSION") || word.starts_with("__gfx");
  return may_be_defined ? Truth::unknown : Truth::no;
}

Truth is_defined_by_cuda(std::string_view word) {
  if (is_among(word, "__CUDACC__ __NVCC__") || is_switch_for(word, "CUDA")) return Truth::yes;
  const bool may_be_defined = is_among(word, "__CUDA_ARCH__ __CUDA__") || is_hip_on_nvidia_macro(word);
  return may_be_defined ? Truth::unknown : Truth::no;
}

Truth evaluate_condition(const Tokens& tokens, size_t directive, Build build) {
  const std::string_view name = tokens.text(directive + 1);
  if (name == "else") return Truth::yes;
  ConditionParser parser(tokens, directive + 2, build);
  if (name.ends_with("ndef")) return negated(parser.parse_macro());
  if (name.ends_with("def")) return parser.parse_macro();
  return parser.parse_or(0);
}

}  // namespace taper::detail::hipify
