// Saving a program: the archive that it came from, with other weights.
#include <zlib.h>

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

Bytes inflated_archive(const Exported& model) {
  if (model.deflated_archive_size == 0) return model.archive;
  check_limit(Limit::unpacked_bytes, model.deflated_archive_size,
              "the archive in the file unpacks to more than {} bytes");
  check(model.deflated_archive_size > 0 && model.deflated_archive_size / 2048 <= model.archive.size,
        "the archive in the file is damaged");
  Bytes whole = Bytes::allocate(model.deflated_archive_size);
  uLongf size = whole.size;
  check(uncompress(reinterpret_cast<Bytef*>(whole.data), &size,
                   reinterpret_cast<const Bytef*>(model.archive.data), model.archive.size) == Z_OK &&
            std::cmp_equal(size, whole.size),
        "the archive in the file is damaged");
  return whole;
}

void write_with(const Bytes& archive, const Contents& contents, AtomicFile& file) {
  ZipReader zip(archive);
  const bool has_folder = zip.enter_folder_of("archive_format");
  if (!has_folder) zip.enter_folder_of("serialized_exported_program.json");
  copy_entries(zip, has_folder ? "archive/" : "", contents, file);
}

}  // namespace

std::pair<Bytes, int64_t> deflate_without_weights(const Exported& model, const std::string& beside) {
  if (model.archive.size == 0 || model.deflated_archive_size != 0)
    return {model.archive, model.deflated_archive_size};
  ZipReader zip(model.archive);
  zip.enter_folder_of("archive_format");
  if (std::ranges::count_if(zip.names(), [](const std::string& name) {
        return name.starts_with("models/") && name.ends_with(".json");
      }) > 1)
    return {};
  Contents empty;
  for (const auto& [storage, place] : model.payloads) empty[place.first][place.second] = "";
  AtomicFile scratch(beside);  // Never committed.
  write_with(model.archive, empty, scratch);
  const Bytes whole = scratch.written();
  uLongf size = compressBound(whole.size);
  const Bytes deflated = Bytes::allocate(static_cast<int64_t>(size));
  check(compress(reinterpret_cast<Bytef*>(deflated.data), &size, reinterpret_cast<const Bytef*>(whole.data),
                 whole.size) == Z_OK,
        "the archive cannot be compressed");
  return {deflated.slice(0, static_cast<int64_t>(size)), whole.size};
}

void write_pt2(const Exported& model, const TensorList& weights, AtomicFile& file) {
  check(model.archive.size > 0 && std::ranges::all_of(model.weights,
                                                      [&](const Weight& w) {
                                                        return model.payloads.contains(storage_of(w.tensor));
                                                      }),
        "the program was quantized, or packed from an archive of several, and so has no .pt2 form. Save it "
        "as .taper");
  Contents contents;
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto& [entry, inner] = model.payloads.at(storage_of(model.weights[i].tensor));
    const Storage& storage = *storage_of(weights[i]);
    contents[entry][inner] = {reinterpret_cast<const char*>(storage.data), static_cast<size_t>(storage.size)};
  }
  write_with(inflated_archive(model), contents, file);
}

}  // namespace taper::detail
