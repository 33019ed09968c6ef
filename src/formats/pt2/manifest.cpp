#include "formats/pt2/manifest.h"

#include "formats/containers/json_writer.h"
#include "formats/pt2/modes.h"
#include "formats/pt2/module_records.h"

namespace taper::detail {
namespace {

constexpr int64_t kManifestVersion = 2;

void read_mode_entry(const Json& entry, Signature& signature, LostGradients& lost) {
  for (const Json& guard : entry["guards"].items()) signature.add_guard(std::string(guard.string()));
  lost = {{}, std::string(entry["lost_gradients"]["reason"].string())};
  for (const Json& name : entry["lost_gradients"]["names"].items()) lost.names.emplace(name.string());
}

Value add_input(Graph& graph, const Tensor& weight) { return graph.add_tensor(weight, 0); }

// Makes both graphs take all weights, in one order. Before that, each may have constants that the other
// lacks.
void join_weights(Exported& training, Exported& out) {
  std::map<std::string, Value> own;
  for (size_t i = 0; i < training.weights.size(); ++i)
    own[training.weights[i].name] = training.graph.inputs[i];
  check(own.size() == training.weights.size(), "it takes a weight twice");
  std::set<std::string> known;
  for (const Weight& weight : out.weights) known.insert(weight.name);
  for (const Weight& weight : training.weights) {
    if (known.contains(weight.name)) continue;
    const Value input = add_input(out.graph, weight.tensor);
    out.graph.inputs.insert(out.graph.inputs.begin() + std::ssize(out.weights), input);
    out.weights.push_back(weight);
  }
  Values inputs;
  for (const Weight& weight : out.weights)
    inputs.push_back(own.contains(weight.name) ? own[weight.name] : add_input(training.graph, weight.tensor));
  inputs.insert(inputs.end(), training.graph.inputs.begin() + std::ssize(training.weights),
                training.graph.inputs.end());
  training.graph.inputs = std::move(inputs);
}

void read_training_graph(std::string_view text, FindWeight find_weight, Exported& out) {
  const JsonDocument document(text);
  Exported training;
  read_program(document.root(), find_weight, training);
  check(training.signature.takes_the_inputs_of(out.signature), "it takes other inputs than the main graph");
  if (!training.missing_operators.empty()) {
    out.training_refusal = "in training mode the model needs operators that Taper does not have: " +
                           join(training.missing_operators);
    return;
  }
  join_weights(training, out);
  merge_module_records(training, out);
  out.operators.merge(training.operators);
  out.training = TrainingGraph{std::move(training.graph), std::move(training.signature), LostGradients()};
}

}  // namespace

void read_manifest(std::string_view manifest, std::string_view training_graph, FindWeight find_weight,
                   Exported& out) {
  const JsonDocument document(manifest);
  const Json root = document.root();
  const int64_t version = root["version"].integer();
  check(version >= 1 && version <= kManifestVersion,
        "it has version {}, and this Taper reads up to version {}", version, kManifestVersion);
  // The manifest overrides what infer_modes() guessed. A graph of eval mode is one even if it is random.
  out.is_training = version > 1 && root["is_training"].boolean();
  warn_of_training(out, out.is_training);
  out.training_refusal = root["training"]["refusal"].string();
  read_mode_entry(root["eval"], out.signature, out.lost_gradients);
  if (!training_graph.empty())
    with_error_context(kTrainingGraphFile, [&] { read_training_graph(training_graph, find_weight, out); });
  if (out.training) read_mode_entry(root["training"], out.training->signature, out.training->lost_gradients);
  check(out.training || !out.training_refusal.empty() || version > 1, "the archive lacks {}",
        kTrainingGraphFile);
  for (const Json& entry : root["defaults"].members()) {
    out.signature.add_default(out.signature.index_of(entry.name()),
                              {out.signature.index_of(entry["like"].string()), entry["value"].integer()});
  }
  for (const Json& entry : version > 1 ? root["twins"].members() : std::vector<Json>())
    out.signature.add_twins(out.signature.index_of(entry.name()), out.signature.index_of(entry.string()));
}

std::string write_manifest(const Exported& model) {
  const auto mode_entry = [](const LostGradients& lost) {
    const JsonObject gradients =
        JsonObject().encoded("names", json_array(lost.names, json_string)).add("reason", lost.reason);
    return JsonObject().encoded("guards", json_list({})).add("lost_gradients", gradients);
  };
  const std::vector<Signature::Input>& inputs = model.signature.inputs;
  JsonObject defaults;
  for (const auto& [input, fill] : model.signature.defaults())
    defaults.add(inputs[input].name,
                 JsonObject().add("like", inputs[fill.like].name).add("value", fill.value));
  JsonObject twins;
  for (const auto& [unread, read] : model.signature.twins())
    twins.add(inputs[unread].name, inputs[read].name);
  const LostGradients& lost_in_training =
      model.training ? model.training->lost_gradients : model.lost_gradients;
  return JsonObject()
      .add("version", kManifestVersion)
      .add("is_training", model.is_training)
      .add("defaults", defaults)
      .add("twins", twins)
      .add("eval", mode_entry(model.lost_gradients))
      .add("training", mode_entry(lost_in_training).add("refusal", model.training_refusal))
      .text();
}

}  // namespace taper::detail
