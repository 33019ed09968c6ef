// Writes a model as a new .pt2 archive, for when its graph is no longer that of the archive that it came
// from.
#include "formats/containers/zip.h"
#include "formats/pt2/json_writers.h"
#include "formats/pt2/manifest.h"

namespace taper::detail {
namespace {

constexpr const char* kRootFolder = "archive/";

// Writes the state dict, or with `constants` all other weights: each storage once, and a description of them
// all.
void write_payloads(ZipWriter& zip, const Exported& model, bool constants) {
  const std::string kind = constants ? "constants" : "weights";
  const std::string folder = format("{}data/{}/", kRootFolder, kind);
  std::map<std::pair<const Storage*, DType>, std::string> entries;
  JsonObject config;
  for (const Weight& weight : model.weights) {
    const bool is_parameter = weight.kind == Weight::Kind::parameter;
    if (constants == (is_parameter || weight.kind == Weight::Kind::buffer)) continue;
    const Storage& storage = *storage_of(weight.tensor);
    const auto [entry, is_new] = entries.try_emplace(
        {&storage, weight.tensor.dtype()}, format("{}_{}", constants ? "tensor" : "weight", entries.size()));
    if (is_new)
      zip.add(folder + entry->second,
              {{reinterpret_cast<const char*>(storage.data), static_cast<size_t>(storage.size)}});
    config.add(weight.name,
               JsonObject()
                   .add("path_name", entry->second)
                   .add("is_param", is_parameter)
                   .add("use_pickle", false)
                   .encoded("tensor_meta", write_tensor_meta(weight.tensor, {}, weight.is_trainable())));
  }
  zip.add(format("{}model_{}_config.json", folder, kind), {JsonObject().add("config", config).text()});
}

}  // namespace

void write_new_pt2(const Exported& model, ByteSink& file) {
  ZipWriter zip(file);
  const auto add = [&](const std::string& name, std::string_view contents) {
    zip.add(kRootFolder + name, {contents});
  };
  // The graphs come first, as they may be refused.
  add("models/model.json", write_program(model, model.graph, model.signature));
  if (model.training)
    add(format("extra/{}", kTrainingGraphFile),
        write_program(model, model.training->graph, model.training->signature));
  add(format("extra/{}", kManifestFile), write_manifest(model));
  write_payloads(zip, model, /*constants=*/false);
  write_payloads(zip, model, /*constants=*/true);
  add("data/sample_inputs/model.pt", own_elements_only(model.sample_inputs).text());
  for (const auto& [name, contents] : model.extra_files) add("extra/" + name, contents);
  add("archive_format", "pt2");
  add("archive_version", "0");
  add(".data/version", "6\n");
  add("byteorder", "little");
  zip.finish();
}

}  // namespace taper::detail
