// The formats that hold only tensors.
#pragma once

#include <taper/io.h>

#include "base/function_ref.h"
#include "formats/containers/zip.h"

namespace taper::detail {

// Reads or maps a file of tensors or a program. A mapping is compared with its checksums only with `verify`,
// as that touches every page.
Bytes open_data_file(const std::string& path, bool mmap, bool verify);

// Any of these formats, told apart by content. With `needs_checksums`, a file without them is refused.
TensorDict read_tensors(const Bytes& bytes, bool needs_checksums);

// The other files that load_tensors() would read for this one.
std::vector<std::string> shards_of(const std::string& path);
// Refuses a name that save_tensors() does not know the format of.
void check_tensor_file_name(const std::string& path);

// The JSON that says which of several files holds each tensor. `open` reads one by its name.
bool is_shard_index(const Bytes& bytes);
std::vector<std::string> shard_names(const Bytes& index);
TensorDict read_shards(const Bytes& index, FunctionRef<TensorDict(const std::string&)> open);

bool is_safetensors(const Bytes& bytes);
TensorDict read_safetensors(const Bytes& bytes);
void write_safetensors(const TensorDict& tensors, AtomicFile& file);

inline bool is_npy(const Bytes& bytes) { return bytes.text().starts_with("\x93NUMPY"); }
Tensor read_npy(const Bytes& bytes);
// `code` is NumPy's, such as "<f4". The array lies at the start of `data`.
Tensor numpy_array(std::string_view code, const Shape& shape, bool fortran_order, const Bytes& data);
TensorDict read_npz(ZipReader& zip);
void write_npy(const Tensor& tensor, AtomicFile& file);
void write_npz(const TensorDict& tensors, AtomicFile& file);

// The elements of a contiguous tensor.
std::string_view raw_bytes(const Tensor& tensor);

// For an error: what a file that is not a zip archive seems to be, and how to get the right one.
std::string describe_foreign_file(const Bytes& bytes);
// The same for a zip archive, as the end of a sentence.
std::string describe_foreign_zip(const ZipReader& zip);

}  // namespace taper::detail
