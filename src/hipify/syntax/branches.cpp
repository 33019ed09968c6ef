#include "hipify/syntax/branches.h"

#include <algorithm>
#include <optional>

#include "hipify/syntax/conditions.h"

namespace taper::detail::hipify {
namespace {

size_t line_end_of(const Tokens& tokens, size_t i) {
  while (i < tokens.size() && !tokens.is(i, Token::line_end)) ++i;
  return i;
}

// An #if, #elif, #else or #endif line.
struct BranchLine {
  size_t directive;        // The line's # token.
  size_t chain;            // An index into IfChains::chains.
  size_t next = SIZE_MAX;  // The chain's next line, as an index into IfChains::lines.
};

// An #if with its #elif and #else lines.
struct IfChain {
  std::vector<size_t> lines;  // Indices into IfChains::lines. The #endif is not among them.
  bool tests_hip = false;
  bool tests_hip_compiler = false;
  bool tests_cuda = false;
  bool tests_cuda_compiler = false;
  // Whether another chain that tests for HIP's compiler does the work of an #elif for this one. That chain
  // stands directly before or after this one, or inside one of this chain's later branches.
  bool has_hip_neighbour = false;
  bool is_ported = false;
};

// Follows one build through the lines of a chain, in their order.
class BranchFollower {
 public:
  explicit BranchFollower(Build build) : build_(build) {}

  // Whether the build takes the branch that begins at this directive. It takes none after one that is
  // certain.
  Truth takes(const Tokens& tokens, size_t directive) {
    if (has_taken_) return Truth::no;
    const Truth truth = evaluate_condition(tokens, directive, build_);
    has_taken_ = truth == Truth::yes;
    return truth;
  }

 private:
  Build build_;
  bool has_taken_ = false;
};

bool is_hip_name_or_header(const Tokens& tokens, size_t i) {
  const std::string_view text = tokens.text(i);
  if (tokens.is(i, Token::header)) return text.substr(1).starts_with("hip/") || text.starts_with("<hip");
  return text.starts_with("hip") && text.size() > 3 && (is_upper(text[3]) || text == "hipcub");
}

// Finds all the chains of a source, and decides which of them the source has ported.
class IfChains {
 public:
  explicit IfChains(const Tokens& tokens) : tokens_(tokens) {
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (tokens.is(i, Token::directive)) visit_directive(i);
    }
    for (IfChain& chain : chains) chain.is_ported = is_ported(chain);
  }

  std::vector<IfChain> chains;
  std::vector<BranchLine> lines;  // In the order of the source.

 private:
  void visit_directive(size_t i) {
    const std::string_view name = tokens_.text(i + 1);
    if (is_among(name, "if ifdef ifndef")) return begin_chain(i);
    if (open_.empty() || !is_among(name, "elif elifdef elifndef else endif")) return;
    const size_t chain = open_.back();
    lines[chains[chain].lines.back()].next = lines.size();
    if (name != "endif") return add_branch(i, chain);
    lines.push_back({i, chain});
    open_.pop_back();
  }

  void begin_chain(size_t i) {
    const bool follows_endif =
        tokens_.text(i - 2) == "endif" && !lines.empty() && lines.back().directive == i - 3;
    const size_t previous = follows_endif ? lines.back().chain : 0;
    IfChain& chain = chains.emplace_back();
    add_branch(i, chains.size() - 1);
    const bool is_in_later_branch = !open_.empty() && chains[open_.back()].lines.size() > 1;
    if (is_in_later_branch) chains[open_.back()].has_hip_neighbour |= chain.tests_hip_compiler;
    if (follows_endif) {
      chains[previous].has_hip_neighbour |= chain.tests_hip_compiler;
      chain.has_hip_neighbour = chains[previous].tests_hip_compiler;
    }
    open_.push_back(chains.size() - 1);
  }

  void add_branch(size_t directive, size_t index) {
    IfChain& chain = chains[index];
    chain.lines.push_back(lines.size());
    lines.push_back({directive, index});
    const size_t end = line_end_of(tokens_, directive);
    for (size_t i = directive + 2; i < end; ++i) {
      const std::string_view word = tokens_.text(i);
      chain.tests_hip |= is_defined_by_hip(word) != Truth::no || is_hip_on_nvidia_macro(word);
      chain.tests_hip_compiler |= is_hip_compiler_macro(word);
      chain.tests_cuda |= is_defined_by_cuda(word) != Truth::no;
      chain.tests_cuda_compiler |= word == "__CUDACC__";
    }
  }

  // Whether one of HIP's names or headers appears in the branch.
  bool uses_hip(const BranchLine& branch) {
    if (!hip_tokens_) {
      hip_tokens_.emplace();
      for (size_t i = 0; i < tokens_.size(); ++i) {
        if (is_hip_name_or_header(tokens_, i)) hip_tokens_->push_back(i);
      }
    }
    const auto first = std::ranges::lower_bound(*hip_tokens_, branch.directive);
    return first != hip_tokens_->end() && (branch.next == SIZE_MAX || *first < lines[branch.next].directive);
  }

  bool uses_hip_where_cuda_does_not_go(const IfChain& chain) {
    BranchFollower cuda(Build::cuda);
    for (const size_t line : chain.lines) {
      if (cuda.takes(tokens_, lines[line].directive) == Truth::no && uses_hip(lines[line])) return true;
    }
    return false;
  }

  // A line such as `#if defined(__CUDACC__) && defined(USE_ROCM)` can be true only once it has been
  // translated.
  bool needs_translation(const BranchLine& line) const {
    const auto is_false = [&](Build build) {
      return evaluate_condition(tokens_, line.directive, build) == Truth::no;
    };
    return is_false(Build::cuda) && is_false(Build::hip) && !is_false(Build::translated);
  }

  bool is_ported(const IfChain& chain) {
    const bool knows_hip = chain.tests_hip || (chain.has_hip_neighbour && chain.tests_cuda_compiler) ||
                           (chain.tests_cuda && uses_hip_where_cuda_does_not_go(chain));
    return knows_hip &&
           std::ranges::none_of(chain.lines, [&](size_t line) { return needs_translation(lines[line]); });
  }

  const Tokens& tokens_;
  std::vector<size_t> open_;  // The chains that have not reached their #endif, innermost last.
  // The tokens that are HIP's names or headers. They are found on first use, which most sources never reach.
  std::optional<std::vector<size_t>> hip_tokens_;
};

// The state of a chain whose #endif has not been reached.
struct OpenChain {
  Target outer;  // The target of the code around the chain.
  BranchFollower cuda{Build::cuda};
  BranchFollower hip{Build::hip};
  BranchFollower translated{Build::translated};
};

Target target_of_branch(Truth cuda_takes, Truth hip_takes) {
  if (hip_takes == Truth::no) return cuda_takes == Truth::no ? Target::neither : Target::cuda;
  return cuda_takes == Truth::no ? Target::hip : Target::both;
}

// The target of a branch that is nested in code whose target is `outer`.
Target nested_target(Target outer, Target own) {
  if (outer == Target::cuda || own == Target::both) return outer;
  return outer == Target::neither && own == Target::hip ? outer : own;
}

}  // namespace

Branches::Branches(const Tokens& tokens) {
  const IfChains found(tokens);
  std::vector<OpenChain> open;
  Target current = Target::both;
  for (const BranchLine& line : found.lines) {
    const IfChain& chain = found.chains[line.chain];
    const bool is_first_line = &line == &found.lines[chain.lines[0]];
    if (is_first_line) open.push_back(OpenChain{current});
    OpenChain& state = open.back();
    current = state.outer;
    begin_region(tokens[line.directive].begin, current);
    if (tokens.text(line.directive + 1) == "endif") {
      open.pop_back();
      continue;
    }
    if (!chain.is_ported && !chain.tests_cuda) continue;
    const size_t end = line_end_of(tokens, line.directive);
    Target own = Target::both;
    if (chain.is_ported) {
      const Truth cuda_takes = state.cuda.takes(tokens, line.directive);
      const Truth hip_takes = state.hip.takes(tokens, line.directive);
      own = target_of_branch(cuda_takes, hip_takes);
      // The condition is translated only if HIP has yet to decide it, and CUDA's macros stay even then.
      for (size_t i = line.directive + 2; i < end; ++i) {
        const bool stays = hip_takes != Truth::unknown || is_defined_by_cuda(tokens.text(i)) != Truth::no;
        begin_region(tokens[i].begin, stays ? Target::cuda : current);
      }
    } else if (state.translated.takes(tokens, line.directive) == Truth::no) {
      own = Target::neither;
    }
    current = nested_target(current, own);
    begin_region(tokens[end].begin, current);
  }
}

void Branches::begin_region(uint32_t offset, Target target) {
  const Target previous = regions_.empty() ? Target::both : regions_.back().target;
  if (target != previous) regions_.push_back({offset, target});
}

Target Branches::find(uint32_t offset) const {
  const auto next = std::ranges::upper_bound(regions_, offset, {}, &Region::begin);
  return next == regions_.begin() ? Target::both : std::prev(next)->target;
}

}  // namespace taper::detail::hipify
