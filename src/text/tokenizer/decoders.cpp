#include "text/tokenizer/decoders.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/pre_tokenizers.h"

namespace taper::text::tokenization {
namespace {

// Limits how much a chain of replacements can lengthen a token.
constexpr size_t kMaxDecodedGrowth = 1 << 10;

std::string_view required_text(const Json& value) {
  const std::string_view text = text_of(value);
  check(!text.empty(), "'{}' must not be empty", value.name());
  return text;
}

// Removes the spaces that splitting English at its punctuation leaves.
std::string clean_up(std::string text) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 11> kChanges{{{" .", "."},
                                                                                    {" ?", "?"},
                                                                                    {" !", "!"},
                                                                                    {" ,", ","},
                                                                                    {" ' ", "'"},
                                                                                    {" n't", "n't"},
                                                                                    {" 'm", "'m"},
                                                                                    {" do not", " don't"},
                                                                                    {" 's", "'s"},
                                                                                    {" 've", "'ve"},
                                                                                    {" 're", "'re"}}};
  if (text.find_first_of(".?!,'") == std::string::npos && text.find(" do not") == std::string::npos)
    return text;
  for (const auto& [from, to] : kChanges) {
    if (text.find(from) != std::string::npos) text = replace_all(text, from, to);
  }
  return text;
}

void emit_held(DecoderState& state, TextVisitor emit) { emit(std::exchange(state.held, {})); }

void join_with_spaces(std::string_view token, DecoderState& state, TextVisitor emit) {
  if (state.count++ > 0) emit(" ");
  emit(token);
}

// Holds back an unfinished character, and writes U+FFFD for bytes that can be none.
DecoderStep byte_level_decoder() {
  const auto push = [](std::string_view token, DecoderState& state, TextVisitor emit) {
    const size_t before = state.held.size();
    for (size_t at = 0; at < token.size();) {
      const int byte = byte_of_byte_level(read_character(token, at));
      if (byte < 0) {  // An added token may be ordinary text.
        state.held.replace(before, std::string::npos, token);
        break;
      }
      state.held.push_back(static_cast<char>(byte));
    }
    std::string_view rest = state.held;
    while (!rest.empty()) {
      const size_t valid = valid_utf8_size(rest);
      emit(rest.substr(0, valid));
      rest.remove_prefix(valid);
      if (rest.empty() || first_sequence(rest).kind == Utf8Sequence::unfinished) break;
      emit(kReplacementCharacter);
      rest.remove_prefix(first_sequence(rest).size);
    }
    state.held.erase(0, state.held.size() - rest.size());
  };
  return {push, [](DecoderState& state, TextVisitor emit) {
            emit(state.held.empty() ? "" : kReplacementCharacter);
          }};
}

// Holds back a whole run of tokens such as <0x0A>, because one bad byte turns every byte of it into U+FFFD.
DecoderStep byte_fallback_decoder() {
  const auto flush = [](DecoderState& state, TextVisitor emit) {
    if (state.held.empty()) return;
    if (valid_utf8_size(state.held) == state.held.size()) return emit_held(state, emit);
    for (size_t i = 0; i < state.held.size(); ++i) emit(kReplacementCharacter);
    state.held.clear();
  };
  const auto push = [=](std::string_view token, DecoderState& state, TextVisitor emit) {
    uint8_t byte = 0;
    if (token.size() == 6 && token.starts_with("<0x") && token[5] == '>' &&
        std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5])
      return state.held.push_back(static_cast<char>(byte));
    flush(state, emit);
    emit(token);
  };
  return {push, flush};
}

DecoderStep word_piece_decoder(const std::string& prefix, bool cleanup) {
  return {[=](std::string_view token, DecoderState& state, TextVisitor emit) {
    std::string text(token);
    if (state.count++ > 0) text = token.starts_with(prefix) ? text.substr(prefix.size()) : " " + text;
    emit(cleanup ? clean_up(std::move(text)) : text);
  }};
}

DecoderStep metaspace_decoder(const std::string& mark, PrependScheme scheme, bool is_fused) {
  return {[=](std::string_view token, DecoderState& state, TextVisitor emit) {
    const bool is_first = state.count++ == 0 || is_fused;
    emit(replace_all(token, mark, is_first && scheme != PrependScheme::never ? "" : " "));
  }};
}

// The suffix becomes a space in every token but the last, so each token waits for the next.
DecoderStep suffix_decoder(const std::string& suffix) {
  return {[=](std::string_view token, DecoderState& state, TextVisitor emit) {
            if (state.count++ > 0) emit(replace_all(state.held, suffix, " "));
            state.held = token;
          },
          [=](DecoderState& state, TextVisitor emit) {
            if (state.count > 0) emit(replace_all(state.held, suffix, ""));
          }};
}

DecoderStep ctc_decoder(const std::string& padding, const std::string& delimiter, bool cleanup) {
  return {[=](std::string_view token, DecoderState& state, TextVisitor emit) {
    if (state.count++ > 0 && token == state.held) return;
    state.held = token;
    std::string text = padding.empty() ? state.held : replace_all(token, padding, "");
    if (cleanup) text = replace_all(clean_up(std::move(text)), delimiter, " ");
    if (!text.empty()) emit(text);
  }};
}

DecoderStep replace_decoder(const Pattern& pattern, const std::string& content) {
  return {[=](std::string_view token, DecoderState&, TextVisitor emit) {
    std::string text;
    size_t copied = 0;
    pattern.for_each_match(token, [&](size_t begin, size_t end) {
      text.append(token.substr(copied, begin - copied)).append(content);
      copied = end;
      return true;
    });
    emit(text.append(token.substr(copied)));
  }};
}

// Removes up to `start` of one character from the start of a token, and up to `stop` from its end.
DecoderStep strip_decoder(const std::string& content, size_t start, size_t stop, bool is_fused) {
  return {[=](std::string_view token, DecoderState& state, TextVisitor emit) {
    if (!is_fused) state = {};
    for (; state.count < start && token.starts_with(content); ++state.count)
      token.remove_prefix(content.size());
    if (!token.empty()) state.count = start;
    if (stop == 0) return emit(token);
    std::string_view kept = state.held.append(token);
    for (size_t i = 0; i < stop && kept.ends_with(content); ++i) kept.remove_suffix(content.size());
    emit(kept);
    state.held.erase(0, kept.size());
  }};
}

}  // namespace

TokenDecoder::TokenDecoder(const Json& root) {
  if (!root.find("decoder")) steps_.push_back({join_with_spaces});
  size_t growth = 1;
  for_each_step(root, "decoder", "decoders", [&](std::string_view type, const Json& settings) {
    add(type, settings);
    if (type != "Replace") return;
    // An expression can match on both sides of each character.
    growth *= text_of(settings["content"]).size() + (Pattern(settings["pattern"]).is_regex() ? 1 : 0);
    growth = std::max<size_t>(growth, 1);
    check(growth <= kMaxDecodedGrowth, "the replacements can make a text more than {} times as long",
          kMaxDecodedGrowth);
  });
}

void TokenDecoder::add(std::string_view type, const Json& settings) {
  if (type == "ByteLevel") {
    add_for_whole_tokens(byte_level_decoder());
    is_fused_ = true;
  } else if (type == "Fuse") {
    is_fused_ = true;
  } else if (type == "ByteFallback") {
    add_for_whole_tokens(byte_fallback_decoder());
  } else if (type == "WordPiece") {
    add_for_whole_tokens(
        word_piece_decoder(std::string(text_of(settings["prefix"])), settings["cleanup"].boolean()));
  } else if (type == "BPEDecoder") {
    add_for_whole_tokens(suffix_decoder(std::string(required_text(settings["suffix"]))));
  } else if (type == "CTC") {
    add_for_whole_tokens(ctc_decoder(std::string(text_of(settings["pad_token"])),
                                     std::string(required_text(settings["word_delimiter_token"])),
                                     settings["cleanup"].boolean()));
  } else if (type == "Metaspace") {
    steps_.push_back(metaspace_decoder(std::string(character_of(settings["replacement"])),
                                       prepend_scheme_of(settings), is_fused_));
  } else if (type == "Strip") {
    steps_.push_back(strip_decoder(std::string(character_of(settings["content"])),
                                   count_of(settings["start"]), count_of(settings["stop"]), is_fused_));
  } else if (type == "Replace") {
    const Pattern pattern(settings["pattern"]);
    DecoderStep step = replace_decoder(pattern, std::string(text_of(settings["content"])));
    if (pattern.is_one_character()) return steps_.push_back(std::move(step));
    add_for_whole_tokens(std::move(step));
  } else {
    fail("Taper does not know it");
  }
}

void TokenDecoder::add_for_whole_tokens(DecoderStep step) {
  if (is_fused_) {
    steps_.push_back(
        {[](std::string_view fragment, DecoderState& state, TextVisitor) { state.held += fragment; },
         emit_held});
  }
  is_fused_ = false;
  steps_.push_back(std::move(step));
}

void TokenDecoder::push_from(size_t step, std::string_view token, State& state, std::string& text) const {
  if (step == steps_.size()) {
    text += token;
    return;
  }
  steps_[step].push(token, state[step],
                    [&](std::string_view result) { push_from(step + 1, result, state, text); });
}

void TokenDecoder::finish(State& state, std::string& text) const {
  for (size_t step = 0; step < steps_.size(); ++step) {
    if (!steps_[step].finish) continue;
    steps_[step].finish(state[step],
                        [&](std::string_view result) { push_from(step + 1, result, state, text); });
  }
  state = start();
}

}  // namespace taper::text::tokenization
