#include "formats/tensors/tensor_files.h"

#include "base/optional_parts.h"
#include "core/dispatch/op.h"
#include "formats/containers/pickle.h"
#include "formats/packed/packed_file.h"

namespace taper {
namespace detail {
namespace {

// The first bytes of the compressed files that a user may forget to unpack.
constexpr std::pair<std::string_view, const char*> kCompressors[] = {
  {"\x1f\x8b", "gzip"},         {"BZh", "bzip2"},        {"\3757zXZ", "xz"},
  {"\x28\xb5\x2f\xfd", "zstd"}, {"7z\xbc\xaf", "7-Zip"}, {"Rar!", "RAR"},
};

TensorDict tensors_of(const TorchFile& file) {
  TensorDict tensors;
  for (const auto& [name, value] : file.leaves) {
    if (!value.is<Tensor>()) continue;
    check(!tensors.contains(name), "two tensors are both named '{}' once nested names are joined", name);
    tensors[name.empty() ? "tensor" : name] = value.get<Tensor>();
  }
  return tensors;
}

std::string sibling_path(const std::string& path, const std::string& name) {
  return path.substr(0, path.rfind('/') + 1) + name;
}

bool is_torch_extension(const std::string& extension) {
  return extension == ".pt" || extension == ".pth" || extension == ".bin";
}

}  // namespace

Bytes open_data_file(const std::string& path, bool mmap, bool verify) {
  Bytes bytes = read_file(path, mmap, [](const Bytes& head) { return is_zip(head) || is_packed_file(head); });
  bytes.verify = verify || !mmap;
  return bytes;
}

std::vector<std::string> shards_of(const std::string& path) {
  const Bytes bytes = read_file(path, true);
  std::vector<std::string> paths;
  if (!is_shard_index(bytes)) return paths;
  const auto list = [&] { return shard_names(bytes); };
  for (const std::string& name : if_built<(kLoadsPt || kLoadsSafetensors)>("sharded files", list))
    paths.push_back(sibling_path(path, name));
  return paths;
}

void check_tensor_file_name(const std::string& path) {
  const std::string extension = extension_of(path);
  check(is_torch_extension(extension) || extension == ".safetensors" || extension == ".npz" ||
            extension == ".npy",
        "the name must end in .safetensors, .pt, .npz or .npy");
}

TensorDict read_tensors(const Bytes& bytes, bool needs_checksums) {
  if (is_npy(bytes) || is_legacy_torch_file(bytes) || is_safetensors(bytes))
    check_has_checksums(!needs_checksums);
  if (is_npy(bytes)) return {{"tensor", if_built<kLoadsNpy>(".npy files", [&] { return read_npy(bytes); })}};
  if (is_legacy_torch_file(bytes))
    return if_built<kLoadsPt>(".pt files", [&] { return tensors_of(read_torch_file(bytes)); });
  if (is_safetensors(bytes))
    return if_built<kLoadsSafetensors>(".safetensors files", [&] { return read_safetensors(bytes); });

  constexpr const char* kProgram =
      "this is an exported program, not a file of tensors. Open it with load(), and take its state_dict()";
  check(!is_packed_file(bytes), kProgram);
  if (!is_zip(bytes)) fail("this is not a file of tensors: {}", describe_foreign_file(bytes));
  ZipReader zip(bytes);
  check(!zip.enter_folder_of("archive_format") && !zip.enter_folder_of("serialized_exported_program.json"),
        kProgram);
  TensorDict tensors =
      zip.enter_folder_of("data.pkl")
          ? if_built<kLoadsPt>(".pt files", [&] { return tensors_of(read_torch_archive(zip)); })
          : if_built<kLoadsNpy>(".npz files", [&] { return read_npz(zip); });
  check_has_checksums(!needs_checksums || !zip.lacks_checksums());
  return tensors;
}

std::string_view raw_bytes(const Tensor& tensor) {
  return {pointer<char>(tensor), static_cast<size_t>(nbytes(tensor))};
}

std::string describe_foreign_file(const Bytes& bytes) {
  const std::string_view text = bytes.text();
  if (text.starts_with("version https://git-lfs"))
    return "it is a Git LFS pointer. Run `git lfs pull` to fetch the real file";
  if (is_npy(bytes) || is_legacy_torch_file(bytes) || is_safetensors(bytes) || is_shard_index(bytes)) {
    return "it holds tensors and no graph. Read it with load_tensors(), or export the model with "
           "torch.export.save";
  }
  if (text.starts_with("<")) return "it looks like a web page, so the download probably failed";
  if (text.starts_with("GGUF")) return "it is a GGUF file. Export the model with torch.export.save";
  for (const auto& [magic, name] : kCompressors) {
    if (text.starts_with(magic)) return format("it is compressed with {}. Unpack it first", name);
  }
  if (text.size() > 262 && text.substr(257, 5) == "ustar")
    return "it is a tar archive. Unpack it, or if an early PyTorch saved it, have a later one load and save "
           "it again";
  // An ONNX model starts with protobuf's tags for its version and its producer's name.
  if (text.size() > 2 && text[0] == 0x08 && text[2] == 0x12)
    return "it looks like an ONNX model. Export the model with torch.export.save";
  if (text.starts_with("\x80"))
    return "it looks like a plain Python pickle. Write it with torch.export.save or torch.save";
  return text.size() < 8 ? "it is only a few bytes long, so it was probably cut short"
                         : "its first bytes match no format that Taper reads";
}

std::string describe_foreign_zip(const ZipReader& zip) {
  const std::vector<std::string> names = zip.names();
  if (names.empty()) return ": it is empty";
  const auto other =
      std::ranges::find_if(names, [](const std::string& name) { return !name.ends_with(".npy"); });
  return format(": it holds '{}'. If the file to open is in it, unpack it first",
                other == names.end() ? names[0] : *other);
}

}  // namespace detail

Tensor& TensorDict::operator[](std::string_view name) {
  if (const auto place = places_.find(name); place != places_.end()) return items_[place->second].second;
  // The item is added first, so that running out of memory leaves no index without an item.
  items_.emplace_back(name, Tensor());
  places_.emplace(name, items_.size() - 1);
  return items_.back().second;
}

const Tensor& TensorDict::at(std::string_view name) const {
  const auto place = places_.find(name);
  detail::check_index(place != places_.end(), "there is no tensor named '{}'", name);
  return items_[place->second].second;
}

TensorDict load_tensors(const std::string& path, bool mmap, bool verify) {
  using namespace detail;
  const DefaultFloats floats;
  return with_error_context(path, [&] {
    const Bytes bytes = open_data_file(path, mmap, verify);
    if (!is_shard_index(bytes)) return read_tensors(bytes, verify);
    const auto open = [&](const std::string& name) {
      return read_tensors(open_data_file(sibling_path(path, name), mmap, verify), verify);
    };
    return if_built<(kLoadsPt || kLoadsSafetensors)>("sharded files",
                                                     [&] { return read_shards(bytes, open); });
  });
}

void save_tensors(const TensorDict& tensors, const std::string& path) {
  using namespace detail;
  const EagerScope eagerly;
  const NoGrad no_grad;
  with_error_context(path, [&] {
    for (const auto& [name, tensor] : tensors)
      check(tensor.defined() && !is_meta(tensor), "tensor '{}' has no data", name);
    check_tensor_file_name(path);
    const std::string extension = extension_of(path);
    check(extension != ".npy" || tensors.size() == 1,
          "a .npy file holds one tensor, not {}. Use .npz or .safetensors", tensors.size());
    AtomicFile file(path);
    if (is_torch_extension(extension))
      if_built<kLoadsPt>(".pt files", [&] { write_torch_file(tensors, file); });
    else if (extension == ".safetensors")
      if_built<kLoadsSafetensors>(".safetensors files", [&] { write_safetensors(tensors, file); });
    else if (extension == ".npy")
      if_built<kLoadsNpy>("NumPy's files", [&] { write_npy(tensors.begin()->second, file); });
    else
      if_built<kLoadsNpy>("NumPy's files", [&] { write_npz(tensors, file); });
    file.commit();
  });
}

}  // namespace taper
