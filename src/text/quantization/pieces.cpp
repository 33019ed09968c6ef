#include "text/quantization/pieces.h"

#include <taper/ops.h>

#include "base/cancel.h"
#include "base/text.h"
#include "runtime/inputs.h"
#include "text/execution/stepwise_decoder.h"
#include "text/model_parts.h"

namespace taper::text {
namespace {

Tensor row_of_ids(std::span<const int32_t> ids) {
  return tensor(std::vector<int64_t>(ids.begin(), ids.end())).unsqueeze(0);
}

Token first_decoder_token(const Manifest& manifest) {
  const std::optional<Json> generation = manifest.find("generation");
  for (const char* name : {"decoder_start_token_id", "bos_token_id"}) {
    const std::optional<Json> token = generation ? generation->find(name) : std::nullopt;
    if (token && token->is_integer()) return static_cast<Token>(token->integer());
  }
  return 0;
}

}  // namespace

bool reads_text(Task task) {
  return task != Task::speech_to_text && task != Task::ctc && task != Task::object_detection;
}

int64_t longest_piece(const Model& model) {
  const Manifest& manifest = model.parts_().manifest;
  int64_t longest = std::min(kMaxPieceTokens, model.max_length());
  if (const std::optional<Json> source = manifest.find("max_source_length"))
    longest = std::min(longest, source->integer());
  if (const std::optional<Json> state = manifest.find("state"))
    longest = std::min(longest, (*state)["max_tokens"].integer());
  return std::max<int64_t>(longest, 1);
}

int64_t count_tokens(std::span<const TextPiece> pieces) {
  int64_t total = 0;
  for (const TextPiece& piece : pieces) total += piece.tokens;
  return total;
}

std::vector<TextPiece> cut_into_pieces(const Model& model, std::span<const std::string> texts) {
  constexpr std::array<int64_t, 4> kLengths{128, 16, 48, 192};
  const int64_t longest = longest_piece(model);
  std::vector<TextPiece> pieces;
  for (const std::string& text : texts) {
    stop_if_cancelled();
    const std::vector<Offsets> offsets =
        model.tokenizer().encode_fully(text, {}, {.add_special_tokens = false, .with_offsets = true}).offsets;
    for (int64_t first = 0, begin = 0; first < std::ssize(offsets);) {
      const int64_t wanted =
          model.task() == Task::text_generation ? longest : kLengths[pieces.size() % kLengths.size()];
      const int64_t count = std::min({wanted, longest, std::ssize(offsets) - first});
      first += count;
      const int64_t end = std::clamp<int64_t>(offsets[first - 1].end, begin, std::ssize(text));
      if (end > begin)
        pieces.push_back({to_valid_utf8(std::string_view(text).substr(begin, end - begin)), count});
      begin = end;
    }
  }
  return pieces;
}

Sample sample_of_piece(const Model& model, const TextPiece& piece) {
  constexpr size_t kQueryBytes = 48;
  const Tokenizer& tokenizer = model.tokenizer();
  const EncodeOptions options{.max_length = static_cast<size_t>(longest_piece(model))};
  const Encoding encoding =
      model.task() == Task::reranking
          ? tokenizer.encode_fully(to_valid_utf8(piece.text.substr(0, kQueryBytes)), piece.text, options)
          : tokenizer.encode_fully(piece.text, {}, options);
  if (model.parts_().manifest.execution == Execution::stepwise)
    return leaves_for(model.program().session_(),
                      first_stepwise_inputs(model.program(), model.parts_().manifest, encoding.ids));
  TensorDict inputs;
  for (const std::string& name : model.program().input_names()) {
    if (name == "input_ids") inputs[name] = row_of_ids(encoding.ids);
    if (name == "attention_mask") inputs[name] = ones({1, std::ssize(encoding.ids)}, DType::int64);
    if (name == "token_type_ids") inputs[name] = row_of_ids(encoding.type_ids);
    if (name == "decoder_input_ids") {
      std::vector<Token> shifted{first_decoder_token(model.parts_().manifest)};
      shifted.insert(shifted.end(), encoding.ids.begin(), encoding.ids.end());
      shifted.pop_back();
      inputs[name] = row_of_ids(shifted);
    }
  }
  return leaves_for(model.program().session_(), inputs);
}

}  // namespace taper::text
