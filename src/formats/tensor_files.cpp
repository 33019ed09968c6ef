#include "formats/tensor_files.h"

#include "core/op.h"
#include "formats/pickle.h"
#include "formats/zip.h"

namespace taper {
namespace detail {
namespace {

TensorDict read_state_dict(const Bytes& bytes) {
  TensorDict tensors;
  for (const auto& [name, value] : read_torch_file(bytes).leaves) {
    if (!value.is<Tensor>()) continue;
    check(!tensors.contains(name), "two tensors are both named '{}' once nested names are joined", name);
    tensors[name.empty() ? "tensor" : name] = value.get<Tensor>();
  }
  return tensors;
}

TensorDict read_any(const Bytes& bytes) {
  if (is_npy(bytes)) return {{"tensor", read_npy(bytes)}};
  if (is_legacy_torch_file(bytes)) return read_state_dict(bytes);
  if (is_safetensors(bytes)) return read_safetensors(bytes);
  check(is_zip(bytes), "this is not a file of tensors: {}", describe_foreign_file(bytes));
  ZipReader zip(bytes);
  check(!zip.enter_folder_of("archive_format") && !zip.enter_folder_of("serialized_exported_program.json"),
        "this is an exported program, not a file of tensors. Open it with load(), and take its state_dict()");
  return zip.enter_folder_of("data.pkl") ? read_state_dict(bytes) : read_npz(bytes);
}

}  // namespace

std::string_view raw_bytes(const Tensor& tensor) {
  return {pointer<char>(tensor), static_cast<size_t>(nbytes(tensor))};
}

std::string describe_foreign_file(const Bytes& bytes) {
  const std::string_view text = bytes.text();
  if (text.starts_with("version https://git-lfs"))
    return "it is a Git LFS pointer. Run `git lfs pull` to fetch the real file";
  if (is_npy(bytes) || is_legacy_torch_file(bytes) || is_safetensors(bytes)) {
    return "it holds tensors and no graph. Read it with load_tensors(), or export the model with "
           "torch.export.save";
  }
  if (text.starts_with("<")) return "it looks like a web page, so the download probably failed";
  if (text.starts_with("GGUF")) return "it is a GGUF file. Export the model with torch.export.save";
  if (text.starts_with("\x1f\x8b")) return "it is compressed with gzip. Unpack it first";
  if (text.size() > 2 && text[0] == 0x08 && text[2] == 0x12)
    return "it looks like an ONNX model. Export the model with torch.export.save";
  if (text.starts_with("\x80"))
    return "it looks like a plain Python pickle. Write it with torch.export.save or torch.save";
  return text.size() < 8 ? "it is only a few bytes long, so it was probably cut short"
                         : "its first bytes match no format that Taper reads";
}

}  // namespace detail

Tensor& TensorDict::operator[](std::string_view name) {
  const auto [place, added] = places_.emplace(name, items_.size());
  if (added) items_.emplace_back(name, Tensor());
  return items_[place->second].second;
}

const Tensor& TensorDict::at(std::string_view name) const {
  const auto place = places_.find(name);
  detail::check_index(place != places_.end(), "there is no tensor named '{}'", name);
  return items_[place->second].second;
}

TensorDict load_tensors(const std::string& path, bool mmap) {
  return detail::about(path, [&] { return detail::read_any(detail::read_file(path, mmap)); });
}

void save_tensors(const TensorDict& tensors, const std::string& path) {
  using namespace detail;
  const Eagerly eagerly;
  const NoGrad no_grad;
  about(path, [&] {
    for (const auto& [name, tensor] : tensors)
      check(tensor.defined() && !is_meta(tensor), "tensor '{}' has no data", name);
    const bool is_torch = path.ends_with(".pt") || path.ends_with(".pth") || path.ends_with(".bin");
    check(is_torch || path.ends_with(".safetensors") || path.ends_with(".npz") || path.ends_with(".npy"),
          "the name must end in .safetensors, .pt, .npz or .npy");
    check(!path.ends_with(".npy") || tensors.size() == 1,
          "a .npy file holds one tensor, not {}. Use .npz or .safetensors", tensors.size());
    AtomicFile file(path);
    if (path.ends_with(".npy"))
      write_npy(tensors.begin()->second, file);
    else
      (is_torch ? write_torch_file : path.ends_with(".npz") ? write_npz : write_safetensors)(tensors, file);
    file.commit();
  });
}

}  // namespace taper
