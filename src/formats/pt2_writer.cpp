// Saving a program: the archive that it came from, with other weights.
#include "formats/pt2.h"
#include "formats/zip.h"

namespace taper::detail {
namespace {

// By the name of an entry. Up to PyTorch 2.8 that is an archive itself, and the second name is of one in it.
using Contents = std::map<std::string, std::map<std::string, std::string_view>>;

void copy_entries(ZipReader& from, const std::string& folder, const Contents& contents, AtomicFile& file) {
  ZipWriter to(file);
  for (const std::string& name : from.names()) {
    const auto changed = contents.find(name);
    if (changed == contents.end()) {
      to.add(folder + name, {from.read(name, false).text()});
    } else if (changed->second.contains("")) {
      to.add(folder + name, {changed->second.at("")});
    } else {
      ZipReader inner(from.read(name, false));
      inner.enter_folder_of("data.pkl");
      Contents storages;
      for (const auto& [key, data] : changed->second) storages[key][""] = data;
      AtomicFile nested(file.path());  // Never committed.
      copy_entries(inner, "archive/", storages, nested);
      to.add(folder + name, {nested.written().text()});
    }
  }
  to.finish();
}

}  // namespace

void write_pt2(const Exported& model, const TensorList& weights, AtomicFile& file) {
  Contents contents;
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto& [entry, inner] = model.payloads.at(storage_of(model.weights[i].tensor));
    const Storage& storage = *storage_of(weights[i]);
    contents[entry][inner] = {reinterpret_cast<const char*>(storage.data), static_cast<size_t>(storage.size)};
  }
  ZipReader zip(model.archive);
  const bool has_folder = zip.enter_folder_of("archive_format");
  if (!has_folder) zip.enter_folder_of("serialized_exported_program.json");
  copy_entries(zip, has_folder ? "archive/" : "", contents, file);
}

}  // namespace taper::detail
