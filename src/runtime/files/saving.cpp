#include "runtime/files/saving.h"

#include "core/device.h"
#include "formats/onnx/export/export.h"
#include "formats/onnx/writer.h"
#include "formats/pt2/modes.h"
#include "formats/pt2/pt2.h"
#include "runtime/executable.h"
#include "runtime/files/pt2_lowering.h"
#include "runtime/modes.h"
#include "runtime/modules/mixed_modes.h"
#include "runtime/weights/packing.h"

namespace taper::detail {
namespace {

void save_onnx(Exported model, bool training, const std::string& path) {
  check_mode(model, training);
  check(model.signature.twins().empty(),
        "the export was given one tensor for two inputs, which ONNX cannot require of its callers. Export "
        "again with a tensor for each");
  const Graph graph = model.in_other_mode.empty()
                          ? graph_in_mode(model, training)
                          : graph_in_modes(model, {training, model.in_other_mode})->graph;
  model.signature = Signature(signature_in_mode(model, training));
  onnx::write_model(onnx::export_model(model, graph), path);
}

OptimizedForFile optimize_for_file(const Exported& model, bool training) {
  const StateLayout state(model);
  Executable executable(model, {training, model.precision}, state, weights_of(model), {}, {.optimize = true});
  std::optional<Graph> optimized = executable.compiled().optimized_graph();
  return optimized ? pack_for_file(std::move(*optimized), model, state.in_any_mode) : OptimizedForFile();
}

// The archive that the model came from is copied if it still describes the model, as it records more.
void save_pt2(Exported model, AtomicFile& file) {
  if (has_own_archive(model)) return write_pt2(model, weights_of(model), file);
  lower_for_pt2(model);
  write_new_pt2(model, file);
}

void save_model(const Exported& model, const std::string& path) {
  check(is_program_file_name(path), "the name must end in .pt2, .taper or .onnx");
  const bool training = model.starts_training.value_or(model.is_training);
  if (extension_of(path) == ".onnx") return save_onnx(model, training, path);
  AtomicFile file(path);
  if (extension_of(path) == ".pt2")
    save_pt2(model, file);
  else
    write_packed_file(model, optimize_for_file(model, training), file);
  file.commit();
}

// Returns `loaded` with these values of its weights.
Exported with_weights(const Exported& loaded, const TensorList& weights, bool training) {
  Exported snapshot = loaded;
  snapshot.starts_training = training;
  snapshot.payloads.clear();
  warn_of_training(snapshot, training);

  DeviceCopier to_cpu{Device()};
  std::map<std::shared_ptr<Storage>, std::shared_ptr<Storage>> external;
  // A program that is not being trained keeps what its file recorded.
  const bool is_trained = std::ranges::any_of(weights, &Tensor::requires_grad);
  for (size_t i = 0; i < weights.size(); ++i) {
    if (is_trained) snapshot.weights[i].is_frozen = !weights[i].requires_grad();
    const Tensor on_cpu = to_cpu(weights[i]);
    const std::shared_ptr<Storage>& storage = on_cpu.impl_().storage;
    std::shared_ptr<Storage>& shown = external[storage];
    if (!shown) shown = std::make_shared<Storage>(Bytes{storage->elements(), storage->size, storage});
    Tensor& weight = snapshot.weights[i].tensor;
    weight = make_view(Geometry(on_cpu));
    weight.impl_().storage = shown;
    // The new storage is saved to the archive's entry that the loaded one came from.
    const auto payload = loaded.payloads.find(storage_of(loaded.weights[i].tensor));
    if (payload != loaded.payloads.end()) snapshot.payloads[shown.get()] = payload->second;
  }
  return snapshot;
}

// What the user has changed in the tree of modules. Finding it runs the user's code, so no lock may be held.
struct ChangedModel {
  std::optional<Exported> model;
  std::set<std::string> in_other_mode;
};

ChangedModel changes_of(const ProgramSession& session) {
  SessionParts* parts = session.parts();
  if (!parts) return {};
  ChangedModel changed{parts->changed_model(), {}};
  changed.in_other_mode = changed.model ? changed.model->in_other_mode : parts->modules_in_other_mode();
  return changed;
}

Exported snapshot_with(const ProgramSession& session, const ChangedModel& changed) {
  Exported snapshot = snapshot_of_model(session);
  if (changed.model)
    snapshot = with_weights(*changed.model, weights_of(*changed.model), session.is_training());
  snapshot.in_other_mode = changed.in_other_mode;
  return snapshot;
}

}  // namespace

bool is_program_file_name(const std::string& path) {
  const std::string extension = extension_of(path);
  return extension == ".pt2" || extension == ".taper" || extension == ".onnx";
}

Exported snapshot_of_model(const ProgramSession& session) {
  return with_weights(session.model(), session.weights(), session.is_training());
}

Exported snapshot_of(const ProgramSession& session) { return snapshot_with(session, changes_of(session)); }

void save_session(const ProgramSession& session, const std::string& path) {
  with_error_context(path, [&] {
    const DispatchGuard guard(dispatch_state().for_internal_work());
    const ChangedModel changed = changes_of(session);
    const auto lock = session.lock_state();
    save_model(snapshot_with(session, changed), path);
  });
}

}  // namespace taper::detail
