// The calls whose form changes: kernel launches, and functions that take an argument differently in HIP.
#include <algorithm>

#include "base/check.h"
#include "hipify/editor.h"

namespace taper::detail::hipify {
namespace {

constexpr size_t kNone = Brackets::kNone;

// Finds the kernel before a launch's `<<<`, by reading backwards.
class Callee {
 public:
  explicit Callee(Editor& editor) : editor_(editor), tokens_(editor.tokens), brackets_(editor.brackets()) {}

  // Its first token, given its last, or kNone.
  size_t first(size_t last) const {
    while (true) {
      if (tokens_.is(last, ')') || tokens_.is(last, ']') || tokens_.is(last, '>')) {
        const size_t open = brackets_.partner(last);
        if (open == kNone || begins_launch(tokens_, open)) return kNone;
        if (tokens_.is(open, '(') && precedes_statement(open - 1, false)) return open;
        last = open - 1;
        continue;
      }
      if (!tokens_.is(last, Token::word) &&
          !(tokens_.is(last, Token::number) && tokens_.spells(last - 2, "##")))
        return kNone;
      const size_t word = tokens_.text(last - 1) == "template" ? last - 1 : last;
      if (tokens_.spells(word - 2, "::")) {
        if (precedes_statement(word - 3, false)) return word - 2;
        last = word - 3;
      } else if (tokens_.spells(word - 2, "->") || tokens_.spells(word - 2, "##")) {
        last = word - 3;
      } else if (tokens_.is(word - 1, '.')) {
        last = word - 2;
      } else {
        return last;
      }
    }
  }

  // With `macros`, a word or a call is taken for a macro that leads up to a statement, as `FOR_EACH(i)` does.
  bool precedes_statement(size_t i, bool macros) const {
    if (tokens_.is(i, Token::edge) || tokens_.is(i, Token::line_end) || tokens_.is(i, ';') ||
        tokens_.is(i, '{') || tokens_.is(i, '}'))
      return true;
    if (tokens_.is(i, ':')) return !tokens_.is(i - 1, Token::mark);  // A label, and not the `:` after `?`.
    if (tokens_.is(i, ')')) {
      const size_t head = brackets_.partner(i) - 1;
      return is_among(tokens_.text(head), "if while for switch constexpr _Pragma") ||
             editor_.is_directive(head - 1, "define") || (macros && is_macro(head));
    }
    return is_among(tokens_.text(i), "else do") || editor_.is_directive(i - 1, "define") ||
           (macros && is_macro(i));
  }

 private:
  bool is_macro(size_t i) const {
    return tokens_.is(i, Token::word) && std::ranges::none_of(tokens_.text(i), is_lower);
  }

  const Editor& editor_;
  const Tokens& tokens_;
  const Brackets& brackets_;
};

void wrap(const Editor& editor, Range range, std::string opener, size_t closers, std::vector<Edit>& edits) {
  // A word before it must not run into the opener, as in `else::k`.
  if (editor.tokens.is(range.first - 1, Token::word) && editor.tokens.touches_next(range.first - 1))
    opener.insert(0, " ");
  edits.push_back(editor.before(range.first, std::move(opener)));
  edits.push_back(editor.after(range.end - 1, std::string(closers, ')')));
}

// Returns why it could not, or nothing.
std::string_view rewrite_launch(Editor& editor, size_t open, size_t close) {
  const Tokens& tokens = editor.tokens;
  const Brackets& brackets = editor.brackets();
  const size_t end = tokens.is(close + 1, '(') ? brackets.partner(close + 1) : kNone;
  if (end == kNone) return "its arguments do not follow it";
  const Callee callee(editor);
  const size_t first = callee.first(open - 1);
  // hipLaunchKernelGGL expands to a `do` statement.
  if (first == kNone || !callee.precedes_statement(first - 1, true) ||
      !(tokens.is(end + 1, ';') || tokens.is(end + 1, Token::line_end) || tokens.is(end + 1, Token::edge)))
    return "it is not a statement of its own";
  if (brackets.has_directive({first, end})) return "a preprocessor line stands inside it";
  const std::vector<Range> parts = brackets.split({open + 3, close - 2});
  if (parts.size() < 2 || parts.size() > 4 || std::ranges::any_of(parts, [&](const Range& part) {
        return part.size() == 0 || tokens.text(part.end - 1) == "__VA_ARGS__" ||
               tokens.spells(part.end - 3, "...");
      }))
    return "its configuration is not two to four plain arguments";

  std::vector<Edit> edits;
  wrap(editor, {first, open}, "hipLaunchKernelGGL((", 1, edits);
  for (size_t k = 0; k < parts.size(); ++k) {
    if (k < 2 || brackets.has_bare_comma(parts[k])) wrap(editor, parts[k], k < 2 ? "dim3(" : "(", 1, edits);
  }
  for (size_t k = 0; k < 3; ++k) {
    edits.push_back(editor.instead(open + k, k == 0 ? ", " : ""));
    edits.push_back(editor.instead(close - k, k < 4 - parts.size() ? ", 0" : ""));
  }
  edits.push_back(editor.instead(close + 1, end == close + 2 ? "" : ", "));
  return editor.apply(std::move(edits)) ? "" : "the custom map changes it";
}

// Clang takes three brackets only with nothing between them.
void join_three(Editor& editor, size_t first, const char* marks) {
  if (!editor.tokens.spells(first, marks))
    editor.apply(
        {editor.instead(first, marks), editor.instead(first + 1, ""), editor.instead(first + 2, "")});
}

enum class Form : uint8_t {
  symbol,
  kernel,
  absent,
  flags,       // The last argument, which only CUDA has a default for.
  with_flags,  // The same, and HIP calls this overload ...WithFlags.
};
struct Argument {
  std::string_view function;
  size_t place;
  Form form;
};
constexpr Argument kArguments[] = {
  {"cudaMemcpyToSymbol", 0, Form::symbol},
  {"cudaMemcpyToSymbolAsync", 0, Form::symbol},
  {"cudaMemcpyFromSymbol", 1, Form::symbol},
  {"cudaMemcpyFromSymbolAsync", 1, Form::symbol},
  {"cudaGetSymbolAddress", 1, Form::symbol},
  {"cudaGetSymbolSize", 1, Form::symbol},
  {"cudaGraphMemcpyNodeSetParamsToSymbol", 1, Form::symbol},
  {"cudaGraphMemcpyNodeSetParamsFromSymbol", 2, Form::symbol},
  {"cudaGraphExecMemcpyNodeSetParamsToSymbol", 2, Form::symbol},
  {"cudaGraphExecMemcpyNodeSetParamsFromSymbol", 3, Form::symbol},
  {"cudaGraphAddMemcpyNodeToSymbol", 4, Form::symbol},
  {"cudaGraphAddMemcpyNodeFromSymbol", 5, Form::symbol},
  {"cudaFuncSetAttribute", 0, Form::kernel},
  {"cudaFuncSetCacheConfig", 0, Form::kernel},
  {"cudaFuncSetSharedMemConfig", 0, Form::kernel},
  {"cudaLaunchKernel", 0, Form::kernel},
  {"cudaLaunchCooperativeKernel", 0, Form::kernel},
  {"cudaFuncGetAttributes", 1, Form::kernel},
  {"cudaGetFuncBySymbol", 1, Form::kernel},
  {"cudaMalloc3DArray", 3, Form::flags},
  {"cudaMallocMipmappedArray", 4, Form::flags},
  {"cudaStreamWaitEvent", 2, Form::flags},
  {"cudaEventCreate", 1, Form::with_flags},
  {"cudaGraphInstantiate", 2, Form::with_flags},
  {"cuGraphInstantiate", 2, Form::with_flags},
  {"cuOccupancyMaxPotentialBlockSize", 3, Form::absent},
  {"cuOccupancyMaxPotentialBlockSizeWithFlags", 3, Form::absent},
};

bool is_cast_to_void_pointer(const Editor& editor, Range range) {
  const std::string head = editor.short_text({range.first, std::min(range.first + 6, range.end)});
  return std::ranges::any_of(
      std::array{"(void*)", "(constvoid*)", "reinterpret_cast<void*>", "reinterpret_cast<constvoid*>"},
      [&](const char* cast) { return head.starts_with(cast); });
}

}  // namespace

bool translate_launch(Editor& editor, size_t i, bool rewrite) {
  const Tokens& tokens = editor.tokens;
  ++editor.changes.launches;
  // Pairing all brackets is most of the cost of a source, and the usual launch needs none of it.
  if (!rewrite && tokens.spells(i, "<<<")) {
    size_t next = i + 3;
    while (next < tokens.size() && !tokens.is(next, '>') && !tokens.is(next, '<')) ++next;
    if (tokens.spells(next, ">>>(")) return false;
  }
  const size_t close = editor.brackets().partner(i);
  const std::string_view obstacle = close == kNone ? "its >>> was not found"
                                    : rewrite      ? rewrite_launch(editor, i, close)
                                                   : "";
  if (rewrite && obstacle.empty()) return true;
  if (rewrite)
    editor.warn(i, "launch", "<<<",
                format("The launch keeps its syntax, which hipcc takes, because {}.", obstacle));
  if (close != kNone) {
    join_three(editor, i, "<<<");
    join_three(editor, close - 2, ">>>");
  }
  return false;
}

void adapt_arguments(Editor& editor, size_t i) {
  const Tokens& tokens = editor.tokens;
  const std::string_view name = tokens.text(i);
  const Argument* rule = std::ranges::find(kArguments, name, &Argument::function);
  if (rule == std::end(kArguments)) return;
  const auto arguments = editor.arguments(i);
  // All of these have several, so a lone one is a macro that stands for them.
  const bool is_flags = rule->form == Form::flags || rule->form == Form::with_flags;
  if (!arguments || arguments->size() < std::max<size_t>(rule->place + (is_flags ? 0 : 1), 2)) return;
  const Range range = is_flags ? arguments->back() : (*arguments)[rule->place];
  if (range.size() == 0 || tokens.text(range.end - 1) == "__VA_ARGS__") return;
  std::vector<Edit> edits;
  if (is_flags) {
    if (rule->form == Form::with_flags && arguments->size() <= rule->place + 1)
      edits.push_back(editor.after(i, "WithFlags"));
    if (arguments->size() == rule->place) edits.push_back(editor.before(range.end, ", 0"));
  } else if (rule->form == Form::symbol) {
    const bool has_comma = editor.brackets().has_bare_comma(range);
    if (tokens.text(range.first) != "HIP_SYMBOL")
      wrap(editor, range, has_comma ? "HIP_SYMBOL((" : "HIP_SYMBOL(", has_comma ? 2 : 1, edits);
  } else if (rule->form == Form::kernel) {
    if (!is_cast_to_void_pointer(editor, range))
      wrap(editor, range, "reinterpret_cast<const void*>(", 1, edits);
  } else if (range.size() == 1 && is_among(tokens.text(range.first), "0 NULL nullptr")) {
    edits = {editor.instead(range.first - 1, ""), editor.instead(range.first, "")};
  } else {
    editor.warn(
        i, "unsupported", name,
        format("HIP's form of {} takes no function for the size of shared memory. Pass the size.", name));
  }
  editor.apply(std::move(edits));
}

}  // namespace taper::detail::hipify
