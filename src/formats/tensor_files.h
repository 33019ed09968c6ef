// The formats that hold only tensors.
#pragma once

#include <taper/io.h>

#include "base/file.h"

namespace taper::detail {

bool is_safetensors(const Bytes& bytes);
TensorDict read_safetensors(const Bytes& bytes);
void write_safetensors(const TensorDict& tensors, AtomicFile& file);

inline bool is_npy(const Bytes& bytes) { return bytes.text().starts_with("\x93NUMPY"); }
Tensor read_npy(const Bytes& bytes);
TensorDict read_npz(const Bytes& bytes);
void write_npy(const Tensor& tensor, AtomicFile& file);
void write_npz(const TensorDict& tensors, AtomicFile& file);

// The elements of a contiguous tensor.
std::string_view raw_bytes(const Tensor& tensor);

// For an error: what a file that is not a zip archive seems to be, and how to get the right one.
std::string describe_foreign_file(const Bytes& bytes);

}  // namespace taper::detail
