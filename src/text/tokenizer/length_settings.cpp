#include "text/tokenizer/length_settings.h"

#include <algorithm>

namespace taper::text::tokenization {
namespace {

constexpr size_t kMaxPaddedLength = 1 << 24;

bool is_leftward(const Json& section) {
  const std::optional<Json> direction = section.find("direction");
  return direction && choice_of(*direction, {"Left", "Right"}) == 0;
}

size_t padding_length_of(const Json& value) {
  check(count_of(value) <= kMaxPaddedLength, "padding may be to {} tokens, not to {}", kMaxPaddedLength,
        count_of(value));
  return count_of(value);
}

}  // namespace

size_t truncate(std::span<TextTokens> texts, size_t room, TruncationStrategy strategy, bool cut_left) {
  const auto total = [&] { return texts[0].ids.size() + (texts.size() == 2 ? texts[1].ids.size() : 0); };
  const size_t before = total();
  if (before <= room) return 0;
  if (strategy != TruncationStrategy::longest_first && room > 0) {
    const size_t which = strategy == TruncationStrategy::only_first ? 0 : 1;
    check(which < texts.size() && texts[which].ids.size() > before - room,
          "the tokenizer's truncation may cut only the {} text, and that is not enough",
          which == 0 ? "first" : "second");
    texts[which].truncate(texts[which].ids.size() - (before - room), cut_left);
  } else if (texts.size() == 1) {
    texts[0].truncate(room, cut_left);
  } else {
    const size_t longer = texts[0].ids.size() > texts[1].ids.size() ? 0 : 1;
    texts[1 - longer].truncate(room / 2, cut_left);
    texts[longer].truncate(room - texts[1 - longer].ids.size(), cut_left);
  }
  return before - total();
}

LengthSettings::LengthSettings(const Json& root) {
  if (const std::optional<Json> truncation = root.find("truncation")) {
    max_length = count_of((*truncation)["max_length"]);
    check(max_length > 0, "the truncation's max_length must be positive");
    truncate_left = is_leftward(*truncation);
    strategy = static_cast<TruncationStrategy>(
        choice_of((*truncation)["strategy"], {"LongestFirst", "OnlyFirst", "OnlySecond"}));
  }
  if (const std::optional<Json> padding = root.find("padding")) {
    pad_id = id_of((*padding)["pad_id"]);
    pad_left = is_leftward(*padding);
    const Json length = (*padding)["strategy"];
    if (length.is_object()) {
      padded_length = padding_length_of(length["Fixed"]);
    } else {
      choice_of(length, {"BatchLongest"});
    }
    if (const std::optional<Json> multiple = padding->find("pad_to_multiple_of"))
      pad_to_multiple_of = std::max<size_t>(padding_length_of(*multiple), 1);
  }
}

void LengthSettings::pad(std::span<std::vector<Token>> batch) const {
  if (!pad_id) return;
  size_t longest = 0;
  for (const std::vector<Token>& ids : batch) longest = std::max(longest, ids.size());
  const size_t length =
      (padded_length.value_or(longest) + pad_to_multiple_of - 1) / pad_to_multiple_of * pad_to_multiple_of;
  for (std::vector<Token>& ids : batch) {
    if (ids.size() < length) ids.insert(pad_left ? ids.begin() : ids.end(), length - ids.size(), *pad_id);
  }
}

}  // namespace taper::text::tokenization
