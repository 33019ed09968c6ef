// The files of torch.save. Their pickles are read as data: a global is a tag from a fixed list, and
// nothing that a file names is ever imported or called.
#pragma once

#include <taper/io.h>

#include "core/value.h"

namespace taper::detail {

// The format before PyTorch 1.6, which is not a zip archive.
inline bool is_legacy_torch_file(const Bytes& bytes) { return bytes.text().starts_with("\x80\x02\x8a\x0a"); }

// Every tensor, number, string and None in the file, in order, under its keys and indices joined by dots.
std::vector<std::pair<std::string, Value>> read_torch_file(const Bytes& bytes);

void write_torch_file(const TensorDict& tensors, AtomicFile& file);

}  // namespace taper::detail
