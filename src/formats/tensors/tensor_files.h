// The file formats that hold only tensors: safetensors, NumPy's, and checkpoints in several shards.
#pragma once

#include <taper/io.h>

#include "base/function_ref.h"
#include "formats/containers/zip.h"

namespace taper::detail {

// Reads or maps a file of tensors or a program. A mapped file is compared with its checksums only with
// `verify`, as comparing touches every page.
Bytes open_data_file(const std::string& path, bool mmap, bool verify);

// Reads a .pt, safetensors, .npy or .npz file, told apart by content. With `needs_checksums`, a file that has
// none is refused.
TensorDict read_tensors(const Bytes& bytes, bool needs_checksums);

// Returns the paths of the shards if the file is an index of shards, and otherwise nothing.
std::vector<std::string> shards_of(const std::string& path);
// Refuses a name that save_tensors() does not know the format of.
void check_tensor_file_name(const std::string& path);

// An index is JSON that says which of several files holds each tensor. `open` reads a shard by its name.
bool is_shard_index(const Bytes& bytes);
std::vector<std::string> shard_names(const Bytes& index);
TensorDict read_shards(const Bytes& index, FunctionRef<TensorDict(const std::string&)> open);

bool is_safetensors(const Bytes& bytes);
TensorDict read_safetensors(const Bytes& bytes);
void write_safetensors(const TensorDict& tensors, AtomicFile& file);

inline bool is_npy(const Bytes& bytes) { return bytes.text().starts_with("\x93NUMPY"); }
Tensor read_npy(const Bytes& bytes);
// Returns a tensor over the array at the start of `data`. `code` is NumPy's dtype, such as "<f4".
Tensor numpy_array(std::string_view code, const Shape& shape, bool fortran_order, const Bytes& data);
TensorDict read_npz(ZipReader& zip);
void write_npy(const Tensor& tensor, AtomicFile& file);
void write_npz(const TensorDict& tensors, AtomicFile& file);

// Returns the memory of a contiguous tensor on the CPU.
std::string_view raw_bytes(const Tensor& tensor);

// Returns the end of an error message: what an unexpected file seems to be, and how to get the right one.
std::string describe_foreign_file(const Bytes& bytes);
// Returns such an ending for a zip archive. It starts with a colon.
std::string describe_foreign_zip(const ZipReader& zip);

}  // namespace taper::detail
