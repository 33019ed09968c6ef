// The files of torch.save. Their pickles are read as data: a global is a tag from a fixed list, and
// nothing that a file names is ever imported or called.
#pragma once

#include <taper/io.h>

#include "core/value.h"
#include "formats/containers/zip.h"

namespace taper::detail {

// The format before PyTorch 1.6, which is not a zip archive.
inline bool is_legacy_torch_file(const Bytes& bytes) {
  return bytes.text().starts_with('\x80') &&
         bytes.text().substr(0, 20).find("\x8a\x0a\x6c\xfc") != std::string_view::npos;
}

// Containers of tensors, numbers, strings and None.
struct Stored {
  enum class Kind : uint8_t {
    plain,
    list,
    tuple,
    dict,
    // These are only read, and `value` is a string for all but the first.
    set,
    bytes,
    long_integer,  // Its bytes, least significant first.
    unread,        // An object that holds no tensor, such as a script's arguments. The name of its class.
  };

  Kind kind = Kind::plain;
  Value value = {};
  std::vector<Stored> items = {};  // Of a dict, keys and values in turn.
};

struct TorchFile {
  Stored root;
  // What the containers hold, in order, under its keys and indices joined by dots.
  std::vector<std::pair<std::string, Value>> leaves;
};

// `note` learns which entry each storage came from.
using NoteEntry = std::function<void(const Storage*, const std::string&)>;
TorchFile read_torch_file(const Bytes& bytes, const NoteEntry& note = {});
TorchFile read_torch_archive(ZipReader& zip, const NoteEntry& note = {});

void write_torch_file(const TensorDict& tensors, ByteSink& file);
void write_torch_file(const Stored& root, ByteSink& file);

// A checkpoint is such a file with one more entry, which marks it and gives the version of what Taper puts in
// it.
void write_checkpoint(const Stored& root, ByteSink& file);
bool is_checkpoint(const Bytes& bytes);
inline constexpr const char* kCheckpointMark = ".taper_checkpoint";
inline constexpr std::string_view kCheckpointVersion = "1";

}  // namespace taper::detail
