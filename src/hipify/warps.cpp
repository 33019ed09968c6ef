// A warp has 32 lanes on NVIDIA's GPUs, and a wave has 64 on AMD's for the data centre.
#include <algorithm>

#include "base/check.h"
#include "hipify/editor.h"

namespace taper::detail::hipify {
namespace {

constexpr std::string_view kTakeMasks =
    "__shfl_sync __shfl_up_sync __shfl_down_sync __shfl_xor_sync __ballot_sync __any_sync __all_sync "
    "__syncwarp __match_any_sync __match_all_sync __reduce_add_sync __reduce_min_sync __reduce_max_sync "
    "__reduce_and_sync __reduce_or_sync __reduce_xor_sync";
constexpr std::string_view kFullMasks =
    "0xffffffff 0xffffffffu 4294967295 4294967295u ~0 ~0u -1 -1u uint_max uint32_max (unsigned)-1 "
    "(unsignedint)-1 (uint32_t)-1 unsigned(-1) uint32_t(-1) static_cast<unsigned>(-1) "
    "static_cast<uint32_t>(-1)";

// Without the separators of digits.
std::string lowered(std::string_view text) {
  std::string lower;
  for (const char c : text.substr(0, 200)) {
    if (c != '\'') lower += is_upper(c) ? static_cast<char>(c | ' ') : c;
  }
  return lower;
}

bool holds_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(
      parts, [&](std::string_view part) { return text.find(part) != std::string_view::npos; });
}

bool names_warp_size(std::string_view word) {
  const std::string name = lowered(word);
  return is_among(name, "warp kwarp lanes num_lanes") ||
         (holds_any(name, {"warp"}) && holds_any(name, {"size", "_sz", "width", "threads", "lanes"}));
}

bool names_lane(std::string_view word) {
  const std::string name = lowered(word);
  return name.starts_with("tid") || name.starts_with("lane") ||
         holds_any(name, {"warp", "_lane", "threadidx", "_tid"});
}

}  // namespace

bool WarpRules::is_full_mask(Range range) const {
  if (range.size() > 2 && tokens_.is(range.first, '(') && tokens_.is(range.end - 1, ')'))
    range = {range.first + 1, range.end - 1};
  return is_among(lowered(editor_.short_text(range)), kFullMasks);
}

// Whether the source makes it a constant with all 32 bits set, and uses it for nothing but masks.
bool WarpRules::names_full_mask(std::string_view name) {
  if (!constants_) {
    constants_.emplace();
    for (size_t i = 0; i < tokens_.size(); ++i) {
      if (!tokens_.is(i, Token::word) || editor_.is_directive(i - 1, "ifndef undef")) continue;
      if (tokens_.is(i - 1, '(') && is_among(tokens_.text(i - 2), kTakeMasks)) continue;
      const bool is_macro = editor_.is_directive(i - 1, "define");
      bool is_constant = false;
      for (size_t back = 1; back <= 5 && tokens_.is(i + 1, '='); ++back)
        is_constant |= is_among(tokens_.text(i - back), "const constexpr");
      Range value{i + (is_macro ? 1 : 2), i + 2};
      while ((is_macro || is_constant) && value.size() < 12 && !tokens_.is(value.end, ';') &&
             !tokens_.is(value.end, Token::line_end))
        ++value.end;
      constants_->try_emplace(tokens_.text(i), true).first->second &=
          (is_macro || is_constant) && is_full_mask(value);
    }
  }
  const auto found = constants_->find(name);
  return found != constants_->end() && found->second;
}

void WarpRules::intrinsic(size_t i) {
  const std::string_view name = tokens_.text(i);
  if (!tokens_.is(i + 1, '(')) return;
  const bool gives_mask =
      is_among(name, "__ballot __ballot_sync __activemask __match_any_sync __match_all_sync");
  const auto arguments = is_among(name, kTakeMasks) ? editor_.arguments(i) : std::nullopt;
  std::string_view advice;
  if (arguments && !arguments->empty()) {
    const Range mask = arguments->front();
    const std::string text = lowered(editor_.short_text(mask));
    const bool is_literal = mask.size() == 1 && tokens_.is(mask.first, Token::number);
    if (is_full_mask(mask) ||
        (mask.size() == 1 && !is_literal && names_full_mask(tokens_.text(mask.first)))) {
      std::vector<Edit> edits{
        editor_.instead(mask.first, "0xffffffffffffffffull" + tokens_.splices(mask.first))};
      for (size_t k = mask.first + 1; k < mask.end; ++k) edits.push_back(editor_.instead(k, ""));
      if (editor_.apply(std::move(edits)))
        advice = "Its mask now has all 64 bits. Check the offsets and the width around it, or use warpSize.";
    } else if (is_literal && !text.ends_with('l') && !text.ends_with("lu")) {
      editor_.apply({editor_.after(mask.first, text.ends_with('u') ? "ll" : "ull")});
      advice = "Its mask is now a 64-bit number, but still names none of the upper 32 lanes.";
    } else if (!is_literal && text != "__activemask()") {
      advice = "Its mask must be a 64-bit integer, with a bit for each lane.";
    }
  }
  if (advice.empty() && !gives_mask) return;
  editor_.warn(i, "warp-size", name,
               format("{} may run on a wave of 64 lanes, and not a warp of 32. {}{}{}", name, advice,
                      gives_mask && !advice.empty() ? " " : "",
                      gives_mask ? "Keep all 64 bits of its result, and count them with __popcll." : ""));
}

void WarpRules::number(size_t i) {
  const std::string_view written = tokens_.text(i);
  if (written.size() > 5 || (written[0] != '3' && written[0] != '5' && !written.starts_with("0x"))) return;
  const std::string text = lowered(written);
  const bool is_32 = is_among(text, "32 32u 0x20 0x20u");
  size_t word = i - 1;
  while (i - word < 3 && (tokens_.is(word, '=') || tokens_.is(word, '(') || tokens_.is(word, '{'))) --word;
  bool assumes = is_32 && tokens_.is(word, Token::word) && names_warp_size(tokens_.text(word));
  if ((is_32 && (tokens_.is(i - 1, '%') || tokens_.is(i - 1, '/'))) ||
      (tokens_.is(i - 1, '&') && is_among(text, "31 31u 0x1f 0x1fu")) ||
      (tokens_.spells(i - 2, ">>") && is_among(text, "5 5u"))) {
    for (word = i - 2; i - word < 10 && !tokens_.is(word, ';') && !tokens_.is(word, ','); --word) {
      assumes = tokens_.is(word, Token::word) && names_lane(tokens_.text(word));
      if (assumes) break;
    }
  }
  if (assumes)
    editor_.warn(
        i, "warp-size", tokens_.text(word),
        format("This {} assumes a warp size of 32, but a wave may have 64 lanes. Use warpSize in device "
               "code, and hipDeviceProp_t::warpSize on the host.",
               written));
}

}  // namespace taper::detail::hipify
