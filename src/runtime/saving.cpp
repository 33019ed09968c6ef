#include "runtime/saving.h"

#include "formats/onnx/export.h"
#include "formats/pt2/pt2.h"
#include "runtime/executable.h"
#include "runtime/modes.h"
#include "runtime/packing.h"

namespace taper::detail {
namespace {

void save_onnx(Exported model, bool training, const std::string& path) {
  check_mode(model, training);
  check(model.signature.twins().empty(),
        "the export was given one tensor for two inputs, which ONNX cannot require of its callers. Export "
        "again with a tensor for each");
  const Graph graph = graph_in_mode(model, training);
  model.signature = Signature(signature_in_mode(model, training));
  onnx::write_model(onnx::export_model(model, graph), path);
}

OptimizedForFile optimize_for_file(const Exported& model, bool training) {
  const State state(model);
  Executable executable(model, {training, model.precision}, state, weights_of(model), {}, {.optimize = true});
  std::optional<Graph> optimized = executable.compiled().optimized_graph();
  return optimized ? pack_for_file(std::move(*optimized), model, state.all) : OptimizedForFile();
}

}  // namespace

bool is_program_file_name(const std::string& path) {
  const std::string extension = extension_of(path);
  return extension == ".pt2" || extension == ".taper" || extension == ".onnx";
}

void save_program(const Exported& model, const std::string& path) {
  check(is_program_file_name(path), "the name must end in .pt2, .taper or .onnx");
  const bool training = model.starts_training.value_or(model.is_training);
  if (extension_of(path) == ".onnx") return save_onnx(model, training, path);
  AtomicFile file(path);
  if (extension_of(path) == ".pt2")
    write_pt2(model, weights_of(model), file);
  else
    write_packed_file(model, optimize_for_file(model, training), file);
  file.commit();
}

}  // namespace taper::detail
