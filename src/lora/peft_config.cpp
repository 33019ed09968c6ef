#include "lora/peft_config.h"

#include <cmath>

#include "base/text.h"
#include "formats/containers/json.h"
#include "formats/containers/json_writer.h"
#include "lora/name_pattern.h"

namespace taper::lora {
namespace {

constexpr auto kReadKeys =
    std::to_array<std::string_view>({"peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora",
                                     "rank_pattern", "alpha_pattern", "init_lora_weights"});
// These describe the file's origin or its training, or choose modules, which the file's tensors name anyway.
constexpr auto kKeysWithoutEffect = std::to_array<std::string_view>(
    {"auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "peft_version",
     "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias",
     "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "eva_config"});
// Any other way to initialize also changes the base model's weights.
constexpr auto kPlainInitializations = std::to_array<std::string_view>({"gaussian", "eva", "orthogonal"});

// The release of PEFT whose meaning the files that Taper writes have.
constexpr const char* kPeftVersion = "0.22.0";

// Whether the file is from a PEFT that added the update of an nn.MultiheadAttention's out_proj twice. That
// holds for every release before 0.22, but not for the versions from its main branch after 0.21.0.
bool applied_out_proj_twice(const Json& config) {
  const std::optional<Json> version = config.find("peft_version");
  if (!version) return true;
  std::string_view rest = version->string();
  std::array<int, 3> numbers{};
  for (int& number : numbers) {
    const size_t digits = std::min(rest.find_first_not_of("0123456789"), rest.size());
    number = parse_decimal<int>(rest.substr(0, digits)).value_or(0);
    rest.remove_prefix(std::min(digits + 1, rest.size()));
  }
  return numbers < (rest.starts_with("dev") ? std::array{0, 21, 1} : std::array{0, 22, 0});
}

// Python's truth value, which is false for the default of each of PEFT's variants of LoRA.
bool is_set(const Json& value) {
  if (value.is_null()) return false;
  if (value.is_boolean()) return value.boolean();
  if (value.is_list()) return !value.items().empty();
  if (value.is_object()) return !value.members().empty();
  return value.is_string() ? !value.string().empty() : value.real() != 0;
}

void check_is_plain_lora(const Json& config) {
  const std::string_view type = config["peft_type"].string();
  check(type == "LORA", "peft_type is {}, and Taper reads only LORA", type);
  for (const Json& entry : config.members()) {
    const auto is_among = [&](const auto& keys) { return std::ranges::count(keys, entry.name()) > 0; };
    check(is_among(kReadKeys) || is_among(kKeysWithoutEffect) || !is_set(entry),
          "'{}' is not supported. Merge the adapters in PEFT, and export the merged model", entry.name());
  }
  const std::optional<Json> method = config.find("init_lora_weights");
  if (!method || !method->is_string() || std::ranges::count(kPlainInitializations, method->string()) > 0)
    return;
  fail(
      "init_lora_weights is '{}', so the adapters fit only a base model whose weights were changed with "
      "them. "
      "Convert them to plain LoRA in PEFT, or merge them there",
      method->string());
}

// The entries of rank_pattern or alpha_pattern. Each key is a regular expression for the end of a layer's
// name.
class Patterns {
 public:
  explicit Patterns(const std::optional<Json>& entries) {
    for (const Json& entry : entries ? entries->members() : std::vector<Json>()) {
      const std::string subject = format("the key '{}' of {} is not a regular expression that Taper reads",
                                         entry.name(), entries->name());
      with_error_context(
          subject, [&] { entries_.emplace_back(NamePattern(format("(.*\\.)?({})", entry.name())), entry); });
    }
  }

  // Returns the value of the first key that matches.
  std::optional<Json> find(const std::string& layer) const {
    for (const auto& [pattern, value] : entries_) {
      if (pattern.matches(layer)) return value;
    }
    return std::nullopt;
  }

 private:
  std::vector<std::pair<NamePattern, Json>> entries_;
};

std::string escape_for_regex(std::string_view name) {
  std::string text;
  for (const char c : name) {
    if (std::string_view(R"(\.^$|?*+()[]{})").find(c) != std::string_view::npos) text += '\\';
    text += c;
  }
  return text;
}

// Returns the plainest JSON for target_modules that chooses those modules and no others.
std::string describe_target_modules(const std::set<std::string>& chosen,
                                    const std::set<std::string>& modules) {
  std::set<std::string> leaves;
  for (const std::string& name : chosen) leaves.insert(leaf_of(name));
  for (const std::set<std::string>& targets : {leaves, chosen}) {
    const auto is_wrongly_chosen = [&](const std::string& name) {
      return !chosen.contains(name) && std::ranges::any_of(targets, [&](const std::string& target) {
        return matches_target(name, target);
      });
    };
    if (std::ranges::none_of(modules, is_wrongly_chosen)) return json_array(targets, json_string);
  }
  std::vector<std::string> alternatives;
  for (const std::string& name : chosen) alternatives.push_back(escape_for_regex(name));
  return json_string(join(alternatives, "|"));
}

// PEFT takes any module whose name ends in an entry, even within a word, and then requires its tensors. It
// loads the tensors of a module that is not listed too.
std::vector<std::string> list_saved_modules(const std::set<std::string>& saved,
                                            const std::set<std::string>& modules) {
  std::vector<std::string> listed;
  for (const std::string& entry : saved) {
    const auto is_wrongly_taken = [&](const std::string& name) {
      return (name.ends_with(entry) && !saved.contains(name)) || (name != entry && is_inside(name, entry));
    };
    if (std::ranges::none_of(modules, is_wrongly_taken)) listed.push_back(entry);
  }
  return listed;
}

// The name and the task of a model that `python -m taper.export` wrote let PEFT find the base model by
// itself.
void describe_base_model(const Exported& model, JsonObject& config) {
  std::string name = json_null();
  std::string task = json_null();
  if (const auto file = model.extra_files.find("taper/text.json"); file != model.extra_files.end()) {
    const JsonDocument manifest(file->second);
    name = json_string(manifest.root()["name"].string());
    const std::string_view own_task = manifest.root()["task"].string();
    if (own_task == "text-generation") task = json_string("CAUSAL_LM");
    if (own_task == "text2text-generation") task = json_string("SEQ_2_SEQ_LM");
  }
  config.encoded("base_model_name_or_path", name).encoded("task_type", task);
}

}  // namespace

PeftConfig read_peft_config(std::string_view text, const std::set<std::string>& layers) {
  const JsonDocument document(text);
  const Json config = document.root();
  check_is_plain_lora(config);
  const Patterns ranks(config.find("rank_pattern"));
  const Patterns alphas(config.find("alpha_pattern"));
  const std::optional<Json> dropout = config.find("lora_dropout");
  const std::optional<Json> use_rslora = config.find("use_rslora");
  std::map<std::string, Options> options;
  for (const std::string& name : layers) {
    options[name] = {.rank = ranks.find(name).value_or(config["r"]).integer(),
                     .alpha = alphas.find(name).value_or(config["lora_alpha"]).real(),
                     .dropout = dropout ? dropout->real() : 0,
                     .use_rslora = use_rslora && use_rslora->boolean()};
    check_options(options[name]);
  }
  return {options, applied_out_proj_twice(config)};
}

std::string write_peft_config(const Exported& model, const BaseLayers& layers, const Adapters& adapters,
                              const std::set<std::string>& saved_modules) {
  // The file has one rule for the scale, so if the adapters differ in that, alpha makes up for it.
  const bool use_rslora =
      std::ranges::all_of(adapters, [](const auto& entry) { return entry.second.options.use_rslora; });
  const auto alpha_of = [&](const Options& options) {
    return options.use_rslora == use_rslora ? options.alpha
                                            : options.alpha * std::sqrt(static_cast<double>(options.rank));
  };
  const Options& common = adapters.begin()->second.options;
  JsonObject ranks;
  JsonObject alphas;
  std::set<std::string> targets;
  bool fan_in_fan_out = false;
  for (const auto& [name, adapter] : adapters) {
    const Options& options = adapter.options;
    if (is_adapted_with_parent(layers, name)) {
      const Options& parent = adapters.at(parent_of(name)).options;
      check(options.rank == parent.rank && alpha_of(options) == alpha_of(parent),
            "PEFT cannot give '{}' another rank or alpha than its attention module has", name);
      continue;
    }
    targets.insert(name);
    fan_in_fan_out = fan_in_fan_out || layers.at(name).is_stored_transposed;
    const std::string key = "^" + escape_for_regex(name);
    if (options.rank != common.rank) ranks.add(key, options.rank);
    if (alpha_of(options) != alpha_of(common)) alphas.add(key, alpha_of(options));
  }
  const std::set<std::string> modules = module_names(model);
  const std::vector<std::string> listed = list_saved_modules(saved_modules, modules);
  JsonObject config;
  config.add("peft_type", "LORA").add("peft_version", kPeftVersion);
  describe_base_model(model, config);
  config.add("r", common.rank)
      .add("lora_alpha", alpha_of(common))
      .add("lora_dropout", common.dropout)
      .add("use_rslora", use_rslora)
      .add("rank_pattern", ranks)
      .add("alpha_pattern", alphas)
      .encoded("target_modules", describe_target_modules(targets, modules))
      .encoded("modules_to_save", listed.empty() ? json_null() : json_array(listed, json_string))
      .add("bias", "none")
      .add("fan_in_fan_out", fan_in_fan_out)
      .add("inference_mode", true);
  return config.text() + "\n";
}

}  // namespace taper::lora
