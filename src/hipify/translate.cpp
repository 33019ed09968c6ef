#include "hipify/translate.h"

#include <algorithm>

#include "base/check.h"
#include "base/text.h"
#include "hipify/names/file_names.h"
#include "hipify/rules/arguments.h"
#include "hipify/rules/assembly.h"
#include "hipify/rules/custom_map.h"
#include "hipify/rules/definitions.h"
#include "hipify/rules/free_text.h"
#include "hipify/rules/launches.h"
#include "hipify/rules/runtime_include.h"
#include "hipify/rules/unlisted.h"
#include "hipify/rules/warps.h"
#include "hipify/syntax/branches.h"

namespace taper::detail::hipify {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kCooperativeGroups = "cooperative_groups";

// One pass over the tokens of a source. It replaces names and headers itself, and calls the other rules.
class Translator {
 public:
  Translator(std::string_view source, std::string_view file_name, const NameMap& names,
             IsLocalHeader is_local, const NameSet& ported)
      : editor_(source),
        tokens_(editor_.tokens),
        names_(names),
        options_(names.options()),
        is_local_(is_local),
        already_ported_(ported),
        branches_(tokens_),
        ported_here_(editor_),
        unlisted_(editor_),
        warps_(editor_),
        runtime_(tokens_, file_name.ends_with(".cu")) {}

  Changes run() {
    apply_custom_map(editor_, names_);
    for (size_t i = 0; i < tokens_.size(); ++i) i = visit_token(i);
    if (options_.comments) {
      for (const Span comment : tokens_.comments()) {
        if (branches_.target_at(comment.begin) != Target::cuda) translate_free_text(editor_, names_, comment);
      }
    }
    unlisted_.finish();
    editor_.changes.ported = ported_here_.names();
    std::vector<Edit>& edits = editor_.changes.edits;
    if (std::optional<Edit> include = runtime_.edit()) edits.insert(edits.begin(), *std::move(include));
    return editor_.finish();
  }

 private:
  // Returns the last token that it consumed, which is `i` except for a qualified name.
  size_t visit_token(size_t i) {
    target_ = branches_.target_at(tokens_[i].begin);
    if (target_ == Target::cuda) {
      visit_cuda_only_token(i);
      return i;
    }
    switch (tokens_[i].kind) {
      case Token::word:
        return visit_word(i);
      case Token::punctuation:
        visit_punctuation(i);
        break;
      case Token::number:
        if (target_ != Target::hip) warps_.visit_number(i);
        break;
      case Token::string:
        visit_string(i);
        break;
      case Token::header:
        visit_header(i);
        break;
      case Token::directive:
        runtime_.visit_directive(i);
        line_compares_version_ = options_.extension && compares_cuda_version(i);
        break;
      default:
        line_compares_version_ = false;
    }
    return i;
  }

  // A token that is for CUDA alone stays as it is. But an #include of HIP's runtime counts even there,
  // because an earlier translation can leave one there when it turns `#ifndef __CUDACC__` into `#ifndef
  // __HIPCC__`.
  void visit_cuda_only_token(size_t i) {
    if (tokens_.is(i, Token::directive)) runtime_.visit_directive(i);
    if (!tokens_.is(i, Token::header) || !tokens_.is(i - 2, Token::directive)) return;
    const std::string quoted = with_slashes(without_splices(tokens_.bytes(tokens_[i])));
    if (quoted.size() > 2 && quoted.substr(1).starts_with("hip/"))
      runtime_.visit_include(quoted.substr(1, quoted.size() - 2), /*is_own=*/false);
  }

  void visit_punctuation(size_t i) {
    const bool begins_body = tokens_.is(i, '{') && tokens_.is(i - 1, ')');
    const bool ends_body = tokens_.is(i, '}') && tokens_.is(i - 1, ';');
    if (begins_body || ends_body) runtime_.visit_function_body();
    if (tokens_.is(i, '#') && tokens_.is(i + 1, '#')) warn_about_pasted_prefix(editor_, i - 1);
    // The first two tests are quicker than begins_launch(), and nearly always fail.
    if (tokens_.is(i, '<') && tokens_.is(i + 2, '<') && begins_launch(tokens_, i))
      runtime_.visit_launch(translate_launch(editor_, i, options_.hip_launch));
  }

  size_t visit_word(size_t i) {
    const std::string_view word = tokens_.text(i);
    runtime_.visit_word(word);
    if (word[0] == '_') visit_intrinsic(i);
    if (word == "asm"sv || (word[0] == '_' && is_among(word, "__asm__ __asm"))) warn_about_ptx(editor_, i);
    if (word == cooperative_groups_alias_) return visit_qualified_name(i, kCooperativeGroups);

    if (!may_be_in_table(word)) return i;
    const std::optional<NameEntry> entry = names_.find(word);
    if (word == kCooperativeGroups && is_aliased_namespace(i))
      cooperative_groups_alias_ = tokens_.text(i - 2);
    if (entry && entry->begins_qualified_name) return visit_qualified_name(i, word);
    if (already_ported_.contains(word)) return i;
    if (!entry) {
      unlisted_.visit_word(i);
    } else if (!editor_.is_reserved(tokens_[i]) && !is_ordinary_identifier(i)) {
      visit_listed_name(i, *entry);
    }
    return i;
  }

  void visit_intrinsic(size_t i) {
    const std::string_view word = tokens_.text(i);
    if ((word.starts_with("__") && word.ends_with("_sync")) || word == "__activemask")
      ported_here_.visit_name(i, "", target_);
    // Code in a branch for HIP was written with HIP's waves in mind.
    if (target_ != Target::hip && !already_ported_.contains(word)) warps_.visit_intrinsic(i);
  }

  void visit_listed_name(size_t i, const NameEntry& entry) {
    const std::string_view name = tokens_.text(i);
    Mapping mapping = names_.map_name(name, entry);
    const bool has_equivalent = entry.advice.empty() && mapping.replacement != kDeletedName;
    ported_here_.visit_name(i, has_equivalent ? std::string_view(mapping.replacement) : "", target_);
    if (name == "CUDA_VERSION" && options_.extension && !line_compares_version_)
      mapping = {"TORCH_HIP_VERSION", kPyTorch, ""};
    if (mapping.replacement == kDeletedName) return delete_calling_convention(i, entry);
    if (!mapping.warning.empty()) editor_.warn(i, "unsupported", name, std::move(mapping.warning));
    if (mapping.replacement.empty()) return;
    if (defines_hip_name(tokens_, i, mapping.replacement)) {
      editor_.warn(i, "unsupported", name,
                   format("{} is what {} is defined as here, so it stays. Keep this definition for CUDA "
                          "alone, under #ifndef __HIP_PLATFORM_AMD__.",
                          name, mapping.replacement));
      return;
    }
    editor_.rename(tokens_[i], name, std::move(mapping.replacement), mapping.library,
                   tokens_[i].is_spliced ? tokens_.splices(i) : "");
    if (entry.library == "Runtime" && name.starts_with("cuda")) runtime_.visit_api_name();
    if (tokens_.is(i + 1, '(')) adapt_arguments(editor_, i);
  }

  // A macro such as CUDA_CB is deleted only from a declaration. A line like `#ifdef CUDA_CB` needs its word.
  void delete_calling_convention(size_t i, const NameEntry& entry) {
    const std::string_view name = tokens_.text(i);
    const bool follows_type = editor_.is_declared_at(i) || is_among(tokens_.text(i - 1), "( * & >");
    const bool precedes_name = tokens_.is(i + 1, Token::word) || tokens_.is(i + 1, '*');
    if (follows_type && precedes_name && !tokens_.is(i - 2, Token::directive)) {
      editor_.rename(tokens_[i], name, "", entry.library, tokens_.splices(i));
    } else {
      editor_.warn(i, "unsupported", name,
                   no_equivalent_warning(name, "It is empty on Linux, so remove it."));
    }
  }

  // Whether token `i` is the right side of `namespace alias = name`.
  bool is_aliased_namespace(size_t i) const {
    return tokens_.is(i - 1, '=') && tokens_.text(i - 3) == "namespace";
  }

  // A few of CUDA's functions and namespaces have short names, which a program may also give to its
  // variables. This says whether the word at `i` is one of those names, but is not used as CUDA's function or
  // namespace.
  bool is_ordinary_identifier(size_t i) const {
    const std::string_view word = tokens_.text(i);
    if (word.size() > 6) return false;
    if (is_among(word, "umin umax llmin llmax ullmin ullmax"))
      return tokens_.is(i + 1, Token::punctuation) && !tokens_.is(i + 1, '(');
    if (!is_among(word, "cub cute nvtx3 nvcomp")) return false;
    const size_t first = tokens_.spells(i - 2, "::") ? i - 2 : i;
    if (first != i && tokens_.text(first - 1) == "cuda") return true;  // PyTorch has an at::cuda::cub.
    const bool is_namespace =
        tokens_.spells(i + 1, "::") || tokens_.text(first - 1) == "namespace" || is_aliased_namespace(first);
    return !is_namespace;
  }

  // Whether the tokens from `first` to `last` are words joined by `::`. Each such step takes three tokens.
  bool is_qualified_name(size_t first, size_t last) const {
    for (size_t i = first; i < last; i += 3) {
      if (!tokens_.spells(i + 1, "::") || !tokens_.is(i + 3, Token::word)) return false;
    }
    return true;
  }

  // Translates a name such as thrust::cuda, of two or three words. The longest name in the table wins. `head`
  // is the namespace that the first word stands for, which differs from that word if the word is an alias.
  size_t visit_qualified_name(size_t first, std::string_view head) {
    // Other libraries have nested namespaces such as at::cuda and cv::cuda.
    const bool is_nested =
        tokens_.spells(first - 2, "::") && editor_.is_declared_at(first - 2) &&
        !is_among(tokens_.text(first - 3), "const constexpr static inline using namespace");
    if (is_nested && head == "cuda") return first;
    for (const size_t last : {first + 6, first + 3}) {
      if (!is_qualified_name(first, last)) continue;
      const std::string name = std::string(head) + editor_.short_text({first + 1, last + 1});
      const std::optional<NameEntry> entry = names_.find(name);
      if (!entry || editor_.is_reserved({tokens_[first].begin, tokens_[last].end})) continue;
      const Mapping mapping = names_.map_name(name, *entry);
      if (!mapping.warning.empty()) editor_.warn(first, "unsupported", name, mapping.warning);
      if (mapping.replacement.empty()) break;
      // Only the words that differ are replaced, so that the spaces and comments between them stay.
      const std::vector<std::string_view> words = split_text(mapping.replacement, ':');
      for (size_t k = 0; k < words.size() && first + (3 * k) <= last; ++k) {
        const size_t i = first + (3 * k);
        if (words[k] != tokens_.text(i))
          editor_.changes.edits.push_back(editor_.replace(i, std::string(words[k]) + tokens_.splices(i)));
      }
      editor_.changes.renamings.push_back({name, mapping.replacement, mapping.library});
      return last;
    }
    return first;
  }

  // Whether the directive is an #if that compares CUDA_VERSION with something. PyTorch's TORCH_HIP_VERSION is
  // about 700, so it would make a comparison with CUDA's numbers silently wrong.
  bool compares_cuda_version(size_t directive) const {
    if (!editor_.is_directive(directive + 1, "if elif")) return false;
    for (size_t i = directive; !tokens_.is(i, Token::line_end); ++i) {
      if (tokens_.text(i) != "CUDA_VERSION") continue;
      const bool is_bracketed = tokens_.is(i + 1, ')') && tokens_.text(i - 2) != "defined";
      const size_t after = is_bracketed ? i + 2 : i + 1;
      if (is_among(tokens_.text(after), "< > = ! / % -") || is_among(tokens_.text(i - 1), "< > ="))
        return true;
    }
    return false;
  }

  void visit_header(size_t i) {
    const std::string_view written = tokens_.bytes(tokens_[i]);
    if (written.size() < 3 || written.back() != (written[0] == '<' ? '>' : '"')) return;
    const bool is_quoted = written[0] == '"';
    const Span inside{tokens_[i].begin + 1, tokens_[i].end - 1};
    // The custom map or the caller deals with such a header.
    const bool is_left = editor_.is_reserved(tokens_[i]) || is_local_(inside, is_quoted);
    std::string path = with_slashes(without_splices(tokens_.bytes(inside)));
    const std::optional<Mapping> mapping = is_left ? std::nullopt : names_.map_header(path);
    if (mapping && !mapping->warning.empty()) editor_.warn(i, "unsupported", path, mapping->warning);
    if (mapping && !mapping->replacement.empty() && mapping->replacement != path) {
      editor_.rename(inside, path, mapping->replacement, mapping->library, tokens_.splices(i));
      path = mapping->replacement;
    }
    // A path in __has_include() or in a macro includes nothing.
    if (!tokens_.is(i - 2, Token::directive)) return;
    runtime_.visit_include(path, /*is_own=*/is_left || (!mapping && is_quoted));
    if (target_ == Target::hip) runtime_.visit_include_for_hip(path);
  }

  void visit_string(size_t i) {
    // PyTorch's hipify treats these two strings specially: one is a header's path, and one a variable's name.
    if (options_.extension && tokens_.text(i - 1) == "THC_GENERIC_FILE") return visit_header(i);
    if (options_.strings || (options_.extension && tokens_.text(i) == "\"CUDA_LAUNCH_BLOCKING\"")) {
      translate_free_text(editor_, names_, string_span(tokens_, i));
    } else {
      warn_about_string(editor_, names_, i);
    }
  }

  Editor editor_;
  const Tokens& tokens_;
  const NameMap& names_;
  const Options& options_;
  IsLocalHeader is_local_;
  const NameSet& already_ported_;
  const Branches branches_;
  PortedNames ported_here_;
  UnlistedNames unlisted_;
  WarpRules warps_;
  RuntimeInclude runtime_;
  Target target_ = Target::both;  // Of the current token.
  bool line_compares_version_ = false;
  std::string_view cooperative_groups_alias_ = "cg";
};

// UTF-16 and UTF-32 begin with a byte-order mark, or have a null byte among the bytes of their first
// characters.
bool is_wide_or_binary(std::string_view source) {
  return source.starts_with("\xFF\xFE") || source.starts_with("\xFE\xFF") ||
         has_substring(source.substr(0, 4), "\0"sv);
}

}  // namespace

Changes find_changes(std::string_view source, std::string_view file_name, const NameMap& names,
                     IsLocalHeader is_local, const NameSet& ported) {
  check(!is_wide_or_binary(source),
        "this is UTF-16, UTF-32 or not text, and hipcc reads none of those. Save it as UTF-8");
  std::vector<uint32_t> local_header_offsets;
  const auto ask_caller = [&](Span path, bool is_quoted) {
    const bool answer = is_local(path, is_quoted);
    if (answer) local_header_offsets.push_back(path.begin);
    return answer;
  };
  Changes changes = Translator(source, file_name, names, ask_caller, ported).run();
  if (changes.ported.empty()) return changes;

  // A ported name may be used before its definition, so the few sources that port any are translated again.
  // The caller is asked about each header only once.
  NameSet all_ported = changes.ported;
  all_ported.insert(ported.begin(), ported.end());
  const auto recall_answer = [&](Span path, bool /*is_quoted*/) {
    return std::ranges::binary_search(local_header_offsets, path.begin);
  };
  Changes again = Translator(source, file_name, names, recall_answer, all_ported).run();
  again.ported = std::move(changes.ported);
  return again;
}

}  // namespace taper::detail::hipify

namespace taper::hipify {

Translation translate(std::string_view source, const Options& options, std::string_view file_name) {
  using namespace detail::hipify;
  Changes changes = find_changes(source, file_name, NameMap(options), [](Span, bool) { return false; });
  return {apply_edits(source, changes.edits), std::move(changes.warnings)};
}

}  // namespace taper::hipify
