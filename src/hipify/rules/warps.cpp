#include "hipify/rules/warps.h"

#include <algorithm>

#include "base/check.h"

namespace taper::detail::hipify {
namespace {

// The first argument of each is a mask of lanes.
constexpr std::string_view kIntrinsicsThatTakeMasks =
    "__shfl_sync __shfl_up_sync __shfl_down_sync __shfl_xor_sync __ballot_sync __any_sync __all_sync "
    "__syncwarp __match_any_sync __match_all_sync __reduce_add_sync __reduce_min_sync __reduce_max_sync "
    "__reduce_and_sync __reduce_or_sync __reduce_xor_sync";
constexpr std::string_view kIntrinsicsThatReturnMasks =
    "__ballot __ballot_sync __activemask __match_any_sync __match_all_sync";
// The ways to write a mask with all 32 bits set, as normalized() gives them.
constexpr std::string_view kFullMasks =
    "0xffffffff 0xffffffffu 4294967295 4294967295u ~0 ~0u -1 -1u uint_max uint32_max (unsigned)-1 "
    "(unsignedint)-1 (uint32_t)-1 unsigned(-1) uint32_t(-1) static_cast<unsigned>(-1) "
    "static_cast<uint32_t>(-1)";

// The start of the text in lower case, and without digit separators.
std::string normalized(std::string_view text) {
  constexpr size_t kMaxBytes = 200;
  std::string result;
  for (const char c : text.substr(0, kMaxBytes)) {
    if (c != '\'') result += is_upper(c) ? static_cast<char>(c - 'A' + 'a') : c;
  }
  return result;
}

bool has_any_substring(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return has_substring(text, part); });
}

bool names_warp_size(std::string_view word) {
  const std::string name = normalized(word);
  return is_among(name, "warp kwarp lanes num_lanes") ||
         (has_substring(name, "warp") &&
          has_any_substring(name, {"size", "_sz", "width", "threads", "lanes"}));
}

bool names_lane(std::string_view word) {
  const std::string name = normalized(word);
  return name.starts_with("tid") || name.starts_with("lane") ||
         has_any_substring(name, {"warp", "_lane", "threadidx", "_tid"});
}

}  // namespace

bool WarpRules::is_full_mask(TokenRange range) const {
  if (range.size() > 2 && tokens_.is(range.first, '(') && tokens_.is(range.end - 1, ')'))
    range = {range.first + 1, range.end - 1};
  return is_among(normalized(editor_.short_text(range)), kFullMasks);
}

// Whether the word at `i` is being defined, as a macro or as a constant, to be a full mask.
bool WarpRules::defines_full_mask(size_t i) const {
  constexpr size_t kMaxSpecifiers = 5;
  constexpr size_t kMaxValueTokens = 12;
  const bool is_macro = editor_.is_directive(i - 1, "define");
  bool is_constant = false;
  if (tokens_.is(i + 1, '=')) {
    for (size_t back = 1; back <= kMaxSpecifiers; ++back)
      is_constant |= is_among(tokens_.text(i - back), "const constexpr");
  }
  if (!is_macro && !is_constant) return false;
  TokenRange value{is_macro ? i + 1 : i + 2, i + 2};
  while (value.size() < kMaxValueTokens && !tokens_.is(value.end, ';') &&
         !tokens_.is(value.end, Token::line_end))
    ++value.end;
  return is_full_mask(value);
}

// Whether the source defines the name as a full mask, and uses it for nothing but the masks of intrinsics.
bool WarpRules::names_full_mask(std::string_view name) {
  if (!full_mask_names_) {
    full_mask_names_.emplace();
    for (size_t i = 0; i < tokens_.size(); ++i) {
      if (!tokens_.is(i, Token::word) || editor_.is_directive(i - 1, "ifndef undef")) continue;
      const bool is_used_as_mask =
          tokens_.is(i - 1, '(') && is_among(tokens_.text(i - 2), kIntrinsicsThatTakeMasks);
      if (is_used_as_mask) continue;
      bool& is_full = full_mask_names_->try_emplace(tokens_.text(i), true).first->second;
      is_full = is_full && defines_full_mask(i);
    }
  }
  const auto found = full_mask_names_->find(name);
  return found != full_mask_names_->end() && found->second;
}

// Makes the mask a 64-bit number if it can. Returns advice for the user, or nothing if the mask needs none.
std::string_view WarpRules::widen_mask(TokenRange mask) {
  const bool is_literal = mask.size() == 1 && tokens_.is(mask.first, Token::number);
  const bool is_name = mask.size() == 1 && !is_literal;
  if (is_full_mask(mask) || (is_name && names_full_mask(tokens_.text(mask.first)))) {
    std::vector<Edit> edits{
      editor_.replace(mask.first, "0xffffffffffffffffull" + tokens_.splices(mask.first))};
    for (size_t k = mask.first + 1; k < mask.end; ++k) edits.push_back(editor_.replace(k, ""));
    if (!editor_.apply(std::move(edits))) return "";
    return "Its mask now has all 64 bits. Check the offsets and the width around it, or use warpSize.";
  }
  const std::string text = normalized(editor_.short_text(mask));
  if (!is_literal) {
    return text == "__activemask()" ? "" : "Its mask must be a 64-bit integer, with a bit for each lane.";
  }
  const bool is_long = text.ends_with('l') || text.ends_with("lu");
  if (is_long) return "";
  editor_.apply({editor_.insert_after(mask.first, text.ends_with('u') ? "ll" : "ull")});
  return "Its mask is now a 64-bit number, but still names none of the upper 32 lanes.";
}

void WarpRules::visit_intrinsic(size_t i) {
  if (!tokens_.is(i + 1, '(')) return;
  const std::string_view name = tokens_.text(i);
  std::string advice;
  if (is_among(name, kIntrinsicsThatTakeMasks)) {
    const std::optional<std::vector<TokenRange>> arguments = editor_.call_arguments(i);
    if (arguments && !arguments->empty()) advice = widen_mask(arguments->front());
  }
  if (is_among(name, kIntrinsicsThatReturnMasks)) {
    if (!advice.empty()) advice += " ";
    advice += "Keep all 64 bits of its result, and count them with __popcll.";
  }
  if (advice.empty()) return;
  editor_.warn(i, "warp-size", name,
               format("{} may run on a wave of 64 lanes, and not a warp of 32. {}", name, advice));
}

// The name that the number at `i` initializes, if that is a name for the warp's size, as in `WARP_SIZE = 32`.
std::optional<size_t> WarpRules::warp_size_name_before(size_t i) const {
  size_t name = i - 1;
  while (i - name < 3 && (tokens_.is(name, '=') || tokens_.is(name, '(') || tokens_.is(name, '{'))) --name;
  if (!tokens_.is(name, Token::word) || !names_warp_size(tokens_.text(name))) return std::nullopt;
  return name;
}

// A name for a thread or a lane in the left operand of the number at `i`, as in `threadIdx.x % 32`.
std::optional<size_t> WarpRules::lane_name_before(size_t i) const {
  constexpr size_t kMaxDistance = 10;
  for (size_t back = 2; back < kMaxDistance; ++back) {
    const size_t name = i - back;
    if (tokens_.is(name, ';') || tokens_.is(name, ',')) break;
    if (tokens_.is(name, Token::word) && names_lane(tokens_.text(name))) return name;
  }
  return std::nullopt;
}

void WarpRules::visit_number(size_t i) {
  const std::string_view written = tokens_.text(i);
  // This quick test passes over nearly all numbers.
  if (written.size() > 5 || (written[0] != '3' && written[0] != '5' && !written.starts_with("0x"))) return;
  const std::string text = normalized(written);
  const bool is_32 = is_among(text, "32 32u 0x20 0x20u");
  const bool divides_by_32 = (is_32 && (tokens_.is(i - 1, '%') || tokens_.is(i - 1, '/'))) ||
                             (tokens_.is(i - 1, '&') && is_among(text, "31 31u 0x1f 0x1fu")) ||
                             (tokens_.spells(i - 2, ">>") && is_among(text, "5 5u"));
  if (!is_32 && !divides_by_32) return;
  const std::optional<size_t> name = divides_by_32 ? lane_name_before(i) : warp_size_name_before(i);
  if (!name) return;
  editor_.warn(
      i, "warp-size", tokens_.text(*name),
      format("This {} assumes a warp size of 32, but a wave may have 64 lanes. Use warpSize in device "
             "code, and hipDeviceProp_t::warpSize on the host.",
             written));
}

}  // namespace taper::detail::hipify
