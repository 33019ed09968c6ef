#include "text/generation/config.h"

#include <algorithm>
#include <utility>

#include "text/generation/options.h"

namespace taper::text {
namespace {

constexpr unsigned bit_of(Strategy strategy) { return 1U << static_cast<unsigned>(strategy); }
constexpr unsigned kWithDraws = bit_of(Strategy::sampling) | bit_of(Strategy::beam_sampling);
constexpr unsigned kWithBeams = bit_of(Strategy::beam_search) | bit_of(Strategy::beam_sampling);
constexpr unsigned kAlways = ~0U;

// A setting that changes transformers' tokens, and that Taper does not implement. The other members of a
// configuration change only transformers' speed or the form of its results, or it does not read them.
struct MissingSetting {
  std::string_view name;
  unsigned strategies;            // Those that it changes.
  std::optional<double> neutral;  // The number that changes nothing.
};

constexpr MissingSetting kMissingSettings[] = {
  {"constraints", kAlways, {}},
  {"diversity_penalty", kWithBeams, 0},
  {"dola_layers", kAlways & ~kWithBeams, {}},
  {"encoder_repetition_penalty", kAlways, 1},
  {"epsilon_cutoff", kWithDraws, 0},
  {"eta_cutoff", kWithDraws, 0},
  {"exponential_decay_length_penalty", kAlways, {}},
  {"force_words_ids", kAlways, {}},
  {"guidance_scale", kAlways, 1},
  {"max_time", kAlways, {}},
  {"num_beam_groups", kWithBeams, 1},
  {"num_return_sequences", kAlways, 1},
  {"penalty_alpha", bit_of(Strategy::greedy), 0},
  {"remove_invalid_values", kAlways, {}},
  {"sequence_bias", kAlways, {}},
  {"token_healing", kAlways, {}},
  {"top_h", kWithDraws, {}},
  {"typical_p", kWithDraws, 1},
  {"watermarking_config", kAlways, {}},
};

bool is_neutral(const Json& value, const MissingSetting& setting) {
  if (value.is_boolean()) return !value.boolean();
  return setting.neutral && value.real() == *setting.neutral;
}

void read_setting(const Json& json, bool& value) { value = json.boolean(); }
void read_setting(const Json& json, int64_t& value) { value = json.integer(); }
void read_setting(const Json& json, double& value) { value = json.real(); }
void read_setting(const Json& json, std::string& value) { value = json.string(); }

void read_setting(const Json& json, Token& value) {
  check(std::in_range<Token>(json.integer()), "{} has {}, which is no token id", json.name(), json.integer());
  value = static_cast<Token>(json.integer());
}

void read_setting(const Json& json, EarlyStopping& value) {
  if (json.is_string()) {
    check(json.string() == "never", "early_stopping must be true, false or \"never\", not \"{}\"",
          json.string());
    value = EarlyStopping::never;
  } else {
    value = json.boolean() ? EarlyStopping::once_full : EarlyStopping::heuristic;
  }
}

// One item may stand for a list of one.
template <class T>
void read_setting(const Json& json, std::vector<T>& values) {
  for (const Json& item : json.is_list() ? json.items() : std::vector{json})
    read_setting(item, values.emplace_back());
}

template <class T>
void read_member(const Json& object, const char* name, std::optional<T>& value) {
  if (const std::optional<Json> member = object.find(name)) read_setting(*member, value.emplace());
}

GenerateOptions defaults_of_transformers() {
  GenerateOptions options;
  // Most defaults are 0, false or an empty list.
  for_each_config_option([&](const char*, auto member) { (options.*member).emplace(); });
  options.max_new_tokens = options.max_length = options.min_new_tokens = std::nullopt;
  options.forced_bos_token_id = std::nullopt;
  options.temperature = options.top_p = options.repetition_penalty = options.length_penalty = 1;
  options.top_k = 50;
  options.num_beams = 1;
  options.max_matching_ngram_size = 2;
  return options;
}

}  // namespace

GenerationConfig::GenerationConfig(const std::optional<Json>& json) : options(defaults_of_transformers()) {
  if (!json) return;
  with_error_context("the model's generation configuration", [&] {
    for_each_config_option([&](const char* name, auto member) { read_member(*json, name, options.*member); });
    read_member(*json, "bos_token_id", bos_token_id);
    read_member(*json, "decoder_start_token_id", decoder_start_token_id);
    for (const MissingSetting& setting : kMissingSettings) {
      const std::optional<Json> value = json->find(setting.name);
      if (value && !is_neutral(*value, setting)) unsupported.emplace_back(setting.name);
    }
  });
}

void GenerationConfig::check_supported(Strategy strategy) const {
  for (const std::string& name : unsupported) {
    const MissingSetting& setting = *std::ranges::find(kMissingSettings, name, &MissingSetting::name);
    check((setting.strategies & bit_of(strategy)) == 0,
          "the model's generation configuration sets {}, which Taper does not implement. Remove it from "
          "generation_config.json, and export the model again",
          name);
  }
}

}  // namespace taper::text
