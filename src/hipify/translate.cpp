#include "hipify/translate.h"

#include <algorithm>

#include "base/check.h"
#include "hipify/branches.h"
#include "hipify/definitions.h"
#include "hipify/paths.h"
#include "hipify/unlisted.h"

namespace taper::detail::hipify {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kRuntimeHeader = "hip/hip_runtime.h";
constexpr std::string_view kDeleted = "-";  // As a target in the table.
constexpr std::string_view kGroups = "cooperative_groups";

Span span_of(size_t begin, size_t end) { return {static_cast<uint32_t>(begin), static_cast<uint32_t>(end)}; }

bool has_part(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// Of the bytes from `at` that belong to words, or are among `also`.
size_t run_end(std::string_view text, size_t at, std::string_view also) {
  while (at < text.size() && (is_word_byte(text[at]) || also.find(text[at]) != std::string_view::npos)) ++at;
  return at;
}

// Decides whether the source needs HIP's runtime header, which nvcc includes unasked and hipcc does not.
class RuntimeInclude {
 public:
  RuntimeInclude(const Tokens& tokens, bool is_cu)
      : tokens_(tokens), is_cu_(is_cu), place_(text_start(tokens.source())) {}

  void need() { is_needed_ |= !is_included_; }
  // For what a header or a C++ file could not have used without an include of its own.
  void need_in_cu() { is_cu_ ? need() : void(); }
  void runtime_name() { uses_api_ |= is_cu_ && !is_included_ && !has_api_; }
  void launch() { has_includes_ ? need_in_cu() : void(); }
  void body() { has_body_ = true; }

  void word(std::string_view text) {
    if (is_needed_ || is_included_) return;
    if (text[0] == '_' || text[0] == 'h') {
      if (is_among(text, "__global__ __shared__ __syncthreads hipLaunchKernelGGL")) need();
      if (is_among(text, "__device__ __host__ __constant__ __managed__ __forceinline__")) need_in_cu();
    } else if (is_cu_ && text.size() > 3 && text.back() >= '2' && text.back() <= '4') {
      const std::string_view type = text.substr(0, text.size() - 1).substr(text.starts_with("make_") ? 5 : 0);
      if (is_among(type, "dim float double int uint short ushort char uchar long ulong longlong ulonglong"))
        uses_api_ = true;
    }
  }

  // With the path as it will be.
  void include(std::string_view path, bool is_own) {
    has_includes_ = true;
    // Under nvcc these found the runtime there already, even if the source includes it further down.
    may_rely_ |= is_cu_ && !is_included_ && path != kRuntimeHeader &&
                 (is_own || path == "hip/hip_cooperative_groups.h");
    is_included_ |= path == kRuntimeHeader;
    has_api_ |= path == "hip/hip_runtime_api.h";
    if (path.ends_with(".cuh") || path.ends_with(".cu")) need_in_cu();
  }

  // A source that includes the runtime in a branch for HIP has seen to it.
  void include_for_hip(std::string_view path) { is_ported_ |= path == kRuntimeHeader; }

  // At a directive's `#`.
  void directive(size_t i) {
    const std::string_view name = tokens_.text(i + 1);
    depth_ += name.starts_with("if") ? 1 : name == "endif" ? -1 : 0;
    if (name == "pragma" && tokens_.text(i + 2) == "once" && tokens_.is(i + 3, Token::line_end) &&
        depth_ == 0 && !is_needed_ && !uses_api_ && !has_includes_ && !has_body_) {
      const uint32_t end = tokens_[i + 3].end;
      place_ = end + (tokens_.source().substr(end, 2) == "\r\n" ? 2 : 1);
    }
  }

  std::optional<Edit> edit() const {
    if (is_ported_) return {};
    // A fragment with no bodies and no includes is not a whole source, and stays a fragment.
    if (!is_needed_ && !(uses_api_ && (has_body_ || has_includes_)) && !(may_rely_ && has_body_)) return {};
    return Edit{{place_, place_}, format("#include \"{}\"{}", kRuntimeHeader, line_ending(tokens_.source()))};
  }

 private:
  const Tokens& tokens_;
  bool is_cu_;
  uint32_t place_;
  int depth_ = 0;
  bool is_needed_ = false, uses_api_ = false, is_included_ = false, has_api_ = false;
  bool has_includes_ = false, has_body_ = false, may_rely_ = false, is_ported_ = false;
};

class Translator {
 public:
  Translator(std::string_view source, std::string_view file_name, const Vocabulary& vocabulary,
             IsLocal is_local, const Names& ported)
      : editor_(source),
        tokens_(editor_.tokens),
        vocabulary_(vocabulary),
        options_(vocabulary.options()),
        is_local_(is_local),
        ported_(ported),
        branches_(tokens_),
        definitions_(editor_),
        unlisted_(editor_),
        warps_(editor_),
        runtime_(tokens_, file_name.ends_with(".cu")) {}

  Changes run() {
    if (vocabulary_.may_have_custom(tokens_.source())) apply_custom_map();
    for (size_t i = 0; i < tokens_.size(); ++i) {
      platform_ = branches_.at(tokens_[i].begin);
      if (platform_ == Platform::cuda) {
        pass_over(i);
        continue;
      }
      switch (tokens_[i].kind) {
        case Token::word:
          i = word(i);
          break;
        case Token::mark:
          mark(i);
          break;
        case Token::number:
          if (platform_ != Platform::hip) warps_.number(i);
          break;
        case Token::string:
          string(i);
          break;
        case Token::header:
          header(i);
          break;
        case Token::directive:
          runtime_.directive(i);
          keeps_version_ = options_.extension && compares_version(i);
          break;
        default:
          keeps_version_ = false;
      }
    }
    for (const Span comment : tokens_.comments()) {
      if (options_.comments && branches_.at(comment.begin) != Platform::cuda) prose(comment, true);
    }
    unlisted_.finish();
    editor_.changes.ported = definitions_.ported();
    std::vector<Edit>& edits = editor_.changes.edits;
    if (std::optional<Edit> include = runtime_.edit()) edits.insert(edits.begin(), *std::move(include));
    return editor_.finish();
  }

 private:
  void rename(Span span, std::string_view cuda, std::string target, std::string_view library,
              std::string_view splices = "") {
    editor_.changes.edits.push_back({span, target + std::string(splices)});
    editor_.changes.renamings.push_back({std::string(cuda), std::move(target), library});
  }

  // A key may begin at any token, and at any word of a header's path or of the prose that is translated.
  void apply_custom_map() {
    const std::string_view source = tokens_.source();
    size_t done = 0;
    const auto try_at = [&](size_t at) {
      const auto found = at >= done ? vocabulary_.custom(source, at) : std::nullopt;
      if (!found) return;
      const Span span = span_of(at, done = at + found->length);
      editor_.reserve(span);
      if (tokens_.bytes(span) != found->target)
        rename(span, tokens_.bytes(span), std::string(found->target), "Custom");
    };
    const auto try_inside = [&](size_t begin, size_t end) {
      for (size_t at = begin; at < end; ++at) {
        if (!is_word_byte(source[at - 1]) || !is_word_byte(source[at])) try_at(at);
      }
    };
    const auto try_path = [&](Span path, const std::string& splices, size_t limit) {
      const size_t first_edit = editor_.changes.edits.size();
      try_inside(path.begin, path.end);
      if (done > path.end && done <= limit) path = span_of(path.begin, done);  // In prose, a key may run on.
      finish_path(path, splices, first_edit);
    };
    const auto try_prose = [&](Span span) {
      for (size_t at = span.begin + 1, end = 0; at < span.end; at = std::max(end, at + 1)) {
        const bool may_be_path = (source[at - 1] == '<' || source[at - 1] == '"') && is_word_byte(source[at]);
        end = may_be_path ? run_end(source.substr(0, span.end), at, "./") : at + 1;
        may_be_path ? try_path(span_of(at, end), "", span.end) : try_inside(at, end);
      }
    };
    auto comment = tokens_.comments().begin();
    for (size_t i = 0; i <= tokens_.size(); ++i) {
      for (; options_.comments && comment != tokens_.comments().end() &&
             (i == tokens_.size() || comment->begin < tokens_[i].begin);
           ++comment)
        try_prose(*comment);
      if (i == tokens_.size() || tokens_.is(i, Token::line_end)) continue;
      try_at(tokens_[i].begin);
      if (tokens_.is(i, Token::header))
        try_path({tokens_[i].begin + 1, tokens_[i].end - 1}, tokens_.splices(i), 0);
      if (tokens_.is(i, Token::string) && options_.strings) try_prose(without_delimiters(i));
    }
  }

  // Where the user's map changed only a part of a header's path, the table still applies to the result.
  void finish_path(Span inside, const std::string& splices, size_t first_edit) {
    std::vector<Edit>& edits = editor_.changes.edits;
    if (edits.size() == first_edit || edits.back().end > inside.end ||
        (edits.back().begin == inside.begin && edits.back().end == inside.end))
      return;
    std::vector<Edit> parts(edits.begin() + static_cast<ptrdiff_t>(first_edit), edits.end());
    for (Edit& part : parts) {
      part.begin -= inside.begin;
      part.end -= inside.begin;
    }
    const std::optional<Mapping> mapping =
        vocabulary_.header(with_slashes(without_splices(edited(tokens_.bytes(inside), parts))));
    if (!mapping || mapping->target.empty()) return;
    edits.resize(first_edit);
    edits.push_back({inside, mapping->target + splices});
  }

  // A token that is for CUDA alone stays as it is. An include of HIP's runtime counts even there, as a
  // translation puts one there when it turns `#ifndef __CUDACC__` into `#ifndef __HIPCC__`.
  void pass_over(size_t i) {
    if (tokens_.is(i, Token::directive)) runtime_.directive(i);
    if (!tokens_.is(i, Token::header) || !tokens_.is(i - 2, Token::directive)) return;
    const std::string path = with_slashes(without_splices(tokens_.bytes(tokens_[i])));
    if (path.size() > 2 && path.substr(1).starts_with("hip/"))
      runtime_.include(path.substr(1, path.size() - 2), false);
  }

  void mark(size_t i) {
    if ((tokens_.is(i, '{') && tokens_.is(i - 1, ')')) || (tokens_.is(i, '}') && tokens_.is(i - 1, ';')))
      runtime_.body();
    if (tokens_.is(i, '#') && tokens_.is(i + 1, '#')) pasted(i - 1);
    if (!tokens_.is(i, '<') || !tokens_.is(i + 2, '<') || !begins_launch(tokens_, i)) return;
    translate_launch(editor_, i, options_.hip_launch) ? runtime_.need() : runtime_.launch();
  }

  // Returns the last token that it took.
  size_t word(size_t i) {
    const std::string_view text = tokens_.text(i);
    runtime_.word(text);
    if (text[0] == '_') intrinsic(i);
    if (text == "asm"sv || (text[0] == '_' && is_among(text, "__asm__ __asm"))) assembly(i);
    if (text == groups_alias_) return qualified(i, kGroups);

    if (!may_be_name(text)) return i;
    const std::optional<Name> name = vocabulary_.find(text);
    if (text == kGroups && is_alias_target(i)) groups_alias_ = tokens_.text(i - 2);
    if (name && name->begins_longer) return qualified(i, text);
    if (ported_.contains(text)) return i;
    if (name && !editor_.is_reserved(tokens_[i])) known(i, *name);
    if (!name) unlisted_.meet(i);
    return i;
  }

  // Code in a branch for HIP was written with its waves in mind.
  void intrinsic(size_t i) {
    const std::string_view text = tokens_.text(i);
    if ((text.starts_with("__") && text.ends_with("_sync")) || text == "__activemask")
      definitions_.meet(i, "", platform_);
    if (platform_ != Platform::hip && !ported_.contains(text)) warps_.intrinsic(i);
  }

  void known(size_t i, const Name& name) {
    const std::string_view text = tokens_.text(i);
    Mapping mapping = vocabulary_.mapped(text, name);
    if (is_own_word(i)) return;
    const bool has_equivalent = name.advice.empty() && mapping.target != kDeleted;
    definitions_.meet(i, has_equivalent ? std::string_view(mapping.target) : "", platform_);
    if (text == "CUDA_VERSION" && options_.extension && !keeps_version_)
      mapping = {"TORCH_HIP_VERSION", kPyTorch, ""};
    if (mapping.target == kDeleted) return calling_convention(i, name);
    if (!mapping.warning.empty()) editor_.warn(i, "unsupported", text, std::move(mapping.warning));
    if (mapping.target.empty()) return;
    if (defines_hip_name(tokens_, i, mapping.target)) {
      return editor_.warn(
          i, "unsupported", text,
          format("{} is what {} is defined as here, so it stays. Keep this definition for CUDA "
                 "alone, under #ifndef __HIP_PLATFORM_AMD__.",
                 text, mapping.target));
    }
    rename(tokens_[i], text, std::move(mapping.target), mapping.library,
           tokens_[i].spliced ? tokens_.splices(i) : "");
    if (name.library == "Runtime" && text.starts_with("cuda")) runtime_.runtime_name();
    if (tokens_.is(i + 1, '(')) adapt_arguments(editor_, i);
  }

  // It is deleted only from a declaration: `#ifdef CUDA_CB` must keep its word.
  void calling_convention(size_t i, const Name& name) {
    const std::string_view text = tokens_.text(i);
    if ((editor_.is_declared_at(i) || is_among(tokens_.text(i - 1), "( * & >")) &&
        !tokens_.is(i - 2, Token::directive) && (tokens_.is(i + 1, Token::word) || tokens_.is(i + 1, '*')))
      return rename(tokens_[i], text, "", name.library, tokens_.splices(i));
    editor_.warn(i, "unsupported", text, no_equivalent(text, "It is empty on Linux, so remove it."));
  }

  bool is_alias_target(size_t i) const {
    return tokens_.is(i - 1, '=') && tokens_.text(i - 3) == "namespace";
  }

  // A few of CUDA's namespaces and functions have names that a program's variables may have too.
  bool is_own_word(size_t i) const {
    const std::string_view text = tokens_.text(i);
    if (text.size() > 6) return false;
    if (is_among(text, "umin umax llmin llmax ullmin ullmax"))
      return tokens_.is(i + 1, Token::mark) && !tokens_.is(i + 1, '(');
    if (!is_among(text, "cub cute nvtx3 nvcomp")) return false;
    const size_t first = tokens_.spells(i - 2, "::") ? i - 2 : i;
    if (first != i && tokens_.text(first - 1) == "cuda") return true;  // PyTorch has an at::cuda::cub.
    return !tokens_.spells(i + 1, "::") && tokens_.text(first - 1) != "namespace" && !is_alias_target(first);
  }

  // Such as thrust::cuda. The longest wins, and only the words that differ are replaced. The first word
  // stands for `head`.
  size_t qualified(size_t first, std::string_view head) {
    // Other libraries have namespaces such as at::cuda and cv::cuda.
    const bool is_nested =
        tokens_.spells(first - 2, "::") && editor_.is_declared_at(first - 2) &&
        !is_among(tokens_.text(first - 3), "const constexpr static inline using namespace");
    if (is_nested && head == "cuda") return first;
    for (size_t last = first + 6; last > first; last -= 3) {
      bool is_chain = true;
      for (size_t i = first; i < last; i += 3)
        is_chain &= tokens_.spells(i + 1, "::") && tokens_.is(i + 3, Token::word);
      const std::string text = is_chain ? std::string(head) + editor_.short_text({first + 1, last + 1}) : "";
      const std::optional<Name> name = vocabulary_.find(text);
      if (!name || editor_.is_reserved({tokens_[first].begin, tokens_[last].end})) continue;
      const Mapping mapping = vocabulary_.mapped(text, *name);
      if (!mapping.warning.empty()) editor_.warn(first, "unsupported", text, mapping.warning);
      if (mapping.target.empty()) break;
      for (size_t i = first, at = 0; i <= last; i += 3) {
        const std::string part = mapping.target.substr(at, mapping.target.find(':', at) - at);
        if (part != tokens_.text(i))
          editor_.changes.edits.push_back(editor_.instead(i, part + tokens_.splices(i)));
        at += part.size() + 2;
      }
      editor_.changes.renamings.push_back({text, mapping.target, mapping.library});
      return last;
    }
    return first;
  }

  // PyTorch's TORCH_HIP_VERSION is about 700, so a test against CUDA's numbers would be wrong in silence.
  bool compares_version(size_t i) const {
    if (!editor_.is_directive(i + 1, "if elif")) return false;
    for (; !tokens_.is(i, Token::line_end); ++i) {
      if (tokens_.text(i) != "CUDA_VERSION") continue;
      const size_t after = tokens_.is(i + 1, ')') && tokens_.text(i - 2) != "defined" ? i + 2 : i + 1;
      if (is_among(tokens_.text(after), "< > = ! / % -") || is_among(tokens_.text(i - 1), "< > ="))
        return true;
    }
    return false;
  }

  void pasted(size_t i) {
    const std::string_view text = tokens_.text(i);
    if (is_among(text,
                 "cuda cu cublas cusparse cusolver cusolverDn cufft curand cudnn nvrtc nvtx "
                 "CUDA_ CU_ CUBLAS_ CUSPARSE_ CUSOLVER_ CUFFT_ CURAND_ CUDNN_") &&
        !editor_.is_reserved(tokens_[i]))
      editor_.warn(
          i, "unknown", text,
          format("A name that is pasted onto {} cannot be translated. Change the prefix by hand.", text));
  }

  // PTX has a semicolon after an instruction, and types after its name. The host's assembly seldom has both.
  void assembly(size_t word) {
    size_t i = word + 1;
    while (is_among(tokens_.text(i), "volatile __volatile__ __volatile inline")) ++i;
    if (!tokens_.is(i, '(')) return;
    bool has_end = false, has_type = false, has_macro = false;
    for (++i; tokens_.is(i, Token::string) || tokens_.is(i, Token::word) || tokens_.is(i, '#'); ++i) {
      const std::string_view text = tokens_.text(i);
      has_macro |= tokens_.is(i, Token::word);
      has_end |= has_part(text, ";");
      has_type |= has_part(text, "trap;") || has_part(text, "exit;") || has_part(text, "brkpt;") ||
                  has_part(text, "pmevent ");
      for (size_t at = 1; at + 1 < text.size(); ++at)
        has_type |= text[at] == '.' && is_word_byte(text[at - 1]) && is_lower(text[at + 1]);
    }
    // Where a macro hides the instructions, the constraints of PTX's registers still show.
    bool has_register = false;
    for (const size_t end = i + 64; has_macro && i < end && !tokens_.is(i, ';'); ++i)
      has_register |= is_among(tokens_.text(i), R"("=f" "+f" "f" "=l" "+l" "l" "=h" "+h" "h")");
    if ((has_end && has_type) || has_register)
      editor_.warn(
          word, "ptx", tokens_.text(word),
          "Inline PTX does not run on AMD GPUs. Use HIP's device functions or a __builtin_amdgcn_ one, "
          "under #ifdef __HIP_PLATFORM_AMD__.");
  }

  void header(size_t i) {
    const std::string_view written = tokens_.bytes(tokens_[i]);
    if (written.size() < 3 || written.back() != (written[0] == '<' ? '>' : '"')) return;
    const Span inside{tokens_[i].begin + 1, tokens_[i].end - 1};
    const bool is_left = editor_.is_reserved(tokens_[i]) || is_local_(inside, written[0] == '"');
    const std::string splices = tokens_.splices(i);
    std::string path = with_slashes(without_splices(tokens_.bytes(inside)));
    const std::optional<Mapping> mapping = is_left ? std::nullopt : vocabulary_.header(path);
    if (mapping) {
      if (!mapping->warning.empty()) editor_.warn(i, "unsupported", path, mapping->warning);
      if (!mapping->target.empty() && mapping->target != path) {
        rename(inside, path, mapping->target, mapping->library, splices);
        path = mapping->target;
      }
    }
    if (!tokens_.is(i - 2, Token::directive)) return;
    runtime_.include(path, is_left || (!mapping && written[0] == '"'));
    if (platform_ == Platform::hip) runtime_.include_for_hip(path);
  }

  // Those of a raw string must stay short and alike. Its round brackets then stand for the quotes.
  Span without_delimiters(size_t i) const {
    const std::string_view text = tokens_.text(i);
    if (!is_word_byte(text[0])) return tokens_[i];
    const size_t open = text.find('('),
                 close = text.ends_with('"') ? text.rfind(')') : std::string_view::npos;
    return span_of(tokens_[i].begin + open, tokens_[i].begin + std::clamp(close, open, text.size()));
  }

  void string(size_t i) {
    const std::string_view text = tokens_.text(i);
    if (options_.extension && tokens_.text(i - 1) == "THC_GENERIC_FILE") return header(i);
    if (options_.strings || (options_.extension && text == "\"CUDA_LAUNCH_BLOCKING\""))
      return void(prose(without_delimiters(i), true));
    bool is_code = has_part(text, "__global__") || has_part(text, "__device__");
    for (size_t back = 2; back < 8 && text.starts_with("\"cu"); ++back)
      is_code |=
          is_among(tokens_.text(i - back), "dlsym GetProcAddress cuGetProcAddress cudaGetDriverEntryPoint");
    const std::string_view name = is_code ? prose(tokens_[i], false) : "";
    if (!name.empty())
      editor_.warn(
          i, "string", name,
          format("This string seems to be code, and holds {}. Pass --strings to translate it.", name));
    if ((text.starts_with("\"libcu") || text.starts_with("\"libnv")) && has_part(text, ".so") &&
        !has_part(text, "libcur"))
      editor_.warn(i, "string", text.substr(0, 100),
                   "This seems to name a library of NVIDIA's. Load ROCm's in its place.");
  }

  // Maps the names and headers in a comment or a string. Without `replace`, it returns the first of them.
  std::string_view prose(Span span, bool replace) {
    const std::string_view text = tokens_.bytes(span);
    for (size_t at = 1, end = 0; at < text.size(); at = std::max(end, at + 1)) {
      if (text[at - 1] == '\\' && end <= at) end = at + 1;  // The n of \n begins no word.
      if (end > at || !is_word_byte(text[at])) continue;
      std::optional<Mapping> mapping;
      if (text[at - 1] == '<' || text[at - 1] == '"')
        mapping = vocabulary_.header(text.substr(at, (end = run_end(text, at, "./")) - at));
      if (!mapping) {
        const std::string_view word = text.substr(at, (end = run_end(text, at, "")) - at);
        const std::optional<Name> name = vocabulary_.find(word);
        if (name && (word != "cub" || text.substr(end, 2) == "::")) mapping = vocabulary_.mapped(word, *name);
      }
      const Span place = span_of(span.begin + at, span.begin + end);
      if (!mapping || mapping->target.empty() || mapping->target == kDeleted || editor_.is_reserved(place))
        continue;
      if (!replace) return tokens_.bytes(place);
      rename(place, tokens_.bytes(place), std::move(mapping->target), mapping->library);
    }
    return "";
  }

  Editor editor_;
  const Tokens& tokens_;
  const Vocabulary& vocabulary_;
  const Options& options_;
  IsLocal is_local_;
  const Names& ported_;
  const Branches branches_;
  Definitions definitions_;
  UnlistedNames unlisted_;
  WarpRules warps_;
  RuntimeInclude runtime_;
  bool keeps_version_ = false;
  Platform platform_ = Platform::both;  // Of the token at hand.
  std::string_view groups_alias_ = "cg";
};

}  // namespace

Changes find_changes(std::string_view source, std::string_view file_name, const Vocabulary& vocabulary,
                     IsLocal is_local, const Names& ported) {
  check(!source.starts_with("\xFF\xFE") && !source.starts_with("\xFE\xFF") &&
            !has_part(source.substr(0, 4), "\0"sv),
        "this is UTF-16, UTF-32 or not text, and hipcc reads none of those. Save it as UTF-8");
  std::vector<uint32_t> local_headers;
  const auto ask = [&](Span path, bool quoted) {
    const bool is_own = is_local(path, quoted);
    if (is_own) local_headers.push_back(path.begin);
    return is_own;
  };
  Changes changes = Translator(source, file_name, vocabulary, ask, ported).run();
  if (changes.ported.empty()) return changes;
  // A use may come before the definition, so the few sources that have one are translated again.
  Names all = changes.ported;
  all.insert(ported.begin(), ported.end());
  const auto recall = [&](Span path, bool /*quoted*/) {
    return std::ranges::binary_search(local_headers, path.begin);
  };
  Changes again = Translator(source, file_name, vocabulary, recall, all).run();
  again.ported = std::move(changes.ported);
  return again;
}

}  // namespace taper::detail::hipify

namespace taper::hipify {

Translation translate(std::string_view source, const Options& options, std::string_view file_name) {
  using namespace detail::hipify;
  Changes changes = find_changes(source, file_name, Vocabulary(options), [](Span, bool) { return false; });
  return {edited(source, changes.edits), std::move(changes.warnings)};
}

}  // namespace taper::hipify
