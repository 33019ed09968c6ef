// Named tensors, and the files that hold them.
#pragma once

#include <taper/tensor.h>

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace taper {

// Tensors by name, in the order in which they were added. State dicts have this type.
class TensorDict {
 public:
  // A name and its tensor.
  using value_type = std::pair<std::string, Tensor>;

  // Makes an empty dictionary, or one from pairs such as `{{"x", x}, {"y", y}}`.
  TensorDict() = default;
  TensorDict(std::initializer_list<value_type> items) : TensorDict(std::vector(items)) {}
  // Makes a dictionary from a std::map, or from any other range of pairs.
  template <class Range>
    requires requires(const Range& range) { value_type(*range.begin()); }
  TensorDict(const Range& items) {
    for (const auto& [name, tensor] : items) (*this)[name] = tensor;
  }

  // Returns the tensor of this name. If the name is new, it first adds an undefined tensor.
  Tensor& operator[](std::string_view name);
  // Returns the tensor of this name, or throws Error if there is none.
  const Tensor& at(std::string_view name) const;
  // Returns whether a tensor has this name.
  bool contains(std::string_view name) const { return places_.contains(name); }
  // Returns the number of tensors.
  size_t size() const { return items_.size(); }
  // Returns whether there are no tensors.
  bool empty() const { return items_.empty(); }
  // Iterate over the pairs of name and tensor.
  auto begin() const { return items_.begin(); }
  auto end() const { return items_.end(); }

 private:
  std::vector<value_type> items_;
  std::map<std::string, size_t, std::less<>> places_;
};

// Reads a PyTorch state dict (.pt, .pth, .bin), a safetensors, .npz or .npy file, or the .index.json of a
// sharded checkpoint. The format is detected from the content. Nested names are joined by dots, and a file
// with one bare tensor names it "tensor".
//
// By default the file is read into memory, and compared with any checksums that it has. With `mmap` the file
// is mapped and is not compared. It must then stay unchanged while the tensors live, and writes to the
// tensors do not reach it. `verify` compares the checksums in either case, and refuses a file that has none.
TensorDict load_tensors(const std::string& path, bool mmap = false, bool verify = false);

// The names that load_state_dict() skipped.
struct IncompatibleKeys {
  // The model's names that the state dict lacks, and the state dict's names that the model lacks.
  std::vector<std::string> missing_keys, unexpected_keys;
};

// Writes a .safetensors, .pt or .npz file, by the path's extension. One tensor may also be written as .npy.
// The file appears whole or not at all.
void save_tensors(const TensorDict& tensors, const std::string& path);

}  // namespace taper
