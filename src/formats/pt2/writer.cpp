// Saving a program as .pt2. The archive that it came from is copied, with new contents for the weights.
#include <zlib.h>

#include "base/optional_parts.h"
#include "formats/containers/pickle.h"
#include "formats/containers/zip.h"
#include "formats/pt2/manifest.h"
#include "formats/pt2/metadata.h"
#include "formats/pt2/pt2.h"

namespace taper::detail {
namespace {

// New contents, by an entry's name and an inner name. Up to PyTorch 2.8 the entry of the weights is an
// archive itself, and the inner name is of an entry in that archive. Otherwise the inner name is empty.
using NewContents = std::map<std::string, std::map<std::string, std::string_view>>;

bool is_program_json(const std::string& name) {
  return (name.starts_with("models/") && name.ends_with(".json")) ||
         name == "serialized_exported_program.json";
}

bool is_example(const std::string& name) {
  return name.starts_with("data/sample_inputs/") || name == "serialized_example_inputs.pt";
}

// Whether each storage has a tensor that covers all of it.
bool shows_all_of_its_storages(const TorchFile& file) {
  std::map<const Storage*, bool> is_shown;
  for (const auto& [name, value] : file.leaves) {
    for_tensors(value, [&](const Tensor& t) {
      int64_t distinct = itemsize(t.dtype());  // An expanded dimension repeats its elements.
      for (int64_t d = 0; d < t.dim(); ++d)
        distinct *= t.stride(d) == 0 ? std::min<int64_t>(t.size(d), 1) : t.size(d);
      const int64_t spanned = extent(t.shape(), t.strides()) * itemsize(t.dtype());
      is_shown[storage_of(t)] |= distinct == storage_of(t)->size && spanned == distinct;
    });
  }
  return std::ranges::all_of(is_shown, [](const auto& entry) { return entry.second; });
}

// Copies an archive into `folder` of a new one. `is_trusted` says that taper.export made the archive, so that
// its example inputs are already copies, and not views of larger tensors.
void copy_entries(ZipReader& from, const std::string& folder, const NewContents& contents, bool is_trusted,
                  ByteSink& file) {
  ZipWriter to(file);
  for (const std::string& name : from.names()) {
    const auto changed = contents.find(name);
    if (changed == contents.end()) {
      const Bytes entry = from.read(name);
      if (is_program_json(name) || name.ends_with(kTrainingGraphFile))
        to.add(folder + name, {with_portable_tracebacks(entry.text())});
      else if (is_example(name) && !is_trusted)
        to.add(folder + name, {own_elements_only(entry).text()});
      else
        to.add(folder + name, {entry.text()});
    } else if (changed->second.contains("")) {
      to.add(folder + name, {changed->second.at("")});
    } else {
      ZipReader inner(from.read_payload(name));
      inner.enter_folder_of("data.pkl");
      NewContents storages;
      for (const auto& [key, data] : changed->second) storages[key][""] = data;
      MemorySink nested;
      copy_entries(inner, "archive/", storages, is_trusted, nested);
      to.add(folder + name, {nested.text});
    }
  }
  to.finish();
}

void write_with(const Bytes& archive, NewContents contents,
                const std::map<std::string, std::string>& extra_files, ByteSink& file) {
  ZipReader zip(archive);
  const bool has_folder = zip.enter_folder_of("archive_format");
  if (!has_folder) zip.enter_folder_of("serialized_exported_program.json");
  const std::string extra = has_folder ? "extra/" : "extra_files/";
  for (const auto& [name, text] : extra_files) contents[extra + name][""] = text;
  copy_entries(zip, has_folder ? "archive/" : "", contents, zip.has(extra + kManifestFile), file);
}

// Returns the name of the entry that describes the weights, and its text with the model's record of which are
// frozen. Both are empty for an archive of several programs, or from before PyTorch 2.9.
std::pair<std::string, std::string> describe_weights_again(const Bytes& archive, const Exported& model) {
  ZipReader zip(archive);
  zip.enter_folder_of("archive_format");
  std::vector<std::string> names = zip.names();
  std::erase_if(names, [](const std::string& name) {
    return !name.starts_with("data/weights/") || !name.ends_with("_weights_config.json");
  });
  if (names.size() != 1) return {};
  std::map<std::string_view, bool> requires_grad;
  for (const Weight& weight : model.weights) {
    if (weight.kind == Weight::Kind::parameter) requires_grad[weight.name] = weight.is_trainable();
  }
  std::string text(zip.read(names[0]).text());
  const JsonDocument document(text);
  // Each weight has the key once, so the text has them in the order of the weights.
  constexpr std::string_view kKey = R"("requires_grad":)";
  size_t start = 0;
  for (const Json& entry : document.root()["config"].members()) {
    const size_t key = text.find(kKey, start);
    if (key == std::string::npos) return {};
    start = key + kKey.size();
    if (const auto flag = requires_grad.find(entry.name()); flag != requires_grad.end())
      text.replace(start, text.find_first_of(",}", start) - start, flag->second ? " true" : " false");
  }
  return {names[0], text};
}

}  // namespace

Bytes own_elements_only(const Bytes& sample_inputs) {
  if (!kLoadsPt || sample_inputs.size == 0) return {};
  try {
    return if_built<kLoadsPt>(".pt files", [&] {
      const TorchFile file = read_torch_file(sample_inputs);
      if (shows_all_of_its_storages(file)) return sample_inputs;
      MemorySink compact;
      write_torch_file(file.root, compact);
      return Bytes::copy_of(compact.text);
    });
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    return {};
  }
}

Bytes inflated_archive(const Exported& model) {
  if (model.deflated_archive_size == 0) return model.archive;
  check_limit(Limit::unpacked_bytes, model.deflated_archive_size,
              "the archive in the file unpacks to more than {} bytes");
  // Deflate cannot compress by anything near 2048, so such a size is refused before it is allocated.
  check(model.deflated_archive_size > 0 && model.deflated_archive_size / 2048 <= model.archive.size,
        "the archive in the file is damaged");
  Bytes whole = Bytes::allocate(model.deflated_archive_size);
  uLongf size = whole.size;
  const int status = uncompress(reinterpret_cast<Bytef*>(whole.data), &size,
                                reinterpret_cast<const Bytef*>(model.archive.data), model.archive.size);
  check(status == Z_OK && std::cmp_equal(size, whole.size), "the archive in the file is damaged");
  return whole;
}

std::pair<Bytes, int64_t> deflate_without_weights(const Exported& model) {
  if (model.archive.size == 0) return {};
  const Bytes archive = inflated_archive(model);
  ZipReader zip(archive);
  zip.enter_folder_of("archive_format");
  if (std::ranges::count_if(zip.names(), is_program_json) > 1) return {};
  NewContents empty;
  for (const auto& [storage, names] : model.payloads) empty[names.first][names.second] = "";
  MemorySink whole;
  write_with(archive, empty, {}, whole);
  uLongf size = compressBound(whole.text.size());
  const Bytes deflated = Bytes::allocate(static_cast<int64_t>(size));
  const int status = compress(reinterpret_cast<Bytef*>(deflated.data), &size,
                              reinterpret_cast<const Bytef*>(whole.text.data()), whole.text.size());
  check(status == Z_OK, "the archive cannot be compressed");
  return {deflated.slice(0, static_cast<int64_t>(size)), std::ssize(whole.text)};
}

bool has_own_archive(const Exported& model) {
  const auto has_entry = [&](const Weight& w) { return model.payloads.contains(storage_of(w.tensor)); };
  return model.archive.size > 0 && std::ranges::all_of(model.weights, has_entry);
}

void write_pt2(const Exported& model, const TensorList& weights, ByteSink& file,
               const std::map<std::string, std::string>& extra_files) {
  NewContents contents;
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto& [entry, inner] = model.payloads.at(storage_of(model.weights[i].tensor));
    const Storage& storage = *storage_of(weights[i]);
    contents[entry][inner] = {reinterpret_cast<const char*>(storage.data), static_cast<size_t>(storage.size)};
  }
  const Bytes archive = inflated_archive(model);
  const auto [config_name, config] = describe_weights_again(archive, model);
  if (!config.empty()) contents[config_name][""] = config;
  write_with(archive, std::move(contents), extra_files, file);
}

}  // namespace taper::detail
