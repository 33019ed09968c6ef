// The container of a .pt2 file: which entries it has, and the weights in them.
#include "formats/pt2.h"

#include "formats/pickle.h"
#include "formats/tensor_files.h"
#include "formats/zip.h"

namespace taper::detail {
namespace {

class Weights {
 public:
  Weights(ZipReader& zip, Exported& out) : zip_(zip), out_(out) {}

  // Up to PyTorch 2.8.
  void add_pickled(const std::string& entry) {
    if (!zip_.has(entry)) return;
    const Bytes bytes = zip_.read(entry, false);
    if (bytes.size == 0) return;
    const auto note = [&](const Storage* storage, const std::string& inner) {
      out_.payloads[storage] = {entry, inner};
    };
    for (const auto& [name, value] : about(entry, [&] { return read_torch_file(bytes, note).leaves; })) {
      if (value.is<Tensor>()) tensors_[name] = value.get<Tensor>();
    }
  }

  // From PyTorch 2.9 on, each payload is a whole storage, and a config gives the views of it.
  void add_raw(const std::string& folder, const std::string& config) {
    if (!zip_.has(folder + config)) return;
    const JsonDocument document(zip_.read(folder + config).text());
    for (const Json& entry : document.root()["config"].members()) {
      tensors_[std::string(entry.name())] =
          about(format("weight '{}'", entry.name()), [&] { return view(folder, entry); });
    }
  }

  Tensor find(const std::string& name) const {
    const auto found = tensors_.find(name);
    check(found != tensors_.end(), "the archive holds no data for weight '{}'", name);
    return found->second;
  }

 private:
  Tensor view(const std::string& folder, const Json& entry) {
    check(!entry["use_pickle"].boolean(),
          "it is a tensor subclass or a custom object, whose behaviour lives in Python. Export the model "
          "with plain tensors");
    const Json meta = entry["tensor_meta"];
    const Spec spec = read_spec(meta);
    const std::string path = folder + std::string(entry["path_name"].string());
    std::shared_ptr<Storage>& storage = storages_[path];
    if (!storage) storage = storage_over(zip_.read(path, false), spec.dtype);
    out_.payloads[storage.get()] = {path, ""};
    check(storage->size > 0 || product(spec.shape) == 0,
          "it was saved with no data, as meta and fake tensors are. Load the real weights before export");
    return make_tensor(storage, spec, meta["storage_offset"].choice().integer());
  }

  ZipReader& zip_;
  Exported& out_;
  std::map<std::string, std::shared_ptr<Storage>> storages_;
  std::map<std::string, Tensor> tensors_;
};

std::string choose_model(const std::vector<std::string>& entries, const std::string& wanted) {
  std::vector<std::string> models;
  bool compiled = false;
  for (const std::string& name : entries) {
    if (name.starts_with("models/") && name.ends_with(".json"))
      models.push_back(name.substr(7, name.size() - 12));
    compiled = compiled || name.starts_with("data/aotinductor/");
  }
  check(!models.empty() || !compiled,
        "this is an AOTInductor package, which holds machine code and no graph. Save the exported program "
        "itself with torch.export.save");
  check(!models.empty(), "the archive holds no program");
  if (wanted.empty()) {
    check(models.size() == 1, "the archive holds several programs. Choose one as `model`: {}", join(models));
    return models[0];
  }
  check(std::ranges::count(models, wanted) > 0, "the archive has no program '{}', only: {}", wanted,
        join(models));
  return wanted;
}

[[noreturn]] void refuse_other_zip(ZipReader& zip) {
  check(!zip.enter_folder_of("constants.pkl"),
        "this is a TorchScript archive, not an exported program. Export the original model with "
        "torch.export.save");
  check(!zip.enter_folder_of("data.pkl"),
        "this is a torch.save file, which holds no graph. Read a state dict with load_tensors(), or in "
        "Python with load(path, weights_only=True), or export "
        "the model with torch.export.save");
  fail("this zip archive is not an exported program{}", describe_foreign_zip(zip));
}

}  // namespace

Exported read_pt2(const Bytes& bytes, const std::string& model, bool verify) {
  check(is_zip(bytes), "this is not a .pt2 archive: {}", describe_foreign_file(bytes));
  ZipReader zip(bytes, verify);
  Exported out;
  out.archive = bytes;
  Weights weights(zip, out);
  std::string graph = "serialized_exported_program.json";  // Up to PyTorch 2.7.
  std::string samples = "serialized_example_inputs.pt";
  std::string extra = "extra_files/";
  if (zip.enter_folder_of("archive_format")) {
    check(!zip.has("byteorder") || zip.read("byteorder").text() == "little",
          "the archive was written on a big-endian machine");
    const std::string name = choose_model(zip.names(), model);
    graph = "models/" + name + ".json";
    samples = "data/sample_inputs/" + name + ".pt";
    extra = "extra/";
    for (const std::string kind : {"weights", "constants"}) {
      weights.add_pickled(format("data/{}/{}.pt", kind, name));
      weights.add_raw(format("data/{}/", kind), format("{}_{}_config.json", name, kind));
    }
  } else if (zip.enter_folder_of(graph)) {
    choose_model({"models/model.json"}, model);
    weights.add_pickled("serialized_state_dict.pt");
    weights.add_pickled("serialized_constants.pt");
  } else {
    refuse_other_zip(zip);
  }

  const JsonDocument document(zip.read(graph).text());
  read_program(document.root(), [&](const std::string& name) { return weights.find(name); }, out);
  if (zip.has(samples)) out.sample_inputs = zip.read(samples, false);
  for (const std::string& name : zip.names()) {
    if (name.starts_with(extra)) out.extra_files[name.substr(extra.size())] = zip.read(name).text();
  }
  out.lacks_checksums = zip.lacks_checksums();
  return out;
}

}  // namespace taper::detail
