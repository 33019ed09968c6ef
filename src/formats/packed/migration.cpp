#include "formats/packed/migration.h"

#include "base/optional_parts.h"
#include "formats/pt2/pt2.h"

namespace taper::detail {
namespace {

// Returns nothing if this build cannot read the archive, as the file must open even so.
std::optional<Exported> read_archive_again(const Exported& model) {
  if (!kLoadsPt2 || model.archive.size == 0) return std::nullopt;
  std::map<std::string, Tensor> weights;
  for (const Weight& weight : model.weights) weights[weight.name] = weight.tensor;
  const auto find_weight = [&](const std::string& name) {
    check(weights.contains(name), "there is no weight '{}'", name);
    return weights[name];
  };
  try {
    Exported again = if_built<kLoadsPt2>(
        ".pt2 archives", [&] { return read_pt2_without_weights(inflated_archive(model), find_weight); });
    if (again.missing_operators.empty()) return again;
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
  }
  return std::nullopt;
}

// Version 1 kept a guard that it could not parse as a warning: the text below, the guard, a colon and the
// cause. This turns each such warning into a guard if it can.
void recover_guards(Exported& model) {
  constexpr std::string_view kUnchecked = "inputs cannot be checked against the export's condition ";
  std::erase_if(model.warnings, [&](const std::string& warning) {
    if (!warning.starts_with(kUnchecked)) return false;
    try {
      model.signature.add_guard(warning.substr(kUnchecked.size(), warning.find(": ") - kUnchecked.size()));
      return true;
    } catch (const Error& error) {
      rethrow_if_interrupted(error);
      return false;
    }
  });
}

}  // namespace

void migrate_version_1(const ModeEvidence& evidence, Exported& model) {
  const bool was_switched = model.starts_training != model.is_training;
  if (std::optional<Exported> again = read_archive_again(model)) {
    model.graph = std::move(again->graph);
    model.weights = std::move(again->weights);
    model.modules = std::move(again->modules);
    model.calls = std::move(again->calls);
    model.signature = std::move(again->signature);
    model.lost_gradients = std::move(again->lost_gradients);
    model.is_training = again->is_training;
    model.training_refusal = again->training_refusal;
    model.operators = std::move(again->operators);
    model.warnings = std::move(again->warnings);
  } else {
    recover_guards(model);
    infer_modes(evidence, model);
  }
  if (!was_switched) model.starts_training = model.is_training;
  warn_of_training(model, model.starts_training == true);
}

}  // namespace taper::detail
