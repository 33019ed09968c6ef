#include "text/encoding/reading.h"

#include <algorithm>

#include "text/execution/encoder.h"
#include "text/execution/network.h"

namespace taper::text {
namespace {

constexpr size_t kTextsAtOnce = 1024;
// Tokenizing a byte takes about as long as this many simple element operations.
constexpr int64_t kCostOfByte = 64;

std::optional<Json> tokenizer_setting(const Manifest& manifest, std::string_view name) {
  const std::optional<Json> settings = manifest.find("tokenizer");
  return settings ? settings->find(name) : std::nullopt;
}

}  // namespace

void read_texts(const Model& model, const Reading& reading, std::vector<Usage>* usage,
                FunctionRef<void(size_t, const Encoding&, const Tensor&)> take) {
  ModelParts& parts = model.parts_();
  const InferenceScope scope(parts.program);
  const std::shared_ptr<const Encoder> encoder =
      parts.encoder.get([&] { return make_encoder(parts.program, parts.manifest); },
                        [](const Encoder& made) { return made.is_current(); });
  const Tokenizer& tokenizer = model.tokenizer();
  const std::optional<Json> side = tokenizer_setting(parts.manifest, "truncation_side");
  const std::optional<Json> gives_types = tokenizer_setting(parts.manifest, "token_type_ids");
  const EncodeOptions options{.max_length = static_cast<size_t>(parts.max_length),
                              .truncate_left = side && side->string() == "left",
                              .with_offsets = reading.with_offsets};
  if (usage) usage->assign(reading.count, {});
  for (size_t first = 0; first < reading.count; first += kTextsAtOnce) {
    std::vector<Encoding> tokens(std::min(kTextsAtOnce, reading.count - first));
    int64_t bytes = 0;
    for (size_t i = 0; i < tokens.size(); ++i) {
      const TextInput input = reading.input(first + i);
      bytes += std::ssize(input.first) + std::ssize(input.second.value_or(""));
    }
    Context().parallel_for(
        std::ssize(tokens), (bytes / std::ssize(tokens) + 1) * kCostOfByte, [&](int64_t begin, int64_t end) {
          for (int64_t i = begin; i < end; ++i) {
            with_error_context(format("text {}", first + i), [&] {
              const TextInput input = reading.input(first + i);
              const std::string joined =
                  reading.prefix.empty() ? "" : std::string(reading.prefix).append(input.first);
              tokens[i] =
                  tokenizer.encode_fully(joined.empty() ? input.first : joined, input.second, options);
              if (gives_types && !gives_types->boolean()) tokens[i].type_ids.clear();
              check(!tokens[i].ids.empty(), "it has no tokens, and this model's tokenizer adds none");
            });
            if (usage)
              (*usage)[first + i] = {std::ssize(tokens[i].ids), static_cast<int64_t>(tokens[i].truncated)};
          }
        });
    encoder->run(tokens, reading.first_token_only,
                 [&](size_t i, const Tensor& result) { take(first + i, tokens[i], result); });
  }
}

}  // namespace taper::text
