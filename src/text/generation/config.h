// A model's generation configuration, which has the members of transformers' GenerationConfig.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/manifest.h"

namespace taper::text {

// A way of choosing tokens.
enum class Strategy : uint8_t { greedy, sampling, beam_search, beam_sampling };

struct GenerationConfig {
  // Takes the manifest's member "generation". A member that is absent gets transformers' default.
  explicit GenerationConfig(const std::optional<Json>& json = {});

  // Throws an Error that names a setting which would change that strategy's result, and which Taper lacks.
  void check_supported(Strategy strategy) const;

  // Only the limits of length, `forced_bos_token_id` and `seed` can be unset.
  GenerateOptions options;
  std::optional<Token> bos_token_id;
  std::optional<Token> decoder_start_token_id;
  std::vector<std::string> unsupported;
};

}  // namespace taper::text
