#include "text/tokenizer/pre_tokenizers.h"

#include "text/tokenizer/characters.h"
#include "text/tokenizer/pattern.h"

namespace taper::text::tokenization {
namespace {

constexpr std::string_view kByteLevelRegex =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Each such step can multiply the length of a text.
constexpr int kMaxLengtheningSteps = 4;

// What becomes of the delimiters.
enum class Behavior : uint8_t { removed, isolated, merged_with_previous, merged_with_next, contiguous };

Behavior behavior_of(const Json& value) {
  return static_cast<Behavior>(
      choice_of(value, {"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"}));
}

// Is given the matches in a piece from left to right, and visits the parts that they leave.
class Splitter {
 public:
  // With `invert`, the delimiters are what lies between the matches.
  Splitter(Piece piece, Behavior behavior, bool invert, PieceVisitor visit)
      : piece_(piece), behavior_(behavior), invert_(invert), visit_(visit) {}

  bool operator()(size_t begin, size_t end) {
    return (begin == at_ || extend(begin, invert_)) && extend(end, !invert_);
  }
  bool finish() { return (at_ == piece_.text.size() || extend(piece_.text.size(), invert_)) && cut(); }

 private:
  bool joins_previous(bool is_delimiter) const {
    switch (behavior_) {
      case Behavior::merged_with_previous:
        return is_delimiter && !after_delimiter_;
      case Behavior::merged_with_next:
        return !is_delimiter && after_delimiter_;
      case Behavior::contiguous:
        return is_delimiter == after_delimiter_;
      default:
        return false;
    }
  }
  bool extend(size_t end, bool is_delimiter) {
    if (!joins_previous(is_delimiter) && !cut()) return false;
    at_ = end;
    after_delimiter_ = is_delimiter;
    if (is_delimiter && behavior_ == Behavior::removed) start_ = end;
    return true;
  }
  bool cut() {
    const size_t begin = start_;
    start_ = at_;
    return begin == at_ || visit_(piece_.slice(begin, at_));
  }

  Piece piece_;
  Behavior behavior_;
  bool invert_;
  PieceVisitor visit_;
  size_t start_ = 0;  // Of the part that has not been visited yet.
  size_t at_ = 0;
  bool after_delimiter_ = false;
};

PreTokenizerStep split_at_pattern(const Pattern& pattern, Behavior behavior, bool invert = false) {
  return [=](Piece piece, Rewriter&, PieceVisitor visit) {
    Splitter splitter(piece, behavior, invert, visit);
    return pattern.for_each_match(piece.text, [&](size_t begin, size_t end) {
      return splitter(begin, end);
    }) && splitter.finish();
  };
}

template <class IsDelimiter>
PreTokenizerStep split_at_characters(IsDelimiter is_delimiter, Behavior behavior) {
  return [=](Piece piece, Rewriter&, PieceVisitor visit) {
    Splitter splitter(piece, behavior, false, visit);
    for (size_t at = 0; at < piece.text.size();) {
      const size_t begin = at;
      if (is_delimiter(read_character(piece.text, at)) && !splitter(begin, at)) return false;
    }
    return splitter.finish();
  };
}

PreTokenizerStep split_at_members(const CharacterMap& set, Behavior behavior) {
  return split_at_characters([&set](char32_t c) { return set[c]; }, behavior);
}

PreTokenizerStep split_at_white_space() {
  return split_at_characters([](char32_t c) { return is_white_space(c); }, Behavior::removed);
}

// Splits wherever the characters' value changes. With `zero_is_any`, the value 0 continues any part, and is
// removed at the start.
PreTokenizerStep split_between_groups(const CharacterMap& groups, bool zero_is_any) {
  return [&groups, zero_is_any](Piece piece, Rewriter&, PieceVisitor visit) {
    int group = -1;
    size_t start = 0;
    for (size_t at = 0; at < piece.text.size();) {
      const size_t begin = at;
      const int next = groups[read_character(piece.text, at)];
      if (next == group || (next == 0 && zero_is_any)) continue;
      if (group >= 0 && !visit(piece.slice(start, begin))) return false;
      group = next;
      start = begin;
    }
    return group < 0 || visit(piece.slice(start, piece.text.size()));
  };
}

PreTokenizerStep split_by_length(size_t length) {
  check(length > 0, "'length' must be positive");
  return [=](Piece piece, Rewriter&, PieceVisitor visit) {
    for (size_t at = 0; at < piece.text.size();) {
      const size_t begin = at;
      for (size_t i = 0; i < length && at < piece.text.size(); ++i) at += character_size(piece.text[at]);
      if (!visit(piece.slice(begin, at))) return false;
    }
    return true;
  };
}

bool add_prefix_space(Piece piece, Rewriter& rewriter, PieceVisitor visit) {
  if (piece.text[0] == ' ') return visit(piece);
  rewriter.start(piece);
  rewriter.prepend(" ");
  rewriter.replace(piece.text);
  return visit(rewriter.finish());
}

// Writes `mark` for each space, and in front of the piece as the scheme says. With `split`, each mark starts
// a part.
PreTokenizerStep metaspace_step(const std::string& mark, PrependScheme scheme, bool split) {
  return [=](Piece piece, Rewriter& rewriter, PieceVisitor visit) {
    const std::string_view text = piece.text;
    const auto starts_with_mark = [&](size_t at) {
      return text[at] == ' ' || (text[at] == mark[0] && text.substr(at).starts_with(mark));
    };
    const bool is_first = piece.spans && piece.spans[0].begin == 0;
    rewriter.start(piece);
    if (!starts_with_mark(0) &&
        (scheme == PrependScheme::always || (scheme == PrependScheme::first && is_first)))
      rewriter.prepend(mark);
    size_t copied = 0;
    for (size_t at = 0; at < text.size(); ++at) {
      if (!starts_with_mark(at)) continue;
      rewriter.replace(text.substr(copied, at - copied));
      if (split && at > 0) {
        if (!visit(rewriter.finish())) return false;
        rewriter.start(piece.slice(at, text.size()));
      }
      rewriter.replace(mark);
      copied = at + character_size(text[at]);
    }
    rewriter.replace(text.substr(copied));
    return visit(rewriter.finish());
  };
}

}  // namespace

PrependScheme prepend_scheme_of(const Json& metaspace) {
  if (!flag_of(metaspace, "add_prefix_space", true)) return PrependScheme::never;
  const std::optional<Json> scheme = metaspace.find("prepend_scheme");
  return scheme ? static_cast<PrependScheme>(choice_of(*scheme, {"always", "first", "never"}))
                : PrependScheme::always;
}

PreTokenizer::PreTokenizer(const Json& root) {
  int lengthening = 0;
  for_each_step(root, "pre_tokenizer", "pretokenizers", [&](std::string_view type, const Json& settings) {
    if (type == "ByteLevel" || type == "Metaspace") ++lengthening;
    check(lengthening <= kMaxLengtheningSteps, "at most {} steps may be ByteLevel or Metaspace",
          kMaxLengtheningSteps);
    add(type, settings);
  });
}

void PreTokenizer::add(std::string_view type, const Json& settings) {
  if (ends_in_byte_level_) {
    steps_.emplace_back([](Piece piece, Rewriter& rewriter, PieceVisitor visit) {
      return visit(to_byte_level(piece, rewriter));
    });
  }
  ends_in_byte_level_ = type == "ByteLevel";
  if (type == "ByteLevel") {
    if (settings["add_prefix_space"].boolean()) steps_.emplace_back(add_prefix_space);
    if (flag_of(settings, "use_regex", true))
      steps_.push_back(split_at_pattern(Pattern::from_regex(kByteLevelRegex), Behavior::isolated));
  } else if (type == "Split") {
    steps_.push_back(split_at_pattern(Pattern(settings["pattern"]), behavior_of(settings["behavior"]),
                                      settings["invert"].boolean()));
  } else if (type == "Metaspace") {
    const PrependScheme scheme = prepend_scheme_of(settings);
    marks_first_word_ |= scheme == PrependScheme::first;
    steps_.push_back(metaspace_step(std::string(character_of(settings["replacement"])), scheme,
                                    flag_of(settings, "split", true)));
  } else if (type == "BertPreTokenizer") {
    steps_.push_back(split_at_white_space());
    steps_.push_back(split_at_members(character_table<kPunctuation>(), Behavior::isolated));
  } else if (type == "Whitespace") {
    steps_.push_back(split_at_white_space());
    steps_.push_back(split_between_groups(word_character_table(), false));
  } else if (type == "WhitespaceSplit") {
    steps_.push_back(split_at_white_space());
  } else if (type == "Punctuation") {
    const std::optional<Json> behavior = settings.find("behavior");
    steps_.push_back(split_at_members(character_table<kPunctuation>(),
                                      behavior ? behavior_of(*behavior) : Behavior::isolated));
  } else if (type == "Digits") {
    const Behavior behavior =
        settings["individual_digits"].boolean() ? Behavior::isolated : Behavior::contiguous;
    steps_.push_back(split_at_members(character_table<kNumeric>(), behavior));
  } else if (type == "CharDelimiterSplit") {
    steps_.push_back(
        split_at_pattern(Pattern::from_string(character_of(settings["delimiter"])), Behavior::removed));
  } else if (type == "UnicodeScripts") {
    steps_.push_back(split_between_groups(character_table<kScriptGroups>(), true));
  } else if (type == "FixedLength") {
    const std::optional<Json> length = settings.find("length");
    steps_.push_back(split_by_length(length ? count_of(*length) : 5));
  } else {
    fail("Taper does not know it");
  }
}

bool PreTokenizer::for_each_word(Piece piece, Scratch& scratch, PieceVisitor visit) const {
  scratch.resize(steps_.size());
  return steps_.empty() ? visit(piece) : run_from(0, piece, scratch, visit);
}

bool PreTokenizer::run_from(size_t step, Piece piece, Scratch& scratch, PieceVisitor visit) const {
  if (step + 1 == steps_.size()) return steps_[step](piece, scratch[step], visit);
  return steps_[step](piece, scratch[step],
                      [&](Piece part) { return run_from(step + 1, part, scratch, visit); });
}

}  // namespace taper::text::tokenization
