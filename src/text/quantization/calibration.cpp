#include "text/quantization/calibration.h"

#include <random>

#include "base/file.h"
#include "base/text.h"
#include "runtime/files/saving.h"
#include "runtime/session.h"
#include "text/model_parts.h"
#include "text/quantization/passages.h"
#include "text/quantization/pieces.h"

namespace taper::text {
namespace {

constexpr int64_t kMaxCalibrationTokens = 1 << 20;

// Error feedback needs several rows for each input of a layer. Ranges and outliers show in few.
int64_t default_tokens(const Model& model, Scheme scheme, const QuantizeOptions& options) {
  constexpr int64_t kFew = 2048;
  constexpr int64_t kMany = 16384;
  constexpr int64_t kRowsForEachInput = 12;
  if (!has_int4_weights(scheme)) return scheme == Scheme::int8_weight && !options.max_error ? 0 : kFew;
  const std::vector<Layer> layers = find_layers(snapshot_of(model.program().session_()));
  if (layers.empty()) return 0;  // Quantizing refuses such a model.
  int64_t widest = 0;
  for (const Layer& layer : layers) {
    if (weight_bits(layer, scheme) == 4) widest = std::max(widest, layer.uses[0].input_count());
  }
  return std::clamp(widest * kRowsForEachInput, kFew, kMany);
}

// Returns the text of random tokens. The generator's own numbers are the same in every standard library.
std::string random_tokens(const Tokenizer& tokenizer, int64_t count, std::mt19937& generator) {
  std::vector<Token> ids(count);
  for (Token& id : ids)
    id = static_cast<Token>(generator() % std::max<size_t>(tokenizer.get_vocab_size(), 1));
  std::erase_if(ids, [&](Token id) { return !tokenizer.id_to_token(id); });
  return tokenizer.decode(ids);
}

// Most prompts are openings. Some are requests, and some are random tokens, which lead a model into its own
// languages and subjects.
std::string writing_prompt(const Model& model, size_t index, std::mt19937& generator) {
  const size_t round = index / 8;
  const size_t turn = index % 8;
  if (turn == 3 && model.program().extra_files().contains(kChatTemplateFile)) {
    const std::span<const std::string_view> requests = chat_requests();
    return model.apply_chat_template({{"user", std::string(requests[round % requests.size()])}});
  }
  if (turn == 3 || turn >= 6) return random_tokens(model.tokenizer(), 2, generator);
  const std::span<const std::string_view> openings = text_openings();
  return std::string(openings[(round * 5 + turn - (turn > 3 ? 1 : 0)) % openings.size()]);
}

// The model draws from its own distribution, whatever its configuration says. Where it ends a text, it goes
// on with the next.
std::vector<std::string> write_own_text(const Model& model, int64_t tokens) {
  constexpr int64_t kMinTexts = 8;
  const int64_t length =
      std::min({kMaxPieceTokens, model.max_length(), std::max<int64_t>(tokens / kMinTexts, 64)});
  // Eight bits write much the same text, in a third of the time.
  const Model writer(taper::quantize(model.program(), "int8-dynamic"), {.share_prefixes = false});
  GenerateOptions options{.do_sample = true,
                          .temperature = 1,
                          .top_k = 0,
                          .top_p = 1,
                          .min_p = 0,
                          .repetition_penalty = 1,
                          .num_beams = 1,
                          .stop_strings = std::vector<std::string>(),
                          .no_repeat_ngram_size = 0,
                          .eos_token_id = std::vector<Token>(),
                          .skip_special_tokens = false};
  std::mt19937 generator(0);
  std::vector<std::string> texts;
  std::vector<Stream> streams;
  for (size_t i = 0; static_cast<int64_t>(i) * length < tokens; ++i) {
    std::string prompt = writing_prompt(model, i, generator);
    const auto fits = [&] {
      const int64_t count = std::ssize(model.tokenizer().encode(prompt));
      options.max_new_tokens = length - count;
      return count > 0 && count < length;
    };
    if (!fits()) prompt = "A";
    if (!fits()) continue;
    options.seed = i;
    streams.push_back(writer.stream(prompt, options));
    texts.push_back(prompt);
  }
  for (size_t i = 0; i < texts.size(); ++i) texts[i] += streams[i].result().text;
  return texts;
}

// The passage is short, and in few languages. Random tokens fill up to half of the rest, so that the layers
// see more of the vocabulary.
std::vector<std::string> built_in_text(const Tokenizer& tokenizer, int64_t tokens) {
  const int64_t own = std::ssize(tokenizer.encode(calibration_passage()));
  std::mt19937 generator(0);
  return {std::string(calibration_passage()),
          random_tokens(tokenizer, std::clamp<int64_t>(tokens - own, 0, own), generator)};
}

// Takes pieces from all over the list, until they have that many tokens.
std::vector<TextPiece> spread_over(std::vector<TextPiece> pieces, int64_t tokens) {
  std::mt19937 generator(0);
  size_t taken = 0;
  for (int64_t total = 0; taken < pieces.size(); ++taken) {
    std::swap(pieces[taken], pieces[taken + generator() % (pieces.size() - taken)]);
    total += pieces[taken].tokens;
    if (total > tokens && taken > 0) break;
  }
  pieces.resize(taken);
  return pieces;
}

}  // namespace

TextCalibration make_calibration(const Model& model, const std::string& scheme,
                                 const std::vector<std::string>& texts, const TextQuantizeOptions& options) {
  const int64_t tokens = options.calibration_tokens
                             ? *options.calibration_tokens
                             : default_tokens(model, find_scheme(scheme), options.layers);
  check(tokens >= 0 && tokens <= kMaxCalibrationTokens, "calibration_tokens must be from 0 to {}, not {}",
        kMaxCalibrationTokens, tokens);
  check(reads_text(model.task()) || (texts.empty() && options.calibration_tokens.value_or(0) == 0),
        "a model for {} reads no text, so it cannot be calibrated on text. Give tensors of real inputs",
        model.task());
  check(texts.empty() || options.calibration_tokens != 0,
        "calibration_tokens is 0, so the calibration text would go unused");
  if (!reads_text(model.task()) || tokens == 0) return {};
  // Each sample starts with empty state, so a single token would show little of what the layers get.
  const bool reads_one_token = longest_piece(model) == 1;
  check(!reads_one_token || texts.empty(),
        "the model reads one token in a call, so it cannot be calibrated on text");
  if (reads_one_token) return {};

  // Without a cache, writing would read each text again for each of its tokens.
  const bool can_write =
      model.task() == Task::text_generation && model.parts_().manifest.execution != Execution::whole;
  TextCalibration calibration;
  std::vector<TextPiece> pieces;
  if (!texts.empty()) {
    calibration.source = "given text";
    pieces = cut_into_pieces(model, texts);
    check(!pieces.empty(), "the calibration text is empty");
  } else if (can_write && has_int4_weights(find_scheme(scheme))) {
    calibration.source = "the model's own text";
    pieces = cut_into_pieces(model, write_own_text(model, tokens));
    // Tokenizing a written text again may give a few tokens more, which are not worth a call.
    std::erase_if(pieces, [&](const TextPiece& piece) {
      return piece.tokens < std::min<int64_t>(longest_piece(model) / 2, 32);
    });
  }
  if (pieces.empty()) {
    calibration.source = "built-in text";
    pieces = cut_into_pieces(model, built_in_text(model.tokenizer(), tokens));
  }
  pieces = spread_over(std::move(pieces), tokens);
  calibration.tokens = count_tokens(pieces);
  for (const TextPiece& piece : pieces) calibration.samples.push_back(sample_of_piece(model, piece));
  return calibration;
}

std::vector<std::string> read_text_files(const std::vector<std::string>& paths) {
  constexpr int64_t kMaxBytes = int64_t{256} << 20;
  std::vector<std::string> texts;
  for (const std::string& path : paths) {
    const Bytes bytes = with_error_context(path, [&] { return read_file(path, /*map=*/true); });
    check(bytes.size <= kMaxBytes, "{}: the text has more than {} MiB. A part of it is enough", path,
          kMaxBytes >> 20);
    const std::string_view text = without_byte_order_mark(bytes.text());
    check(text.find('\0') == std::string_view::npos && to_valid_utf8(text) == text,
          "{}: the text is not UTF-8. Save it in that encoding", path);
    texts.push_back(replace_all(text, "\r\n", "\n"));
  }
  return texts;
}

std::vector<std::string> hold_out_text(std::vector<std::string>& texts) {
  constexpr size_t kMinBytes = 2500;
  constexpr size_t kMaxBytes = 16000;
  const size_t count = texts.empty() ? 0 : std::min(texts.back().size() / 8, kMaxBytes);
  if (count < kMinBytes) return {};
  std::string& last = texts.back();
  size_t cut = last.size() - count;
  while (cut > 0 && (last[cut] & 0xC0) == 0x80) --cut;  // A character stays whole.
  std::string held = last.substr(cut);
  last.resize(cut);
  return {held};
}

bool is_reader_of_text(const Program& program) {
  return program.extra_files().contains(kTextManifestFile) && reads_text(Manifest(program).task);
}

Model quantize(const Model& model, const std::string& scheme, const std::vector<std::string>& calibration,
               const TextQuantizeOptions& options) {
  const Quantization quantization(
      model.program(), scheme, make_calibration(model, scheme, calibration, options).samples, options.layers);
  return Model(quantization.quantized(), model.parts_().options);
}

}  // namespace taper::text
