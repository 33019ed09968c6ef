// Named tensors, and the files that hold them.
#pragma once

#include <taper/tensor.h>

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace taper {

// Tensors by name, in the order in which they were added.
class TensorDict {
 public:
  using value_type = std::pair<std::string, Tensor>;

  TensorDict() = default;
  TensorDict(std::initializer_list<value_type> items) : TensorDict(std::vector(items)) {}
  // From a std::map or any other range of pairs.
  template <class Range>
    requires requires(const Range& range) { value_type(*range.begin()); }
  TensorDict(const Range& items) {
    for (const auto& [name, tensor] : items) (*this)[name] = tensor;
  }

  // Adds an undefined tensor if the name is new.
  Tensor& operator[](std::string_view name);
  // An error if the name is not there.
  const Tensor& at(std::string_view name) const;
  bool contains(std::string_view name) const { return places_.contains(name); }
  size_t size() const { return items_.size(); }
  bool empty() const { return items_.empty(); }
  auto begin() const { return items_.begin(); }
  auto end() const { return items_.end(); }

 private:
  std::vector<value_type> items_;
  std::map<std::string, size_t, std::less<>> places_;
};

// Reads a PyTorch state dict (.pt, .pth, .bin), safetensors, .npz, .npy or the .index.json of several shards,
// told apart by content. Nested names are joined by dots; a file of one bare tensor names it "tensor".
//
// The file is read into memory, and compared with the checksums that it has. With `mmap` it is mapped
// instead, is not compared, and must stay as it is while the tensors live; writes to them do not reach it.
// `verify` compares in either case, and refuses a file that has no checksums.
TensorDict load_tensors(const std::string& path, bool mmap = false, bool verify = false);

// What load_state_dict() passed over.
struct IncompatibleKeys {
  std::vector<std::string> missing_keys, unexpected_keys;
};

// Writes .safetensors, .pt, .npz, or .npy if there is one tensor, by the extension. The file appears
// whole or not at all.
void save_tensors(const TensorDict& tensors, const std::string& path);

}  // namespace taper
