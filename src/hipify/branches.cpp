#include "hipify/branches.h"

#include <algorithm>
#include <optional>

namespace taper::detail::hipify {
namespace {

// In this order, `&&` is the minimum and `||` the maximum.
enum class Truth : uint8_t { no, unknown, yes };

Truth negated(Truth truth) {
  return truth == Truth::unknown ? truth : truth == Truth::yes ? Truth::no : Truth::yes;
}

// Which macros are defined. In a translation those of HIP are, and tests of CUDA's compiler have become
// theirs.
enum class Build : uint8_t { cuda, hip, translated };

// A project's own switch, such as USE_ROCM or MYLIB_WITH_HIP.
bool is_switch_for(std::string_view word, std::string_view platforms) {
  const size_t last = word.rfind('_');
  if (last == std::string_view::npos || !is_among(word.substr(last + 1), platforms)) return false;
  const std::string_view head = word.substr(0, last);
  return is_among(head.substr(head.rfind('_') + 1), "USE WITH ENABLE HAVE HAS");
}

bool is_hip_compiler(std::string_view word) { return word == "__HIP__" || word == "__HIPCC__"; }

// For each of these, the value is that in a build for the macro's own platform, and `no` for any other word.
Truth hip_macro(std::string_view word) {
  if (is_hip_compiler(word) || is_switch_for(word, "HIP ROCM") ||
      is_among(word, "__HIP_PLATFORM_AMD__ __HIP_PLATFORM_HCC__"))
    return Truth::yes;
  const bool may_be_defined = is_among(word, "__HIP_DEVICE_COMPILE__ __AMDGCN__ __AMDGPU__ ROCM_VERSION") ||
                              word.starts_with("HIP_VERSION") || word.starts_with("__gfx");
  return may_be_defined ? Truth::unknown : Truth::no;
}

bool is_hip_on_nvidia(std::string_view word) {
  return is_among(word, "__HIP_PLATFORM_NVIDIA__ __HIP_PLATFORM_NVCC__");
}

Truth cuda_macro(std::string_view word) {
  if (is_among(word, "__CUDACC__ __NVCC__") || is_switch_for(word, "CUDA")) return Truth::yes;
  return is_among(word, "__CUDA_ARCH__ __CUDA__") || is_hip_on_nvidia(word) ? Truth::unknown : Truth::no;
}

// Evaluates the line of an #if, an #elif or an #else, as far as the platform's macros decide it.
class Condition {
 public:
  Condition(const Tokens& tokens, size_t directive, Build build)
      : tokens_(tokens), build_(build), at_(directive + 2), name_(tokens.text(directive + 1)) {}

  Truth value() {
    if (name_ == "else") return Truth::yes;
    if (name_.ends_with("ndef")) return negated(macro(at_));
    return name_.ends_with("def") ? macro(at_) : either(0);
  }

 private:
  static constexpr int kDeepest = 64;

  Truth macro(size_t i) const {
    const std::string_view word = tokens_.text(i);
    if (const Truth truth = hip_macro(word); truth != Truth::no)
      return build_ == Build::cuda ? Truth::no : truth;
    if (const Truth truth = cuda_macro(word); truth != Truth::no) {
      const bool is_carried_over = build_ == Build::translated && truth == Truth::yes && word != "__NVCC__";
      return build_ == Build::cuda || is_carried_over ? truth : Truth::no;
    }
    return Truth::unknown;
  }

  bool is_at_line_end() const { return tokens_.is(at_, Token::line_end) || tokens_.is(at_, Token::edge); }
  bool is_at_operand_end() const {
    return is_at_line_end() || tokens_.is(at_, ')') || tokens_.spells(at_, "&&") || tokens_.spells(at_, "||");
  }
  bool take(std::string_view marks) {
    if (!tokens_.spells(at_, marks)) return false;
    at_ += marks.size();
    return true;
  }

  Truth either(int depth) {
    Truth truth = all(depth);
    while (take("||")) truth = std::max(truth, all(depth));
    return truth;
  }

  Truth all(int depth) {
    Truth truth = operand(depth);
    while (take("&&")) truth = std::min(truth, operand(depth));
    return truth;
  }

  Truth operand(int depth) {
    bool is_negated = false;
    while (take("!")) is_negated = !is_negated;
    const Truth plain = primary(depth);
    const Truth truth = is_negated ? negated(plain) : plain;
    if (is_at_operand_end()) return truth;
    // An undefined macro is 0, which reaches no version and no architecture.
    const bool is_bound = take(">=") || take(">") || take("==");
    const bool is_false = is_bound && truth == Truth::no && tokens_.is(at_, Token::number) &&
                          !tokens_.text(at_).starts_with('0');
    const bool is_true = truth == Truth::yes && tokens_.spells(at_ - 2, "==") && tokens_.text(at_) == "1";
    const size_t rest = at_;
    for (int open = 0; !is_at_line_end() && (open > 0 || !is_at_operand_end()); ++at_)
      open += tokens_.is(at_, '(') ? 1 : tokens_.is(at_, ')') ? -1 : 0;
    if (at_ != rest + 1) return Truth::unknown;
    return is_false ? Truth::no : is_true ? Truth::yes : Truth::unknown;
  }

  Truth primary(int depth) {
    if (tokens_.text(at_) == "defined") ++at_;
    if (tokens_.is(at_, Token::word)) return macro(at_++);
    if (depth == kDeepest || !take("(")) return Truth::unknown;
    const Truth truth = either(depth + 1);
    return take(")") ? truth : Truth::unknown;
  }

  const Tokens& tokens_;
  Build build_;
  size_t at_;
  std::string_view name_;
};

size_t line_end_of(const Tokens& tokens, size_t i) {
  while (i < tokens.size() && !tokens.is(i, Token::line_end)) ++i;
  return i;
}

// One branch of an #if, or its #endif.
struct Line {
  size_t directive;  // Its `#`.
  size_t chain;
  size_t next = SIZE_MAX;  // The place of the chain's next line among all lines.
};

// An #if with its #elif and #else lines.
struct Chain {
  std::vector<size_t> lines;  // Their places among all lines.
  bool tests_hip = false, tests_hip_compiler = false, tests_cuda = false, tests_cuda_compiler = false;
  // A test of HIP's compiler stands right beside it, or inside a later branch, in the place of an #elif.
  bool is_continued = false;
  bool is_ported = false;
};

// Follows one build through the lines of a chain.
class Path {
 public:
  explicit Path(Build build) : build_(build) {}

  // Whether the build takes the branch of the chain's next line.
  Truth enters(const Tokens& tokens, size_t directive) {
    const Truth truth = is_open_ ? Condition(tokens, directive, build_).value() : Truth::no;
    is_open_ &= truth != Truth::yes;
    return truth;
  }

 private:
  Build build_;
  bool is_open_ = true;
};

bool is_hips_own(const Tokens& tokens, size_t i) {
  const std::string_view text = tokens.text(i);
  if (tokens.is(i, Token::header)) return text.substr(1).starts_with("hip/") || text.starts_with("<hip");
  return text.starts_with("hip") && text.size() > 3 && (is_upper(text[3]) || text == "hipcub");
}

// The chains of a source, and which of them it has ported.
class Chains {
 public:
  explicit Chains(const Tokens& tokens) : tokens_(tokens) {
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (tokens.is(i, Token::directive)) meet(i);
    }
    for (Chain& chain : chains) chain.is_ported = is_ported(chain);
  }

  std::vector<Chain> chains;
  std::vector<Line> lines;  // In the order of the source.

 private:
  void meet(size_t i) {
    const std::string_view name = tokens_.text(i + 1);
    if (is_among(name, "if ifdef ifndef")) return begin(i);
    if (open_.empty() || !is_among(name, "elif elifdef elifndef else endif")) return;
    lines[chains[open_.back()].lines.back()].next = lines.size();
    if (name != "endif") return add_branch(i, open_.back());
    lines.push_back({i, open_.back()});
    open_.pop_back();
  }

  void begin(size_t i) {
    const bool has_neighbour =
        tokens_.text(i - 2) == "endif" && !lines.empty() && lines.back().directive == i - 3;
    const size_t neighbour = has_neighbour ? lines.back().chain : 0;
    Chain& chain = chains.emplace_back();
    add_branch(i, chains.size() - 1);
    if (!open_.empty() && chains[open_.back()].lines.size() > 1)
      chains[open_.back()].is_continued |= chain.tests_hip_compiler;
    if (has_neighbour) {
      chains[neighbour].is_continued |= chain.tests_hip_compiler;
      chain.is_continued = chains[neighbour].tests_hip_compiler;
    }
    open_.push_back(chains.size() - 1);
  }

  void add_branch(size_t directive, size_t index) {
    Chain& chain = chains[index];
    chain.lines.push_back(lines.size());
    lines.push_back({directive, index});
    const size_t end = line_end_of(tokens_, directive);
    for (size_t i = directive + 2; i < end; ++i) {
      const std::string_view word = tokens_.text(i);
      chain.tests_hip |= hip_macro(word) != Truth::no || is_hip_on_nvidia(word);
      chain.tests_hip_compiler |= is_hip_compiler(word);
      chain.tests_cuda |= cuda_macro(word) != Truth::no;
      chain.tests_cuda_compiler |= word == "__CUDACC__";
    }
  }

  bool uses_hip(const Line& branch) {
    if (!hip_names_) {
      hip_names_.emplace();
      for (size_t i = 0; i < tokens_.size(); ++i) {
        if (is_hips_own(tokens_, i)) hip_names_->push_back(i);
      }
    }
    const auto name = std::ranges::lower_bound(*hip_names_, branch.directive);
    return name != hip_names_->end() && (branch.next == SIZE_MAX || *name < lines[branch.next].directive);
  }

  bool uses_hip_without_cuda(const Chain& chain) {
    Path cuda(Build::cuda);
    return std::ranges::any_of(chain.lines, [&](size_t line) {
      return cuda.enters(tokens_, lines[line].directive) == Truth::no && uses_hip(lines[line]);
    });
  }

  // A line such as `#if defined(__CUDACC__) && defined(USE_ROCM)` holds only once it has been translated.
  bool needs_translation(const Line& line) const {
    const auto fails = [&](Build build) {
      return Condition(tokens_, line.directive, build).value() == Truth::no;
    };
    return fails(Build::cuda) && fails(Build::hip) && !fails(Build::translated);
  }

  bool is_ported(const Chain& chain) {
    return (chain.tests_hip || (chain.is_continued && chain.tests_cuda_compiler) ||
            (chain.tests_cuda && uses_hip_without_cuda(chain))) &&
           std::ranges::none_of(chain.lines, [&](size_t line) { return needs_translation(lines[line]); });
  }

  const Tokens& tokens_;
  std::vector<size_t> open_;
  std::optional<std::vector<size_t>> hip_names_;  // Most sources never need them.
};

// A chain whose lines are being passed.
struct Passage {
  Platform around;
  Path cuda{Build::cuda}, hip{Build::hip}, translated{Build::translated};
};

// Of a branch, inside another.
Platform within(Platform around, Platform own) {
  if (around == Platform::cuda || own == Platform::both) return around;
  return around == Platform::neither && own == Platform::hip ? around : own;
}

}  // namespace

Branches::Branches(const Tokens& tokens) {
  const Chains found(tokens);
  std::vector<Passage> open;
  Platform present = Platform::both;
  for (const Line& line : found.lines) {
    const Chain& chain = found.chains[line.chain];
    if (&line == &found.lines[chain.lines[0]]) open.push_back(Passage{present});
    Passage& passage = open.back();
    present = passage.around;
    start(tokens[line.directive].begin, present);
    if (tokens.text(line.directive + 1) == "endif") {
      open.pop_back();
      continue;
    }
    if (!chain.is_ported && !chain.tests_cuda) continue;
    const size_t end = line_end_of(tokens, line.directive);
    Platform own = Platform::both;
    if (chain.is_ported) {
      const bool has_cuda = passage.cuda.enters(tokens, line.directive) != Truth::no;
      const Truth hip = passage.hip.enters(tokens, line.directive);
      for (size_t i = line.directive + 2; i < end; ++i) {
        const bool is_moot = hip != Truth::unknown || cuda_macro(tokens.text(i)) != Truth::no;
        start(tokens[i].begin, is_moot ? Platform::cuda : present);
      }
      if (hip == Truth::no) own = has_cuda ? Platform::cuda : Platform::neither;
      if (hip != Truth::no && !has_cuda) own = Platform::hip;
    } else if (passage.translated.enters(tokens, line.directive) == Truth::no) {
      own = Platform::neither;
    }
    present = within(present, own);
    start(tokens[end].begin, present);
  }
}

void Branches::start(uint32_t place, Platform platform) {
  if (platform != (starts_.empty() ? Platform::both : starts_.back().platform))
    starts_.push_back({place, platform});
}

Platform Branches::find(uint32_t place) const {
  const auto next = std::ranges::upper_bound(starts_, place, {}, &Start::place);
  return next == starts_.begin() ? Platform::both : next[-1].platform;
}

}  // namespace taper::detail::hipify
