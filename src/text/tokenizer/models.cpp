// What the models share, and WordLevel, WordPiece and Unigram.
#include "text/tokenizer/models.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/text.h"

namespace taper::text::tokenization {
namespace {

class WordLevel final : public WordModel {
 public:
  explicit WordLevel(const Json& settings) {
    read_vocabulary(settings["vocab"], false);
    unknown_ = vocabulary_.find(text_of(settings["unk_token"]));
  }

  void tokenize(std::string_view word, Avoided avoided, Scratch& /*scratch*/,
                WordTokens& tokens) const override {
    const Token id = avoided.filter(vocabulary_.find(word));
    tokens.add(id == kNoToken ? unknown_token() : id, 0, word.size());
  }
};

// Takes the longest token at each position. If there is none, the whole word is unknown.
class WordPiece final : public WordModel {
 public:
  explicit WordPiece(const Json& settings)
      : prefix_(text_of(settings["continuing_subword_prefix"])),
        max_characters_(count_of(settings["max_input_chars_per_word"])) {
    check(prefix_.size() <= kMaxTokenBytes, "its prefix is longer than {} bytes", kMaxTokenBytes);
    read_vocabulary(settings["vocab"], true);
    unknown_ = vocabulary_.find(text_of(settings["unk_token"]));
  }

  void tokenize(std::string_view word, Avoided avoided, Scratch& /*scratch*/,
                WordTokens& tokens) const override {
    if (count_characters(word) <= max_characters_ && split(word, avoided, tokens)) return;
    tokens.clear();
    tokens.add(unknown_token(), 0, word.size());
  }

 private:
  bool split(std::string_view word, Avoided avoided, WordTokens& tokens) const {
    for (size_t at = 0; at < word.size();) {
      size_t end = at;
      Token longest = kNoToken;
      const std::string_view head = at == 0 ? std::string_view() : prefix_;
      vocabulary_.for_each_prefix(head, word.substr(at), [&](size_t size, Token id) {
        if (avoided.contains(id)) return;
        end = at + size;
        longest = id;
      });
      if (longest == kNoToken) return false;
      tokens.add(longest, at, end);
      at = end;
    }
    return true;
  }

  std::string prefix_;
  size_t max_characters_;
};

// `tokenizers` reads a number as its digits, rounded to a float64, times or over a power of ten. That can be
// off in the last bit, which decides between splits of equal score, such as "a" "aa" and "aa" "a".
double as_tokenizers_reads(double score) {
  std::array<char, 32> buffer;
  const char* const end = std::to_chars(buffer.data(), buffer.data() + buffer.size(), std::abs(score),
                                        std::chars_format::scientific)
                              .ptr;
  std::string_view text(buffer.data(), end - buffer.data());
  uint64_t digits = 0;
  int decimals = -1;
  for (const char digit : take_until(text, 'e')) {
    if (digit == '.') continue;
    digits = digits * 10 + (digit - '0');
    ++decimals;
  }
  decimals -= *parse_decimal<int>(text.substr(text[0] == '+' ? 1 : 0));
  if (decimals <= 0) return score;
  constexpr int kMaxExactPower = 22;
  double power = 1;
  for (int i = 0; i < std::min(decimals, kMaxExactPower); ++i) power *= 10;
  if (decimals > kMaxExactPower) power = parse_decimal<double>(format("1e{}", decimals)).value_or(HUGE_VAL);
  return std::copysign(static_cast<double>(digits) / power, score);
}

// Takes the split whose scores have the greatest sum, by the Viterbi algorithm.
class Unigram final : public WordModel {
 public:
  explicit Unigram(const Json& settings) {
    const std::vector<Json> entries = settings["vocab"].items();
    vocabulary_ = Vocabulary(entries.size(), true);
    for (const Json& entry : entries) {
      const std::vector<Json> parts = entry.items();
      check(parts.size() == 2 && std::isfinite(parts[1].real()),
            "each entry of 'vocab' must be a token and a score");
      vocabulary_.add(parts[0].string(), static_cast<Token>(scores_.size()));
      scores_.push_back(as_tokenizers_reads(parts[1].real()));
    }
    if (!scores_.empty()) unknown_score_ = std::ranges::min(scores_) - kUnknownPenalty;
    if (const std::optional<Json> id = settings.find("unk_id")) {
      unknown_ = id_of(*id);
      check(vocabulary_.has(unknown_), "its unk_id {} is not in its vocabulary", unknown_);
    }
    if (flag_of(settings, "byte_fallback", false)) enable_byte_fallback();
  }

  std::unique_ptr<Scratch> make_scratch() const override { return std::make_unique<Lattice>(); }

  void tokenize(std::string_view word, Avoided avoided, Scratch& scratch, WordTokens& tokens) const override {
    std::vector<Path>& best = static_cast<Lattice&>(scratch).best;
    find_paths(word, avoided, best);
    for (size_t end = word.size(); end > 0;) {
      size_t begin = best[end].last_start;
      if (best[end].last_id == unknown_) {
        while (begin > 0 && best[begin].last_id == unknown_) begin = best[begin].last_start;
        add_unknown_backward(word, begin, end, avoided, tokens);
      } else {
        tokens.add(best[end].last_id, begin, end);
      }
      end = begin;
    }
    std::ranges::reverse(tokens.ids);
    std::ranges::reverse(tokens.spans);
  }

 private:
  static constexpr double kUnknownPenalty = 10;

  // The best split of a start of the word.
  struct Path {
    double score = 0;
    uint32_t last_start = 0;
    Token last_id = kNoToken;
  };
  struct Lattice : Scratch {
    std::vector<Path> best;  // By the size of the start.
  };

  void find_paths(std::string_view word, Avoided avoided, std::vector<Path>& best) const {
    best.assign(word.size() + 1, {});
    for (size_t at = 0; at < word.size(); at += character_size(word[at])) {
      const auto offer = [&](size_t size, Token id, double score) {
        Path& path = best[at + size];
        const double sum = score + best[at].score;
        if (path.last_id != kNoToken && !(sum > path.score)) return;
        path = {sum, static_cast<uint32_t>(at), id == kNoToken ? unknown_token() : id};
      };
      bool is_known = false;
      vocabulary_.for_each_prefix({}, word.substr(at), [&](size_t size, Token id) {
        if (avoided.contains(id)) return;
        offer(size, id, scores_[id]);
        is_known |= size == character_size(word[at]);
      });
      if (!is_known) offer(character_size(word[at]), kNoToken, unknown_score_);
    }
  }

  void add_unknown_backward(std::string_view word, size_t begin, size_t end, Avoided avoided,
                            WordTokens& tokens) const {
    const std::string_view text = word.substr(begin, end - begin);
    const Token id = avoided.filter(vocabulary_.find(text));
    if (id != kNoToken || !can_spell(text)) return tokens.add(id == kNoToken ? unknown_ : id, begin, end);
    for (size_t at = end; at > begin; --at) tokens.add(byte_token(word[at - 1]), begin, end);
  }

  std::vector<double> scores_;
  double unknown_score_ = 0;
};

// Older files do not name their model.
std::string_view model_type(const Json& settings) {
  if (const std::optional<Json> type = settings.find("type")) return text_of(*type);
  if (settings.find("merges")) return "BPE";
  if (settings.find("max_input_chars_per_word")) return "WordPiece";
  return settings["vocab"].is_list() ? "Unigram" : "WordLevel";
}

}  // namespace

void WordModel::read_vocabulary(const Json& vocab, bool with_prefixes) {
  const std::vector<Json> entries = vocab.members();
  vocabulary_ = Vocabulary(entries.size(), with_prefixes);
  for (const Json& entry : entries) vocabulary_.add(entry.name(), id_of(entry));
}

void WordModel::enable_byte_fallback() {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  for (const char high : kDigits) {
    for (const char low : kDigits)
      byte_tokens_.push_back(vocabulary_.find(std::string{'<', '0', 'x', high, low, '>'}));
  }
}

bool WordModel::can_spell(std::string_view bytes) const {
  return !byte_tokens_.empty() &&
         std::ranges::all_of(bytes, [&](char byte) { return byte_token(byte) != kNoToken; });
}

Token WordModel::unknown_token() const {
  check(unknown_ != kNoToken, "the text needs the unknown token, which is not in the tokenizer's vocabulary");
  return unknown_;
}

std::unique_ptr<const WordModel> read_word_model(const Json& settings) {
  const std::string_view type = model_type(settings);
  return with_error_context(format("the model {}", type), [&]() -> std::unique_ptr<const WordModel> {
    if (type == "BPE") return read_bpe(settings);
    if (type == "WordPiece") return std::make_unique<WordPiece>(settings);
    if (type == "WordLevel") return std::make_unique<WordLevel>(settings);
    if (type == "Unigram") return std::make_unique<Unigram>(settings);
    fail("Taper does not know it");
  });
}

}  // namespace taper::text::tokenization
