#include "hipify/names/file_names.h"

#include "base/text.h"

namespace taper::detail::hipify {
namespace {

std::string cuda_to_hip(std::string_view text) {
  return replace_all(replace_all(text, "cuda", "hip"), "CUDA", "HIP");
}

bool is_translated_in_place_by_pytorch(std::string_view relative) {
  return relative.starts_with("torch/") || relative.starts_with("third_party/nvfuser/") ||
         relative.starts_with("tools/autograd/templates/");
}

// Where the extension begins. As in Python's splitext(), the dots at the start of a name begin no extension.
size_t extension_start(std::string_view name) {
  const size_t dot = name.rfind('.');
  return dot != std::string_view::npos && dot > name.find_first_not_of('.') ? dot : name.size();
}

}  // namespace

std::string hip_folder_path(std::string_view relative) {
  return replace_all(cuda_to_hip(relative), "THC", "THH");
}

std::string hip_file_path(std::string_view relative, Naming naming) {
  if (naming == Naming::in_place) return std::string(relative);
  if (naming == Naming::pytorch && is_translated_in_place_by_pytorch(relative)) return std::string(relative);
  const std::string_view folder = relative.substr(0, relative.rfind('/') + 1);
  const std::string_view name = relative.substr(folder.size());
  const std::string_view stem = name.substr(0, extension_start(name));
  const std::string_view extension = name.substr(stem.size());

  std::string new_folder = hip_folder_path(folder);
  std::string new_stem = folder == "caffe2/core/" ? cuda_to_hip(stem) : hip_folder_path(stem);
  const std::string_view new_extension = extension == ".cu" ? ".hip" : extension;
  if (new_folder == folder) {
    if (naming == Naming::pytorch) new_folder += "hip/";
    if (naming == Naming::extension && new_stem == stem && new_extension == extension) new_stem += "_hip";
  }
  return new_folder + new_stem + std::string(new_extension);
}

std::string with_slashes(std::string_view path) { return replace_all(path, "\\", "/"); }

}  // namespace taper::detail::hipify
