// The container of a .pt2 file: which entries it has, and the weights in them.
#include "formats/pt2/pt2.h"

#include "formats/containers/pickle.h"
#include "formats/containers/zip.h"
#include "formats/pt2/manifest.h"
#include "formats/tensors/tensor_files.h"

namespace taper::detail {
namespace {

// The tensors of an archive, by their names in the model.
class ArchiveWeights {
 public:
  ArchiveWeights(ZipReader& zip, Exported& out) : zip_(zip), out_(out) {}

  // Up to PyTorch 2.8, the weights are a torch.save file inside the archive.
  void add_pickled(const std::string& entry) {
    if (!zip_.has(entry)) return;
    const Bytes bytes = zip_.read_payload(entry);
    if (bytes.size == 0) return;
    const auto note = [&](const Storage* storage, const std::string& inner) {
      out_.payloads[storage] = {entry, inner};
    };
    for (const auto& [name, value] :
         with_error_context(entry, [&] { return read_torch_file(bytes, note).leaves; })) {
      if (value.is<Tensor>()) tensors_[name] = value.get<Tensor>();
    }
  }

  // From PyTorch 2.9 on, each storage is an entry of its own, and a JSON file describes the tensors over
  // them.
  void add_raw(const std::string& folder, const std::string& config) {
    if (!zip_.has(folder + config)) return;
    const JsonDocument document(zip_.read(folder + config).text());
    for (const Json& entry : document.root()["config"].members()) {
      tensors_[std::string(entry.name())] =
          with_error_context(format("weight '{}'", entry.name()), [&] { return view(folder, entry); });
      is_frozen_[std::string(entry.name())] = !read_requires_grad(entry["tensor_meta"]);
    }
  }

  Tensor find(const std::string& name) const {
    const auto found = tensors_.find(name);
    check(found != tensors_.end(), "the archive holds no data for weight '{}'", name);
    return found->second;
  }

  // Where the archive describes its weights, that is what PyTorch goes by, and not the graph's description.
  void mark_frozen(Weight& weight) const {
    if (const auto found = is_frozen_.find(weight.name); found != is_frozen_.end())
      weight.is_frozen = found->second;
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
    if (!storage) storage = storage_over(zip_.read_payload(path), spec.dtype);
    out_.payloads[storage.get()] = {path, ""};
    check(storage->size > 0 || product(spec.shape) == 0,
          "it was saved with no data, as meta and fake tensors are. Load the real weights before export");
    return make_tensor(storage, spec, meta["storage_offset"].choice().integer());
  }

  ZipReader& zip_;
  Exported& out_;
  std::map<std::string, std::shared_ptr<Storage>> storages_;
  std::map<std::string, Tensor> tensors_;
  std::map<std::string, bool> is_frozen_;
};

// Returns the name of the program to read. `wanted` is the user's choice, or empty.
std::string choose_model(const std::vector<std::string>& entries, const std::string& wanted) {
  std::vector<std::string> models;
  bool compiled = false;
  for (const std::string& name : entries) {
    constexpr std::string_view kFolder = "models/";
    constexpr std::string_view kExtension = ".json";
    if (name.starts_with(kFolder) && name.ends_with(kExtension))
      models.push_back(name.substr(kFolder.size(), name.size() - kFolder.size() - kExtension.size()));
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

// The names of a program's entries, which differ between PyTorch's releases.
struct EntryNames {
  std::string model;  // Empty up to PyTorch 2.7.
  std::string graph = "serialized_exported_program.json";
  std::string samples = "serialized_example_inputs.pt";
  std::string extra = "extra_files/";
};

EntryNames find_entries(ZipReader& zip, const std::string& model) {
  if (zip.enter_folder_of("archive_format")) {
    check(!zip.has("byteorder") || zip.read("byteorder").text() == "little",
          "the archive was written on a big-endian machine");
    const std::string name = choose_model(zip.names(), model);
    return {name, "models/" + name + ".json", "data/sample_inputs/" + name + ".pt", "extra/"};
  }
  if (!zip.enter_folder_of(EntryNames().graph)) refuse_other_zip(zip);
  choose_model({"models/model.json"}, model);  // An old archive holds one program, which is named "model".
  return {};
}

// Returns the example inputs, one for each input of the signature, or nothing if they cannot be read.
std::optional<Values> read_samples(const Exported& model) {
  try {
    Values leaves;
    for (const auto& [name, value] : read_torch_file(model.sample_inputs).leaves) leaves.push_back(value);
    return leaves.size() == model.signature.inputs.size() ? std::optional(leaves) : std::nullopt;
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    return std::nullopt;
  }
}

// If export was given one tensor for two inputs, the graph reads only one of them wherever the model read
// either. Such inputs are recorded as twins, so that a call which gives them different values is refused.
void find_twin_inputs(Exported& model) {
  std::vector<bool> is_read(model.graph.symbol_count());
  const auto note = [&](Symbol symbol) { is_read[symbol] = true; };
  for (const Node& node : model.graph.nodes) for_symbols(node.inputs, note);
  for_symbols(model.graph.outputs, note);
  const std::vector<Signature::Input>& inputs = model.signature.inputs;
  std::vector<size_t> read;
  std::vector<size_t> unread;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].example.is<Tensor>()) continue;
    if (is_read[symbol_of(inputs[i].example)])
      read.push_back(i);
    else
      unread.push_back(i);
  }
  if (unread.empty() || read.empty()) return;
  const std::optional<Values> samples = read_samples(model);
  for (const size_t i : unread) {
    if (!samples) {
      model.warnings.push_back(
          format("input '{}' is never read. If export was given one tensor for two inputs, give each its own",
                 inputs[i].name));
      continue;
    }
    const auto key = [&](size_t input) {
      const Value& sample = (*samples)[input];
      return sample.is<Tensor>() && sample.get<Tensor>().numel() > 0 ? view_key(sample.get<Tensor>()) : "";
    };
    const auto twin = std::ranges::find(read, key(i), key);
    if (twin != read.end() && !key(i).empty()) model.signature.add_twins(i, *twin);
  }
}

void read_contents(ZipReader& zip, const EntryNames& entries, FindWeight find_weight, Exported& out) {
  {
    const JsonDocument document(zip.read(entries.graph).text());
    read_program(document.root(), find_weight, out);
  }
  if (zip.has(entries.samples)) out.sample_inputs = zip.read_payload(entries.samples).unverified();
  const std::string manifest = entries.extra + kManifestFile;
  const std::string training = entries.extra + kTrainingGraphFile;
  for (const std::string& name : zip.names()) {
    if (name.starts_with(entries.extra) && name != manifest && name != training)
      out.extra_files[name.substr(entries.extra.size())] = zip.read(name).text();
  }
  if (zip.has(manifest)) {
    const Bytes graph = zip.has(training) ? zip.read(training) : Bytes();
    with_error_context(kManifestFile,
                       [&] { read_manifest(zip.read(manifest).text(), graph.text(), find_weight, out); });
  } else if (out.missing_operators.empty()) {
    find_twin_inputs(out);
  }
}

}  // namespace

Exported read_pt2(const Bytes& bytes, const std::string& model) {
  check(is_zip(bytes), "this is not a .pt2 archive: {}", describe_foreign_file(bytes));
  ZipReader zip(bytes);
  const EntryNames entries = find_entries(zip, model);
  Exported out;
  out.archive = bytes.unverified();
  ArchiveWeights weights(zip, out);
  if (entries.model.empty()) {
    weights.add_pickled("serialized_state_dict.pt");
    weights.add_pickled("serialized_constants.pt");
  } else {
    for (const std::string kind : {"weights", "constants"}) {
      weights.add_pickled(format("data/{}/{}.pt", kind, entries.model));
      weights.add_raw(format("data/{}/", kind), format("{}_{}_config.json", entries.model, kind));
    }
  }
  read_contents(zip, entries, [&](const std::string& name) { return weights.find(name); }, out);
  for (Weight& weight : out.weights) weights.mark_frozen(weight);
  // A storage that no graph reads is freed on return, so its entry must be forgotten. Saving copies that
  // entry.
  std::set<const Storage*> taken;
  for (const Weight& weight : out.weights) taken.insert(storage_of(weight.tensor));
  std::erase_if(out.payloads, [&](const auto& payload) { return !taken.contains(payload.first); });
  out.lacks_checksums = zip.lacks_checksums();
  return out;
}

Exported read_pt2_without_weights(const Bytes& bytes, FindWeight find_weight) {
  ZipReader zip(bytes);
  Exported out;
  read_contents(zip, find_entries(zip, ""), find_weight, out);
  return out;
}

}  // namespace taper::detail
